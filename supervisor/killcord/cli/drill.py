from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from killcord.cli.options import Target, echo_json, json_option, targeted
from killcord.config.load import DEFAULT_FILE
from killcord.errors import KillcordError
from killcord.text import plain

if TYPE_CHECKING:
    from killcord.tuning.rehearsal import Outcome

_MOST_AT_ONCE = 8


@click.command()
@targeted
@json_option
@click.option("--only", metavar="TEXT", help="Drill only the bounds whose names hold this text.")
@click.option("--line", "lines", multiple=True, metavar="TEXT", help="A real line that one of your patterns matches.")
def drill(target: Target, as_json: bool, only: str | None, lines: tuple[str, ...]) -> None:
    """See each of your bounds fire, on a misbehaving child in a scratch folder.

    Your agent, its state and its alerts are never touched. Exits 1 if a bound does not stop the child.
    """
    import tempfile
    from concurrent.futures import ThreadPoolExecutor

    from killcord.tuning.drills import drills_for
    from killcord.tuning.rehearsal import Rehearsal

    has_file = target.file or (os.path.exists(DEFAULT_FILE) and not target.is_given)
    config = target.written_config() if has_file else target.config()
    drills = [each for each in drills_for(config, lines) if (only or "").lower() in each.bound.lower()]
    if not drills:
        raise KillcordError(f"no bound has {only!r} in its name. Leave out --only to see them all.")
    left_out = {"alerts": config.telegram or config.alerts.urls_file, "the fleet": config.fleet, "`user`": config.user}
    not_drilled = ["whether your agent reports its steps", *(name for name, is_set in left_out.items() if is_set)]
    outcomes = []
    with tempfile.TemporaryDirectory(prefix="killcord-drill-") as scratch:
        staged = [Rehearsal(each, config.isolation, Path(scratch, str(n))) for n, each in enumerate(drills)]
        with ThreadPoolExecutor(min(_MOST_AT_ONCE, (os.cpu_count() or 1) + 1)) as pool:
            for outcome in pool.map(Rehearsal.run, staged):
                outcomes.append(outcome)
                if not as_json:
                    _show(outcome)
    passed = sum(outcome.passed for outcome in outcomes)
    if as_json:
        echo_json({"passed": passed == len(outcomes), "drills": outcomes, "not_drilled": not_drilled})
    else:
        click.echo(f"\n{passed} of {len(outcomes)} drills passed. Not drilled: {'; '.join(not_drilled)}.")
    sys.exit(0 if passed == len(outcomes) else 1)


def _show(outcome: Outcome) -> None:
    mark = click.style("ok    ", fg="green") if outcome.passed else click.style("FAILED", fg="red", bold=True)
    click.echo(f"{mark}  {plain(outcome.bound)}: the child {plain(outcome.child)}")
    details = [f"fired: {outcome.fired}"] if outcome.fired else []
    details.append(outcome.problem or ", ".join(list(outcome.checks)[1:]))
    details += [f"for the drill, {change}" for change in outcome.changed]
    click.echo("".join(f"        {plain(line)}\n" for line in details), nl=False)
