from __future__ import annotations

import os
import time
from datetime import date
from decimal import Decimal
from typing import TYPE_CHECKING

import click

from killcord.cli.looking import chosen_agent, past_time
from killcord.cli.options import Target, echo_json, json_option, targeted
from killcord.config import load
from killcord.config.describe import ceiling_words
from killcord.errors import KillcordError
from killcord.insight.terminal import table
from killcord.units import dollars, span

if TYPE_CHECKING:
    from killcord.tuning.calibration import Number, Proposal, Week
    from killcord.tuning.reviews import Review

_SHOWN = 12


@click.command()
@targeted
@json_option
@click.option("--write", is_flag=True, help="Put the ceilings in the config, and record the old and new numbers.")
@click.option("--factor", type=click.FloatRange(2, 3), default=3.0, help="Times the highest value. Default: 3.")
@click.option(
    "--since", callback=past_time, metavar="TIME", help="Use only runs since then, such as 30d or 2027-01-02."
)
@click.option("--exclude", multiple=True, metavar="RUN", help="Leave out a run that was not ordinary.")
def calibrate(
    target: Target, as_json: bool, write: bool, factor: float, since: float | None, exclude: tuple[str, ...]
) -> None:
    """Propose run ceilings from ten or more ordinary runs.

    Gather them with `killcord run --observe-only`. Runs that failed or were cut off are left out.
    """
    from killcord.tuning import calibration, reviews
    from killcord.tuning.journal import PastJournal

    config, folder, now, oldest = target.written_config(), chosen_agent(target)[0], time.time(), since or 0.0
    looped: set[str] = set()
    found = calibration.gather(PastJournal(folder.path).batches("Reading"), config.run, oldest, exclude, looped)
    if looped:
        looped |= calibration.looping_runs(PastJournal(folder.path).batches("Finding loops"), config.loops)
        found = calibration.gather(PastJournal(folder.path).batches("Reading"), config.run, oldest, exclude, looped)
    unit = config.run.unit
    if not ceiling_words(config.run) and len(found["declared"].ordinary) > len(found[unit].ordinary):
        unit = "declared"  # No ceiling depends on the unit yet, and the agent declares its runs.
    runs, left_out = found[unit].ordinary, found[unit].left_out
    noun = "declared runs" if unit == "declared" else "runs"
    omitted = ", ".join(f"{count:,} {why}" for why, count in left_out.items())
    omitted = omitted and f" (left out: {omitted})"
    if len(runs) < calibration.MIN_RUNS:
        raise KillcordError(
            f"calibrating needs at least {calibration.MIN_RUNS} ordinary {noun}, and the journal has {len(runs)}"
            f"{omitted}. Gather more with `killcord run --observe-only`."
        )
    proposals = calibration.propose(runs, config.run, Decimal(str(factor)))
    new = {name: calibration.as_setting(name, it.proposed) for name, it in proposals.items() if it.proposed}
    if not new:
        raise KillcordError(
            "these runs reported no steps and were very short, so there is nothing to set a ceiling on."
        )
    if unit != config.run.unit:
        new["unit"] = unit
    path = config.file or os.path.abspath(load.DEFAULT_FILE)
    if write:
        from killcord.tuning.rewrite import set_ceilings

        written = load.parse(load.read_bytes(path), path).get("run", {}) if config.file else {}
        set_ceilings(path, new)
        reviews.record(folder, reviews.Review(now, len(runs), {name: written.get(name) for name in new}, dict(new)))
    weeks, history = calibration.drift(runs, proposals), reviews.history(folder)
    if as_json:
        facts = {"unit": unit, "runs": len(runs), "left_out": left_out, "proposed": new, "measures": proposals}
        return echo_json(facts | {"drift": weeks, "history": history, "written": path if write else None})
    click.echo(f"From {len(runs):,} ordinary {noun}{omitted}:")
    _show(proposals, weeks, history)
    if not write:
        return click.echo("\nAdd --write to put the proposed ceilings under [run].")
    click.echo(f"\nWrote them to {path}. See each one fire with `killcord drill`.")
    if config.observe_only:
        click.echo("They only warn until you remove `observe_only` from that file.")
    if folder.supervisor():
        click.echo(f"The agent is running. To put them in force: {folder.command('reload')}")
    return None


def _show(proposals: dict[str, Proposal], weeks: list[Week], history: list[Review]) -> None:
    rows = [
        [name, *(_amount(name, value) for value in (it.median, it.highest, it.current, it.proposed)), it.note]
        for name, it in proposals.items()
    ]
    click.echo("\n".join(table(rows, header=["ceiling", "median", "highest", "now", "proposed", ""])))
    rows = [
        [str(week.starting), f"{week.runs:,}"]
        + [f"{_amount(name, week.median[name])} / {_amount(name, week.highest[name])}" for name in proposals]
        for week in weeks[-_SHOWN:]
    ]
    click.echo("\nDrift (median / highest):")
    click.echo("\n".join(table(rows, header=["week of", "runs", *proposals])))
    if history:
        click.echo("\nCalibrations:")
    for review in history[-_SHOWN:]:
        changes = (f"{name} {review.old.get(name) or 'none'} -> {value}" for name, value in review.new.items())
        click.echo(f"  {date.fromtimestamp(review.at)}  {', '.join(changes)}")


def _amount(measure: str, value: Number | None) -> str:
    if value is None:
        return "-"
    if measure == "usd":
        return dollars(Decimal(value))
    return span(float(value)) if measure.endswith("time") else f"{value:,}"
