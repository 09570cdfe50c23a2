import gc

import click

from killcord.cli.looking import chosen_agent
from killcord.cli.options import Target, echo_json, json_option, targeted
from killcord.config.load import load
from killcord.errors import KillcordError
from killcord.text import plain
from killcord.units import dollars, moment, quantity

_VERBS = {"trip": "TRIP", "stop": "stop", "deny": "refuse", "wait": "hold", "warn": "warn"}


@click.command()
@targeted
@json_option
@click.option("--against", type=click.Path(), metavar="FILE", help="The config to try. Default: the agent's file.")
@click.argument("journal", required=False, type=click.Path())
def replay(target: Target, as_json: bool, against: str | None, journal: str | None) -> None:
    """Show what a config would have done to past runs.

    JOURNAL is a state folder, its journal folder or a file of its records; the default is this agent's.
    Nothing is changed.
    """
    from killcord.tuning.journal import PastJournal
    from killcord.tuning.replayer import Replayer

    config = load(against) if against else target.written_config()
    past, replayer = PastJournal(journal or chosen_agent(target)[0].path), Replayer(config)
    gc.disable()  # Records hold no cycles, and collecting would rescan each batch many times.
    for batch in past.batches("Replaying"):
        replayer.feed(batch)
    result = replayer.result
    if not result.records:
        raise KillcordError(f"{journal or past.path} holds no journal records. Give the agent's state folder.")
    if past.damage:
        click.echo(f"killcord: warning: {past.damage}. It was skipped.", err=True)
    if as_json:
        return echo_json(result)
    when = f" from {moment(result.first_at)} to {moment(result.last_at)}" if result.first_at and result.last_at else ""
    click.echo(f"Replayed {result.records:,} records{when} against {plain(config.file or 'the default settings')}.\n")
    for firing in result.fired:
        again = f" ({firing.times:,} times, the last at {moment(firing.last_at)})" * (firing.times > 1)
        where = f" in run {firing.run}" * bool(firing.run)
        click.echo(plain(f"{moment(firing.at)}  {_VERBS[firing.effect]:6}  {firing.rule}{where}"))
        click.echo(plain(f"    {firing.reason}{again}"))
    saved, recorded = result.saved, result.recorded
    shares = [
        f"{getattr(saved, count):,} of {quantity(count, getattr(recorded, count))}"
        for count in ("actions", "turns", "tokens")
        if getattr(recorded, count)
    ] + [f"{dollars(saved.usd)} of {dollars(recorded.usd)}"] * bool(recorded.usd)
    click.echo(f"\nIt would have saved {', '.join(shares) or 'nothing'}." if result.fired else "Nothing would fire.")
    if result.held:
        click.echo(f"It would have held {quantity('requests', result.held)}, which is not counted as saved.")
    if result.newly_allowed:
        click.echo(f"It would have allowed {quantity('requests', result.newly_allowed)} refused at the time.")
    if any(firing.effect == "trip" for firing in result.fired):
        click.echo("After each trip, a person is taken to have resumed the agent by its next recorded start.")
    return None
