"""Ceilings on what one run may count up to. Those on time are in timers.py."""

from collections.abc import Iterator

from killcord.config.describe import COUNTED_CEILINGS
from killcord.config.schema import SPEND, Config
from killcord.engine.records import Act, Done, Step
from killcord.engine.rules import Rule
from killcord.engine.rules.spend import RESERVED, reserved_by
from killcord.engine.state import Run, State
from killcord.engine.verdicts import Breach, Effect
from killcord.units import from_amount, quantity, to_amount

STOP_ADVICE = "This run has reached its ceiling and is over. Make no more calls; report that the task is unfinished."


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
        chosen = ((count, getattr(config.run, count)) for count in COUNTED_CEILINGS)
        self.caps = {count: to_amount(count, value) for count, value in chosen if value is not None}

    def in_force(self) -> bool:
        return bool(self.caps)

    def judge_step(self, step: Step, run: Run, now: float) -> Iterator[Breach]:
        if not (bounded := bounded_run(self.config, self.state, run)):
            return
        for count in ("actions",) if type(step) is Act else ("turns", *SPEND):
            if (cap := self.caps.get(count)) is None:
                continue
            used = getattr(bounded, count)
            if used >= cap:
                yield self._breach(bounded, count, used if count in SPEND else used + 1)
            elif count in SPEND and self.config.run.on_breach != "warn":
                turns = self.state.reserved.values()
                own = (t for t in turns if (t.lane == bounded.lane if bounded.process else t.run == bounded.id))
                if used + reserved_by(own, count) >= cap:
                    yield RESERVED

    def judge_done(self, done: Done, run: Run | None, now: float) -> Iterator[Breach]:
        if run and (bounded := bounded_run(self.config, self.state, run)) and not bounded.stopped:
            for count in SPEND:
                if count in self.caps and getattr(bounded, count) > self.caps[count]:
                    yield self._breach(bounded, count, getattr(bounded, count))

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
