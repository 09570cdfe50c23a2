"""An agent that keeps asking after it was told no is not going to stop by itself."""

from killcord.engine.records import Refused
from killcord.engine.state import Run, State
from killcord.engine.verdicts import Breach

MAX_IN_A_ROW = 20
MAX_ON_STOPPED_RUN = 10
_INVITE_A_RETRY = ("fleet", "pace", "reserved")  # Their advice is to try again later.
_RECORDED_EVERY_S = 1.0


def _is_its_own_affair(run: Run, refused: Refused) -> bool:
    """The loop rule stops a declared run that persists. Many runs that are each refused once are ignoring nothing."""
    return not (run.process or run.stopped) and refused.rule.startswith("loop")


def _streak(state: State, refused: Refused) -> tuple[Run, str]:
    """Each op has its own streak, so that the model calls between refused tool calls do not end it."""
    run = state.runs[refused.run]
    if run.stopped:
        return run, "stop"
    if _is_its_own_affair(run, refused):
        return run, "loop"
    return state.runs[state.processes[run.lane]], refused.op


def is_counted(state: State, refused: Refused, since: float) -> bool:
    """Only a request sent after the last counted refusal reached the agent adds to a streak."""
    if refused.rule in _INVITE_A_RETRY:
        return False
    run, streak = _streak(state, refused)
    return streak not in run.refusals or since >= run.refused_at


def is_worth_recording(state: State, refused: Refused, now: float) -> bool:
    """Invited retries never trip, so an agent that spins on them could otherwise push its history out."""
    return refused.rule not in _INVITE_A_RETRY or abs(now - _streak(state, refused)[0].refused_at) >= _RECORDED_EVERY_S


def judge(state: State, refused: Refused) -> Breach | None:
    run, streak = _streak(state, refused)
    allowed = MAX_ON_STOPPED_RUN if run.stopped else MAX_IN_A_ROW
    if not refused.counted or run.refusals.get(streak, 0) < allowed or _is_its_own_affair(run, refused):
        return None
    if run.stopped:
        return Breach("run:ignored stop", f"the agent ignored {allowed} stops ({run.stopped.reason})", run=run.id)
    family = refused.rule.partition(":")[0]
    rule = f"{family if family in ('limit', 'quiet_hours', 'run') else 'loop'}:ignored refusals"
    return Breach(rule, f"the agent ignored {allowed} refusals in a row ({refused.reason})", run=refused.run)


def note(state: State, refused: Refused) -> None:
    if (refused.counted or refused.rule in _INVITE_A_RETRY) and refused.run in state.runs:
        run, streak = _streak(state, refused)
        run.refusals[streak] = run.refusals.get(streak, 0) + refused.counted
        run.refused_at = refused.at
