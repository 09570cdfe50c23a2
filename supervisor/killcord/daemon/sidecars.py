"""Keeps helper processes running. Whatever is heavy or talks to the network lives in one, away from the kill."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from killcord.alerts.wiring import alerts_sidecar
from killcord.daemon.launch import Sidecar, own_environment, sidecar_argv
from killcord.loop import Loop
from killcord.process.tree import send
from killcord.store.folder import StateFolder

if TYPE_CHECKING:
    from killcord.daemon.supervisor import Supervisor

_RESTART_AFTER_S = (0.1, 30.0)


class Sidecars:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self._running: dict[str, RunningSidecar] = {}
        self._then: Callable[[], None] | None = None

    def start(self, sidecar: Sidecar) -> None:
        supervisor = self.supervisor

        def on_exit(complaint: str) -> None:
            if complaint:
                supervisor.warn(f"sidecar:{sidecar.module}", complaint)
            if self._then:
                self.finish(then=self._then)

        env = own_environment(supervisor.runtime)
        self._running[sidecar.module] = RunningSidecar(supervisor.loop, sidecar, supervisor.folder, env, on_exit)

    def follow_alerts(self) -> None:
        """Starts the alerts helper afresh, if the config has a use for one."""
        if running := self._running.pop("killcord.alerts", None):
            running.finish()
        if sidecar := alerts_sidecar(self.supervisor.ledger.engine.config):
            self.start(sidecar)

    def finish(self, *, then: Callable[[], None]) -> None:
        """They still have the socket meanwhile, to settle the last bill and to send the last alert."""
        self._then = then
        for sidecar in self._running.values():
            sidecar.finish()
        if not any(sidecar.pid for sidecar in self._running.values()):
            then()


class RunningSidecar:
    def __init__(
        self, loop: Loop, sidecar: Sidecar, folder: StateFolder, env: dict[str, str], on_exit: Callable[[str], None]
    ) -> None:
        """`on_exit` is given a complaint, or "" after an exit that was asked for."""
        self.loop, self.sidecar, self.env, self.on_exit = loop, sidecar, env, on_exit
        self.argv = sidecar_argv(sidecar, folder)
        self.pid = 0
        self._lifeline = -1
        self._wanted = True
        self._started_at, self._delay = 0.0, _RESTART_AFTER_S[0]
        self._start()

    def finish(self) -> None:
        if self._wanted:
            self._wanted = False
            self._cut_lifeline()
            self.loop.call_later(self.sidecar.linger_s, self._kill)

    def _start(self) -> None:
        if not self._wanted:
            return
        reader, self._lifeline = os.pipe()
        for fd in self.sidecar.fds:
            os.set_inheritable(fd, True)
        try:
            actions = [(os.POSIX_SPAWN_DUP2, reader, 0), (os.POSIX_SPAWN_DUP2, 2, 1)]
            self.pid = os.posix_spawn(self.argv[0], self.argv, self.env, file_actions=actions, setsid=True)
            self.loop.watch_child(self.pid, self._on_change)
        except OSError as error:
            self._retry(f"could not start ({error.strerror})")
        finally:
            os.close(reader)
            for fd in self.sidecar.fds:
                os.set_inheritable(fd, False)
        self._started_at = time.monotonic()

    def _on_change(self, status: int) -> None:
        if os.WIFSTOPPED(status):
            return send(self.pid, signal.SIGCONT)
        self.pid = 0
        if self._wanted:
            return self._retry(f"exited with status {os.waitstatus_to_exitcode(status)}")
        return self.on_exit("")

    def _retry(self, what: str) -> None:
        self._cut_lifeline()
        shortest, longest = _RESTART_AFTER_S
        self._delay = shortest if time.monotonic() - self._started_at > 2 * longest else min(2 * self._delay, longest)
        self.loop.call_later(self._delay, self._start)
        self.on_exit(f"the helper {self.sidecar.module} {what}; it is being restarted")

    def _cut_lifeline(self) -> None:
        if self._lifeline >= 0:
            os.close(self._lifeline)
            self._lifeline = -1

    def _kill(self) -> None:
        if self.pid:
            send(self.pid, signal.SIGKILL)
