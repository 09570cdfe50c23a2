"""One rule a file. To add one, subclass Rule and list it in `engine.RULES`."""

from collections.abc import Iterable

from killcord.config.schema import Config
from killcord.engine.records import Begin, Done, Record, Step
from killcord.engine.state import Run, State
from killcord.engine.verdicts import Breach


class Rule:
    """The `judge` methods change nothing. The `note` methods fold a record into the state.

    The engine calls only the methods that a rule overrides.
    """

    def __init__(self, config: Config, state: State) -> None:
        self.config = config
        self.state = state

    def in_force(self) -> bool:
        return True

    def judge_step(self, step: Step, run: Run, now: float) -> Iterable[Breach]:
        return ()

    def judge_done(self, done: Done, run: Run | None, now: float) -> Iterable[Breach]:
        """Called once `done` has been folded in."""
        return ()

    def judge_begin(self, begin: Begin, now: float) -> Iterable[Breach]:
        return ()

    def note_step(self, step: Step, run: Run) -> None:
        pass

    def note_done(self, done: Done, run: Run | None) -> None:
        pass

    def note_other(self, record: Record) -> None:
        pass
