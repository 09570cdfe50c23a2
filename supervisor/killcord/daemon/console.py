"""What the supervisor tells a person: on its standard error, and in the file that `status` reads."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

import msgspec

from killcord.config.describe import bounds
from killcord.engine import records
from killcord.messages import lock_lines, report_lines
from killcord.store import disk
from killcord.store.folder import SupervisorInfo
from killcord.text import plain

if TYPE_CHECKING:
    from killcord.daemon.supervisor import Supervisor
    from killcord.process.spawn import Spec

_MAX_BACKLOG_BYTES = 16 << 20


class Console:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.folder, self.outlets = supervisor, supervisor.folder, supervisor.outlets
        self._containment = ""
        self._started_at = time.time()

    def say(self, first: str, *more: str) -> None:
        """The caller escapes whatever came from the agent."""
        terminal = self.supervisor.jobs.terminal
        end = "\r\n" if terminal and terminal.is_raw else "\n"
        if self.outlets[2].backlog < _MAX_BACKLOG_BYTES:
            self.outlets[2].write(f"killcord: {f'{end}  '.join((first, *more))}{end}".encode(errors="replace"))

    def tell(self, record: records.Record) -> None:
        if isinstance(record, records.Notice):
            self.say(("warning: " if record.level == "warning" else "") + plain(record.text))
        elif isinstance(record, records.Stopped) and record.report:
            self.say(plain(f"STOPPED: {record.reason}"), *report_lines(record.report))
        elif isinstance(record, records.Asked):
            question = "has an unknown outcome" if record.retry else "waits for approval"
            self.say(plain(f"{record.kind} {question}. See it with: {self.folder.command('approvals')}"))

    def tell_lock(self, rule: str, reason: str, report: records.Report | None) -> None:
        self.say(*lock_lines(rule, reason, report, self.folder.command("resume")))

    def announce(self, spec: Spec) -> None:
        """Says what is guarded, once."""
        if self._containment:
            return
        holds = ["process group", "subreaper" if spec["exact"] else "process scan (best effort)"]
        self._containment = ", ".join([*holds, *["cgroup"] * bool(spec["cgroup"]), "guardian"])
        config = self.supervisor.ledger.engine.config
        lines = [*bounds(config), f"containment: {self._containment}", *self._notes()]
        self.say(f"guarding {config.name}", *map(plain, lines))
        self.outlets[2].flush(0.05)  # Ahead of the agent's first words, unless our reader is stuck.
        self.publish()

    def publish(self) -> None:
        supervisor = self.supervisor
        info = SupervisorInfo(
            os.getpid(), supervisor.runtime.socket, supervisor.service, self._started_at, self._containment
        )
        info.notes = self._notes()
        disk.replace(self.folder.info_file, msgspec.json.encode(info), durable=False)

    def reset_screen(self) -> None:
        terminal = self.supervisor.jobs.terminal
        if terminal and (codes := terminal.screen_reset()):
            self.outlets[1].write(codes)
            self.outlets[1].flush(0.5)

    def _notes(self) -> list[str]:
        notes = list(dict.fromkeys(note for lane in self.supervisor.lanes for note in lane.launch.notes))
        if self.supervisor.ledger.enforced.is_disputed:
            notes.append(
                "the config changed while the agent ran, so both the old and the new bounds are in force. "
                f"To accept the new one, run: {self.folder.command('reload')}"
            )
        return notes
