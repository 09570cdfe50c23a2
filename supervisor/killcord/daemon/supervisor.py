"""Keeps what is wanted (up, locked, stopping) apart from what is so, and closes the gap.

An action's path: connection.py reads it, `dispatch` routes it, desk.py puts it to the engine, `commit` journals it,
and then comes either the reply or `halt`.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from killcord import protocol
from killcord.alerts.wiring import alerts_sidecar
from killcord.config.describe import bounds
from killcord.config.schema import Config
from killcord.daemon import launch, systemd
from killcord.daemon.connection import Connection
from killcord.daemon.controls import Controls
from killcord.daemon.desk import Desk
from killcord.daemon.jobs import Jobs
from killcord.daemon.lane import Lane
from killcord.daemon.lookout import Lookout
from killcord.daemon.loop import Loop, Timer, Worker
from killcord.daemon.server import Server, raise_descriptor_limit
from killcord.daemon.sidecars import RunningSidecar
from killcord.engine import records
from killcord.engine.rules.quiet_hours import Schedule
from killcord.engine.verdicts import Breach
from killcord.errors import EXIT_LOCKED, KillcordError, RequestError
from killcord.messages import lock_lines, report_lines
from killcord.process import guardian, leftovers
from killcord.process.containment import describe_containment
from killcord.process.outlet import Outlet
from killcord.process.tree import PR_SET_CHILD_SUBREAPER, is_exact, prctl
from killcord.store import disk, sentinel
from killcord.store.enforced import Enforced
from killcord.store.folder import StateFolder, SupervisorInfo
from killcord.store.journal import TamperedError
from killcord.store.ledger import Ledger
from killcord.text import plain
from killcord.units import moment

if TYPE_CHECKING:
    from killcord.daemon.watch import Watch
    from killcord.process.spawn import Spec

TICK_S = 1.0
SYNC_WITHIN_S = 0.05
MAX_DISK_STALL_S = 30.0
_CHECKPOINT_EVERY_RECORDS = 5000
_REST_GRACE_S = 3.0
_ROUTINE = (records.Act, records.Turn, records.Done)


class Supervisor:
    def __init__(self, folder: StateFolder, enforced: Enforced, *, service: bool) -> None:
        """The caller holds the folder's lock."""
        self.folder, self.service = folder, service
        self.is_stopping = False
        self.open_files = raise_descriptor_limit()
        self.outlets = {1: Outlet(1), 2: Outlet(2)}
        self.loop = Loop()
        self.worker = Worker(self.loop, self.on_disk_error)
        self.lanes: list[Lane] = []
        self.doomed: set[str] = set()  # Lanes whose tree has been sent SIGKILL.
        self.sidecars: dict[str, RunningSidecar] = {}
        self._status = 0
        self._trip: records.Trip | None = None
        self._needs_sentinel = self._is_finishing = self._is_unsynced = False
        self._disk_errors = 0
        self._when_all_gone: list[Callable[[], object]] = []
        self._alarm: tuple[float, Timer] | None = None
        self._watch: Watch | None = None
        config = enforced.config
        self._orphaned = leftovers.clear_up(folder)
        self.ledger = Ledger(folder, enforced, self.worker.submit)
        self.runtime = launch.Runtime(folder, shared=bool(config.user))
        self.jobs = Jobs(self, len(config.lanes))
        self.lookout, self.desk = Lookout(self), Desk(self)
        self._routes = self._route(self.desk, Controls(self))
        self.server = Server(
            self.loop,
            self.runtime.socket,
            shared=bool(config.user),
            whereabouts=self.whereabouts,
            now=self.ledger.now,
            handle=self.dispatch,
            on_close=self.desk.on_close,
        )
        self._info = SupervisorInfo(os.getpid(), self.runtime.socket, service, time.time(), "")
        self._rest = Schedule(hours for hours in config.quiet_hours if hours.on_breach == "sleep")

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
            prctl(PR_SET_CHILD_SUBREAPER, 1)
        launches, sidecars = launch.prepare(ledger.engine.config, self.runtime)
        self.lanes = [Lane(self, name, each) for name, each in launches.items()]
        ledger.enforced.save(self.folder, durable=False)
        self._publish()
        if ledger.is_locked():
            found = sentinel.read(sentinel.find(self.folder.path) or "")
            reason = f"{found['reason']} (since {found.get('detected_at', 'earlier')})"
            self.say(*lock_lines(str(found["rule"]), reason, None, self._resume_command()))
        elif breach := ledger.foreign_lock() or self._orphaned:
            self.halt(breach)
        self._note_running()
        if self.service or not ledger.engine.state.locked:
            for sidecar in sidecars:
                self._start_sidecar(sidecar)
        self.commit()
        self.loop.call_later(TICK_S, self._tick)
        self.advance()
        self._follow_alerts()
        systemd.notify("READY=1")
        if self.service and not any(lane.child for lane in self.lanes):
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
        for outlet in self.outlets.values():  # Like the agent itself, we wait for a slow reader, but not after a trip.
            outlet.flush(2.0 if cut_short else None)
        if self.service:
            return 0
        if self._trip or self.ledger.engine.state.locked:
            return EXIT_LOCKED
        return next((lane.status for lane in self.lanes if lane.status), self._status)

    # Requests

    @staticmethod
    def _route(desk: Desk, controls: Controls) -> dict[type, Callable[[Connection, Any], None]]:
        return {
            protocol.Act: desk.act,
            protocol.Turn: desk.turn,
            protocol.Done: desk.done,
            protocol.Begin: desk.begin,
            protocol.End: desk.end,
            protocol.Observe: desk.observe,
            protocol.Resolve: desk.once.resolve,
            protocol.Parked: desk.parked,
            protocol.Trip: controls.trip,
            protocol.Resume: controls.resume,
            protocol.Reload: controls.reload,
            protocol.Answer: controls.answer,
            protocol.Notify: controls.notify,
        }

    def dispatch(self, connection: Connection, request: protocol.AnyRequest) -> None:
        if isinstance(request, protocol.Admission) and self.is_doomed(connection):
            return
        try:
            self._routes[type(request)](connection, request)
        except RequestError as error:
            connection.reply({"error": str(error)})
        except OSError as error:
            self.on_disk_error(error)

    def whereabouts(self, pid: int) -> tuple[str | None, bool]:
        """The lane whose tree holds a process, and whether it is surely in none."""
        is_sure = pid >= 0
        for lane in self.lanes:
            if lane.child and pid > 0:  # 0 is a process outside our PID namespace.
                if found := lane.child.tree.contains(pid):
                    return lane.name, False
                is_sure &= found is not None
        return None, is_sure

    def is_doomed(self, connection: Connection) -> bool:
        """A process that has been sent SIGKILL is allowed nothing, and told nothing."""
        return connection.lane in self.doomed

    def commit(self) -> bool:
        """Journals what the engine emitted. If that fails it trips, and the caller must allow nothing."""
        try:
            written = self.ledger.commit()
        except TamperedError as error:
            self._on_tamper(str(error))
            return False
        except OSError as error:
            self.on_disk_error(error)
            return False
        if written and not self._is_unsynced:
            self._is_unsynced = True
            self.loop.call_later(SYNC_WITHIN_S, self._sync)
        for record in written:
            if type(record) not in _ROUTINE:
                self._react(record)
        due = self.ledger.engine.timers.next_due()
        if due is not None and (not self._alarm or due < self._alarm[0]):
            self._set_alarm(due)
        return True

    def reply_when_synced(self, connection: Connection, message: object) -> None:
        errors = self._disk_errors

        def reply() -> None:
            if errors == self._disk_errors:
                connection.reply(message)
            elif connection.is_outsider:
                connection.reply({"error": "the journal cannot be written. Fix the disk, then try again."})

        if self.commit():
            self.ledger.journal.sync()
        self.worker.then(reply)

    def _sync(self) -> None:
        self._is_unsynced = False
        self.ledger.journal.sync()

    def _react(self, record: records.Record) -> None:
        if isinstance(record, records.Notice):
            self.say(("warning: " if record.level == "warning" else "") + plain(record.text))
        elif isinstance(record, records.Stopped) and record.report:
            self.say(plain(f"STOPPED: {record.reason}"), *report_lines(record.report))
        elif isinstance(record, records.Asked):
            question = "has an unknown outcome" if record.retry else "waits for approval"
            self.say(plain(f"{record.kind} {question}. See it with: {self.folder.command('approvals')}"))
        if isinstance(record, records.Answered | records.Resolved | records.Clock | records.Stopped | records.Resume):
            self.desk.wake()
        if isinstance(record, records.Clock) and self._alarm:
            self._set_alarm(record.at)

    def _set_alarm(self, due: float) -> None:
        if self._alarm:
            self._alarm[1].cancel()
        self._alarm = due, self.loop.call_later(max(0.0, due - self.ledger.now()), self._on_alarm)

    def _on_alarm(self) -> None:
        self._alarm = None
        self._fire_timers()

    def _fire_timers(self) -> None:
        while not self.ledger.engine.state.locked and (breach := self.ledger.engine.tick(self.ledger.now())):
            self.halt(breach)
        if not self.ledger.engine.state.locked:
            self.commit()

    # Stopping

    def halt(self, breach: Breach) -> None:
        """Kill, write the sentinel, journal. The guardians confirm the deaths, and alerts follow from the journal."""
        if breach.effect == "stop":
            for lane in self.lanes:
                if lane.run == breach.run:
                    lane.kill()
            self.commit()
            return
        for lane in self.lanes:
            lane.kill()
        if self.ledger.engine.state.locked:
            return
        self._trip = trip = self.ledger.engine.trip(breach, self.ledger.now())
        self._needs_sentinel = not sentinel.find(self.folder.path)
        self._ensure_sentinel()
        if self.commit():
            self.ledger.journal.sync()
        systemd.notify(f"STATUS=locked: {plain(trip.reason)}")
        self.desk.wake()
        self.when_all_gone(lambda: self.say(*lock_lines(trip.rule, trip.reason, trip.report, self._resume_command())))
        self.loop.call_later(0, self.advance)

    def _ensure_sentinel(self) -> None:
        """Until it is written, this process stays locked, and the note of a running agent stays to lock the next."""
        if self._needs_sentinel and self._trip:
            try:
                self.ledger.write_sentinel(self._trip, [])
                self._needs_sentinel = False
            except OSError as error:
                self.warn("journal:sentinel", f"cannot write the sentinel in {self.folder.path}: {error.strerror}")

    def on_disk_error(self, error: Exception) -> None:
        self._disk_errors += 1
        if not self.ledger.engine.state.locked:
            try:
                self.ledger.inspect()
            except TamperedError as tampered:
                return self._on_tamper(str(tampered))
        cause = getattr(error, "strerror", None) or repr(error)
        return self.halt(Breach("journal:unwritable", f"the journal in {self.folder.path} cannot be written: {cause}"))

    def _on_tamper(self, what: str) -> None:
        """Kills before it mends, and mends before it locks: the journal must be whole to take the trip."""
        self._disk_errors += 1
        for lane in self.lanes:
            lane.kill()
        was_locked = self.ledger.engine.state.locked
        try:
            self.ledger.repair()
            self.runtime.build()
            if not self.server.is_intact():
                self.server.listen()
            self._publish()
        except (OSError, TamperedError, KillcordError) as error:
            self.say(f"cannot repair {self.folder.path}: {plain(str(error))}")
        if was_locked:  # Wiping the folder is not how a person resumes.
            self._needs_sentinel = not sentinel.find(self.folder.path)
            self._ensure_sentinel()
        else:
            self.halt(Breach("tamper", f"{what}. The counters were kept"))

    def stop(self, number: int) -> None:
        """A stop that a person or the service manager asked for. It never locks."""
        if not self.is_stopping:
            self.is_stopping = True
            systemd.notify("STOPPING=1")
            if not any(lane.child for lane in self.lanes):
                self._status = 128 + number
            for lane in self.lanes:
                if lane.child:
                    lane.child.order(guardian.STOPPING)
                    lane.kill_after(self.ledger.engine.config.stop_grace)
            self._note_running()
            self.advance()

    def unlock(self, *, reset: bool) -> bool:
        was_locked = self.ledger.resume(reset=reset)
        if was_locked:
            self._needs_sentinel = False
            self.lookout.skip_old_lines()
            for lane in self.lanes:
                lane.start_afresh()
            self.say("resumed" + " with a fresh budget" * reset)
            self.loop.call_later(0, self.advance)
        return was_locked

    def when_all_gone(self, callback: Callable[[], object]) -> None:
        if any(lane.child for lane in self.lanes):
            self._when_all_gone.append(callback)
        else:
            callback()

    # Running

    def advance(self) -> None:
        """Starts what should be running, and finishes when nothing is left to do."""
        state = self.ledger.engine.state
        is_over = self.is_stopping or (not self.service and (state.locked or self._trip is not None))
        if not (is_over or state.locked or self._is_resting()):
            for lane in self.lanes:
                if breach := self.ledger.foreign_lock():  # Before every start, whatever any watcher has seen.
                    return self.halt(breach)
                lane.start_if_allowed()
        is_over |= not (self.service or any(lane.wanted for lane in self.lanes))
        if is_over and not any(lane.child for lane in self.lanes):
            self.loop.call_later(0, self._finish)
        return None

    def _finish(self) -> None:
        """Sidecars still have the socket, to settle the last bill and to send the last alert."""
        self._is_finishing = True
        running = [sidecar for sidecar in self.sidecars.values() if sidecar.pid]
        for sidecar in self.sidecars.values():
            sidecar.finish()
        if not running:
            self.loop.stop()

    def _is_resting(self) -> bool:
        now = self.ledger.now()
        if not self._rest.is_quiet(now):
            return False
        for lane in self.lanes:
            lane.rest(min(_REST_GRACE_S, self.ledger.engine.config.stop_grace))
        if not self.ledger.engine.state.is_muted("quiet_hours:sleep", now):
            until = self._rest.next_change(now)
            text = f"quiet hours: the agent sleeps until {moment(until)}"
            self.ledger.engine.emit(records.Notice(0, 0, "info", "quiet_hours:sleep", text, mute=until - now), now)
            self.commit()
        return True

    def before_start(self) -> None:
        try:
            sentinel.reserve(self.folder.path)
        except OSError as error:
            self.on_disk_error(error)
        self._note_running()

    def announce(self, spec: Spec) -> None:
        """Says what is guarded, once."""
        if self._info.containment:
            return
        config = self.ledger.engine.config
        self._info.containment = describe_containment(spec)
        self._info.notes = list(dict.fromkeys(note for lane in self.lanes for note in lane.launch.notes))
        if self.ledger.enforced.is_disputed:
            self._info.notes.append(
                "the config changed while the agent ran, so both the old and the new bounds are in force. "
                f"To accept the new one, run: {self.folder.command('reload')}"
            )
        lines = [*bounds(config), f"containment: {self._info.containment}", *self._info.notes]
        self.say(f"guarding {config.name}", *map(plain, lines))
        self.outlets[2].flush(0.05)  # Ahead of the agent's first words, unless our reader is stuck.
        self._publish()

    def after_start(self) -> None:
        self._note_running()
        systemd.notify("STATUS=running")
        self._start_watching()

    def last_look(self, lane: Lane, survivors: list[str]) -> None:
        self.server.accept()
        for connection in list(self.server.connections):
            if not connection.is_outsider and connection.lane in (lane.name, None):
                connection.last_words()
        self.lookout.poll(to_the_end=True)
        self.look()
        if survivors:
            named = ", ".join(survivors)
            self.halt(Breach("supervisor:survivors", f"the agent left processes that cannot be killed: {named}"))
            self.warn(f"survivors:{named}", f"these processes survived the kill. End them by hand: {named}")
            if self._trip:
                with contextlib.suppress(OSError):
                    self.ledger.write_sentinel(self._trip, survivors)

    def after_exit(self) -> None:
        self.commit()
        self._note_running()
        if not any(lane.child for lane in self.lanes):
            callbacks, self._when_all_gone = self._when_all_gone, []
            for callback in callbacks:
                callback()
        self.advance()

    def _note_running(self) -> None:
        """Also records whether a change to the config's file could be the agent's."""
        trees = [lane.noted for lane in self.lanes if lane.noted]
        enforced = self.ledger.enforced
        try:
            if trees or not self._needs_sentinel:
                leftovers.note(self.folder, trees, stopping=self.is_stopping)
            if enforced.suspect != (suspect := bool(trees) or (enforced.suspect and enforced.file_changed())):
                enforced.suspect = suspect
                enforced.save(self.folder, durable=False)
        except OSError as error:
            self.on_disk_error(error)

    def follow_config(self, old: Config) -> None:
        """After a reload."""
        config = self.ledger.engine.config
        self._rest = Schedule(hours for hours in config.quiet_hours if hours.on_breach == "sleep")
        self._info.notes = [note for note in self._info.notes if not note.startswith("the config changed")]
        self.lookout.follow_config()
        if (old.telegram, old.alerts, old.approval) != (config.telegram, config.alerts, config.approval):
            self._follow_alerts()
        if self.commit():
            self.ledger.checkpoint()
        self._publish()
        self.desk.wake()

    def _follow_alerts(self) -> None:
        if running := self.sidecars.pop("killcord.alerts", None):
            running.finish()
        if sidecar := alerts_sidecar(self.ledger.engine.config):
            self._start_sidecar(sidecar)

    def _start_sidecar(self, sidecar: launch.Sidecar) -> None:
        def on_exit(complaint: str) -> None:
            if complaint:
                self.warn(f"sidecar:{sidecar.module}", complaint)
            if self._is_finishing:
                self._finish()

        env = launch.own_environment(self.runtime)
        self.sidecars[sidecar.module] = RunningSidecar(self.loop, sidecar, self.folder, env, on_exit)

    # Watching

    def _start_watching(self) -> None:
        if not self._watch:  # Imported late, so that the agent does not wait for it.
            from killcord.daemon.watch import Watch

            self._watch = Watch(self.loop, self.look)
            gc.freeze()
        self._watch.cover((self.folder.path, self.folder.journal, self.runtime.path), self.lookout.logs)

    def look(self) -> None:
        """Compares the state folder and the log files with what they should be."""
        try:
            self.ledger.inspect()
            if not self.server.is_intact():
                raise TamperedError(f"the socket {self.server.path} was deleted or replaced")
        except TamperedError as error:
            self._on_tamper(str(error))
        self._ensure_sentinel()
        if not self.ledger.engine.state.locked:
            self.lookout.poll()
            if breach := self.ledger.foreign_lock():
                self.halt(breach)
        elif not (self._needs_sentinel or sentinel.find(self.folder.path)):
            if any(lane.child for lane in self.lanes):
                self._needs_sentinel = True  # The dying agent may have deleted it.
                self._ensure_sentinel()
            elif self.service:
                self.unlock(reset=False)
                self.commit()

    def _tick(self) -> None:
        self.loop.call_later(TICK_S, self._tick)
        systemd.ping()
        for lane in self.lanes:
            lane.tick()
        if self.worker.busy_for() > MAX_DISK_STALL_S:
            self.on_disk_error(OSError(0, f"the disk has not answered for {MAX_DISK_STALL_S:.0f}s"))
        self.look()
        if self._watch:
            self._start_watching()
        self._fire_timers()
        self.advance()
        if self.ledger.engine.state.n - self.ledger.journal.checkpointed >= _CHECKPOINT_EVERY_RECORDS and self.commit():
            self.ledger.checkpoint()

    # Telling

    def say(self, first: str, *more: str) -> None:
        """The caller escapes whatever came from the agent."""
        end = "\r\n" if self.jobs.terminal and self.jobs.terminal.is_raw else "\n"
        if self.outlets[2].backlog < 1 << 24:
            self.outlets[2].write(f"killcord: {f'{end}  '.join((first, *more))}{end}".encode(errors="replace"))

    def warn(self, rule: str, text: str) -> None:
        self.ledger.engine.notice(rule, text, self.ledger.now())
        if self.ledger.engine.outbox:
            self.loop.call_later(0, self.commit)

    def reset_screen(self) -> None:
        if self.jobs.terminal and (codes := self.jobs.terminal.screen_reset()):
            self.outlets[1].write(codes)
            self.outlets[1].flush(0.5)

    def _resume_command(self) -> str:
        return self.folder.command("resume")

    def _publish(self) -> None:
        disk.replace(self.folder.info_file, msgspec.json.encode(self._info), durable=False)
