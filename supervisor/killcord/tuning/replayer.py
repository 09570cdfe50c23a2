"""Puts a past journal's requests to the engine again, under another config.

The recorded agent cannot react, so each request keeps its time. After a stop the rest of that run is left out, and
after a trip the rest of that start of the agent: a person is taken to have resumed it by its next start.
"""

from decimal import Decimal
from math import inf

from msgspec import Struct, field
from msgspec.structs import replace

from killcord.config.schema import Alerts, Config
from killcord.engine import records
from killcord.engine.consent import Consent
from killcord.engine.engine import Engine
from killcord.engine.records import Act, Begin, Done, End, Record, Refused, Step, Stopped, Trip, Turn
from killcord.engine.rules.silence import Silence
from killcord.engine.sightings import Sightings
from killcord.engine.state import State
from killcord.engine.twins import Twins
from killcord.engine.verdicts import Allow, Begun, Breach, Hold, Refusal, Terms, Verdict
from killcord.errors import RequestError

EVENTS_LISTED = 1000
_SKIPPED_KEPT = 400_000
_CARRIED_OVER = (records.Clock, records.Held, records.Released)


class Totals(Struct):
    actions: int = 0
    turns: int = 0
    tokens: int = 0
    usd: Decimal = Decimal(0)


class Firing(Struct):
    """One rule with one effect. `at`, `run` and `reason` are those of the first time."""

    rule: str
    effect: str
    at: float
    run: str
    reason: str
    last_at: float
    times: int = 1


class Result(Struct):
    records: int = 0
    first_at: float | None = None
    last_at: float | None = None
    fired: list[Firing] = []
    stops: list[Stopped | Trip] = []  # The first EVENTS_LISTED, with their reports.
    recorded: Totals = field(default_factory=Totals)
    saved: Totals = field(default_factory=Totals)
    held: int = 0  # Requests that would have waited. They save nothing.
    newly_allowed: int = 0  # Requests that were refused at the time.


class _SameNumbers(Engine):
    """Records keep their numbers, so that each `done` and `end` still names its step and its run."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for hooks in (self._judge_step, self._note_step, self._note_done):  # These two have nothing to do in a replay.
            hooks[:] = [hook for hook in hooks if not isinstance(hook.__self__, Consent | Silence)]

    def emit(self, record: Record, now: float) -> None:
        if not record.n:
            record.n, record.at = self.state.n, now
            self.outbox.append(record)
        self.apply(record)


class _EachCallOnce(Sightings):
    """Second reports of a call never reached the journal, so whatever is there stands for itself."""

    def first_report(self, step: Step, config: Config, state: State) -> None:
        return None


class _EachTurnOnce(Twins):
    def note(self, turn: Turn) -> None:
        pass


class Replayer:
    def __init__(self, config: Config) -> None:
        self.result = Result()
        # Neither of these is a bound, and leaving them out is quicker.
        self.engine = _SameNumbers(replace(config, rhythm_warning=False, alerts=Alerts(baseline=False)))
        self.state = self.engine.state
        self.engine.sightings, self.engine.twins = _EachCallOnce(), _EachTurnOnce(self.state)
        timed = (config.run.time, config.run.call_time, *config.run.call_time_by_kind.values())
        self._shortest_timer = min(filter(None, timed), default=inf)
        self._look_at = 0.0  # No timer falls due before this.
        self._firings: dict[tuple[str, str], Firing] = {}
        self._cut_runs: dict[str, bool] = {}  # Whether leaving the run out is a saving, as opposed to a delay.
        self._cut_lanes: dict[str, bool] = {}
        self._skipped: dict[int, bool] = {}  # The same, for steps whose `done` may follow.
        self.stopped: set[str] = set()  # Every run that a stop or a trip named.
        self._terms = Terms(since=inf)

    def feed(self, batch: list[Record]) -> None:
        if not batch:
            return
        result, engine = self.result, self.engine
        result.records += len(batch)
        result.first_at, result.last_at = result.first_at or batch[0].at, batch[-1].at
        recorded, outbox, is_open = result.recorded, engine.outbox, self.state.open
        for index, record in enumerate(batch):
            if record.at >= self._look_at:
                self._fire_timers(record)
            try:
                if type(record) is Done:
                    if record.tokens or record.usd:
                        _add_spend(recorded, record)
                    if record.id not in is_open:
                        self._late_done(record)
                    elif breach := engine.done(record, record.at):
                        self._halt(breach, record.at)
                elif type(record) is Act:
                    recorded.actions += 1
                    self._step(record)
                elif type(record) is Turn:
                    recorded.turns += 1
                    self._step(record)
                elif type(record) is Refused:
                    following = batch[index + 1] if index + 1 < len(batch) else None
                    if not (type(following) is Act and following.at == record.at):  # The proxy's, counted anyway.
                        self._refused(record)
                else:
                    self._other(record)
            except RequestError:  # It refers to a part of the journal that is gone.
                pass
            if outbox:
                self._collect()
        if len(self._skipped) > _SKIPPED_KEPT:
            self._skipped = dict(list(self._skipped.items())[-_SKIPPED_KEPT // 2 :])

    def _step(self, step: Act | Turn) -> None:
        saves = None
        if step.run not in self.state.runs:
            saves = self._cut_lanes.get(step.lane, self._cut_runs.get(step.run))
            if saves is None:
                self._adopt(step)
        if saves is None:
            if step.key:  # People are not asked again. To the other rules, a keyed step is one with no arguments.
                step.key = step.args = ""
            verdict = self.engine.admit(step, self._terms, step.at)
            if type(verdict) is Allow:
                return
            saves = self._turned_away(verdict, step)
        self._skipped[step.n] = saves
        if not saves:
            self.result.held += 1
        elif type(step) is Act:
            self.result.saved.actions += 1
        else:
            self.result.saved.turns += 1

    def _late_done(self, done: Done) -> None:
        saves = self._skipped.pop(done.id, None)
        if saves:
            _add_spend(self.result.saved, done)
        elif saves is None:  # Its call was in flight at a stop. The money was spent.
            self.engine.apply(done)

    def _refused(self, refused: Refused) -> None:
        """It is put again but never charged, since nobody knows what it would have led to."""
        if refused.run not in self.state.runs or refused.rule.startswith("approval"):
            return
        terms = Terms(since=refused.at if refused.counted else 0.0, rehearsal=True)
        if refused.op == "begin":
            verdict = self.engine.begin(Begin(name=refused.kind, lane=refused.lane), terms, refused.at)
        else:
            step = (Act if refused.op == "act" else Turn)(0, 0.0, refused.kind, refused.run, refused.lane, refused.args)
            verdict = self.engine.admit(step, terms, refused.at)
        if isinstance(verdict, Allow):
            self.result.newly_allowed += 1
        else:
            self._turned_away(verdict, refused)

    def _other(self, record: Record) -> None:
        engine, state = self.engine, self.state
        if isinstance(record, Begin):
            self._begin(record)
        elif isinstance(record, End):
            self._cut_runs.pop(record.run, None)
            if record.run not in state.runs and record.process:
                record.run = state.processes.get(record.lane, "")
            if record.run in state.runs:
                engine.apply(record)
        elif isinstance(record, records.Crash):
            if record.lane not in self._cut_lanes and (breach := engine.crash(record.lane, record.status, record.at)):
                self._halt(breach, record.at)
        elif isinstance(record, records.Asked) and (run := state.runs.get(record.run)):
            engine.consent.park(run, record.approval, record.at)
        elif isinstance(record, _CARRIED_OVER) or (isinstance(record, records.Resume) and record.reset):
            engine.apply(record)
            self._look_at = 0.0  # The clock may have moved.

    def _begin(self, begin: Begin) -> None:
        if begin.process:
            self._cut_lanes.pop(begin.lane, None)
            if self.state.locked:
                self.engine.emit(records.Resume(), begin.at)
            if begin.lane in self.state.processes:
                self._cut(self.state.processes[begin.lane], begin.at)
                self._cut_lanes.pop(begin.lane)
        elif begin.lane in self._cut_lanes:
            return
        else:
            self._adopt(begin)
        self.state.n, recorded = begin.n - 1, begin.run  # A run is named after its record.
        verdict = self.engine.begin(begin, self._terms, begin.at)
        if not isinstance(verdict, Begun):
            saves = self._turned_away(verdict, begin)
            if begin.process:
                self._cut_lanes[begin.lane] = saves
            else:
                self._cut_runs[recorded] = saves

    def _adopt(self, record: Step | Begin) -> None:
        """What began before the oldest record that is left belongs to a start of the agent made up here."""
        if record.lane not in self.state.processes:
            self.engine.apply(Begin(record.n, record.at, f"before-{record.n}", lane=record.lane, process=True))
        if isinstance(record, Step):
            record.run = ""

    def _fire_timers(self, record: Record) -> None:
        if isinstance(record, records.Clock):  # The time that it reports was not the run's.
            return
        until = record.at
        run = self.state.runs.get(getattr(record, "run", ""))
        if run and isinstance(record, End) and record.report and record.report.outcome == "interrupted":
            until -= run.elapsed(self.state.awake(until)) - record.report.seconds  # The supervisor may have lain dead.
        while (due := self.engine.timers.next_due()) is not None and due <= until:
            now = max(due + 0.001, self.state.at)
            if breach := self.engine.tick(now):
                self._halt(breach, now)
            self._collect()
        self._look_at = min(due or inf, record.at + self._shortest_timer)

    def _turned_away(self, verdict: Verdict, request: Step | Begin | Refused) -> bool:
        """Returns whether that is a saving."""
        if isinstance(verdict, Hold):
            self._count(verdict.rule, "wait", request.at, request.run, f"held by {verdict.rule}")
        elif isinstance(verdict, Breach):
            self._halt(verdict, request.at)
        return isinstance(verdict, Breach | Refusal)

    def _halt(self, breach: Breach, now: float) -> None:
        if breach.effect == "trip":
            self.engine.trip(breach, now)
            for run in list(self.state.processes.values()):
                self._cut(run, now)

    def _cut(self, run_id: str, now: float) -> None:
        if run := self.state.runs.get(run_id):
            if run.process:
                self._cut_lanes[run.lane] = True
            else:
                self._cut_runs[run_id] = True
            self.engine.apply(End(self.state.n, now, run_id, run.lane, run.process))

    def _collect(self) -> None:
        """Takes what the engine had to say."""
        for record in self.engine.outbox:
            if isinstance(record, Stopped | Trip):
                effect = "trip" if isinstance(record, Trip) else "stop"
                self._count(record.rule, effect, record.at, record.run, record.reason)
                self._cut(record.run, record.at)
                self.stopped.add(record.run)
                if len(self.result.stops) < EVENTS_LISTED:
                    self.result.stops.append(record)
            elif isinstance(record, Refused) and record.verdict == "deny":
                self._count(record.rule, "deny", record.at, record.run, record.reason)
            elif isinstance(record, records.Notice) and _is_breach(record.rule):
                self._count(record.rule, "warn", record.at, record.run, record.text)
        self.engine.outbox.clear()

    def _count(self, rule: str, effect: str, at: float, run: str, reason: str) -> None:
        if firing := self._firings.get((rule, effect)):
            firing.times, firing.last_at = firing.times + 1, at
        else:
            self._firings[rule, effect] = Firing(rule, effect, at, run, reason, at)
            self.result.fired.append(self._firings[rule, effect])


def _is_breach(notice: str) -> bool:
    return notice.startswith(("limit", "quiet_hours", "run", "loop")) and not notice.endswith((":80%", ":held"))


def _add_spend(totals: Totals, done: Done) -> None:
    totals.tokens += done.tokens
    totals.usd += done.usd or 0
