"""Ceilings from what ordinary runs have needed."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import date, timedelta
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal

from msgspec import Struct
from msgspec.structs import replace

from killcord.config.schema import BUILT_IN_LIMITS, COUNTED_CEILINGS, Ceilings, Config, Loops, matches
from killcord.engine.records import Done, End, Notice, Record, Step
from killcord.tuning.replayer import Replayer

MIN_RUNS = 10
TIMES = ("time", "call_time")
MEASURES = (*COUNTED_CEILINGS, *TIMES)
_SHORTEST_TIME_S = 1  # Below this, a busy machine alone can triple a run's time.
_OUTLIER_TIMES_MEDIAN = 10

Number = int | Decimal


class Sample(Struct, gc=False):
    run: str
    at: float
    used: tuple[Number, ...]  # In the order of MEASURES.
    all_answered: bool


class Samples(Struct):
    ordinary: list[Sample] = []
    left_out: dict[str, int] = {}  # By why.


class Proposal(Struct):
    median: Number
    highest: Number
    highest_run: str
    current: Number | None
    proposed: Number | None
    note: str = ""


class Week(Struct):
    starting: date
    runs: int
    median: dict[str, Number]
    highest: dict[str, Number]


def gather(
    batches: Iterable[list[Record]], ceilings: Ceilings, since: float, excluded: Collection[str], looped: set[str]
) -> dict[str, Samples]:
    """The runs that ended, by unit. Those that drew a loop warning are added to `looped`."""
    found = {"process": Samples(), "declared": Samples()}
    slowest: dict[str, float] = defaultdict(float)  # By run, and by lane for the start of the agent.
    timed_apart = tuple(ceilings.call_time_by_kind)
    for batch in batches:
        for record in batch:
            if type(record) is Done:
                if record.seconds > slowest[record.run] and not (timed_apart and matches(timed_apart, record.kind)):
                    slowest[record.run] = record.seconds
                    slowest[f"/{record.lane}"] = max(slowest[f"/{record.lane}"], record.seconds)
            elif isinstance(record, Step):
                continue
            elif isinstance(record, Notice) and record.rule.startswith("loop"):
                looped.add(record.run)
            elif isinstance(record, End) and (report := record.report):
                call_time = max(slowest.pop(record.run, 0), slowest.pop(f"/{record.lane}", 0) if record.process else 0)
                if record.at < since:
                    continue
                samples = found["process" if record.process else "declared"]
                why = "excluded" if record.run in excluded else "looped" if record.run in looped else report.outcome
                if why != "finished":
                    samples.left_out[why] = samples.left_out.get(why, 0) + 1
                    continue
                times = (Decimal(f"{seconds:.3f}") for seconds in (report.seconds, call_time))
                used = (*(getattr(report, count) for count in COUNTED_CEILINGS), *times)
                samples.ordinary.append(Sample(record.run, record.at, used, not report.unfinished_count))
    return found


def looping_runs(batches: Iterable[list[Record]], loops: Loops) -> set[str]:
    """The runs that the loop rule would have stopped. Its warning is given once an hour, so that names only a few."""
    boundless = tuple(replace(limit, max=Decimal(10**15)) for limit in BUILT_IN_LIMITS)
    replayer = Replayer(Config(limit=boundless, loops=replace(loops, on_breach="stop")))
    for batch in batches:
        replayer.feed(batch)
    return replayer.stopped


def propose(runs: list[Sample], ceilings: Ceilings, factor: Decimal) -> dict[str, Proposal]:
    """A measure that no run reported gets no proposal."""
    proposals = {}
    for at, measure in enumerate(MEASURES):
        top = max(runs, key=lambda run: run.used[at])
        if not (highest := top.used[at]):
            continue
        current = getattr(ceilings, measure)
        current = Decimal(f"{current:.15g}") if isinstance(current, float) else current
        median = statistics.median_low(run.used[at] for run in runs)
        proposal = proposals[measure] = Proposal(median, highest, top.run, current, _round(highest, factor))
        if measure in TIMES and highest < _SHORTEST_TIME_S:
            proposal.proposed, proposal.note = None, "too short to set a ceiling from"
        elif measure == "call_time" and not all(run.all_answered for run in runs):
            proposal.proposed, proposal.note = None, "some calls report no `done`, and would look hung"
        elif highest > _OUTLIER_TIMES_MEDIAN * median > 0:
            proposal.note = f"far above the rest. If {top.run} was not ordinary, add --exclude {top.run}"
    return proposals


def _round(highest: Number, factor: Decimal) -> Number:
    """Two figures, rounded so as to stay between two and three times the highest."""
    exact = highest * factor
    figures = exact.adjusted() - 1
    unit = Decimal(1).scaleb(max(figures, 0) if isinstance(highest, int) else figures)
    rounded = exact.quantize(unit, ROUND_FLOOR)
    rounded = rounded if rounded >= 2 * highest else exact.quantize(unit, ROUND_CEILING)
    return int(rounded) if isinstance(highest, int) else Decimal(f"{rounded.normalize():f}")


def drift(runs: list[Sample], measures: Collection[str]) -> list[Week]:
    weeks: dict[date, list[Sample]] = defaultdict(list)
    for run in runs:
        day = date.fromtimestamp(run.at)
        weeks[day - timedelta(day.weekday())].append(run)
    found = []
    for starting, members in sorted(weeks.items()):
        used = {name: [run.used[MEASURES.index(name)] for run in members] for name in measures}
        medians = {name: statistics.median_low(values) for name, values in used.items()}
        found.append(Week(starting, len(members), medians, {name: max(values) for name, values in used.items()}))
    return found


def as_setting(measure: str, value: Number) -> int | float | str:
    """As it is written under [run]."""
    if measure in TIMES:
        return next((f"{value // s}{unit}" for unit, s in (("h", 3600), ("m", 60)) if not value % s), f"{value}s")
    return float(value) if measure == "usd" else int(value)
