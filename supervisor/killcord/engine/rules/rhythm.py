"""Warns when an unpaced agent acts as no person would: like a metronome, or without ever resting."""

from collections.abc import Sequence

from killcord.engine.records import Act, Step
from killcord.engine.rules import Rule
from killcord.engine.state import Run
from killcord.engine.verdicts import Breach
from killcord.units import span

_GAPS_JUDGED = 20
_SHORTEST_GAP_S = 0.04  # Actions closer than this are one burst.
_EVEN_WITHIN = 0.1  # Standard deviation over mean.
_REST_S = 3 * 3600.0
_DAY_S = 86400.0
_FIX = "Pass pace=True with each action, and set [[quiet_hours]]."


class Rhythm(Rule):
    """Declared runs are left out: a service is meant to be busy all day. So are gateways, which cannot pace."""

    def in_force(self) -> bool:
        return self.config.rhythm_warning

    def judge_step(self, step: Step, run: Run, now: float) -> Sequence[Breach]:
        rhythm = self.state.rhythm
        if rhythm.gaps == _GAPS_JUDGED:
            mean = rhythm.gap_sum / rhythm.gaps
            if rhythm.gap_squares / rhythm.gaps - mean * mean < (_EVEN_WITHIN * mean) ** 2:
                text = f"the agent acts like a metronome, every {span(mean)}. {_FIX}"
                return [Breach("rhythm:metronome", text, "warn", mute=_DAY_S)]
        if rhythm.last - rhythm.awake_since >= _DAY_S and not self.state.is_muted("rhythm:round-the-clock", now):
            text = f"the agent has acted around the clock for {span(rhythm.last - rhythm.awake_since)}. {_FIX}"
            return [Breach("rhythm:round-the-clock", text, "warn", mute=7 * _DAY_S)]
        return ()

    def note_step(self, step: Step, run: Run) -> None:
        rhythm = self.state.rhythm
        steady = step.at - self.state.stepped
        gap = steady - rhythm.last
        if gap < _SHORTEST_GAP_S or type(step) is not Act or step.source or not run.process:
            return
        if rhythm.gaps == _GAPS_JUDGED or step.paced or not rhythm.last:
            rhythm.gaps, rhythm.gap_sum, rhythm.gap_squares = 0, 0.0, 0.0
        else:
            rhythm.gaps += 1
            rhythm.gap_sum += gap
            rhythm.gap_squares += gap * gap
        if gap >= _REST_S or step.paced:
            rhythm.awake_since = steady
        rhythm.last = steady
