"""Hours in which the agent may not act. An instant is quiet if the zone's wall clock reads so, whatever DST does."""

import math
from collections.abc import Iterable, Iterator
from datetime import datetime, tzinfo

from killcord.config.describe import quiet_words
from killcord.config.schema import Config, QuietHours
from killcord.config.values import DAY_S
from killcord.engine.records import Step
from killcord.engine.rules import Rule
from killcord.engine.state import Run, State
from killcord.engine.verdicts import Breach

_OFFSET_CHANGES_ON_S = 900  # Zones change their offset only on a quarter hour.


class Schedule:
    """The union of some quiet hours."""

    def __init__(self, windows: Iterable[QuietHours]) -> None:
        self.windows = [(hours, _zone(hours.timezone)) for hours in windows]
        self._since = self._until = 0.0
        self._quiet = False

    def is_quiet(self, now: float) -> bool:
        if not self._since <= now < self._until:
            self._since = now
            self._quiet, self._until = self._look(now)
        return self._quiet

    def stretches(self, start: float, end: float) -> Iterator[tuple[float, float, bool]]:
        """Cuts a span into (from, to, quiet) pieces."""
        quiet, cursor = self._look(start) if self.windows else (False, end)
        while cursor < end:
            now_quiet, following = self._look(cursor)
            if now_quiet != quiet:
                yield start, cursor, quiet
                start, quiet = cursor, now_quiet
            cursor = following
        yield start, end, quiet

    def next_change(self, now: float) -> float:
        return next(self.stretches(now, now + 8 * DAY_S))[1]

    def _look(self, now: float) -> tuple[bool, float]:
        """Whether it is quiet, and a time before which that cannot change."""
        whole = math.floor(now)
        quiet, wait = False, _OFFSET_CHANGES_ON_S - whole % _OFFSET_CHANGES_ON_S
        for hours, zone in self.windows:
            local = datetime.fromtimestamp(whole, zone)
            second = local.hour * 3600 + local.minute * 60 + local.second
            began_on = (local.weekday() - (second < hours.start)) % 7
            inside = (second - hours.start) % DAY_S < ((hours.end - hours.start) % DAY_S or DAY_S)
            quiet |= inside and (not hours.days or began_on in hours.days)
            wait = min(wait, *((edge - second) % DAY_S or DAY_S for edge in (hours.start, hours.end)))
        return quiet, whole + wait


def _zone(name: str) -> tzinfo | None:
    if not name:
        return None
    from zoneinfo import ZoneInfo

    return ZoneInfo(name)


class Quiet(Rule):
    def __init__(self, config: Config, state: State) -> None:
        super().__init__(config, state)
        self.schedules = [(hours, Schedule([hours])) for hours in config.quiet_hours]

    def in_force(self) -> bool:
        return bool(self.schedules)

    def judge_step(self, step: Step, run: Run, now: float) -> Iterator[Breach]:
        for hours, schedule in self.schedules:
            if schedule.is_quiet(now):
                words = quiet_words(hours)
                yield Breach(
                    f"quiet_hours:{words}",
                    f"{step.kind or 'a model call'} was attempted in quiet hours ({words})",
                    "wait" if hours.on_breach == "sleep" else hours.on_breach,
                    "These are quiet hours. Stop work for now; do not retry.",
                    until=schedule.next_change(now),
                )
