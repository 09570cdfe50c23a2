import os
import select
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue


class Outlet:
    """Writes to a descriptor from a thread, so that a reader who stops reading cannot stop the supervisor."""

    def __init__(self, fd: int, *, may_break: bool = False) -> None:
        """With `may_break`, a closed pipe is final. Any other failure, a full disk say, loses only that write."""
        self.fd, self.may_break = fd, may_break
        self.is_broken = False
        self.on_progress: Callable[[], None] | None = None  # Called from the thread.
        self._queue: SimpleQueue[bytes | threading.Event] = SimpleQueue()
        self._queued = self._written = 0
        self._progress_at = 0.0
        self._thread: threading.Thread | None = None

    @property
    def backlog(self) -> int:
        return self._queued - self._written

    def stalled_for(self) -> float:
        return time.monotonic() - self._progress_at if self.backlog else 0.0

    def write(self, data: bytes) -> None:
        if not self.backlog:
            self._progress_at = time.monotonic()
        self._queued += len(data)
        self._queue.put(data)
        if not self._thread:
            self._thread = threading.Thread(target=self._drain, daemon=True)
            self._thread.start()

    def flush(self, timeout: float) -> None:
        if self._thread:
            self._queue.put(flushed := threading.Event())
            flushed.wait(timeout)

    def finish(self, patience_s: float) -> None:
        """Waits for the rest to be written, for as long as the reader keeps reading."""
        while self.backlog and self.stalled_for() < patience_s:
            self.flush(0.1)

    def close(self) -> None:
        """Ends the thread once it has written the rest, and closes the descriptor."""
        self.write(b"")

    def _drain(self) -> None:
        while item := self._queue.get():
            if isinstance(item, threading.Event):
                item.set()
                continue
            self._write_all(memoryview(item))
            self._written += len(item)
            self._progress_at = time.monotonic()
            if on_progress := self.on_progress:
                on_progress()
        os.close(self.fd)

    def _write_all(self, rest: memoryview) -> None:
        while rest:
            try:
                rest = rest[os.write(self.fd, rest) :]
            except BlockingIOError:
                poller = select.poll()
                poller.register(self.fd, select.POLLOUT)
                if any(events & select.POLLHUP for _, events in poller.poll()):
                    return
            except OSError as error:
                self.is_broken |= self.may_break and isinstance(error, ConnectionError)
                return
