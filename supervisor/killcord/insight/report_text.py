"""`killcord report` in a terminal, and the wording that the pages share with it."""

import math
from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from itertools import pairwise

import click

from killcord.insight.report import Day, Event, Gaps, Runs, Summary, Totals, TripView
from killcord.insight.steps import RunView, StepView
from killcord.insight.terminal import amount, bar, clock, items, money, percent, sections, table
from killcord.insight.usage import LimitUse
from killcord.insight.waste import ToolWaste, Waste
from killcord.messages import report_lines
from killcord.text import plain
from killcord.units import moment, quantity, span

DAYS_MAPPED = 35

_SHADES = "·▁▃▅▇█"
_SPARK = "·▁▂▃▄▅▆▇█"
_SPARK_CELLS = 40
_TRIPS_IN_A_TERMINAL = 5
_MODELS_IN_A_TERMINAL = 20
_CELL_CHARS = 60


def summary_lines(summary: Summary) -> list[str]:
    title = click.style(plain(summary.name), bold=True) + (f", lane {summary.lane}" if summary.lane else "")
    if summary.since is None:
        return [f"{title}: there is nothing to report yet. It fills in once the agent has run."]
    lines = [f"{title}: {moment(summary.since)} to {moment(summary.until)}", *items([totals_words(summary.totals)])]
    lines += items([f"{summary.damage}; it is left out."] if summary.damage else [], "yellow")
    shown = summary.trips[:_TRIPS_IN_A_TERMINAL][::-1]  # The newest ends up next to the prompt.
    trips = "Trips" + (f" (the last {len(shown)} of {summary.totals.trips:,})" * (len(shown) < summary.totals.trips))
    lanes = [[name, totals_words(totals)] for name, totals in summary.lanes.items()]
    return lines + sections(
        {
            "Lanes": table(lanes),
            "Use against each limit": table([_use(use) for use in summary.limits if use.peak or not use.built_in]),
            f"Steps by hour ({summary.timezone})": _activity(summary.activity[-DAYS_MAPPED:]),
            "Gaps between actions": _gaps(summary.gaps),
            "Runs": _runs(summary.runs),
            "Spend by model": _models(summary),
            "Wasted attempts": _waste(summary.waste),
            "Refusals by rule": table([[f"{n:,}", plain(rule)] for rule, n in summary.refusals.items()], right=(0,)),
            "Latest warnings": _events(summary.warnings),
            "Latest stopped runs": _events(summary.stops),
            trips: [line for trip in shown for line in _trip(trip)][1:],
        }
    )


def run_lines(view: RunView) -> list[str]:
    head = report_lines(view.report) if view.report else [f"run {view.run} has not ended"]
    head += [f"began {moment(view.began_at)}" + (f" in lane {view.lane}" if view.lane else "")]
    head += [f"cut off by {view.report.rule}: {view.report.reason}"] if view.report and view.report.rule else []
    head += [omitted_words(view)] if view.omitted else []
    return [*map(plain, head), *sections({"Steps": _steps(view.steps)})]


def omitted_words(view: RunView) -> str:
    return f"{view.omitted:,} earlier steps are not listed. `killcord log` has them all."


def totals_words(totals: Totals) -> str:
    counts = ("turns", "tokens", "runs", "stopped_runs", "trips")
    words = [quantity("actions", totals.actions), f"{totals.refused:,} refused"]
    words += [quantity(count, getattr(totals, count)) for count in counts if getattr(totals, count)]
    return ", ".join(words + ([money(totals.usd)] if totals.usd else []))


def waste_words(waste: Waste) -> str:
    share = percent(waste.wasted / waste.attempts)
    words = f"{waste.wasted:,} of {waste.attempts:,} attempts ({share}) failed, came back empty or were refused."
    if worst := [target for target in waste.targets[:5] if target.share >= 0.1]:
        targets = "One target" if len(worst) == 1 else f"{len(worst)} targets"
        of_waste, of_all = sum(it.share for it in worst), sum(it.share_of_attempts for it in worst)
        words += f" {targets} took {percent(of_waste)} of those, or {percent(of_all)} of all attempts."
    return words


def empty_words(tool: ToolWaste) -> str:
    return f"{tool.kind} answered with nothing in {tool.empty:,} of {tool.attempts - tool.refused:,} calls."


def outcomes_words(runs: Runs) -> str:
    outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in runs.outcomes.items())
    return f"{'Declared runs' if runs.unit == 'declared' else 'Starts of the agent'}: {outcomes}."


def gap_labels(gaps: Gaps) -> list[str]:
    edges = [span(edge) for edge in gaps.edges]
    return [f"under {edges[0]}", *(f"{low} to {high}" for low, high in pairwise(edges)), f"over {edges[-1]}"]


def spread_rows(runs: Runs) -> list[list[str]]:
    forms = {"steps": "{:,.0f}".format, "usd": lambda usd: money(Decimal(str(usd))), "seconds": span}
    titles = {"steps": "steps", "usd": "cost", "seconds": "time"}
    spreads = ((name, getattr(runs, name)) for name in forms)
    return [
        [titles[name], *map(forms[name], (it.p50, it.p90, it.p99, it.max))] for name, it in spreads if it and it.max
    ]


def step_verdict(step: StepView) -> str:
    return step.verdict if step.verdict != "allow" else step.outcome or "allow"


def shade(steps: int, most: int) -> int:
    """From 0 to 5, by square root, so that one bad night does not wash out every other hour."""
    return math.ceil((len(_SHADES) - 1) * math.sqrt(steps / most)) if steps else 0


def _cell(text: str) -> str:
    text = plain(text)
    return text if len(text) <= _CELL_CHARS else text[: _CELL_CHARS - 1] + "…"


def _use(use: LimitUse) -> list[str]:
    size = math.ceil(len(use.points) / _SPARK_CELLS) or 1
    peaks = [max(used for _, used in use.points[start : start + size]) for start in range(0, len(use.points), size)]
    spark = "".join(_SPARK[math.ceil(8 * peak / (max(use.max, use.peak) or 1))] for peak in peaks)
    share = f" ({percent(float(use.peak / use.max))})" if use.max else ""
    return [click.style(spark, fg="cyan"), f"peak {amount(use.count, use.peak)}{share}", f"of {plain(use.limit)}"]


def _activity(days: Sequence[Day]) -> list[str]:
    if not days:
        return []
    most = max(max(day.steps) for day in days)

    def hour(steps: int, quiet: bool) -> str:
        mark = _SHADES[shade(steps, most)]
        if quiet:
            return click.style(mark + "!", fg="red") if steps else click.style("z ", dim=True)
        return click.style(mark * 2, fg="cyan") if steps else click.style(mark + " ", dim=True)

    rows = [
        [f"{date.fromisoformat(day.date):%a %d %b}", "".join(map(hour, day.steps, day.quiet)), f"{sum(day.steps):,}"]
        for day in days
    ]
    hours = "".join(f"{start:02}    " for start in range(0, 24, 3))
    legend = f"  █ is {most:,} steps" + "; z is quiet, and ! a step in such an hour" * any(any(d.quiet) for d in days)
    return [*table(rows, header=("", hours, "steps"), right=(2,)), click.style(legend, dim=True)]


def _gaps(gaps: Gaps) -> list[str]:
    if not (spread := gaps.seconds):
        return []
    labelled = zip(gap_labels(gaps), gaps.counts, strict=True)
    rows = [[label, bar(count / max(gaps.counts), "cyan"), f"{count:,}"] for label, count in labelled if count]
    return [f"  p50 {span(spread.p50)}, p99 {span(spread.p99)}, longest {span(spread.max)}", *table(rows, right=(2,))]


def _runs(runs: Runs) -> list[str]:
    if not runs.count:
        return []
    longest = ", ".join(f"{run.run} ({quantity('steps', run.steps)})" for run in runs.longest)
    spreads = table(spread_rows(runs), header=("per run", "p50", "p90", "p99", "most"), right=range(1, 5))
    return [f"  {outcomes_words(runs)}", *spreads, f"  Longest: {longest}. See one with --run ID."]


def _models(summary: Summary) -> list[str]:
    rows = [
        [
            _cell(it.model),
            f"{it.calls:,}",
            f"{it.tokens:,}",
            money(it.usd),
            f"{it.unpriced:,} with no price" * bool(it.unpriced),
        ]
        for it in summary.models[:_MODELS_IN_A_TERMINAL]
    ]
    return table(rows, header=("model", "calls", "tokens", "cost", ""), right=(1, 2, 3)) if rows else []


def _waste(waste: Waste) -> list[str]:
    if not waste.wasted:
        return []
    tools = [
        [percent(it.share), _cell(it.kind), *(f"{n:,}" for n in (it.attempts, it.failed, it.empty, it.refused))]
        for it in waste.tools
    ]
    targets = [[percent(it.share), _cell(it.kind), _cell(it.target), f"{it.wasted:,}"] for it in waste.targets]
    lines = [f"  {waste_words(waste)}", ""]
    lines += table(tools, header=("share", "tool", "attempts", "failed", "empty", "refused"), right=(0, 2, 3, 4, 5))
    lines += ["", *table(targets, header=("share", "tool", "target", "wasted"), right=(0, 3))] if targets else []
    return lines + (
        ["", *items([*map(empty_words, waste.often_empty), waste.advice], "yellow")] if waste.advice else []
    )


def _events(events: Sequence[Event]) -> list[str]:
    return table([[moment(event.at), plain(f"{event.run}  {event.text}".lstrip())] for event in events[::-1]])


def _trip(trip: TripView) -> list[str]:
    head = f"{moment(trip.at)} {trip.rule.partition(':')[0]}: {trip.reason}"
    return [
        "",
        *items([head], "red"),
        *items(report_lines(trip.report)[:1] if trip.report else []),
        *_steps(trip.steps),
    ]


def _steps(steps: Sequence[StepView]) -> list[str]:
    rows = [
        [
            clock(step.at),
            _cell(step.kind or "model call"),
            plain(step_verdict(step)),
            "" if step.seconds is None else span(step.seconds),
            f"{step.tokens:,}" if step.tokens else "",
            "" if step.usd is None else money(step.usd),
            " -> ".join(map(_cell, filter(None, (step.preview, step.result)))),
        ]
        for step in steps
    ]
    return table(rows, header=("at", "step", "outcome", "took", "tokens", "cost", ""), right=(3, 4, 5)) if rows else []
