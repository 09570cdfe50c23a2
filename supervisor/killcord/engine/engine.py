"""(state, event, now) gives a verdict and records. Live running, restart, replay and simulation all come through here.

The deciding methods change state only by emitting a record, and `apply` folds a record in. The caller drains
`outbox` into the journal before it acts on a verdict.
"""

from collections.abc import Iterable
from typing import Any

from killcord.config.schema import Config
from killcord.engine import records, refusals, runs
from killcord.engine.consent import Consent
from killcord.engine.records import Act, Begin, Done, Outcome, Record, Report, Step, Turn
from killcord.engine.rules import Rule
from killcord.engine.rules.baseline import Baseline
from killcord.engine.rules.ceilings import STOP_ADVICE, Ceilings
from killcord.engine.rules.limits import Limits
from killcord.engine.rules.loops import Loops
from killcord.engine.rules.outage import Outage
from killcord.engine.rules.quiet_hours import Quiet
from killcord.engine.rules.rhythm import Rhythm
from killcord.engine.rules.silence import Silence
from killcord.engine.rules.timers import Timers
from killcord.engine.sightings import Sightings
from killcord.engine.state import State
from killcord.engine.twins import Twins
from killcord.engine.verdicts import REHEARSED, SEVERITY, Allow, Begun, Breach, Hold, Refusal, Terms, Verdict
from killcord.errors import RequestError
from killcord.text import digest

RULES = (Quiet, Ceilings, Loops, Outage, Rhythm, Silence, Baseline)  # Besides the three that the engine calls by name.

MAX_OPEN_RUNS = 50_000
MAX_OPEN_STEPS = 200_000
MAX_KINDS = 10_000

_NOT_RUNNING = Refusal("stop", "The agent is not running, so nothing can be allowed.", "supervisor:not running")


class Engine:
    def __init__(self, config: Config, state: State | None = None) -> None:
        self.config = config
        self.state = state = state or State()
        self.outbox: list[Record] = []
        self.sightings = Sightings()
        self.twins = Twins(state)
        self.limits = Limits(config, state)
        for key in state.windows.keys() - {meter.key for meter in self.limits.meters}:
            del state.windows[key]  # It would go stale. If its limit returns, the journal refills it.
        self.timers = Timers(config, state)
        self.consent = Consent(config, state, self.emit)
        others = (rule(config, state) for rule in RULES)
        rules = [rule for rule in (self.limits, self.timers, self.consent, *others) if rule.in_force()]

        def overriding(name: str) -> list[Any]:
            return [getattr(rule, name) for rule in rules if getattr(type(rule), name) is not getattr(Rule, name)]

        self._judge_step, self._note_step = overriding("judge_step"), overriding("note_step")
        self._judge_done, self._note_done = overriding("judge_done"), overriding("note_done")
        self._judge_begin, self._note_other = overriding("judge_begin"), overriding("note_other")

    def emit(self, record: Record, now: float) -> None:
        record.n, record.at = self.state.n + 1, now
        self.outbox.append(record)
        self.apply(record)

    def apply(self, record: Record) -> None:
        state = self.state
        state.n, state.at = record.n, record.at
        if type(record) is Act or type(record) is Turn:
            if run := state.runs.get(record.run):
                runs.note_step(state, record, run)
                for note in self._note_step:
                    note(record, run)
            else:  # Its run began in a part of the journal that is gone. It still counts.
                self.limits.note_step(record, None)
        elif type(record) is Done:
            run = state.runs.get(record.run) or state.runs.get(state.processes.get(record.lane, ""))
            for note in self._note_done:
                note(record, run)
            runs.note_done(state, record, run)
        else:
            if isinstance(record, records.Clock):
                state.boot, state.anchor = record.boot, record.anchor
                state.stepped += record.step
                state.slept += record.slept
            elif isinstance(record, records.Trip | records.Resume):
                state.trip = record if isinstance(record, records.Trip) else None
                state.locked = state.trip is not None
                state.muted = {} if getattr(record, "reset", False) else state.muted
            elif isinstance(record, records.Notice) and record.mute:
                state.muted = {rule: end for rule, end in state.muted.items() if end > state.steady(record.at)}
                state.muted[record.rule] = state.steady(record.at) + record.mute
            runs.note_other(state, record)
            for note in self._note_other:
                note(record)

    def admit(self, step: Act | Turn, terms: Terms, now: float) -> Verdict:
        """Judges an action or a model call against every rule at once. Only an allowed one is charged."""
        state = self.state
        own = self.twins.find(step, now) if step.source == "proxy" and type(step) is Turn else None
        run = state.runs.get(own.run if own else step.run or state.processes.get(step.lane, ""))
        if not run or state.locked:
            if step.run and step.lane in state.processes and not state.locked:
                raise RequestError(f"no open run is called {step.run!r}. Use the `run` that `begin` returned.")
            return _NOT_RUNNING
        step.run, step.lane = run.id, run.lane
        if step.kind not in state.kinds and len(state.kinds) >= MAX_KINDS and type(step) is Act:
            raise RequestError(f"more than {MAX_KINDS:,} different kinds. Put what varies in `args`, not in `kind`.")
        if len(state.open) >= MAX_OPEN_STEPS:
            raise RequestError(f"more than {MAX_OPEN_STEPS:,} steps are open. Send `done` for those that finished.")
        first = self.sightings.first_report(step, self.config, state) if type(step) is Act else None
        if first and (first.approval or not terms.needs_approval):
            return Allow(0 if step.source else first.n, f"counted as step {first.n}" if first.n else "refused already")
        if run.stopped:
            return self._refuse(step, Breach(run.stopped.rule, run.stopped.reason, "stop", STOP_ADVICE), terms, now)
        if step.key or terms.needs_approval:
            waiting = self.consent.admit(step, run, terms, now)
            if waiting:
                return self._refuse(step, waiting, terms, now) if isinstance(waiting, Breach) else waiting
        found = [*terms.shared]
        for judge in self._judge_step:
            found += judge(step, run, now)
        if own:
            found = self.twins.still_binding(found, own)
        advice = ""
        if found and (breach := self._worst(found, now, patient=step.paced or bool(step.approval))):
            if step.source != "proxy" or breach.effect != "deny" or not breach.rule.startswith("loop"):
                return self._refuse(step, breach, terms, now)
            # The proxy sees a call only after it ran. It counts as refused, and its result may yet show progress.
            advice = breach.advice
            if not terms.rehearsal and isinstance(verdict := self._refuse(step, breach, terms, now), Breach):
                return verdict
        if terms.rehearsal:
            return REHEARSED
        if own:
            self.emit(self.twins.take_over(own, step), now)
            return Allow(own.n)
        self.emit(step, now)
        if type(step) is Turn:
            self.twins.note(step)
        return Allow(step.n, advice)

    def begin(self, begin: Begin, terms: Terms, now: float) -> Verdict:
        state = self.state
        if state.locked or not (begin.process or begin.lane in state.processes):
            return _NOT_RUNNING
        if begin.implicit and (known := state.named.get(f"{begin.lane}/{begin.name}")):
            return Begun(known)
        if len(state.runs) > MAX_OPEN_RUNS:
            raise RequestError(f"more than {MAX_OPEN_RUNS:,} runs are open. Send `end` for those that finished.")
        found = [breach for judge in self._judge_begin for breach in judge(begin, now)]
        if breach := self._worst([*found, *terms.shared], now):
            if begin.process:
                return breach if breach.effect == "trip" else Hold(breach.rule, breach.until)
            step = Step(kind=begin.name, run=state.processes[begin.lane], lane=begin.lane)
            return self._refuse(step, breach, terms, now)
        if terms.rehearsal:
            return REHEARSED
        begin.run = f"r{state.n + 1}"
        self.emit(begin, now)
        return Begun(begin.run)

    def done(self, done: Done, now: float) -> Breach | None:
        state = self.state
        if step := state.open.get(done.id):
            done.kind, done.run, done.lane, done.turn = step.kind, step.run, step.lane, type(step) is Turn
            done.seconds = (now - step.at + 5e-7) * 1e6 // 1 / 1e6 if now > step.at else 0.0  # Quicker than round().
        elif not 0 < done.id <= state.forgotten:
            raise RequestError(f"no step with id {done.id} is open. Send one `done` for each `allow`, with its id.")
        self.emit(done, now)
        if state.locked:
            return None
        run = state.runs.get(done.run) or state.runs.get(state.processes.get(done.lane, ""))
        found: list[Breach] = []
        for judge in self._judge_done:
            found += judge(done, run, now)
        return self.enforce(found, now) if found else None

    def end(self, run_id: str, outcome: Outcome, now: float, status: int | None = None) -> Report:
        if not (run := self.state.runs.get(run_id)):
            raise RequestError(f"no open run is called {run_id!r}. Send one `end` for each `begin`.")
        if run.process:
            for inner in self.state.declared_runs(run.lane):
                # Nobody ends an implicit run, so one that is open at a clean exit was not cut off.
                self.end(inner.id, outcome if inner.implicit or outcome == "tripped" else "interrupted", now)
        report = runs.report(self.state, run, outcome, None, now)
        self.emit(records.End(run=run.id, lane=run.lane, process=run.process, status=status, report=report), now)
        return report

    def crash(self, lane: str, status: int, now: float) -> Breach | None:
        self.emit(records.Crash(lane=lane, status=status), now)
        return self.enforce(self.limits.judge_mishap("crashes", lane, now), now)

    def tick(self, now: float) -> Breach | None:
        """Fires what is due. Call it again after a Breach: more may be."""
        self.consent.expire(now)
        for run in self.timers.due_runs(now):
            if self.timers.is_abandoned(run, now):
                self.end(run.id, "finished", now)
            elif (found := self.timers.judge_run(run, now)) and (breach := self.enforce([found], now)):
                return breach
        return None

    def trip(self, breach: Breach, now: float) -> records.Trip:
        state = self.state
        run = state.runs.get(breach.run or next(iter(state.processes.values()), ""))
        trip = records.Trip(rule=breach.rule, reason=breach.reason, window=breach.window)
        trip.id = breach.origin or digest(f"{self.config.name} {state.n} {now}".encode())[:12]
        if run:
            trip.run, trip.lane, trip.report = run.id, run.lane, runs.report(state, run, "tripped", breach, now)
        self.emit(trip, now)
        return trip

    def sync_clock(self, boot: str, anchor: float, slept: float, now: float) -> None:
        """Within a boot, a moved anchor is a clock step. Across one the wall clock is trusted, but only forwards."""
        state = self.state
        step = anchor - state.anchor if boot == state.boot else min(0.0, now - state.at)
        self.emit(records.Clock(boot=boot, anchor=anchor, step=step, slept=slept), now)

    def abandon(self, now: float) -> None:
        """Closes what a supervisor that died left open. A call that was in flight costs what it reserved."""
        for step in list(self.state.reserved.values()):
            self.emit(runs.lost_bill(step), now)
        for run_id in list(self.state.processes.values()):
            self.state.runs[run_id].origin += now - self.state.at  # The time that it lay dead is not the run's.
            self.end(run_id, "interrupted", now)

    def notice(self, rule: str, text: str, now: float, *, mute: float = 3600.0, run: str = "") -> None:
        if not self.state.is_muted(rule, now):
            self.emit(records.Notice(rule=rule, text=text, run=run, mute=mute), now)

    def _worst(self, found: Iterable[Breach], now: float, *, patient: bool = False) -> Breach | None:
        """The breach that decides. A patient step, one that is paced or approved, waits for room instead."""
        worst = None
        warnings = []
        for breach in found:
            if breach.effect == "warn":
                warnings.append(breach)
                continue
            if patient and breach.rule.startswith(("limit", "quiet_hours")):
                breach.effect = "deny" if breach.until is None else "wait"
            if not worst or (SEVERITY[breach.effect], breach.until or 0) > (SEVERITY[worst.effect], worst.until or 0):
                worst = breach
        if not worst:
            for warning in warnings:
                self.notice(warning.rule, warning.reason, now, mute=warning.mute, run=warning.run)
        elif worst.tell:
            self.notice(f"{worst.rule}:held", worst.tell, now, mute=worst.mute)
        return worst

    def enforce(self, found: Iterable[Breach], now: float) -> Breach | None:
        """Acts on breaches found after the fact, when there is no request left to hold or refuse."""
        breach = self._worst(found, now)
        if not breach or SEVERITY[breach.effect] < SEVERITY["stop"]:
            return None
        return self._stop(breach, now) if breach.effect == "stop" else breach

    def _stop(self, breach: Breach, now: float) -> Breach | None:
        """A declared run stops alone. A Breach comes back if the agent has to die for it."""
        run = self.state.runs[breach.run]
        if run.stopped:
            return None
        report = runs.report(self.state, run, "stopped", breach, now)
        self.emit(
            records.Stopped(run=run.id, lane=run.lane, rule=breach.rule, reason=breach.reason, report=report), now
        )
        if piled_up := self.enforce(self.limits.judge_mishap("stopped_runs", run.lane, now), now):
            piled_up.reason += f". The last: {breach.reason}"
            piled_up.run = run.id
            return piled_up
        return breach if run.process else None

    def _refuse(self, step: Step, breach: Breach, terms: Terms, now: float) -> Verdict:
        if breach.effect == "wait" and not terms.out_of_time:
            return Hold(breach.rule, breach.until)
        op = "act" if type(step) is Act else "turn" if type(step) is Turn else "begin"
        refused = records.Refused(0, 0.0, op, step.kind, step.run, step.lane, step.args, step.preview)
        refused.rule, refused.reason = breach.rule, breach.reason
        fatal = breach if breach.effect == "trip" else None
        if breach.effect == "stop" and breach.run:
            fatal = self._stop(breach, now)
        if not fatal:
            refused.counted = refusals.is_counted(self.state, refused, terms.since)
            fatal = refusals.judge(self.state, refused)
        reply = Refusal("stop" if breach.effect == "stop" else "deny", breach.advice, breach.rule.partition(":")[0])
        refused.verdict = "trip" if fatal and fatal.effect == "trip" else reply.verdict
        if refusals.is_worth_recording(self.state, refused, now):
            self.emit(refused, now)
        if fatal:
            fatal.run = fatal.run or self.state.processes[step.lane]
            return fatal
        if reply.rule == "approval" and step.approval:
            reply.approval, reply.status = step.approval, breach.rule.partition(":")[2]
        return reply
