"""Calls that get nowhere. There are two rules.

Repeat: a call has had the same answer twice, and nothing has been new since the first. That covers cycles too.
Dry spell: result after result is empty or a failure, whatever the arguments.

An answer counts only if its call began after the last one that counted, so calls made side by side count as one.
A wait starts both counts again. Refusals add up until there is progress, and then stop the run.
"""

from binascii import crc32
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache, partial
from itertools import islice
from math import isclose
from typing import TypeVar

from killcord.config.schema import Config, matches
from killcord.engine import answers
from killcord.engine.loop_memory import Call, LoopMemory
from killcord.engine.records import Act, Done, Record, Refused, Step
from killcord.engine.rules import Rule
from killcord.engine.rules.ceilings import STOP_ADVICE, effect_on
from killcord.engine.state import Run, State
from killcord.engine.verdicts import Breach
from killcord.text import digest
from killcord.units import quantity

T = TypeVar("T")

REPEATS = 2
DRY_RESULTS = 9
KNOWN_ERRORS = 3  # benchmarks/traces.py shows what this buys and costs.
POLLS = 60
POLLS_WITHOUT_A_MODEL = 600  # Each follows a wait, and costs no tokens.
IN_FLIGHT = 200
REFUSALS = 1
REFUSALS_UNDECLARED = 5  # Such a run may hold many conversations, and stopping it costs more.
REFUSALS_UNREAD = 15  # No model has had the chance to act on the advice.
WAIT_S = 10.0
WAIT_BEHIND_GATEWAY_S = 30.0  # There, a gap may be a model call that nobody reported.
SHORTEST_PAUSE_S = 0.95

_IN_FLIGHT_S = 60.0  # After this, its `done` is probably not coming.
_CALLS_KEPT = 10  # The longest cycle that can be seen.
_ERRORS_KEPT = 8
_KINDS_KEPT = 64
_EVER_KEPT = 1_000_000

_GIVE_UP = "or stop and tell the user what is blocking you."
_ADVICE = {
    "repeat": "You have already made this exact call and nothing has changed since. Do not send it again. Use the "
    f"result that you have, try a different approach, wait if you are polling, {_GIVE_UP}",
    "cycle": "You are going round the same calls and getting the same results. Do not send them again. Try a "
    f"different approach, {_GIVE_UP}",
    "resend": "You have already made this exact call, and it went through each time. Do not send it again. Go on to "
    "the next step.",
    "empty": "This tool keeps returning nothing, whatever the arguments. The data may not exist or the service may be "
    f"down. Do not try more variations. Use another source, {_GIVE_UP}",
    "failing": "Your calls keep failing, and small changes are not helping. Read the last error and fix its cause, "
    f"take a different approach, {_GIVE_UP}",
    "polling": f"You have waited a long time and nothing has changed. Stop polling. Do something else, {_GIVE_UP}",
}


def _checksum(step: Step) -> int:
    return crc32((step.kind + step.args).encode())


def _identity(step: Step) -> int:
    """Wide enough that no two calls of a long run share one."""
    return int(digest((step.kind + step.args).encode())[:15], 16)


def _with(items: tuple[T, ...], item: T, most: int) -> tuple[T, ...]:
    """A small set of the latest items. An empty tuple takes no memory, which tells over thousands of runs."""
    return items if item in items else (*items[1 - most :], item)


class Loops(Rule):
    def __init__(self, config: Config, state: State) -> None:
        super().__init__(config, state)
        self.is_listed = lru_cache(maxsize=1024)(partial(matches, config.loops.polling))
        self.keeps_every_call = config.loops.strict == "any_repeat"

    def in_force(self) -> bool:
        return self.config.loops.enabled

    def judge_step(self, step: Step, run: Run, now: float) -> Sequence[Breach]:
        if not step.args or step.key or step.approval:
            return ()
        memory = run.loops
        if memory.ever and self.keeps_every_call and _identity(step) in memory.ever and not self._is_polling(step):
            return self._breach(step, run, "repeat", f"{step.kind} was called again with the same arguments", 2, 1)
        call = memory.calls.get(_checksum(step))
        if not (call or step.kind in memory.dry_kinds):
            return ()
        if memory.waits >= (allowed := POLLS if run.turns or step.source else POLLS_WITHOUT_A_MODEL):
            reason = f"{step.kind} was still being tried after {memory.waits} waits with no change"
            return self._breach(step, run, "polling", reason, memory.waits + 1, allowed)
        if self._is_wait(step, memory, self.state.awake(now) - memory.busy_at):
            return ()
        return (call and self._judge_repeat(step, run, call)) or self._judge_dry_spell(step, run)

    def _judge_repeat(self, step: Step, run: Run, call: Call) -> Sequence[Breach]:
        memory = run.loops
        allowed = POLLS if memory.polled >= call.asked else REPEATS  # The pause between two polls repeats with them.
        if call.same >= allowed and call.answered >= memory.news and (call.same >= POLLS or not self._is_crowded(run)):
            if any(other.asked > call.asked and other is not call for other in memory.calls.values()):
                name, how = "cycle", "in a cycle of calls whose results did not change"
            elif call.gist >= 0:
                name, how = "resend", "with the same arguments, and only an id changed in the result"
            else:
                name, how = "repeat", "with the same arguments and no change in the result"
            return self._breach(step, run, name, f"{step.kind} was repeated {how}", call.same + 1, allowed)
        if call.unanswered >= allowed and call.asked >= memory.news:
            if step.reports or any(step.kind in each.loops.answering for each in self.state.with_process(run)):
                allowed = IN_FLIGHT  # Their results are on the way, and may differ.
            if call.unanswered >= allowed:
                reason = f"{step.kind} was repeated with the same arguments, and no result was reported"
                return self._breach(step, run, "repeat", reason, call.unanswered + 1, allowed)
        return ()

    def _judge_dry_spell(self, step: Step, run: Run) -> Sequence[Breach]:
        memory = run.loops
        if step.kind not in memory.dry_kinds or memory.may_retry:
            return ()
        # A process that has come through dry spells before, as a bot's searches do, is given room for longer ones.
        room = memory.longest_dry * DRY_RESULTS if run.process else 0
        if self._is_polling(step) or (memory.dry >= KNOWN_ERRORS and self._is_crowded(run)):
            room += POLLS
        if memory.known_errors >= KNOWN_ERRORS + room:
            reason = f"{step.kind} failed {memory.dry} times in a row, and the same errors kept coming back"
            return self._breach(step, run, "failing", reason, memory.dry + 1, memory.dry)
        if memory.dry >= DRY_RESULTS + room:
            name, what = ("failing", "failed") if memory.last_failed else ("empty", "returned nothing")
            reason = f"{step.kind} {what} {memory.dry} times in a row"
            return self._breach(step, run, name, reason, memory.dry + 1, DRY_RESULTS + room)
        return ()

    def _breach(self, step: Step, run: Run, name: str, reason: str, reached: int, allowed: int) -> Sequence[Breach]:
        loops, refusals = self.config.loops, run.loops.refusals
        breach = Breach(f"loop:{name}", reason, "deny", _ADVICE[name], run=run.id)
        breach.reached, breach.limit = Decimal(reached + refusals), Decimal(allowed)
        is_strict = loops.strict != "off" and name in ("repeat", "cycle", "resend")
        if loops.on_breach == "warn":
            breach.effect, breach.reason = "warn", f"a loop in run {run.id}: {reason}"
        elif is_strict or refusals >= self._patience(run, name):
            breach.effect, breach.advice = effect_on(run, loops.on_breach), STOP_ADVICE
            breach.reason += f", and the agent kept on after {quantity('refusals', refusals)}" * (not is_strict)
            if name in ("repeat", "cycle", "empty") and not self.is_listed(step.kind):
                breach.reason += ". If that is its job, list the kind in `polling` under [loops]"
        return (breach,)

    @staticmethod
    def _patience(run: Run, name: str) -> int:
        is_same_turn = run.turns and run.turns == run.loops.refused_in_turn
        is_plain_bot = run.process and not run.turns and name == "empty"  # It may just be going through its searches.
        if is_same_turn or is_plain_bot:
            return REFUSALS_UNREAD
        return REFUSALS_UNDECLARED if run.process or run.implicit else REFUSALS

    def _is_polling(self, step: Step) -> bool:
        return self.is_listed(step.kind) or (bool(step.source) and answers.is_watching(step))

    def _is_crowded(self, run: Run) -> bool:
        """Whether a process has other work in flight, so that the caller may be another of its conversations."""
        latest = (self.state.open[n] for steps in (run.open, run.awaited) for n in islice(reversed(steps), 8))
        return run.process and any(
            step.kind in run.loops.answering and self.state.at - step.at < _IN_FLIGHT_S for step in latest
        )

    def _is_wait(self, step: Step, memory: LoopMemory, pause: float) -> bool:
        """A short pause may be a model's thinking, so it counts only for a poll on a timer, or a retry backing off."""
        if pause >= (WAIT_BEHIND_GATEWAY_S if step.source else WAIT_S):
            return True
        if pause < SHORTEST_PAUSE_S or step.source or _checksum(step) not in memory.calls:
            return False
        if isclose(pause, memory.pause, rel_tol=0.05, abs_tol=0.1):
            return answers.is_named_as_poll(step.kind) or self.is_listed(step.kind)
        return isclose(pause, 2 * memory.pause, rel_tol=0.05, abs_tol=0.1)

    def note_step(self, step: Step, run: Run) -> None:
        if type(step) is not Act:
            return
        memory, state = run.loops, self.state
        awake = step.at - state.stepped - state.slept
        if (pause := awake - memory.busy_at) >= SHORTEST_PAUSE_S:
            if self._is_wait(step, memory, pause):
                self._note_wait(step, run)
            memory.pause = pause
        memory.busy_at, memory.may_retry = awake, False
        if not step.args or step.key or step.approval:
            memory.news = step.n
            self._note_progress(memory)
            return
        if self.keeps_every_call:
            memory.ever = memory.ever or set()
            if len(memory.ever) < _EVER_KEPT:
                memory.ever.add(_identity(step))
        if (step.source or self.config.loops.polling) and self._is_polling(step):
            memory.polled = step.n
        calls, checksum = memory.calls, _checksum(step)
        if call := calls.get(checksum):
            call.unanswered = call.unanswered + 1 if call.asked >= memory.news else 1
            call.asked = step.n
            return
        calls[checksum] = Call(0, -1, -1, 0, step.n, 1)
        if len(calls) > _CALLS_KEPT:
            del calls[next(iter(calls))]
        memory.news = step.n
        if step.kind not in memory.answering:  # No result will show whether it helped, so it is taken to have.
            self._note_progress(memory)

    @staticmethod
    def _note_wait(step: Step, run: Run) -> None:
        memory = run.loops
        if not run.process:  # A service may idle for ever, but a declared run is meant to end.
            memory.waits += 1
        else:
            memory.refusals = 0
            if not step.source:  # A bot that rests after each round of searches has shown how long a round is.
                memory.longest_dry = max(memory.longest_dry, memory.dry)
        memory.news, memory.known_errors, memory.dry = step.n, 0, 0

    def note_done(self, done: Done, run: Run | None) -> None:
        if not run:
            return
        memory = run.loops
        is_wait = done.seconds >= SHORTEST_PAUSE_S and not done.turn
        if not is_wait or (done.error and not (answers.is_long_poll(done) or self.is_listed(done.kind))):
            awake, busy_at = done.at - self.state.stepped - self.state.slept, memory.busy_at + done.seconds
            memory.busy_at = busy_at if busy_at < awake else awake
        if done.kind not in memory.answering:
            for each in self.state.with_process(run):
                each.loops.answering = _with(each.loops.answering, done.kind, _KINDS_KEPT)
        step = None if done.turn else self.state.open.get(done.id)
        if not step or not step.args or step.key or step.approval:
            return
        result = crc32(done.result.encode(), done.error)
        call = memory.calls.get(_checksum(step))
        is_new = not call or self._note_answer(done, memory, call, result)
        if answers.is_dry(step, done):
            self._note_dry(done, memory, result)
        elif is_new and (memory.dry_kinds or memory.waits or memory.refusals):
            self._note_progress(memory)

    @staticmethod
    def _note_answer(done: Done, memory: LoopMemory, call: Call, result: int) -> bool:
        """Returns whether the answer is new."""
        is_new = result != call.result
        if is_new and call.answered and (gist := answers.gist(done)):
            checksum = crc32(gist.encode(), done.error)
            is_new, call.gist = checksum != call.gist, checksum
        elif not is_new:
            call.gist = -1
        call.result, call.unanswered = result, 0
        if is_new:
            memory.news = call.answered = done.n
            call.same = 1
        elif done.id > call.answered:
            call.same = call.same + 1 if call.answered >= memory.news else 1
            call.answered = done.n
        return is_new

    @staticmethod
    def _note_dry(done: Done, memory: LoopMemory, result: int) -> None:
        is_known = done.error and bool(done.result) and result in memory.errors
        if done.error:
            memory.errors = _with(memory.errors, result, _ERRORS_KEPT)
        memory.dry_kinds = _with(memory.dry_kinds, done.kind, _KINDS_KEPT)
        if done.id > memory.dry_counted or not memory.dry:
            memory.dry += 1
            memory.known_errors = memory.known_errors + 1 if is_known else 0
            memory.dry_counted, memory.last_failed = done.n, done.error

    @staticmethod
    def _note_progress(memory: LoopMemory) -> None:
        if memory.dry_kinds:
            memory.longest_dry = max(memory.longest_dry, memory.dry)
            memory.dry = memory.known_errors = 0
            memory.dry_kinds, memory.errors = (), ()
        memory.waits = memory.refusals = 0

    def note_other(self, record: Record) -> None:
        if type(record) is Refused and record.rule.startswith("loop") and (run := self.state.runs.get(record.run)):
            memory = run.loops
            memory.refusals += record.counted
            memory.busy_at, memory.refused_in_turn = self.state.awake(record.at), run.turns
            # An agent with one tool could not act on the advice if every call of it were refused.
            memory.may_retry = record.rule == "loop:failing"
