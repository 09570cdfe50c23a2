import click

from killcord import protocol
from killcord.cli.looking import chosen_agent, yield_to_supervisors
from killcord.cli.options import Target, json_option, targeted


@click.command()
@targeted
@json_option
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: any free one.")
@click.option("--allow-host", "names", multiple=True, metavar="NAME", help="A name that it may be reached by.")
def dashboard(target: Target, as_json: bool, host: str, port: int, names: tuple[str, ...]) -> None:
    """Serve the report, live, to a browser. It can change nothing.

    The address that it prints holds a secret, new at each start. Whoever has that address can read the page.
    """
    import secrets

    from killcord.insight import server
    from killcord.insight.dashboard import Dashboard

    folder, config = chosen_agent(target)
    listener, token = server.listen(host, port), secrets.token_urlsafe(24)
    url = f"{server.url_of(listener)}/{token}/"
    click.echo(protocol.encode({"url": url}) if as_json else f"{config.name}: {url}\nCtrl-C stops the dashboard.")
    server.warn_if_exposed(listener)
    yield_to_supervisors()
    server.serve(Dashboard(folder, config, token, [host, *names]).app(), listener)
