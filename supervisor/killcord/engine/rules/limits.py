"""Rate integrals over sliding windows."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache

from killcord.config.describe import limit_scope, limit_words
from killcord.config.schema import MISHAPS, SPEND, Config, Limit, matches
from killcord.engine.records import Act, Begin, Crash, Done, Record, Resume, Step, Stopped, Trip
from killcord.engine.rules import Rule
from killcord.engine.rules.pacing import Pacer
from killcord.engine.rules.quiet_hours import Schedule
from killcord.engine.rules.spend import RESERVED, reserved_by, spent_by
from killcord.engine.state import Run, State
from killcord.engine.verdicts import Breach, Effect
from killcord.engine.window import Window
from killcord.units import from_amount, moment, quantity, to_amount

_ADVICE = "A usage limit has been reached. Do not retry; finish up and report what is left undone."
_ADVICE_ON_A_KIND = "No more of this kind are allowed for now. Do not retry it; other work may go on."
_MAX_CACHED_KINDS = 20_000


def window_key(limit: Limit) -> str:
    """Leaves out `max` and `on_breach`, so that changing them keeps the count."""
    return f"{limit.count} {limit.per:g} {limit.lane} {sorted(limit.kind)}"


class Meter:
    """A limit joined to its window."""

    def __init__(self, limit: Limit, state: State, pacer: Pacer) -> None:
        self.limit, self.pacer = limit, pacer
        self.key = window_key(limit)
        self.window = state.windows.setdefault(self.key, Window(limit.per))
        self.rule = f"limit:{limit_words(limit)}"
        self.cap = to_amount(limit.count, limit.max)
        self.warn_from = -(-self.cap * 4 // 5)
        self.is_spend = limit.count in SPEND

    def covers(self, kind: str | None, lane: str) -> bool:
        """An unknown kind is covered by every limit."""
        limit = self.limit
        return limit.lane in ("", lane) and (not limit.kind or kind is None or matches(limit.kind, kind))


class Limits(Rule):
    def __init__(self, config: Config, state: State, limits: Iterable[Limit] | None = None) -> None:
        super().__init__(config, state)
        quiet = Schedule(hours for hours in config.quiet_hours if hours.on_breach != "warn")
        self.meters = [
            Meter(limit, state, Pacer(config.name + window_key(limit), int(limit.max) or 1, limit.per, quiet))
            for limit in (config.limits if limits is None else limits)
        ]
        self.counting = cache(self._counting)
        self._spend_meters = self.counting(*SPEND)
        self._plans: dict[tuple[type, str, str], tuple[list[Meter], list[tuple[str, int]]]] = {}

    def _counting(self, *counts: str) -> list[Meter]:
        return [meter for meter in self.meters if meter.limit.count in counts]

    def _plan(self, step: Step) -> tuple[list[Meter], list[tuple[str, int]]]:
        """The meters that judge such a step, and what it charges."""
        count = "actions" if type(step) is Act else "turns"
        meters = [meter for meter in self.counting(count, *SPEND) if meter.covers(step.kind, step.lane)]
        charges = {meter.key: 1 for meter in meters if not meter.is_spend}
        if len(self._plans) >= _MAX_CACHED_KINDS:
            self._plans.clear()
        plan = self._plans[type(step), step.kind, step.lane] = meters, list(charges.items())
        return plan

    def judge_step(self, step: Step, run: Run | None, now: float) -> list[Breach]:
        meters = (self._plans.get((type(step), step.kind, step.lane)) or self._plan(step))[0]
        found: list[Breach] = []
        for meter in meters:
            if meter.window.total + 1 < meter.warn_from and not (meter.is_spend and self.state.reserved):
                continue
            # Under `pause`, a step is bounded by its run's ceiling. One outside any run has no such bound.
            finishing = meter.limit.on_breach == "pause" and (
                self.config.run.unit == "process" or run is None or not run.process
            )
            if meter.is_spend:
                found += () if finishing else self._judge_spend(meter, step, now)
            else:
                found += self._judge(meter, 1, now, warn=not step.paced, enforce=not finishing)
        if step.paced:
            found += self.judge_pace(step, self.state.windows, self.state.stepped, now)
        return found

    def _judge_spend(self, meter: Meter, step: Step, now: float) -> Iterator[Breach]:
        """A model call is sure to cost something; an action may be free, so it passes at exactly the cap."""
        is_turn = type(step) is not Act
        yield from self._judge(meter, int(is_turn), now, warn=False)
        if is_turn and meter.limit.on_breach != "warn":
            turns = (turn for turn in self.state.reserved.values() if meter.covers(turn.kind, turn.lane))
            if (held := reserved_by(turns, meter.limit.count)) and meter.window.total + held >= meter.cap:
                yield RESERVED

    def judge_pace(self, step: Step, windows: Mapping[str, Window], behind: float, now: float) -> list[Breach]:
        """`windows` are these limits' own or a fleet's, on a clock that is `behind` the wall clock."""
        counted = [meter for meter in self._plan(step)[0] if not meter.is_spend and meter.key in windows]
        chosen = [meter for meter in counted if not meter.limit.built_in] or counted
        due = max((meter.pacer.due(windows[meter.key], behind) for meter in chosen), default=0.0)
        advice = "It is too soon for the next action. Try again later."
        return [Breach("pace", "pacing", "wait", advice, until=due)] if due > now else []

    def judge_done(self, done: Done, run: Run | None, now: float) -> list[Breach]:
        found: list[Breach] = []
        for meter in self._spend_meters if done.tokens or done.usd else ():
            if meter.window.total >= meter.warn_from and meter.covers(done.kind if done.run else None, done.lane):
                found += self._judge(meter, 0, now)
        return found

    def judge_begin(self, begin: Begin, now: float) -> Iterator[Breach]:
        is_run = self.is_run(begin)
        for meter in self.meters:
            count = meter.limit.count
            if count == "runs":
                if is_run and meter.covers(begin.name, begin.lane):
                    yield from self._judge(meter, 1, now)
            elif count in MISHAPS:
                if meter.covers(None, begin.lane) and (is_run if count == "stopped_runs" else begin.process):
                    yield from self._judge(meter, 0, now)
            elif is_run and meter.limit.on_breach == "pause" and meter.covers(None, begin.lane):
                yield from self._judge(meter, 1, now, warn=False)

    def judge_mishap(self, count: str, lane: str, now: float) -> Iterator[Breach]:
        """Called once a stopped run or a crash has been folded in."""
        for meter in self.counting(count):
            if meter.covers(None, lane):
                yield from self._judge(meter, 0, now)

    def is_run(self, begin: Begin) -> bool:
        return not begin.process or self.config.run.unit == "process"

    def _judge(
        self, meter: Meter, more: int, now: float, *, warn: bool = True, enforce: bool = True
    ) -> Iterator[Breach]:
        state, limit, window = self.state, meter.limit, meter.window
        steady = now - state.stepped
        used = window.used(steady)
        if used + more <= meter.cap:
            if warn and used + more >= meter.warn_from > 0 and not state.is_muted(f"{meter.rule}:80%", now):
                amount = quantity(limit.count, used + more)
                text = f"{amount} used: {100 * (used + more) // meter.cap}% of the limit of {limit_words(limit)}"
                yield Breach(f"{meter.rule}:80%", text, "warn", mute=max(limit.per, 3600.0))
            return
        if not enforce or (limit.on_breach == "warn" and state.is_muted(meter.rule, now)):
            return
        reached = used if meter.is_spend else used + more
        reason = (
            f"{quantity(limit.count, reached)}{limit_scope(limit)}; the limit is {quantity(limit.count, meter.cap)}"
        )
        if more and not meter.is_spend and limit.on_breach in ("trip", "deny"):
            reason += ", so the last was not allowed"
        opens = window.falls_to(meter.cap - more)
        until = None if opens is None else opens + state.stepped
        effect: Effect = "wait" if limit.on_breach == "pause" else limit.on_breach
        tell = ""
        if until is not None and limit.on_breach == "pause":
            tell = f"paused: {reason}. Runs in progress finish; new ones wait until {moment(until)}."
        elif until is not None and effect == "trip" and steady < window.tripped_until:
            effect = "wait"
            tell = (
                f"holding until {moment(until)}: the limit of {limit_words(limit)} tripped and is still full. "
                "`killcord resume --reset` grants a fresh budget."
            )
        yield Breach(
            meter.rule,
            reason,
            effect,
            _ADVICE_ON_A_KIND if limit.kind else _ADVICE,
            until=until,
            reached=from_amount(limit.count, reached),
            limit=limit.max,
            window=meter.key,
            mute=max(limit.per, 60.0),
            tell=tell,
        )

    def charges(self, record: Record) -> Iterable[tuple[str, int]]:
        """What a record adds to which windows."""
        if isinstance(record, Step):
            return (self._plans.get((type(record), record.kind, record.lane)) or self._plan(record))[1]
        if isinstance(record, Done):
            kind, spent = record.kind if record.run else None, {}
            for meter in self._spend_meters:
                if meter.covers(kind, record.lane) and (amount := spent_by(record, meter.limit.count)):
                    spent[meter.key] = amount
            return spent.items()
        assert isinstance(record, Begin | Stopped | Crash)
        kind = record.name if isinstance(record, Begin) else None
        count = "runs" if isinstance(record, Begin) else "crashes" if isinstance(record, Crash) else "stopped_runs"
        return {meter.key: 1 for meter in self.counting(count) if meter.covers(kind, record.lane)}.items()

    def note_step(self, step: Step, run: Run | None) -> None:
        for key, amount in (self._plans.get((type(step), step.kind, step.lane)) or self._plan(step))[1]:
            self.state.windows[key].charge(amount, step.at - self.state.stepped)

    def note_done(self, done: Done, run: Run | None) -> None:
        if self._spend_meters and (done.tokens or done.usd):
            self._charge(done)

    def note_other(self, record: Record) -> None:
        if isinstance(record, Stopped | Crash) or (isinstance(record, Begin) and self.is_run(record)):
            self._charge(record)
        elif isinstance(record, Trip):
            steady = self.state.steady(record.at)
            for meter in self.meters:
                # Others that are full too would otherwise trip one after another, an unlock each.
                if meter.key == record.window or (record.window and meter.window.used(steady) >= meter.cap):
                    meter.window.tripped_until = steady + meter.limit.per
        elif isinstance(record, Resume):
            for meter in self.meters if record.reset else self.counting(*MISHAPS):
                meter.window.clear()

    def _charge(self, record: Record) -> None:
        windows, steady = self.state.windows, record.at - self.state.stepped
        for key, amount in self.charges(record):
            windows[key].charge(amount, steady)
