"""Joins the config's lockout rules to the places that they watch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from killcord.config.schema import Lockout
from killcord.daemon.lockouts import Scanner
from killcord.daemon.logfile import LogFile
from killcord.engine.verdicts import Breach
from killcord.process.streams import Watcher
from killcord.text import preview

if TYPE_CHECKING:
    from killcord.daemon.lane import Lane
    from killcord.daemon.supervisor import Supervisor


class Lookout:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self.logs: dict[str, LogFile] = {}
        self.follow_config()

    def follow_config(self) -> None:
        wanted = {rule.file for rule in self.supervisor.ledger.engine.config.lockout if rule.file}
        for path in self.logs.keys() - wanted:
            self.logs.pop(path).close()
        for path in wanted - self.logs.keys():
            self.logs[path] = LogFile(self.supervisor.loop, path, self._scanner(path, None))

    def for_output(self, lane: Lane) -> Callable[[], Watcher] | None:
        return (lambda: self._scanner("", lane).feed) if self._rules("") else None

    def catch_up(self) -> None:
        """Before each verdict: a lockout that the agent wrote before it asked must not lose the race to the socket."""
        for lane in self.supervisor.lanes:
            for relay in lane.streams.relays if lane.streams else ():
                relay.catch_up()
        self.poll()

    def poll(self, *, to_the_end: bool = False) -> None:
        for log in self.logs.values():
            log.poll(to_the_end=to_the_end)
            if log.problem:
                self.supervisor.warn(f"lockout:{log.path}", f"{log.problem}. Its lockout rule guards nothing for now.")

    def skip_old_lines(self) -> None:
        for log in self.logs.values():
            log.skip_old_lines()

    def _rules(self, file: str) -> list[Lockout]:
        return [rule for rule in self.supervisor.ledger.engine.config.lockout if rule.file == file]

    def _scanner(self, file: str, lane: Lane | None) -> Scanner:
        def on_match(rule: Lockout, line: str) -> None:
            source = file or "the agent's output"
            reason = f"{source} showed /{rule.match}/: {preview(line, 300)}"
            if rule.on_breach == "warn":
                self.supervisor.warn(f"lockout:{rule.match}", reason)
            else:
                self.supervisor.breaker.halt(Breach(f"lockout:{rule.match}", reason, run=lane.run if lane else ""))

        return Scanner(self.supervisor.loop, lambda: self._rules(file), on_match)
