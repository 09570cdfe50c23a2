"""The agent's standard streams. It inherits ours, unless its output has to be watched on the way."""

import contextlib
import os
import termios
import tty
from collections.abc import Callable

from killcord.loop import Loop
from killcord.process.outlet import Outlet
from killcord.process.terminal import Terminal

MAX_BACKLOG_BYTES = 4 << 20
_CHUNK_BYTES = 64 << 10

Watcher = Callable[[bytes], None]  # It is given b"" at the end.


def _ignore_output() -> Watcher:
    return lambda _: None


class Relay:
    """Carries one stream from the agent to our own, showing each piece to a watcher first."""

    def __init__(self, loop: Loop, source: int, outlet: Outlet, watcher: Watcher) -> None:
        self.loop, self.source, self.outlet, self.watcher = loop, source, outlet, watcher
        self.is_open, self.is_paused = True, False
        self.is_cut = False  # Closed by us, because our own reader left.
        os.set_blocking(source, False)
        loop.add_reader(source, self._on_readable)

    def drain(self) -> None:
        """Takes what is there now, whatever the backlog."""
        for _ in range(64):
            if not self.is_open or not self._carry():
                break

    def catch_up(self) -> None:
        """Takes what the agent has written so far, which is a pipe's worth at most."""
        taken = 0
        while taken < _CHUNK_BYTES and self.is_open and self.outlet.backlog < 2 * MAX_BACKLOG_BYTES:
            if not (more := self._carry()):
                break
            taken += more
        self._pause_if_full()

    def resume(self) -> None:
        if self.is_paused and self.is_open and self.outlet.backlog < MAX_BACKLOG_BYTES:
            self.is_paused = False
            self.loop.add_reader(self.source, self._on_readable)

    def close(self) -> None:
        if self.is_open:
            self.is_open = self.is_paused = False
            self.loop.remove_reader(self.source)
            os.close(self.source)
            self.watcher(b"")

    def _on_readable(self) -> None:
        self._carry()
        self._pause_if_full()

    def _pause_if_full(self) -> None:
        if self.is_open and self.outlet.backlog >= MAX_BACKLOG_BYTES:
            self.is_paused = True
            self.loop.remove_reader(self.source)

    def _carry(self) -> int:
        try:
            data = os.read(self.source, _CHUNK_BYTES)
        except BlockingIOError:
            return 0
        except OSError:  # How a terminal says that its other end closed.
            data = b""
        if data:
            self.watcher(data)
            self.outlet.write(data)
        if not data or self.outlet.is_broken:  # The agent gets the SIGPIPE that it would have got without us.
            self.is_cut = bool(data)
            self.close()
        return len(data)


class Streams:
    """With a person at the terminal, a watched or sealed agent gets a terminal of its own, and ours is relayed raw."""

    def __init__(
        self,
        loop: Loop,
        outlets: dict[int, Outlet],
        terminal: Terminal | None,
        watch: Callable[[], Watcher] | None,
        *,
        sealed: bool,
        foreground: bool,
    ) -> None:
        self.loop, self.terminal = loop, terminal
        self.interactive = bool(foreground and terminal and terminal.is_ours() and os.isatty(0) and os.isatty(1))
        if sealed and self.interactive and not watch:
            watch = _ignore_output
        self.owns_terminal = self.interactive and watch is not None
        self.for_agent: dict[int, int] = {}
        self.relays: list[Relay] = []
        self._keyboard: Outlet | None = None
        for fd in (1, 2) if watch else ():
            if fd == 2 and os.path.sameopenfile(1, 2):  # One stream keeps their order.
                self.for_agent[2] = self.for_agent[1]
                continue
            source, self.for_agent[fd] = os.openpty() if os.isatty(fd) else os.pipe()
            if self.owns_terminal and fd == 1 and terminal:
                terminal.copy_to(self.for_agent[1])
                self.for_agent[0] = self.for_agent[1]
                self._keyboard = Outlet(os.dup(source))
            elif os.isatty(fd):
                tty.setraw(self.for_agent[fd])
            assert watch
            self.relays.append(Relay(loop, source, outlets[fd], watch()))
        for outlet in outlets.values():
            outlet.on_progress = self._on_progress
        self.resize()

    def hand_over(self) -> None:
        """Call once the guardian has its ends."""
        for fd in set(self.for_agent.values()):
            os.close(fd)
        self.attach()

    def attach(self) -> None:
        if self._keyboard and self.terminal and self.terminal.is_ours() and not self.terminal.is_raw:
            self.terminal.make_raw()
            self.loop.add_reader(0, self._on_keys)
            self.resize()

    def detach(self, *, restore: bool) -> None:
        self.loop.remove_reader(0)
        if self.terminal:
            if self.terminal.is_raw:  # Bytes for a raw terminal must land before its modes change.
                self.relays[0].outlet.flush(0.5)
            self.terminal.take_back(restore=restore)

    def resize(self) -> None:
        for relay in self.relays:
            if relay.is_open and os.isatty(relay.source):
                with contextlib.suppress(termios.error):
                    termios.tcsetwinsize(relay.source, termios.tcgetwinsize(relay.outlet.fd))

    def is_blind(self) -> bool:
        """Whether our reader has stopped, so that the agent's latest output lies unread."""
        for relay in self.relays:
            relay.resume()
        return any(relay.is_paused and relay.outlet.stalled_for() > 0.5 for relay in self.relays)

    def drain(self) -> None:
        for relay in self.relays:
            relay.drain()

    def close(self, *, restore: bool) -> None:
        self.drain()
        for relay in self.relays:
            relay.close()
        if self._keyboard:
            self._keyboard.close()
        self.detach(restore=restore)

    def _on_progress(self) -> None:
        for relay in self.relays:
            if relay.is_paused:
                self.loop.call_from_thread(relay.resume)

    def _on_keys(self) -> None:
        try:
            keys = os.read(0, 65536)
        except OSError:
            keys = b""
        if keys and self._keyboard:
            self._keyboard.write(keys)
        else:
            self.loop.remove_reader(0)
