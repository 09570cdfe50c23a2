"""Ceilings on what one run may count up to. Those on time are in timers.py."""

from collections.abc import Sequence

from killcord.config.schema import METERED, SPEND, Config
from killcord.engine.records import Act, Done, Step
from killcord.engine.rules import Rule
from killcord.engine.rules.spend import RESERVED, reserved_by
from killcord.engine.state import Run, State
from killcord.engine.verdicts import Breach, Effect
from killcord.units import from_amount, quantity, to_amount

STOP_ADVICE = "This run has been stopped. Make no more calls; report that the task is unfinished."


def bounded_run(config: Config, state: State, run: Run) -> Run | None:
    """The run that `[run]` bounds when a step happens in `run`."""
    if config.run.unit == "process":
        return state.runs[state.processes[run.lane]]
    return None if run.process else run


def effect_on(run: Run, chosen: Effect | None) -> Effect:
    return chosen or ("trip" if run.process else "stop")


class Ceilings(Rule):
    def __init__(self, config: Config, state: State) -> None:
        super().__init__(config, state)
        self.caps = {count: to_amount(count, value) for count, value in config.run.counted.items()}
        self.on_actions, self.on_turns, self.on_spend = (
            [(count, cap) for count, cap in self.caps.items() if count in counts]
            for counts in (("actions",), METERED, SPEND)
        )

    def in_force(self) -> bool:
        return bool(self.caps)

    def judge_step(self, step: Step, run: Run, now: float) -> Sequence[Breach]:
        found = []
        if bounded := bounded_run(self.config, self.state, run):
            for count, cap in self.on_actions if type(step) is Act else self.on_turns:
                used = getattr(bounded, count)
                if used >= cap:
                    found.append(self._breach(bounded, count, used if count in SPEND else used + 1))
                elif self.state.reserved and count in SPEND and used + self._reserved(bounded, count) >= cap:
                    found.append(RESERVED)
        return found

    def judge_done(self, done: Done, run: Run | None, now: float) -> Sequence[Breach]:
        found = []
        if (done.tokens or done.usd) and run and (bounded := bounded_run(self.config, self.state, run)):
            for count, cap in self.on_spend:
                if getattr(bounded, count) > cap and not bounded.stopped:
                    found.append(self._breach(bounded, count, getattr(bounded, count)))
        return found

    def _reserved(self, run: Run, count: str) -> int:
        if self.config.run.on_breach == "warn":
            return 0
        turns = self.state.reserved.values()
        return reserved_by((it for it in turns if (it.lane == run.lane if run.process else it.run == run.id)), count)

    def _breach(self, run: Run, count: str, reached: int) -> Breach:
        return Breach(
            f"run:{count}",
            f"{quantity(count, reached)} in one run; the ceiling is {quantity(count, self.caps[count])}",
            effect_on(run, self.config.run.on_breach),
            STOP_ADVICE,
            reached=from_amount(count, reached),
            limit=from_amount(count, self.caps[count]),
            run=run.id,
        )
