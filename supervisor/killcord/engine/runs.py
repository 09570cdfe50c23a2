"""Keeps each run's totals and open steps, and writes its report."""

from decimal import Decimal

from msgspec.structs import replace

from killcord.engine import refusals
from killcord.engine.records import (
    Act,
    Begin,
    Done,
    End,
    Held,
    Outcome,
    Record,
    Refused,
    Released,
    Report,
    Reserve,
    StepSummary,
    Stopped,
    Turn,
)
from killcord.engine.state import Run, State
from killcord.engine.verdicts import Breach
from killcord.units import to_picos, to_usd

# `done` is optional, so steps that never get one are forgotten, oldest first.
_OPEN_PER_RUN = 1000
_OPEN_IN_ALL = 50_000
_UNFINISHED_LISTED = 100  # For a run that was not cut off, these are most often steps whose agent sends no `done`.


def note_step(state: State, step: Act | Turn, run: Run) -> None:
    awake = step.at - state.stepped - state.slept
    process = run if run.process else state.runs[state.processes[run.lane]]
    kind, is_act = step.kind, type(step) is Act
    for each in (run,) if run is process else (run, process):
        each.heard_at = awake
        if is_act:
            each.actions += 1
            each.kinds[kind] = each.kinds.get(kind, 0) + 1
        else:
            each.turns += 1
        if each.parked:
            each.parked = ""
            each.sync_pause(awake)
    if is_act:
        process.refusals.clear()
        state.kinds[kind] = state.kinds.get(kind, 0) + 1
    else:
        process.refusals.pop("turn", None)
        state.fed["turns"] = state.fed.get("turns", 0) + 1
    if step.source:
        state.fed[step.source] = state.fed.get(step.source, 0) + 1
    state.open[step.n] = step
    if (step.reserve_tokens or step.reserve_usd) and isinstance(step, Turn):
        state.reserved[step.n] = step
        run.awaited[step.n] = None
    elif step.key:
        run.awaited[step.n] = None
    else:
        run.open[step.n] = None
        if len(run.open) > _OPEN_PER_RUN or (len(state.open) > _OPEN_IN_ALL and len(run.open) > 1):
            oldest = next(iter(run.open))
            del run.open[oldest], state.open[oldest]
            state.forgotten = max(state.forgotten, oldest)


def note_done(state: State, done: Done, run: Run | None) -> None:
    step = state.open.pop(done.id, None)
    if state.reserved:
        state.reserved.pop(done.id, None)
    usd = 0
    if done.tokens:
        state.fed["tokens"] = state.fed.get("tokens", 0) + 1
    if done.usd is not None:
        state.fed["usd"] = state.fed.get("usd", 0) + 1
        usd = to_picos(done.usd)
    if not run:
        return
    (run.open if done.id in run.open else run.awaited).pop(done.id, None)
    awake = done.at - state.stepped - state.slept
    for each in (run,) if run.process else (run, state.runs[state.processes[run.lane]]):
        each.heard_at = awake
        if usd or done.tokens:
            each.tokens += done.tokens
            each.usd += usd
        if not done.unknown:
            each.last_done, each.last_args = done, step.preview if step else ""


def lost_bill(turn: Turn) -> Done:
    """A model call whose bill will never come costs what it reserved."""
    done = Done(id=turn.n, kind=turn.kind, run=turn.run, lane=turn.lane, turn=True, error=True, estimated=True)
    done.tokens, done.usd = turn.reserve_tokens, turn.reserve_usd or Decimal(0)
    return done


def note_other(state: State, record: Record) -> None:
    awake = state.awake(record.at)
    if isinstance(record, Begin):
        if record.process:
            if not state.processes:
                state.kinds, state.fed = {}, {}
            state.processes[record.lane] = record.run
        elif record.lane not in state.processes:
            return
        else:
            state.fed["runs"] = state.fed.get("runs", 0) + 1
        if record.implicit:
            state.named[f"{record.lane}/{record.name}"] = record.run
        state.runs[record.run] = Run(
            record.run, record.name, record.lane, record.process, record.implicit, awake, awake
        )
    elif not (run := state.runs.get(getattr(record, "run", ""))):
        return
    elif isinstance(record, End):
        _close(state, run)
    elif isinstance(record, Reserve) and isinstance(turn := state.open.get(record.id), Turn):
        turn = replace(turn, kind=record.kind or turn.kind, reserve_tokens=record.tokens, reserve_usd=record.usd)
        state.open[turn.n] = state.reserved[turn.n] = turn
        state.fed["proxy"] = state.fed.get("proxy", 0) + 1
        run.open.pop(turn.n, None)
        run.awaited.setdefault(turn.n, None)
    elif isinstance(record, Stopped):
        run.stopped, run.stopped_at = record, awake
    elif isinstance(record, Refused):
        run.heard_at = awake
        refusals.note(state, record)
    elif isinstance(record, Held | Released):
        for each in state.with_process(run):
            each.holds = max(0, each.holds + (1 if isinstance(record, Held) else -1))
            each.sync_pause(awake)


def _close(state: State, run: Run) -> None:
    for step in (*run.open, *run.awaited):
        # A model call's bill, and a keyed action's result, may still arrive.
        if step not in state.reserved and (run.process or not state.open[step].key):
            del state.open[step]
            state.forgotten = max(state.forgotten, step)
    if run.process:
        for inner in state.declared_runs(run.lane):
            _close(state, inner)
        for step in [n for n, each in state.open.items() if each.lane == run.lane and each.key]:
            del state.open[step]
        del state.processes[run.lane]
    elif run.holds:
        process = state.runs[state.processes[run.lane]]
        process.holds -= min(run.holds, process.holds)
        process.sync_pause(state.awake(state.at))
    if run.implicit:
        state.named.pop(f"{run.lane}/{run.name}", None)
    del state.runs[run.id]


def _summary(done: Done, args: str) -> StepSummary:
    return StepSummary(done.id, done.kind or "turn", done.at, args, done.preview, done.error, done.turn)


def report(state: State, run: Run, outcome: Outcome, breach: Breach | None, now: float) -> Report:
    if run.process:
        unfinished = [step for step in state.open.values() if step.lane == run.lane]
    else:
        unfinished = [state.open[step] for step in sorted((*run.open, *run.awaited))]
    unfinished += [step for step in state.intents.values() if step.run == run.id and step.n not in state.open]
    cause: Breach | Report | None = breach
    if not breach and run.stopped:
        outcome, cause = "stopped", run.stopped.report
    elif not breach and outcome == "tripped" and state.trip:
        cause = state.trip.report
    done, awake = run.last_done, state.awake(now)
    if run.implicit and outcome == "finished" and run.paused_at is None:
        awake = run.heard_at  # It ended when it fell silent.
    listed = unfinished[-(_OPEN_PER_RUN if cause else _UNFINISHED_LISTED) :]
    return Report(
        run=run.id,
        name=run.name,
        lane=run.lane,
        outcome=outcome,
        rule=cause.rule if cause else None,
        reason=cause.reason if cause else None,
        reached=cause.reached if cause else None,
        limit=cause.limit if cause else None,
        seconds=round(max(0.0, run.elapsed(awake)), 3),
        turns=run.turns,
        actions=run.actions,
        tokens=run.tokens,
        usd=to_usd(run.usd),
        kinds=dict(run.kinds),
        last_completed=_summary(done, run.last_args) if done else None,
        unfinished=[StepSummary(s.n, s.kind or "turn", s.at, s.preview, turn=type(s) is Turn) for s in listed],
        unfinished_count=len(unfinished),
    )
