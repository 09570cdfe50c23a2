import click

from killcord import protocol
from killcord.cli.options import Target, echo_json, json_option, targeted
from killcord.text import plain


@click.command()
@targeted
@json_option
def reload(target: Target, as_json: bool) -> None:
    """Put an edited config in force, keeping the counters.

    It works whether or not the agent is running. A bad file leaves the old config in force.
    """
    reply = target.send(protocol.Reload())
    if as_json:
        return echo_json(reply)
    click.echo(
        "\n".join(["Reloaded." if reply["changes"] else "Reloaded; nothing changed.", *map(plain, reply["changes"])])
    )
    if reply["needs_restart"]:
        click.echo(f"Not in force until killcord is restarted: {', '.join(reply['needs_restart'])}.")
    return None
