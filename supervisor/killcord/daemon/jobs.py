"""Signals and job control: the agent gets what it would have got without us, and none of it locks."""

from __future__ import annotations

import os
import signal
import time
from functools import partial
from typing import TYPE_CHECKING

from killcord.process import guardian
from killcord.process.spawn import catchable_signals
from killcord.process.terminal import Terminal
from killcord.process.tree import send

if TYPE_CHECKING:
    from killcord.daemon.lane import Lane
    from killcord.daemon.supervisor import Supervisor

# A terminal sends these to a whole group, so we do too. The others go to the agent's first process.
_TO_GROUP = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP, signal.SIGWINCH)
_TO_PROCESS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_ENDING = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM)


class Jobs:
    def __init__(self, supervisor: Supervisor, lanes: int) -> None:
        self.supervisor = supervisor
        self.terminal = Terminal.open() if lanes == 1 else None
        self._asked_to_suspend = False
        ignored = {number for number in catchable_signals() if signal.getsignal(number) == signal.SIG_IGN}
        # Those that `nohup` or a shell ignored for us stay ignored. These two are Python's own doing.
        self.ignored_signals = [int(number) for number in ignored - {signal.SIGPIPE, signal.SIGXFSZ}]
        for number in (*_TO_GROUP, *_TO_PROCESS):
            if number not in ignored:
                supervisor.loop.on_signal(number, partial(self.on_signal, number))
        supervisor.loop.on_signal(signal.SIGCONT, self._attach)
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)

    def on_agent_stopped(self, lane: Lane, number: int) -> None:
        assert lane.child and lane.streams
        terminal = self.terminal
        if number in (signal.SIGTTIN, signal.SIGTTOU) and terminal and terminal.is_ours():
            terminal.lend(lane.child.pid)  # It turns out to want the terminal after all.
            lane.child.order(guardian.TO_GROUP + signal.SIGCONT)
        elif number != signal.SIGSTOP and (terminal or self._asked_to_suspend):
            self._suspend()

    def on_signal(self, number: int) -> None:
        supervisor = self.supervisor
        running = [lane for lane in supervisor.lanes if lane.child]
        # A foreground agent may survive Ctrl-C, and a service's may take SIGHUP to mean "reload".
        ends_service = supervisor.service and number in (signal.SIGINT, signal.SIGQUIT)
        if number == signal.SIGTERM or ends_service or (number in _ENDING and not running):
            supervisor.stop(number)
        self._asked_to_suspend |= number == signal.SIGTSTP
        if number == signal.SIGTSTP and not running:
            self._suspend()
        for lane in running:
            assert lane.child and lane.streams
            lane.streams.resize()
            if not (number == signal.SIGWINCH and lane.streams.owns_terminal):  # There, the resize sends it.
                lane.child.order(number + guardian.TO_GROUP * (number in _TO_GROUP))

    def _suspend(self) -> None:
        """Ctrl-Z: the whole tree stands still for as long as we do, so nothing acts unjudged."""
        supervisor = self.supervisor
        running = [(lane.child, lane.streams) for lane in supervisor.lanes if lane.child and lane.streams]
        for child, streams in running:
            child.order(guardian.SUSPEND)
            streams.drain()
            streams.detach(restore=False)
        if not self._asked_to_suspend:  # The terminal told only the agent's group; the shell waits on ours.
            handler = signal.signal(signal.SIGTSTP, signal.SIG_IGN)
            send(0, signal.SIGTSTP)
            signal.signal(signal.SIGTSTP, handler)
        self._asked_to_suspend = False
        began = time.monotonic()
        os.kill(os.getpid(), signal.SIGSTOP)
        supervisor.ledger.clock.count_as_sleep(time.monotonic() - began)
        supervisor.server.catch_up(None)  # A trip or a lock that came meanwhile acts before the thaw.
        supervisor.breaker.look()
        self._attach()
        for child, _ in running:
            child.order(guardian.THAW)

    def _attach(self) -> None:
        for lane in self.supervisor.lanes:
            if lane.child and lane.streams and self.terminal and self.terminal.is_ours():
                lane.streams.attach()
                if lane.streams.interactive and not lane.streams.owns_terminal and lane.child.pid:
                    self.terminal.lend(lane.child.pid)
