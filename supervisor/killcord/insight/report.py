"""How many times, how fast, for how long, and what stopped it. One pass over the journal, in bounded memory."""

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from itertools import islice
from operator import add, sub

from msgspec import Struct
from msgspec.structs import astuple

from killcord.config.schema import Config
from killcord.config.values import DAY_S
from killcord.engine import records
from killcord.engine.records import Act, Done, End, Record, Refused, Report, Step, Turn
from killcord.engine.rules.quiet_hours import Schedule
from killcord.insight.distribution import Distribution, Spread
from killcord.insight.log import Filter, cursor_since
from killcord.insight.steps import StepView, join_steps
from killcord.insight.usage import ByType, LimitUse, Usage
from killcord.insight.waste import Waste, WasteTally

GAP_EDGES_S = (0.1, 1.0, 3.0, 10.0, 30.0, 60.0, 180.0, 600.0, 1800.0, 3600.0, 10800.0)

_SLOT_S = 900  # Every time zone's hours begin on one.
_MOST_DAYS = 366
_MOST_MODELS = 1000
_LISTED = 10
_TRIPS_LISTED = 50
_STEPS_BEFORE_A_TRIP = 12
_RECORDS_BEFORE_A_TRIP = 5000
_COUNTED: dict[str, type[Record]] = {
    "actions": Act,
    "turns": Turn,
    "refused": Refused,
    "stopped_runs": records.Stopped,
    "trips": records.Trip,
}


class Totals(Struct):
    actions: int = 0
    turns: int = 0
    refused: int = 0
    tokens: int = 0
    usd: Decimal = Decimal(0)
    runs: int = 0  # Those that ended.
    stopped_runs: int = 0
    trips: int = 0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*map(add, astuple(self), astuple(other)))


class Day(Struct):
    date: str
    steps: list[int]  # For each hour of the local day.
    quiet: list[bool]  # Whether any of that hour is quiet.


class Gaps(Struct):
    seconds: Spread | None
    edges: Sequence[float]
    counts: list[int]


class RunSummary(Struct, order=True):
    steps: int
    ended_at: float
    run: str
    name: str
    outcome: str
    usd: Decimal
    seconds: float


class Runs(Struct):
    """Declared runs if any ended, or else starts of the agent."""

    unit: str
    count: int
    outcomes: dict[str, int]
    steps: Spread | None
    usd: Spread | None
    seconds: Spread | None
    longest: list[RunSummary]
    points: list[tuple[float, float, int]]  # A period's start, and the mean and most steps of the runs that ended then.


class ModelSpend(Struct):
    model: str  # For spend that a tool reported, "tool: KIND".
    calls: int = 0
    tokens: int = 0
    usd: Decimal = Decimal(0)
    unpriced: int = 0  # Calls that reported tokens and no cost.


class TripView(Struct):
    at: float
    rule: str
    reason: str
    run: str
    lane: str
    report: Report | None
    steps: list[StepView]


class Event(Struct):
    at: float
    rule: str
    text: str
    run: str


class Summary(Struct, kw_only=True):
    """`killcord report --json`."""

    name: str
    lane: str | None
    since: float | None  # None if there are no records.
    until: float
    timezone: str
    totals: Totals
    lanes: dict[str, Totals]
    limits: list[LimitUse]
    activity: list[Day]
    gaps: Gaps
    runs: Runs
    models: list[ModelSpend]
    waste: Waste
    refusals: dict[str, int]  # By rule, most first.
    trips: list[TripView]  # These three lists hold the latest, newest first.
    stops: list[Event]
    warnings: list[Event]
    damage: str


class _RunTally:
    def __init__(self, unit: str) -> None:
        self.unit = unit
        self.outcomes: Counter[str] = Counter()
        self.steps, self.usd, self.seconds = Distribution(), Distribution(), Distribution()
        self.longest: list[RunSummary] = []
        self.slots: defaultdict[float, list[int]] = defaultdict(lambda: [0, 0, 0])  # Runs, their steps, the most.

    def add(self, ended: Sequence[tuple[float, Report]]) -> None:
        runs = [
            RunSummary(it.actions + it.turns, at, it.run, it.name, it.outcome, it.usd, it.seconds) for at, it in ended
        ]
        self.outcomes.update([run.outcome for run in runs])
        self.steps.add([run.steps for run in runs])
        self.usd.add([float(run.usd) for run in runs])
        self.seconds.add([run.seconds for run in runs])
        self.longest = heapq.nlargest(_LISTED // 2, self.longest + runs)
        for run in runs:
            slot = self.slots[run.ended_at // _SLOT_S]
            slot[:] = slot[0] + 1, slot[1] + run.steps, max(slot[2], run.steps)

    def result(self) -> Runs:
        merged = 1 + int(max(self.slots, default=0) - min(self.slots, default=0)) // 200
        periods: defaultdict[float, list[list[int]]] = defaultdict(list)
        for slot in sorted(self.slots):
            periods[slot // merged * merged * _SLOT_S].append(self.slots[slot])
        points = []
        for start, slots in periods.items():
            runs, steps, most = zip(*slots, strict=True)
            points.append((start, round(sum(steps) / sum(runs), 1), max(most)))
        spreads = self.steps.spread(), self.usd.spread(), self.seconds.spread()
        return Runs(self.unit, self.outcomes.total(), dict(self.outcomes.most_common()), *spreads, self.longest, points)


class Tally:
    """Each `read` takes in only what is new, so a live page costs little however long the journal is."""

    def __init__(self, journal: str, config: Config, chosen: Filter) -> None:
        self.config, self.chosen = config, chosen
        self._cursor = cursor_since(journal, chosen.since - max(limit.per for limit in config.limits))
        self._usage = Usage(config, chosen.since)
        self._waste = WasteTally()
        self._gaps = Distribution()
        self._runs = {False: _RunTally("declared"), True: _RunTally("process")}
        self._lanes: defaultdict[str, Totals] = defaultdict(Totals)
        self._refusals: Counter[str] = Counter()
        self._ended: Counter[tuple[bool, str]] = Counter()
        self._slots: Counter[float] = Counter()
        self._models: dict[str, ModelSpend] = {}
        self._trips: deque[TripView] = deque(maxlen=_TRIPS_LISTED)
        self._stops: deque[Event] = deque(maxlen=_LISTED // 2)
        self._warnings: deque[Event] = deque(maxlen=_LISTED)
        self._earlier: list[Record] = []
        self._first_at: float | None = None
        self._last_at = 0.0
        self._last_action: list[float] = []

    def read(self) -> None:
        for batch in self._cursor.batches():
            for piece in _cut_after_resets([record for record in batch if record.at <= self.chosen.until]):
                by_type = _by_type(piece)
                self._usage.add(piece, by_type)  # Limits are shared between lanes, and reach back before `since`.
                if self.chosen.lane is not None or min(piece[0].at, piece[-1].at) < self.chosen.since:
                    piece = [it for it in piece if it.at >= self.chosen.since and self._is_in_lane(it)]
                    by_type = _by_type(piece)
                self._add(piece, by_type)

    def _is_in_lane(self, record: Record) -> bool:
        """A trip in one lane stops them all."""
        lane = self.chosen.lane
        return lane is None or getattr(record, "lane", lane) == lane or type(record) is records.Trip

    def _add(self, piece: list[Record], by_type: ByType) -> None:
        acts, turns, dones, refusals = by_type[Act], by_type[Turn], by_type[Done], by_type[Refused]
        if piece:
            self._first_at, self._last_at = self._first_at or piece[0].at, piece[-1].at
        times = self._last_action + [act.at for act in acts]
        self._gaps.add([round(gap * 1000) / 1000 for gap in map(sub, times[1:], times) if gap >= 0])
        self._last_action = times[-1:]
        self._slots.update([step.at // _SLOT_S for steps in (acts, turns) for step in steps])
        self._waste.add(acts, dones, refusals)
        self._refusals.update([refused.rule for refused in refusals])
        self._add_spend([done for done in dones if done.tokens or done.usd])
        for name, kind in _COUNTED.items():
            for lane, count in Counter([record.lane for record in by_type[kind]]).items():
                setattr(self._lanes[lane], name, getattr(self._lanes[lane], name) + count)
        self._ended.update([(end.process, end.lane) for end in by_type[End]])
        for process, tally in self._runs.items():
            if ended := [(end.at, end.report) for end in by_type[End] if end.process == process and end.report]:
                tally.add(ended)
        self._stops += (Event(it.at, it.rule, it.reason, it.run) for it in by_type[records.Stopped][-_LISTED:])
        self._warnings += (Event(n.at, n.rule, n.text, n.run) for n in by_type[records.Notice] if n.level == "warning")
        self._earlier += piece
        self._trips += map(self._trip, by_type[records.Trip])
        del self._earlier[:-_RECORDS_BEFORE_A_TRIP]

    def _add_spend(self, dones: Sequence[Done]) -> None:
        groups: defaultdict[tuple[str, str], list[Done]] = defaultdict(list)
        for done in dones:
            groups[done.model or (done.kind if done.turn else f"tool: {done.kind}"), done.lane].append(done)
        for (name, lane), group in groups.items():
            name = (name or "unnamed model") if name in self._models or len(self._models) < _MOST_MODELS else "others"
            model = self._models.setdefault(name, ModelSpend(name))
            costs = [done.usd for done in group if done.usd is not None]
            tokens, usd = sum([done.tokens for done in group]), sum(costs)
            model.calls += len(group)
            model.unpriced += len(group) - len(costs)
            for totals in (model, self._lanes[lane]):
                totals.tokens += tokens
                totals.usd += usd

    def _trip(self, trip: records.Trip) -> TripView:
        """The steps are the last of the run that tripped or, if it was no one run's doing, of the whole agent."""
        before = [record for record in self._earlier if record.n < trip.n]
        steps = (it for it in reversed(before) if isinstance(it, Step | Refused))
        if trip.rule.startswith(("run", "loop")) and any(type(it) is Act and it.run == trip.run for it in before):
            steps = (step for step in steps if step.run == trip.run)
        last = list(islice(steps, _STEPS_BEFORE_A_TRIP))[::-1]
        led_to_it = join_steps([*last, *(it for it in before if type(it) is Done)], {})
        return TripView(trip.at, trip.rule, trip.reason, trip.run, trip.lane, trip.report, list(led_to_it.values()))

    def summary(self, now: float | None) -> Summary:
        """It ends at `now` or, if that is None, at the last record."""
        end = min(self.chosen.until, max(now or 0.0, self._last_at, self.chosen.since))
        runs = self._runs[not self._runs[False].outcomes and self.config.run.unit == "process"].result()
        for lane in {lane for _, lane in self._ended}:
            self._lanes[lane].runs = self._ended[runs.unit == "process", lane]
        lanes = {
            lane.name: self._lanes[lane.name] for lane in self.config.lane if self.chosen.lane in (None, lane.name)
        }
        start = self._first_at if self.chosen.since == -math.inf else self.chosen.since
        return Summary(
            name=self.config.name,
            lane=self.chosen.lane,
            since=start,
            until=end,
            timezone=f"{datetime.fromtimestamp(end).astimezone():%Z}",
            totals=sum(self._lanes.values(), Totals()),
            lanes=lanes,
            limits=[
                use for use in self._usage.result(end) if not self.chosen.lane or use.lane in ("", self.chosen.lane)
            ],
            activity=self._activity(end),
            gaps=Gaps(self._gaps.spread(), GAP_EDGES_S, self._gaps.histogram(GAP_EDGES_S)),
            runs=runs,
            models=sorted(self._models.values(), key=lambda model: (-model.usd, -model.tokens)),
            waste=self._waste.result(),
            refusals=dict(self._refusals.most_common(_LISTED)),
            trips=list(reversed(self._trips)),
            stops=list(reversed(self._stops)),
            warnings=list(reversed(self._warnings)),
            damage=self._cursor.damage,
        )

    def _activity(self, end: float) -> list[Day]:
        if not self._slots:
            return []
        last = max(max(self._slots) * _SLOT_S, min(end, (max(self._slots) + 1) * _SLOT_S + 7 * DAY_S))
        first = max(min(self._slots) * _SLOT_S, last - _MOST_DAYS * DAY_S)
        dates = datetime.fromtimestamp(first).date(), datetime.fromtimestamp(last).date()
        schedule = Schedule(self.config.quiet_hours)
        days: dict[str, Day] = {}
        for slot in range(int(first - 2 * DAY_S) // _SLOT_S, int(last + 2 * DAY_S) // _SLOT_S):
            local = datetime.fromtimestamp(slot * _SLOT_S)
            if dates[0] <= local.date() <= dates[1]:
                date = local.date().isoformat()
                day = days.get(date) or days.setdefault(date, Day(date, [0] * 24, [False] * 24))
                day.steps[local.hour] += self._slots[slot]
                day.quiet[local.hour] |= any(it[2] for it in schedule.stretches(slot * _SLOT_S, (slot + 1) * _SLOT_S))
        return list(days.values())


def _by_type(batch: list[Record]) -> ByType:
    by_type: ByType = defaultdict(list)
    for record in batch:
        by_type[type(record)].append(record)
    return by_type


def _cut_after_resets(batch: list[Record]) -> Iterator[list[Record]]:
    """A clock step or a resume changes what the windows hold, so each one ends a piece."""
    start = 0
    for end in [index + 1 for index, it in enumerate(batch) if type(it) in (records.Clock, records.Resume)]:
        yield batch[start:end]
        start = end
    if start < len(batch):
        yield batch[start:]
