import gc
import os
import time

import click

from killcord.cli.looking import check_lane, chosen_agent, past_time, period, yield_to_supervisors
from killcord.cli.options import Target, echo_json, json_option, targeted
from killcord.store import sentinel


@click.command()
@targeted
@json_option
@click.option("--html", "file_out", type=click.Path(dir_okay=False, allow_dash=True), metavar="FILE",
              is_flag=False, flag_value="killcord-report.html", help="Write one self-contained page.")  # fmt: skip
@click.option("--run", metavar="ID", help="Show one run, step by step, with tokens, cost and duration.")
@click.option("--lane", help="Only this lane.")
@click.option("--since", callback=past_time, metavar="TIME", help="7d, 03:10 or 2027-01-02. Default: the beginning.")
@click.option("--until", callback=past_time, metavar="TIME", help="Written as for --since.")
def report(
    target: Target,
    as_json: bool,
    file_out: str | None,
    run: str | None,
    lane: str | None,
    since: float | None,
    until: float | None,
) -> None:
    """Show how much the agent did, how fast, at what cost, and what stopped it."""
    from killcord.insight import report_text
    from killcord.insight.log import Filter
    from killcord.insight.report import Tally
    from killcord.insight.status import read_status
    from killcord.insight.status_text import lock_words
    from killcord.insight.steps import read_run
    from killcord.insight.terminal import items

    if run and (lane or since or until):
        raise click.UsageError("--run shows the whole of one run. Leave out --lane, --since and --until.")
    folder, config = chosen_agent(target)
    check_lane(config, lane)
    if run:
        view = read_run(folder.journal, run)
        if file_out:
            _write_page(file_out, "run", name=config.name, view=view)
    else:
        gc.disable()  # The tally makes no cycles, and looking for them would take a tenth of the time.
        if folder.supervisor():
            yield_to_supervisors()
        start, end = period(since, until)
        tally = Tally(folder.journal, config, Filter(lane=lane, since=start, until=end))
        tally.read()
        summary = tally.summary(time.time() if since or folder.supervisor() else None)
        if file_out:
            _write_page(file_out, "report", summary=summary, status=read_status(folder, config))
    if as_json:
        echo_json(view if run else summary)
    elif not file_out:
        click.echo("\n".join(report_text.run_lines(view) if run else report_text.summary_lines(summary)))
        if not run and sentinel.find(folder.path):
            why, *_, resume = items(lock_words(read_status(folder, config)), "red")
            click.echo(f"\n{why}\n{resume}")


def _write_page(path: str, template: str, **values: object) -> None:
    from killcord.insight.html import page

    content = page(template, live=False, **values).encode()
    if path == "-":
        return click.echo(content)
    # It holds the agent's arguments and results, so it is as private as the journal.
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
    return click.echo(f"Wrote {path}", err=True)
