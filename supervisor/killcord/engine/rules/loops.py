"""Calls that repeat without progress."""

from collections.abc import Sequence

from killcord.engine.records import Done, Record, Refused, Step
from killcord.engine.rules import Rule
from killcord.engine.rules.ceilings import effect_on
from killcord.engine.state import Run
from killcord.engine.verdicts import Breach


class Loops(Rule):
    def in_force(self) -> bool:
        return self.config.loops.enabled

    def judge_step(self, step: Step, run: Run, now: float) -> Sequence[Breach]:
        memory = run.loops
        if not step.args or memory.call != step.kind + step.args or memory.repeats < 2:
            return ()
        chosen = self.config.loops.on_breach
        effect = effect_on(run, chosen) if memory.refusals >= 3 or chosen == "warn" else "deny"
        advice = "You have made this call before and nothing changed. Try something else, or report that you are stuck."
        return [Breach("loop:repeat", f"{step.kind} was repeated with no change", effect, advice, run=run.id)]

    def note_step(self, step: Step, run: Run) -> None:
        if step.args:
            memory = run.loops
            if memory.call != step.kind + step.args:
                memory.call, memory.result, memory.repeats, memory.refusals = step.kind + step.args, "", 0, 0
            memory.repeats += 1

    def note_done(self, done: Done, run: Run | None) -> None:
        if run and not done.turn:
            if run.loops.result not in ("", done.result):
                run.loops.repeats = 1
            run.loops.result = done.result

    def note_other(self, record: Record) -> None:
        if isinstance(record, Refused) and record.rule.startswith("loop") and record.run in self.state.runs:
            self.state.runs[record.run].loops.refusals += 1
