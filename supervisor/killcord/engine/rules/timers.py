"""Ceilings on a run's time and on each call's. They fire with no word from the agent."""

import heapq
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from math import inf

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


def _is_idle(run: Run) -> bool:
    """Nobody ends an implicit run, so one with no call in flight may simply be over."""
    newest = max(next(reversed(run.open), 0), next(reversed(run.awaited), 0))
    return run.implicit and newest <= (run.last_done.n if run.last_done else 0)


class Timers(Rule):
    def __init__(self, config: Config, state: State) -> None:
        super().__init__(config, state)
        self._alarms: dict[str, float] = {}  # For each run, an awake time before which nothing of it is due.
        self.call_time = lru_cache(maxsize=1024)(self._call_time)
        self._heap: list[tuple[float, str]] = []
        for run in state.runs.values():
            self._arm(run.id, 0.0)

    def _call_time(self, kind: str) -> float | None:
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
        if ceilings.time and bounded is run and not _is_idle(run):
            deadlines.append((ceilings.time, 0))
        if upcoming := [deadline for deadline, _ in deadlines if deadline > elapsed]:
            self._arm(run.id, awake + max(min(upcoming) - elapsed, 0.001 if run.paused_at is None else _RECHECK_S))
        deadline, step = min(deadlines, default=(elapsed + 1, 0))
        if deadline > elapsed:
            return None
        if not step:
            return self._breach("run:time", "the run", elapsed, deadline, run)
        kind = self.state.open[step].kind
        what, limit = f"a call of {kind or 'the model'}", self.call_time(kind) or 0.0
        return self._breach("run:call_time", what, limit + elapsed - deadline, limit, bounded or run)

    def judge_step(self, step: Step, run: Run, now: float) -> Sequence[Breach]:
        """An implicit run that was idle when its time ran out is stopped when it next stirs."""
        if run.implicit and (limit := self.config.run.time) and self.config.run.unit == "declared":
            elapsed = run.elapsed(self.state.awake(now))
            return [self._breach("run:time", "the run", elapsed, limit, run)] if elapsed >= limit else ()
        return ()

    def _breach(self, rule: str, what: str, reached: float, limit: float, run: Run) -> Breach:
        return Breach(
            rule,
            f"{what} went on for {span(reached)}; the ceiling is {span(limit)}",
            effect_on(run, self.config.run.on_breach),
            STOP_ADVICE,
            reached=Decimal(f"{reached:.3f}"),
            limit=Decimal(f"{limit:.3f}"),
            run=run.id,
        )

    def _judge_hang(self, run: Run, stop: Stopped, awake: float) -> Breach | None:
        """A stop cannot reach a run that is stuck in a call, so only killing the agent ends it."""
        ceilings, elapsed = self.config.run, run.elapsed(awake)
        if run.process or ceilings.on_breach == "warn":
            return None
        # Each is the awake time at which something was due to end, and the ceiling that said so.
        calls = ((end, self.state.open[step].kind) for step, end in run.awaited.items() if end is not None)
        late = [(max(run.stopped_at, awake + end - elapsed), self.call_time(kind) or 0.0) for end, kind in calls]
        if stop.rule == "run:time" and run.heard_at <= run.stopped_at and not _is_idle(run):
            late.append((run.stopped_at, ceilings.time or 0.0))
        if not late:
            return None
        shortest, longest = _GRACE_RANGE_S
        due = min(since + (ceilings.grace or min(max(limit, shortest), longest)) for since, limit in late)
        if awake < due:
            self._arm(run.id, max(due, awake + 0.001))
            return None
        grace = awake - run.stopped_at
        return Breach("run:hung", f"a run was still hung {span(grace)} after its stop ({stop.reason})", run=run.id)

    def note_step(self, step: Step, run: Run) -> None:
        if limit := self.call_time(step.kind):
            awake = run.heard_at  # That is, now.
            run.open.pop(step.n, None)
            run.awaited[step.n] = run.elapsed(awake) + limit
            if awake + limit < self._alarms.get(run.id, inf):  # Seldom, so the call is spared.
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
        if alarm < self._alarms.get(run_id, inf):
            self._alarms[run_id] = alarm
            heapq.heappush(self._heap, (alarm, run_id))
