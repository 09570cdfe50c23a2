"""Warns when steps per run, or the rate of spend, leaves what is usual for this agent. It never stops anything."""

from collections.abc import Sequence

from killcord.config.schema import Config
from killcord.engine.baseline_memory import RunLengths, SpendRate
from killcord.engine.records import Done, End, Notice, Record, Step
from killcord.engine.rules import Rule
from killcord.engine.state import Run, State
from killcord.engine.verdicts import Breach
from killcord.units import quantity

_MUTE_S = 3 * 3600.0
_ENOUGH = 3.0  # Each mark that a run passes is one piece of evidence, so one run can be enough, or three.
_MOST_EVIDENCE = 6.0
_STREAK = 5  # By chance, about once in three million runs.
_ORDINARY_RUN_OUTWEIGHS = 0.2
_UNUSUAL_RUN_WEIGHT = 0.02  # One bad night teaches little; a lasting change still becomes the baseline.


class Baseline(Rule):
    def __init__(self, config: Config, state: State) -> None:
        super().__init__(config, state)
        self.memory = state.baseline
        self._report = f"killcord report --name {config.name}"
        self._find_first_mark()

    def in_force(self) -> bool:
        return self.config.alerts.baseline

    def judge_step(self, step: Step, run: Run, now: float) -> Sequence[Breach]:
        return self._untold() if self.memory.untold else ()

    def judge_done(self, done: Done, run: Run | None, now: float) -> Sequence[Breach]:
        return self._untold() if self.memory.untold else ()

    def _untold(self) -> list[Breach]:
        return [Breach(rule, text, "warn", run=run, mute=_MUTE_S) for rule, (text, run) in self.memory.untold.items()]

    def note_step(self, step: Step, run: Run) -> None:
        steps = run.actions + run.turns
        if steps < self._first_mark or not (lengths := self._lengths(run.lane, run.process)):
            return
        passed = lengths.passed.get(run.id, 0)
        if passed < len(lengths.marks) and steps >= lengths.marks[passed]:
            lengths.passed[run.id] = passed + 1
            before, lengths.evidence = lengths.evidence, min(lengths.evidence + 1, _MOST_EVIDENCE)
            if before < _ENOUGH <= lengths.evidence or passed + 1 == len(lengths.marks):
                others = "" if passed + 1 == len(lengths.marks) else ", and other runs have gone long too"
                self._tell_of_steps(f"run {run.id} is at {steps:,} steps{others}", lengths, run.id, step.at)

    def note_done(self, done: Done, run: Run | None) -> None:
        if not (done.usd or done.tokens):
            return
        count, amount = ("usd", float(done.usd) * 1e12) if done.usd else ("tokens", done.tokens)
        minute = int(done.at - self.state.stepped) // 60
        rate = self.memory.rates.get(count) or self.memory.rates.setdefault(count, SpendRate(minute, minute))
        if rate.add(amount, minute) and not self.state.is_muted("baseline:spend", done.at):
            recent, usual = (quantity(count, int(float(f"{spent:.3g}"))) for spent in (rate.recent, rate.usual))
            when = "" if rate.usual == rate.peak else " at this time of day"
            text = (
                f"the spend rate has left its baseline: {recent} in five minutes, when the most{when} "
                f"had been {usual}. See where it goes: {self._report} --since 1h"
            )
            self._tell("baseline:spend", text, done.run, done.at)

    def note_other(self, record: Record) -> None:
        if type(record) is Notice:
            self.memory.untold.pop(record.rule, None)
        elif type(record) is End and (report := record.report):
            key = "/" * record.process + record.lane
            lengths = self.memory.lengths.get(key) or self.memory.lengths.setdefault(key, RunLengths())
            passed = lengths.passed.pop(record.run, 0)
            if not passed:
                lengths.evidence = max(0.0, lengths.evidence - _ORDINARY_RUN_OUTWEIGHS)
            if not (steps := report.actions + report.turns):
                return
            is_longish = lengths.extend_streak(steps, record.at - report.seconds, record.at)
            if is_longish and lengths.streak == _STREAK and self._lengths(record.lane, record.process):
                what = f"{_STREAK} runs in a row have each taken over {lengths.longish:,} steps"
                self._tell_of_steps(what, lengths, record.run, record.at)
            if report.outcome in ("finished", "failed"):
                in_a_crowd = passed and lengths.evidence > passed + 1
                lengths.learn(steps, _UNUSUAL_RUN_WEIGHT if in_a_crowd else 1)
                self._find_first_mark()

    def _lengths(self, lane: str, process: bool) -> RunLengths | None:
        """A start of the agent is no run of its own once it declares runs: it is as long as it has been up."""
        if process and (self.config.run.unit == "declared" or lane in self.memory.lengths):
            return None
        return self.memory.lengths.get("/" * process + lane)

    def _find_first_mark(self) -> None:
        self._first_mark = min([each.marks[0] for each in self.memory.lengths.values()], default=1 << 62)

    def _tell_of_steps(self, what: str, lengths: RunLengths, run: str, at: float) -> None:
        usual = f"A usual run takes {lengths.median:,}. See the steps: {self._report} --run {run}"
        self._tell("baseline:steps", f"steps per run have left their baseline: {what}. {usual}", run, at)

    def _tell(self, rule: str, text: str, run: str, at: float) -> None:
        if not self.state.is_muted(rule, at):
            self.memory.untold[rule] = text, run
