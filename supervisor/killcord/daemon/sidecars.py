"""Keeps a helper process running. Whatever is heavy or talks to the network lives in one, away from the kill."""

import os
import signal
import time
from collections.abc import Callable

from killcord.daemon.launch import Sidecar, sidecar_argv
from killcord.loop import Loop
from killcord.process.tree import send
from killcord.store.folder import StateFolder

_RESTART_AFTER_S = (0.1, 30.0)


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
