"""Wakes the engine when one of its timers is due."""

from __future__ import annotations

from typing import TYPE_CHECKING

from killcord.loop import Timer

if TYPE_CHECKING:
    from killcord.daemon.supervisor import Supervisor


class Alarm:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.ledger = supervisor, supervisor.ledger
        self._due = 0.0
        self._timer: Timer | None = None

    def set(self) -> None:
        due = self.ledger.engine.timers.next_due()
        if due is not None and (not self._timer or due < self._due):
            self.clear()
            self._due = due
            self._timer = self.supervisor.loop.call_later(max(0.0, due - self.ledger.now()), self.ring)

    def clear(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def ring(self) -> None:
        """Fires whatever is due. The commit sets the alarm again."""
        self.clear()
        ledger = self.ledger
        while not ledger.engine.state.locked and (breach := ledger.engine.tick(ledger.now())):
            self.supervisor.breaker.halt(breach)
        if not ledger.engine.state.locked:
            self.supervisor.commit()
