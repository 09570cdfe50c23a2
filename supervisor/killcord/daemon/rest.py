"""Quiet hours with `on_breach = "sleep"`, during which no agent runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from killcord.engine.records import Notice
from killcord.engine.rules.quiet_hours import Schedule
from killcord.units import moment

if TYPE_CHECKING:
    from killcord.daemon.supervisor import Supervisor

_GRACE_S = 3.0
_RULE = "quiet_hours:sleep"


class Rest:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.ledger = supervisor, supervisor.ledger
        self._hours = Schedule(hours for hours in self.ledger.engine.config.quiet_hours if hours.on_breach == "sleep")
        self._until = 0.0

    def enforce(self) -> bool:
        """Returns whether these are such hours."""
        engine, now = self.ledger.engine, self.ledger.now()
        if not self._hours.is_quiet(now):
            return False
        for lane in self.supervisor.lanes:
            lane.rest(min(_GRACE_S, engine.config.stop_grace))
        if now >= self._until:
            self._until = self._hours.next_change(now)
            text = f"quiet hours: the agent sleeps until {moment(self._until)}"
            if not engine.state.is_muted(_RULE, now):
                engine.emit(Notice(0, 0, "info", _RULE, text, mute=self._until - now), now)
                self.supervisor.commit()
            self.supervisor.console.remind(_RULE, text)
        return True
