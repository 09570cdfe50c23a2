import click

from killcord import protocol
from killcord.cli.options import Target, echo_json, json_option, targeted


@click.command()
@targeted
@json_option
@click.option("--reason", help="Why, for the sentinel and the alert.")
@click.argument("words", nargs=-1, metavar="[REASON]")
def trip(target: Target, as_json: bool, reason: str | None, words: tuple[str, ...]) -> None:
    """Kill the agent now, and lock it."""
    reply = target.send(protocol.Trip(reason or " ".join(words) or "tripped by hand"))
    if as_json:
        return echo_json(reply)
    if trouble := reply.get("fleet_trouble"):
        click.echo(f"Only this host is locked for now, because {trouble}.", err=True)
    state = "It was locked already" if reply["was_locked"] else "Killed and locked" if reply["running"] else "Locked"
    return click.echo(f"{state}. To let it start again: {target.folder().command('resume')}")


@click.command()
@targeted
@json_option
@click.option("--reset", is_flag=True, help="Also empty every limit's window, granting a fresh budget.")
def resume(target: Target, as_json: bool, reset: bool) -> None:
    """Lift the lock, so that the agent may start again.

    The counters stand unless you pass --reset. Deleting the sentinel by hand does the same.
    """
    reply = target.send(protocol.Resume(reset))
    if as_json:
        return echo_json(reply)
    budget = "Every limit has a fresh budget." if reset else "The counters stand; --reset grants a fresh budget."
    if not reply["was_locked"]:
        return click.echo(f"It was not locked. {budget}")
    return click.echo(f"Resumed: {'the agent is starting' if reply['running'] else 'the agent may start'}. {budget}")
