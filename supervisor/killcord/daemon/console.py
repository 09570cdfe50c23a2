"""What the supervisor tells a person: on its standard error, and in the file that `status` reads."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

import msgspec

from killcord.config.describe import bounds, limit_words
from killcord.config.schema import BUILT_IN_LIMITS
from killcord.engine import records
from killcord.insight.unfed import unfed_bounds
from killcord.messages import lock_lines, report_lines
from killcord.store import disk
from killcord.store.folder import SupervisorInfo
from killcord.text import plain
from killcord.units import moment

if TYPE_CHECKING:
    from killcord.daemon.supervisor import Supervisor
    from killcord.process.spawn import Spec

_MAX_BACKLOG_BYTES = 16 << 20
_LONG_HOLD_S = 10.0
_TIME_TO_READ_S = 3.0


class Console:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.folder, self.outlets = supervisor, supervisor.folder, supervisor.outlets
        self._containment = ""
        self._started_at = time.time()
        self._told: set[str] = set()
        self._unfed_at_start = self._unfed()  # A start of the agent forgets what the last one fed.

    def say(self, first: str, *more: str) -> None:
        """The caller escapes whatever came from the agent."""
        terminal = self.supervisor.jobs.terminal
        end = "\r\n" if terminal and terminal.is_raw else "\n"
        if self.outlets[2].backlog < _MAX_BACKLOG_BYTES:
            self.outlets[2].write(f"killcord: {f'{end}  '.join((first, *more))}{end}".encode(errors="replace"))

    def tell(self, record: records.Record) -> None:
        if isinstance(record, records.Notice):
            self._told.add(record.rule)
            self.say(("warning: " if record.level == "warning" else "") + plain(record.text))
        elif isinstance(record, records.Stopped) and record.report:
            self.say(plain(f"STOPPED: {record.reason}"), *report_lines(record.report))
        elif isinstance(record, records.Asked):
            question = "has an unknown outcome" if record.retry else "waits for approval"
            self.say(plain(f"{record.kind} {question}. See it with: {self.folder.command('approvals')}"))
        elif isinstance(record, records.Held) and record.until and record.until - record.at > _LONG_HOLD_S:
            self.remind(f"{record.rule}:held", self.wait_words(record.kind or "a request", record.rule, record.until))

    def remind(self, rule: str, text: str) -> None:
        """A notice is not repeated for hours, but whoever started this process has yet to hear why nothing happens."""
        if rule not in self._told:
            self._told.add(rule)
            self.say(plain(text))

    def wait_words(self, what: str, rule: str, until: float | None) -> str:
        family, _, bound = rule.partition(":")
        text = f"{what} is held" + (f" until {moment(until)}" if until else "")
        if family == "limit":
            return f"{text}: the limit of {bound} is full. For a fresh budget: {self.folder.command('resume --reset')}"
        return f"{text}: {family.replace('_', ' ')} {bound}".rstrip()

    def tell_cut_off(self, lane: str, *, after: int) -> None:
        """Of the keyed actions since record `after` that have no result."""
        for intent in self.supervisor.ledger.engine.state.intents.values():
            if intent.n > after and intent.lane == lane:
                what = plain(f"{intent.kind} {intent.preview}".strip())
                self.say(
                    f"{what} was cut off: it may or may not have happened.",
                    "It is not tried again until a check or a person says so.",
                )

    def tell_unfed(self) -> None:
        """At the end, of the bounds that a person set."""
        built_in = tuple(f"limit of {limit_words(limit)}:" for limit in BUILT_IN_LIMITS)
        if self._containment and (unfed := [line for line in self._unfed() if not line.startswith(built_in)]):
            self.say("nothing fed these bounds, so they could not have stopped this run:", *map(plain, unfed))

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
        by_cause: dict[str, list[str]] = {}
        for bound, _, cause in (line.partition(": ") for line in self._unfed_at_start):
            by_cause.setdefault(cause, []).append(bound)
        lines += [f"not fed yet, as {cause}: {'; '.join(unfed)}" for cause, unfed in by_cause.items()]
        self.say(f"guarding {config.name}", *map(plain, lines))
        self.outlets[2].flush(0.05)  # Ahead of the agent's first words, unless our reader is stuck.
        self.publish()
        if spec["foreground"] and any(line.startswith("WARNING") for line in lines):
            time.sleep(_TIME_TO_READ_S)  # A full-screen agent is about to hide it.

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

    def _unfed(self) -> list[str]:
        return unfed_bounds(self.supervisor.ledger.engine, self.supervisor.ledger.now())

    def _notes(self) -> list[str]:
        notes = list(dict.fromkeys(note for lane in self.supervisor.lanes for note in lane.launch.notes))
        if self.supervisor.ledger.enforced.is_disputed:
            notes.append(
                "the config changed while the agent ran, so both the old and the new bounds are in force. "
                f"To accept the new one, run: {self.folder.command('reload')}"
            )
        return notes
