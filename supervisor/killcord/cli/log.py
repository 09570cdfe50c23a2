import sys
from collections.abc import Sequence

import click

from killcord import protocol
from killcord.cli.looking import check_lane, chosen_agent, past_time, period
from killcord.cli.options import Target, targeted
from killcord.engine.records import Record
from killcord.insight import log as journal_log

_ON_A_TERMINAL = 50
_BEFORE_FOLLOWING = 10


@click.command()
@targeted
@click.option("--json", "as_json", is_flag=True, help="Print the records as JSON, one a line.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing new records until Ctrl-C.")
@click.option("-n", "--lines", type=click.IntRange(0), metavar="N", help="Only the last N records that match.")
@click.option("--run", metavar="ID", help="Only this run.")
@click.option("--kind", "kinds", multiple=True, metavar="GLOB", help="Only this kind of action, or this model.")
@click.option("--verdict", "verdicts", multiple=True, type=click.Choice(journal_log.VERDICTS), help="Only these.")
@click.option("--lane", help="Only this lane.")
@click.option("--since", callback=past_time, metavar="TIME", help='2h, 03:10, yesterday or "2027-01-02 03:10".')
@click.option("--until", callback=past_time, metavar="TIME", help="Written as for --since.")
def log(
    target: Target,
    as_json: bool,
    follow: bool,
    lines: int | None,
    run: str | None,
    kinds: tuple[str, ...],
    verdicts: tuple[str, ...],
    lane: str | None,
    since: float | None,
    until: float | None,
) -> None:
    """Print the journal: what the agent did, what was refused, and why.

    A terminal gets the last 50 records, unless you give -n, --since or --run. A pipe gets them all.
    """
    folder, config = chosen_agent(target)
    check_lane(config, lane)
    chosen = journal_log.Filter(run, lane, kinds, verdicts, *period(since, until))
    if lines is None and not since and not run:
        lines = _BEFORE_FOLLOWING if follow else _ON_A_TERMINAL if sys.stdout.isatty() else None

    def show(records: Sequence[Record]) -> int:
        if records and as_json:
            click.echo(b"\n".join(map(protocol.encode, records)))
        elif text := journal_log.lines(records):
            click.echo("\n".join(text))
        return len(records)

    if lines is None:
        cursor = journal_log.cursor_since(folder.journal, chosen.since)
        shown = sum(show(chosen.pick(batch)) for batch in cursor.batches())
    else:
        last, cursor = journal_log.last_records(folder.journal, chosen, lines)
        shown = show(last)
    if cursor.damage:
        click.echo(f"killcord: {cursor.damage}; it is left out.", err=True)
    if follow:
        for batch in journal_log.follow(cursor):
            show(chosen.pick(batch))
    elif not shown:
        click.echo("No record matches." if cursor.segment else f"{config.name} has not run yet.", err=True)
