import os
import time
from importlib.util import find_spec
from urllib.parse import urlsplit

import click

from killcord.cli.looking import chosen_agent, every_agent, means_every_agent, yield_to_supervisors
from killcord.cli.options import Target, echo_json, json_option, targeted
from killcord.errors import KillcordError

_FOLLOW_EVERY_S = 1.0
_RETRY_EVERY_S = 10.0


@click.group()
def export() -> None:
    """Give metrics to Prometheus, or traces to OpenTelemetry."""


@export.command()
@targeted
@click.option("-a", "--all", "everyone", is_flag=True, help="Every agent of this user.")
@click.option("--port", type=click.IntRange(0, 65535), help="Serve /metrics on this port, in place of printing once.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--token-file", type=click.Path(dir_okay=False), help="Holds the bearer token. Made if it is missing.")
def prometheus(target: Target, everyone: bool, port: int | None, host: str, token_file: str | None) -> None:
    """Print the metrics once, or serve them with --port.

    They cover this folder's agent or the one that you name. If there is neither, they cover every agent.
    """
    from killcord.insight import server
    from killcord.insight.metrics import Metrics, scrape_app, scrape_token

    yield_to_supervisors()
    metrics = Metrics(every_agent if everyone or means_every_agent(target) else lambda: [chosen_agent(target)])
    text = metrics.text()  # Also when serving, so that the first scrape has no long journal to wait for.
    if port is None:
        return click.echo(text, nl=False)
    token, token_file = scrape_token(token_file)
    listener = server.listen(host, port)
    click.echo(f"Serving {server.url_of(listener)}/metrics to whoever has the bearer token in {token_file}")
    server.warn_if_exposed(listener)
    return server.serve(scrape_app(metrics, token), listener)


@export.command()
def rules() -> None:
    """Print example alert rules for Prometheus."""
    from importlib.resources import files

    click.echo((files("killcord.insight") / "alert-rules.yml").read_bytes(), nl=False)


@export.command()
@targeted
@json_option
@click.option("--endpoint", metavar="URL", help="OTLP over HTTP. Default: OTEL_EXPORTER_OTLP_ENDPOINT, or this host's.")
@click.option("-f", "--follow", is_flag=True, help="Keep sending until Ctrl-C, through outages of the receiver.")
@click.option("--again", is_flag=True, help="Send the whole journal, not only what is new to this receiver.")
@click.option("--content", is_flag=True, help="Include the previews of arguments and results, and the reasons.")
def otel(target: Target, as_json: bool, endpoint: str | None, follow: bool, again: bool, content: bool) -> None:
    """Send a trace for each run, with a span for each step."""
    if not find_spec("opentelemetry") or not find_spec("opentelemetry.exporter"):
        raise KillcordError("traces need the otel extra. Install it with: pip install 'killcord[otel]'")
    from killcord.insight.traces import Traces, UnreachableError

    (folder, config), url = chosen_agent(target), _traces_url(endpoint)
    yield_to_supervisors()
    while True:
        traces = Traces(folder.journal, config.name, url, content=content, afresh=again)
        try:
            sent = traces.send()
            again = False
            if as_json:
                echo_json({"spans": sent})
            else:
                click.echo(f"Sent {sent:,} new spans.")
            while follow:
                time.sleep(_FOLLOW_EVERY_S)
                traces.send()
            return
        except UnreachableError as error:
            if not follow:
                raise
            click.echo(f"killcord: {error}", err=True)
            time.sleep(_RETRY_EVERY_S)


def _traces_url(endpoint: str | None) -> str:
    """As the OTLP specification has it, the general setting is a base and the one for traces is whole."""
    if not endpoint and (whole := os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")):
        return whole
    base = endpoint or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or "http://localhost:4318"
    if urlsplit(base).scheme not in ("http", "https"):
        raise KillcordError(f"{base} is not an HTTP address. Write it as http://localhost:4318.")
    return base.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
