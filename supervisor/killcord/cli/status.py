import time

import click

from killcord import protocol
from killcord.cli.looking import chosen_agent, every_agent, means_every_agent
from killcord.cli.options import Target, echo_json, json_option, targeted

_WATCH_EVERY_S = 1.0


@click.command()
@targeted
@json_option
@click.option("-a", "--all", "everyone", is_flag=True, help="Every agent of this user, a line each.")
@click.option("-w", "--watch", is_flag=True, help="Keep it live until Ctrl-C. With --json, print a line a second.")
def status(target: Target, as_json: bool, everyone: bool, watch: bool) -> None:
    """Show how full each limit is, what waits for you, and why an agent is locked.

    It shows this folder's agent or the one that you name. If there is neither, it lists every agent.
    """
    from killcord.insight.status import read_status
    from killcord.insight.status_text import overview_lines, status_lines

    everyone = everyone or means_every_agent(target)
    while True:
        shown = [read_status(*agent) for agent in every_agent()] if everyone else read_status(*chosen_agent(target))
        if not as_json:
            lines = overview_lines(shown) if isinstance(shown, list) else status_lines(shown)
            if watch:
                click.clear()
            click.echo("\n".join(lines))
        elif watch:
            click.echo(protocol.encode(shown))
        else:
            echo_json(shown)
        if not watch:
            return
        time.sleep(_WATCH_EVERY_S)
