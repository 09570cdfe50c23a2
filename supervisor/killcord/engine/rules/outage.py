"""Warns when a tool that usually answers has gone dry in run after run.

Each of those runs may give up before a loop rule fires, or heed its refusal, and then nobody would be told.
"""

from collections.abc import Sequence

from msgspec import Struct

from killcord.config.schema import Config
from killcord.engine import answers
from killcord.engine.records import Done
from killcord.engine.rules import Rule
from killcord.engine.state import Run, State
from killcord.engine.verdicts import Breach

DRY_IN_A_ROW = 50
_MUTE_S = 3 * 3600.0
_KINDS_KEPT = 10_000


class _Tally(Struct, gc=False):
    balance: int = 0  # Full results less dry ones, before this streak.
    streak: int = 0


class Outage(Rule):
    def __init__(self, config: Config, state: State) -> None:
        super().__init__(config, state)
        self._tallies: dict[str, _Tally] = {}  # Only a warning depends on them, so a restart may forget them.

    def in_force(self) -> bool:
        return self.config.alerts.baseline

    def note_done(self, done: Done, run: Run | None) -> None:
        if done.turn or not run or run.process or not (step := self.state.open.get(done.id)):
            return
        tally = self._tallies.get(done.kind)
        if answers.is_dry(step, done):
            if tally:
                tally.streak += 1
        elif tally:
            tally.balance, tally.streak = tally.balance + 1 - min(tally.streak, DRY_IN_A_ROW), 0
        elif len(self._tallies) < _KINDS_KEPT:
            self._tallies[done.kind] = _Tally(1)

    def judge_done(self, done: Done, run: Run | None, now: float) -> Sequence[Breach]:
        tally = self._tallies.get(done.kind)
        if not tally or tally.streak < DRY_IN_A_ROW or tally.balance <= 0:
            return ()
        text = (
            f"{done.kind} usually answers, but has now failed or returned nothing {tally.streak:,} times in a row, in "
            "run after run. What is behind it may be down. See the calls: killcord log"
        )
        return (Breach(f"outage:{done.kind}", text, "warn", run=done.run, mute=_MUTE_S),)
