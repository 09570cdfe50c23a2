"""Ceilings on a run's time and on each call's. They fire with no word from the agent."""

import heapq
from collections.abc import Iterator
from decimal import Decimal

from killcord.config.schema import Config, matches
from killcord.engine.records import Begin, End, Record, Step, Stopped
from killcord.engine.rules import Rule
from killcord.engine.rules.ceilings import STOP_ADVICE, bounded_run, effect_on
from killcord.engine.state import Run, State
from killcord.engine.verdicts import Breach
from killcord.units import span

IMPLICIT_IDLE_S = 3600.0
_GRACE_RANGE_S = (10.0, 300.0)
_RECHECK_S = 0.25  # A paused clock can start again at any moment.


class Timers(Rule):
    def __init__(self, config: Config, state: State) -> None:
        super().__init__(config, state)
        self._alarms: dict[str, float] = {}  # For each run, an awake time before which nothing of it is due.
        self._heap: list[tuple[float, str]] = []
        for run in state.runs.values():
            self._arm(run.id, 0.0)

    def call_time(self, kind: str) -> float | None:
        by_kind = self.config.run.call_time_by_kind
        globbed = (seconds for glob, seconds in by_kind.items() if matches((glob,), kind))
        return by_kind.get(kind) or next(globbed, self.config.run.call_time)

    def next_due(self) -> float | None:
        """In wall time."""
        return self._heap[0][0] + self.state.stepped + self.state.slept if self._heap else None

    def due_runs(self, now: float) -> Iterator[Run]:
        awake = self.state.awake(now)
        while self._heap and self._heap[0][0] <= awake:
            alarm, run_id = heapq.heappop(self._heap)
            if self._alarms.get(run_id) == alarm:
                del self._alarms[run_id]
                yield self.state.runs[run_id]

    def is_abandoned(self, run: Run, now: float) -> bool:
        return run.implicit and not run.holds and self.state.awake(now) - run.heard_at >= IMPLICIT_IDLE_S

    def judge_run(self, run: Run, now: float) -> Breach | None:
        """What is overdue in this run. Sets the run's next alarm."""
        awake = self.state.awake(now)
        if run.implicit:
            self._arm(run.id, max(run.heard_at + IMPLICIT_IDLE_S, awake + 1))
        if run.stopped:
            return self._judge_hang(run, run.stopped, awake)
        elapsed, ceilings = run.elapsed(awake), self.config.run
        bounded = bounded_run(self.config, self.state, run)
        deadlines = [(deadline, step) for step, deadline in run.awaited.items() if deadline is not None]
        if ceilings.time and bounded is run:
            deadlines.append((ceilings.time, 0))
        if upcoming := [deadline for deadline, _ in deadlines if deadline > elapsed]:
            self._arm(run.id, awake + max(min(upcoming) - elapsed, 0.001 if run.paused_at is None else _RECHECK_S))
        deadline, step = min(deadlines, default=(elapsed + 1, 0))
        if deadline > elapsed:
            return None
        if step:
            kind = self.state.open[step].kind
            rule, what, limit = "run:call_time", f"a call of {kind or 'the model'}", self.call_time(kind) or 0.0
        else:
            rule, what, limit = "run:time", "the run", deadline
        reached = limit + elapsed - deadline
        return Breach(
            rule,
            f"{what} went on for {span(reached)}; the ceiling is {span(limit)}",
            effect_on(bounded or run, ceilings.on_breach),
            STOP_ADVICE,
            reached=Decimal(f"{reached:.3f}"),
            limit=Decimal(f"{limit:.3f}"),
            run=(bounded or run).id,
        )

    def _judge_hang(self, run: Run, stop: Stopped, awake: float) -> Breach | None:
        """A stop cannot reach a run that is stuck in a call, so only killing the agent ends it."""
        if run.process or stop.rule not in ("run:time", "run:call_time") or not stop.report:
            return None
        overdue = [step for step, end in run.awaited.items() if end is not None and end <= run.elapsed(awake)]
        silent = run.heard_at <= run.stopped_at and not (run.implicit and not run.open and not run.awaited)
        if not (overdue or silent):
            return None
        shortest, longest = _GRACE_RANGE_S
        grace = self.config.run.grace or min(max(float(stop.report.limit or 0), shortest), longest)
        if awake < run.stopped_at + grace:
            self._arm(run.id, run.stopped_at + grace)
            return None
        return Breach("run:hung", f"a run was still hung {span(grace)} after its stop ({stop.reason})", run=run.id)

    def note_step(self, step: Step, run: Run) -> None:
        ceilings = self.config.run
        if (ceilings.call_time or ceilings.call_time_by_kind) and (limit := self.call_time(step.kind)):
            awake = self.state.awake(step.at)
            run.open.pop(step.n, None)
            run.awaited[step.n] = run.elapsed(awake) + limit
            self._arm(run.id, awake + limit)

    def note_other(self, record: Record) -> None:
        if isinstance(record, Begin):
            waits = (self.config.run.time, IMPLICIT_IDLE_S if record.implicit else None)
            if wait := min(filter(None, waits), default=None):
                self._arm(record.run, self.state.awake(record.at) + wait)
        elif isinstance(record, Stopped) and record.run in self.state.runs:
            self._arm(record.run, self.state.awake(record.at))
        elif isinstance(record, End):
            self._alarms.pop(record.run, None)
            if len(self._heap) > 2 * len(self._alarms) + 64:
                self._heap = sorted((alarm, run_id) for run_id, alarm in self._alarms.items())

    def _arm(self, run_id: str, alarm: float) -> None:
        if alarm < self._alarms.get(run_id, alarm + 1):
            self._alarms[run_id] = alarm
            heapq.heappush(self._heap, (alarm, run_id))
