"""Connections to the supervisor. A request has one to itself until its reply is read, so that a held call delays
nobody. One whose reply was not read is never used again.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import socket
import sys
import threading
import time

from agent_shim._errors import BadRequest, NoSupervisor
from agent_shim._values import MAX_LINE_BYTES, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    import asyncio
    from collections.abc import Callable
    from typing import Any

    Reply = dict[str, Any]

_AT_ONCE = 64  # Idle connections kept, and requests that one event loop has in flight, held ones apart.
# Most replies come sooner than a trip round the event loop would, so a task waits this long in place.
_PROMPT_S = 0.001
_LATE_S = 0.5  # A request that has gone unanswered for this long is taken to be held.
_CROWDED_S, _CROWDED_TRIES = 0.05, 100
GONE = "killcord's supervisor is gone, so nothing is allowed."

_decode = json.JSONDecoder().raw_decode
_open: set[Link] = set()
_idle: tuple[list[Link], list[Link]] = ([], [])  # For threads, and for tasks.
_gates = threading.local()

stand_in: Callable[[bytes], Reply] | None = None  # Set only by agent_shim.testing.


class Link:
    __slots__ = ("poller", "pool", "sent_at", "sock")

    def __init__(self, for_task: bool) -> None:
        path = os.environ.get("KILLCORD_SOCKET")
        if not path:
            raise NoSupervisor(
                "no supervisor is watching this process (KILLCORD_SOCKET is not set). Start it with "
                "`killcord run -- COMMAND`, or in a unit test use `agent_shim.testing.pretend()`."
            )
        self.pool, self.sent_at = _idle[for_task], 0.0
        try:
            self.sock = socket.socket(socket.AF_UNIX)
            _open.add(self)
            self.sock.settimeout(None)  # Whatever socket.setdefaulttimeout says, a hold may last days.
            self.sock.connect(path)
        except OSError as error:
            self.close()
            raise NoSupervisor(f"cannot reach killcord's supervisor at {path}: {error}") from None
        if for_task:
            self.sock.settimeout(_PROMPT_S)
        # Linux wakes a thread that sleeps in recv when its request is read, for nothing and at the supervisor's cost.
        self.poller = select.poll() if sys.platform == "linux" and hasattr(select, "poll") else None
        if self.poller:
            self.poller.register(self.sock, select.POLLIN)

    def ask(self, line: bytes) -> Reply:
        sock = self.sock
        self.sent_at = time.monotonic()
        try:
            try:  # noqa: SIM105 (this path is hot)
                sock.sendall(line)
            except BrokenPipeError:  # A supervisor that turns a connection away says why first.
                pass
            if self.poller:
                self.poller.poll()
            data = sock.recv(4096)
            if data[-1:] != b"\n":
                data = bytearray(data)  # type: ignore[assignment]
                while data[-1:] != b"\n":
                    data += _some(sock.recv(1 << 18))
            reply: Reply = _decode(data.decode())[0]
        except BaseException as error:
            self._fail(error)
            raise
        return reply

    async def ask_async(self, line: bytes, *, gate: _Gate | None = None) -> Reply:
        """Sends before it first yields, so that a task which is being cancelled can still report."""
        import asyncio

        sock, unsent, data = self.sock, memoryview(line), bytearray()
        self.sent_at = time.monotonic()
        try:
            while unsent:
                try:
                    unsent = unsent[sock.send(unsent) :]
                except socket.timeout:
                    await self._ready(writing=True)
                except BrokenPipeError:
                    break
            if gate:  # Calls that were made together are in flight together, and so none ignores another's refusal.
                await asyncio.sleep(0)
            while data[-1:] != b"\n":
                try:
                    data += _some(sock.recv(1 << 18 if data else 4096))
                except socket.timeout:
                    if gate:
                        gate.leave()
                    await self._ready(writing=False)
            reply: Reply = _decode(data.decode())[0]
        except BaseException as error:
            self._fail(error)
            raise
        return reply

    async def _ready(self, *, writing: bool) -> None:
        import asyncio

        loop, ready, fd = asyncio.get_running_loop(), asyncio.Event(), self.sock.fileno()
        (loop.add_writer if writing else loop.add_reader)(fd, ready.set)
        try:
            await ready.wait()
        finally:
            (loop.remove_writer if writing else loop.remove_reader)(fd)

    def release(self) -> None:
        if len(self.pool) < _AT_ONCE:
            self.pool.append(self)
        else:
            self.close()

    def close(self) -> None:
        if self in _open:
            _open.discard(self)
            self.sock.close()

    def _fail(self, error: BaseException) -> None:
        # An OSError with no errno is the caller's own, such as a TimeoutError from a signal handler.
        if isinstance(error, EOFError) or (isinstance(error, OSError) and error.errno):
            self.close()
            raise NoSupervisor(GONE) from None
        if time.monotonic() - self.sent_at >= _LATE_S:
            self._withdraw()
            return
        try:
            threading.Thread(target=self._withdraw, name="agent_shim", daemon=True).start()
        except RuntimeError:
            self.close()

    def _withdraw(self) -> None:
        """The caller was interrupted. A step or run that it was granted anyway must not stay open, and look hung."""
        with contextlib.suppress(OSError, ValueError), contextlib.closing(self):
            self.sock.settimeout(max(0.0, self.sent_at + _LATE_S - time.monotonic()))
            reply = json.loads(self.sock.recv(4096))
            if reply.get("id"):
                self.sock.send(encode({"op": "done", "id": reply["id"], "unknown": True}))
            elif "run" in reply:
                self.sock.send(encode({"op": "end", "run": reply["run"], "error": True}))


class _Pretence(Link):
    def __init__(self, answer: Callable[[bytes], Reply]) -> None:
        self.answer, self.pool = answer, []

    def ask(self, line: bytes) -> Reply:
        return self.answer(line)

    async def ask_async(self, line: bytes, *, gate: _Gate | None = None) -> Reply:
        return self.answer(line)


class _Gate:
    """A place among the requests in flight. Without it, ten thousand tasks would open ten thousand sockets."""

    def __init__(self) -> None:
        import asyncio

        loop = asyncio.get_running_loop()
        if getattr(_gates, "loop", None) is not loop:
            _gates.loop, _gates.places = loop, asyncio.Semaphore(_AT_ONCE)
        self.places: asyncio.Semaphore = _gates.places
        self.has_left = False

    def leave(self) -> None:
        if not self.has_left:
            self.has_left = True
            self.places.release()


def take(for_task: bool = False) -> Link:
    if stand_in:
        return _Pretence(stand_in)
    try:
        return _idle[for_task].pop()
    except IndexError:
        pass
    return Link(for_task)


async def take_async() -> Link:
    """Waits a while for a connection to come free, rather than use up the agent's descriptors when replies are slow."""
    import asyncio

    for _ in range(_CROWDED_TRIES):
        if _idle[True] or not 0 < os.sysconf("SC_OPEN_MAX") // 2 <= len(_open):
            break
        await asyncio.sleep(_CROWDED_S)
    return take(for_task=True)


def ask(line: bytes) -> Reply:
    link = take()
    reply = link.ask(line)
    link.release()
    return reply


async def tell_async(line: bytes) -> Reply:
    """For what is never held."""
    link = await take_async()
    reply = await link.ask_async(line)
    link.release()
    return reply


async def ask_async(line: bytes) -> Reply:
    gate = _Gate()
    await gate.places.acquire()
    try:
        link = await take_async()
        reply = await link.ask_async(line, gate=gate)
        link.release()
        return reply
    finally:
        gate.leave()


def within_limit(line: bytes) -> bytes:
    if len(line) > MAX_LINE_BYTES:
        raise BadRequest(f"`args` may be {MAX_LINE_BYTES >> 20} MiB at most as JSON. Pass a path or a digest instead.")
    return line


def _some(data: bytes) -> bytes:
    if not data:
        raise EOFError
    return data


def _forget_parent() -> None:
    """A child that kept its parent's connections would steal replies, and keep holds and keys alive."""
    for link in list(_open):
        link.close()
    for pool in _idle:
        pool.clear()


os.register_at_fork(after_in_child=_forget_parent)
