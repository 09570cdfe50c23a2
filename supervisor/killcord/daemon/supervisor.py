"""Keeps what is wanted (up, locked, stopping) apart from what is so, and closes the gap.

An action's path: connection.py reads it, desk.py puts it to the engine, `commit` journals it, and then comes either
the reply or breaker.py's `halt`.
"""

from __future__ import annotations

import contextlib
import gc
import math
import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from killcord import fleet
from killcord.config.schema import Config
from killcord.daemon import launch, systemd
from killcord.daemon.alarm import Alarm
from killcord.daemon.breaker import Breaker
from killcord.daemon.connection import Connection
from killcord.daemon.console import Console
from killcord.daemon.desk import Desk
from killcord.daemon.jobs import Jobs
from killcord.daemon.lane import Lane
from killcord.daemon.lookout import Lookout
from killcord.daemon.rest import Rest
from killcord.daemon.server import Server, raise_descriptor_limit
from killcord.daemon.sidecars import Sidecars
from killcord.engine import records
from killcord.errors import EXIT_ERROR, EXIT_LOCKED
from killcord.loop import Loop, Worker
from killcord.process import guardian, leftovers
from killcord.process.outlet import Outlet
from killcord.process.tree import become_subreaper, is_exact
from killcord.store import disk, sentinel
from killcord.store.enforced import Enforced
from killcord.store.folder import StateFolder
from killcord.store.journal import TamperedError
from killcord.store.ledger import Ledger
from killcord.text import plain
from killcord.units import moment

if TYPE_CHECKING:
    from killcord.daemon.watch import Watch
    from killcord.fleet.liaison import Liaison

TICK_S = 1.0
SYNC_WITHIN_S = 0.05
MAX_DISK_STALL_S = 30.0
_ROUTINE = (records.Act, records.Turn, records.Reserve, records.Done)


class Supervisor:
    def __init__(self, folder: StateFolder, enforced: Enforced, *, service: bool) -> None:
        """The caller holds the folder's lock."""
        self.folder, self.service = folder, service
        self.is_stopping = False
        self.open_files = raise_descriptor_limit()
        self.outlets = {fd: Outlet(fd, may_break=not service) for fd in (1, 2)}
        self.loop = Loop()
        self.worker = Worker(self.loop, lambda error: self.breaker.on_disk_error(error))
        self.lanes: list[Lane] = []
        self.doomed: set[str] = set()  # Lanes whose tree has been sent SIGKILL.
        self._status = 0
        self._is_unsynced = False
        self._when_all_gone: list[Callable[[], object]] = []
        self._watch: Watch | None = None
        config = enforced.config
        self._orphaned = leftovers.clear_up(folder)
        self.ledger = Ledger(folder, enforced, self.worker.submit)
        self.runtime = launch.Runtime(folder, shared=bool(config.user))
        self.jobs = Jobs(self, len(config.lanes))
        self.breaker, self.console = Breaker(self), Console(self)
        self.lookout, self.desk = Lookout(self), Desk(self)
        self.alarm, self.rest, self.sidecars = Alarm(self), Rest(self), Sidecars(self)
        self.fleet = self._join_fleet() if config.fleet else None
        self.server = Server(
            self.loop,
            self.runtime.socket,
            shared=bool(config.user),
            whereabouts=self.whereabouts,
            now=self.ledger.now,
            handle=self.desk.dispatch,
            on_close=self.desk.on_close,
        )

    def _join_fleet(self) -> Liaison:
        fleet.require_extra()
        from killcord.fleet.liaison import Liaison

        return Liaison(self)

    def run(self) -> int:
        try:
            self._open()
            self.loop.run()
        finally:  # After a bug of ours, the guardians see us go, and lock.
            for lane in self.lanes:
                lane.kill()
                if lane.streams:
                    lane.streams.detach(restore=True)
        return self._close()

    def _open(self) -> None:
        ledger = self.ledger
        if is_exact():
            become_subreaper()
        launches, sidecars = launch.prepare(ledger.engine.config, self.runtime)
        self.lanes = [Lane(self, name, each) for name, each in launches.items()]
        ledger.save_enforced()
        self.console.publish()
        if ledger.is_locked():
            found = sentinel.read(path := sentinel.find(self.folder.path) or "")
            reason = f"{found['reason']} (since {moment(os.lstat(path).st_mtime)})"
            self.console.tell_lock(str(found["rule"]), reason, None)
            systemd.notify(f"STATUS=locked: {plain(reason)}")
        elif breach := ledger.foreign_lock() or self._orphaned:
            self.breaker.halt(breach)
        self._note_running()
        if self.service or not ledger.engine.state.locked:
            for sidecar in sidecars:
                self.sidecars.start(sidecar)
        self.commit()
        self.loop.call_later(TICK_S, self._tick)
        self.advance()
        self.sidecars.follow_alerts()
        systemd.notify("READY=1")
        if self.service and not self.has_children():
            self._start_watching()

    def _close(self) -> int:
        self.commit()
        self.server.close()
        with contextlib.suppress(OSError):  # The next start recovers from the journal alone.
            self.ledger.checkpoint()
            self.worker.wait(5)
            disk.remove(self.folder.info_file)
        self.runtime.remove()
        self.folder.unlock()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        cut_short = self.ledger.engine.state.locked or self.is_stopping
        if not (self.service or self.ledger.engine.state.locked or any(lane.status for lane in self.lanes)):
            self.console.tell_unfed()
        for outlet in self.outlets.values():  # Like the agent itself, we wait for a stuck reader, but not after a trip.
            outlet.finish(2.0 if cut_short else math.inf)
        if self.service:
            return 0
        if self.breaker.trip or self.ledger.engine.state.locked:
            return EXIT_LOCKED
        return next((lane.status for lane in self.lanes if lane.status), self._status)

    def whereabouts(self, pid: int) -> tuple[str | None, bool]:
        """The lane whose tree holds a process, and whether it is surely in none."""
        is_sure = pid >= 0
        for lane in self.lanes:
            if lane.child and pid > 0:  # 0 is a process outside our PID namespace.
                if found := lane.child.tree.contains(pid):
                    return lane.name, False
                is_sure &= found is not None
        return None, is_sure

    # Journalling

    def commit(self) -> bool:
        """Journals what the engine emitted. If that fails it trips, and the caller must allow nothing."""
        try:
            written = self.ledger.commit()
        except (OSError, TamperedError) as error:
            self.breaker.on_disk_error(error)
            return False
        if written and not self._is_unsynced:
            self._is_unsynced = True
            self.loop.call_later(SYNC_WITHIN_S, self._sync)
        for record in written:
            if type(record) not in _ROUTINE:
                self._react(record)
        if self.fleet:
            self.fleet.on_records(written)
        self.alarm.set()
        return True

    def reply_when_synced(self, connection: Connection, message: object) -> None:
        errors = self.breaker.disk_errors

        def reply() -> None:
            if errors == self.breaker.disk_errors:
                connection.reply(message)
            elif connection.is_outsider:
                connection.reply({"error": "the journal cannot be written. Fix the disk, then try again."})

        if self.commit():
            self.ledger.journal.sync()
        self.worker.then(reply)

    def warn(self, rule: str, text: str) -> None:
        self.ledger.engine.notice(rule, text, self.ledger.now())
        if self.ledger.engine.outbox:
            self.loop.call_later(0, self.commit)

    def _sync(self) -> None:
        self._is_unsynced = False
        self.ledger.journal.sync()

    def _react(self, record: records.Record) -> None:
        self.console.tell(record)
        if isinstance(record, records.Answered | records.Resolved | records.Clock | records.Stopped | records.Resume):
            self.desk.wake()
        if isinstance(record, records.Clock):
            self.alarm.clear()

    # Running

    def stop(self, number: int) -> None:
        """A stop that a person or the service manager asked for. It never locks."""
        if not self.is_stopping:
            self.is_stopping = True
            grace_s = self.ledger.engine.config.stop_grace  # A reload may have raised it past the unit's timeout.
            systemd.notify(f"STOPPING=1\nEXTEND_TIMEOUT_USEC={int((grace_s + 30) * 1e6)}")
            if not self.has_children():
                self._status = 128 + number
            for lane in self.lanes:
                if lane.child:
                    lane.child.order(guardian.STOPPING)
                    lane.kill_after(grace_s)
            self._note_running()
            self.advance()

    def give_up(self, why: str) -> None:
        """For when nothing is running, and nothing can be."""
        if not self.is_stopping and any(lane.wanted for lane in self.lanes):
            self.console.say(plain(why))
            self.is_stopping, self._status = True, EXIT_ERROR
            self.advance()

    def has_children(self) -> bool:
        return any(lane.child for lane in self.lanes)

    def when_all_gone(self, callback: Callable[[], object]) -> None:
        if self.has_children():
            self._when_all_gone.append(callback)
        else:
            callback()

    def advance(self) -> None:
        """Starts what should be running, and finishes when nothing is left to do."""
        state = self.ledger.engine.state
        is_over = self.is_stopping or (not self.service and (state.locked or self.breaker.trip is not None))
        if not (is_over or state.locked or self.rest.enforce()):
            for lane in self.lanes:
                if breach := self.ledger.foreign_lock():  # Before every start, whatever any watcher has seen.
                    return self.breaker.halt(breach)
                if not self.fleet or (lane.wanted and not lane.child and self.fleet.may_start(lane)):
                    lane.start_if_allowed()
        is_over |= not (self.service or any(lane.wanted for lane in self.lanes))
        if is_over and not self.has_children():
            self.loop.call_later(0, lambda: self.sidecars.finish(then=self._leave))
        return None

    def _leave(self) -> None:
        if self.fleet:
            self.fleet.leave(self.loop.stop)
        else:
            self.loop.stop()

    def before_start(self) -> None:
        try:
            sentinel.reserve(self.folder.path, self.folder.command("resume"))
        except OSError as error:
            self.breaker.on_disk_error(error)
        self._note_running()

    def after_start(self) -> None:
        self._note_running()
        systemd.notify("STATUS=running")
        self._start_watching()

    def after_exit(self) -> None:
        self.commit()
        self._note_running()
        if not self.has_children():
            callbacks, self._when_all_gone = self._when_all_gone, []
            for callback in callbacks:
                callback()
        self.advance()

    def _note_running(self) -> None:
        """Also records whether a change to the config's file could be the agent's."""
        trees = [lane.noted for lane in self.lanes if lane.noted]
        enforced = self.ledger.enforced
        try:
            if trees or not self.breaker.needs_sentinel:
                leftovers.note(self.folder, trees, stopping=self.is_stopping)
                self.ledger.seal(self.folder.running)
            if enforced.suspect != (suspect := bool(trees) or (enforced.suspect and enforced.file_changed())):
                enforced.suspect = suspect
                self.ledger.save_enforced()
        except OSError as error:
            self.breaker.on_disk_error(error)

    def follow_config(self, old: Config) -> None:
        """After a reload."""
        config = self.ledger.engine.config
        self.rest = Rest(self)
        self.lookout.follow_config()
        if self.fleet:
            self.fleet.replica.reconnect("the config was reloaded")  # To join again, with the new limits.
        if (old.telegram, old.alerts, old.approval) != (config.telegram, config.alerts, config.approval):
            self.sidecars.follow_alerts()
        if self.commit():
            self.ledger.checkpoint()
        self.console.publish()
        self.desk.wake()

    def _start_watching(self) -> None:
        if not self._watch:  # Imported late, so that the agent does not wait for it.
            from killcord.daemon.watch import Watch

            self._watch = Watch(self.loop, self.breaker.look)
            gc.freeze()
        self._watch.cover((self.folder.path, self.folder.journal, self.runtime.path), self.lookout.logs)

    def _tick(self) -> None:
        self.loop.call_later(TICK_S, self._tick)
        systemd.ping()
        for lane in self.lanes:
            lane.tick()
        if self.worker.tick() * TICK_S > MAX_DISK_STALL_S:
            self.breaker.on_disk_error(OSError(0, f"the disk has not answered for {MAX_DISK_STALL_S:.0f}s"))
        self.ledger.journal.audit()
        self.breaker.look()
        if self._watch:
            self._start_watching()
        self.alarm.ring()
        if self.fleet:
            self.fleet.tick()
        self.advance()
