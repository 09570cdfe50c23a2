"""Tripping and resuming: kill, write the sentinel, journal, and keep the lock in place whatever is done to it."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from killcord.daemon import systemd
from killcord.engine import records
from killcord.engine.verdicts import Breach
from killcord.errors import KillcordError
from killcord.store import sentinel
from killcord.store.journal import TamperedError
from killcord.text import plain

if TYPE_CHECKING:
    from killcord.daemon.supervisor import Supervisor


class Breaker:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.ledger, self.folder = supervisor, supervisor.ledger, supervisor.folder
        self.trip: records.Trip | None = None  # This process's latest.
        self.needs_sentinel = False
        self.disk_errors = 0

    def halt(self, breach: Breach) -> None:
        """The guardians confirm the deaths, and alerts follow from the journal."""
        supervisor = self.supervisor
        for lane in supervisor.lanes:
            if breach.effect != "stop" or lane.run == breach.run:
                lane.kill()
        if breach.effect == "stop":
            supervisor.commit()
        elif not self.ledger.engine.state.locked:
            if (run := self.ledger.engine.state.runs.get(breach.run)) and run.lane:
                breach.reason = f"in lane {run.lane}, {breach.reason}"
            self.trip = trip = self.ledger.engine.trip(breach, self.ledger.now())
            self._restore_sentinel()
            if supervisor.commit():
                self.ledger.journal.sync()
            systemd.notify(f"STATUS=locked: {plain(trip.reason)}")
            supervisor.desk.wake()
            supervisor.when_all_gone(lambda: supervisor.console.tell_lock(trip.rule, trip.reason, trip.report))
            supervisor.loop.call_later(0, supervisor.advance)

    def unlock(self, *, reset: bool) -> bool:
        supervisor = self.supervisor
        was_locked = self.ledger.resume(reset=reset)
        if was_locked:
            self.needs_sentinel = False
            supervisor.lookout.skip_old_lines()
            for lane in supervisor.lanes:
                lane.start_afresh()
            supervisor.console.say("resumed" + " with a fresh budget" * reset)
            supervisor.loop.call_later(0, supervisor.advance)
        return was_locked

    def look(self) -> None:
        """Compares the state folder and the log files with what they should be."""
        supervisor = self.supervisor
        try:
            self.ledger.inspect()
            if not supervisor.server.is_intact():
                raise TamperedError(f"the socket {supervisor.server.path} was deleted or replaced")
        except TamperedError as error:
            self.on_tamper(str(error))
        if not self.ledger.engine.state.locked:
            supervisor.lookout.poll()
            if breach := self.ledger.foreign_lock():
                self.halt(breach)
        elif self.needs_sentinel or supervisor.has_children():  # A dying agent may have deleted it.
            self._restore_sentinel()
        elif supervisor.service and not sentinel.find(self.folder.path):
            self.unlock(reset=False)
            supervisor.commit()

    def on_survivors(self, survivors: list[str]) -> None:
        named = ", ".join(survivors)
        self.halt(Breach("supervisor:survivors", f"the agent left processes that cannot be killed: {named}"))
        self.supervisor.warn(f"survivors:{named}", f"these processes survived the kill. End them by hand: {named}")
        if self.trip:
            with contextlib.suppress(OSError):
                self.ledger.write_sentinel(self.trip, survivors)

    def on_disk_error(self, error: Exception) -> None:
        if isinstance(error, TamperedError):
            return self.on_tamper(str(error))
        self.disk_errors += 1
        if not self.ledger.engine.state.locked:
            try:
                self.ledger.inspect()
            except TamperedError as tampered:
                return self.on_tamper(str(tampered))
        cause = getattr(error, "strerror", None) or repr(error)
        reason = f"the journal in {self.folder.path} cannot be written: {cause}. Fix that before you resume"
        return self.halt(Breach("journal:unwritable", reason))

    def on_tamper(self, what: str) -> None:
        """Kills before it mends, and mends before it locks: the journal must be whole to take the trip."""
        supervisor = self.supervisor
        self.disk_errors += 1
        for lane in supervisor.lanes:
            lane.kill()
        try:
            self.ledger.repair()
            supervisor.runtime.build()
            if not supervisor.server.is_intact():
                supervisor.server.listen()
            supervisor.console.publish()
        except (OSError, TamperedError, KillcordError) as error:
            supervisor.console.say(f"cannot repair {self.folder.path}: {plain(str(error))}")
        if self.ledger.engine.state.locked:  # Wiping the folder is not how a person resumes.
            self._restore_sentinel()
        else:
            self.halt(Breach("tamper", f"{what}. The counters were kept"))

    def _restore_sentinel(self) -> None:
        """Until it is written, this process stays locked, and the note of a running agent stays to lock the next."""
        self.needs_sentinel = not sentinel.find(self.folder.path)
        if self.needs_sentinel and (trip := self.ledger.engine.state.trip):
            try:
                self.ledger.write_sentinel(trip, [])
                self.needs_sentinel = False
            except OSError as error:
                self.supervisor.warn(
                    "journal:sentinel", f"cannot write the lock file in {self.folder.path}: {error.strerror}"
                )
