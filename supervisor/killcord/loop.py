"""One thread runs every callback, so each decision is atomic. asyncio would add 7 MiB and a third to each decision."""

import contextlib
import heapq
import itertools
import os
import selectors
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

Callback = Callable[[], object]


class Timer:
    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Loop:
    def __init__(self) -> None:
        self.children: dict[int, Callable[[int], None]] = {}
        self._selector = selectors.DefaultSelector()
        self._handlers: dict[int, list[Callback | None]] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._compact_at = 1024
        self._order = itertools.count()
        self._mail: deque[Callback] = deque()
        self._running = True
        wake, self._waker = os.pipe()
        os.set_blocking(wake, False)
        os.set_blocking(self._waker, False)
        self.add_reader(wake, lambda: self._read_mail(wake))
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        self.on_signal(signal.SIGCHLD, self._reap)

    def run(self) -> None:
        self._running = True
        while self._running:
            wait = min(max(0.0, self._timers[0][0] - time.monotonic()), 3600.0) if self._timers else None
            for key, events in self._selector.select(wait):
                handlers = key.data
                if events & selectors.EVENT_READ and handlers[0]:
                    handlers[0]()
                if events & selectors.EVENT_WRITE and handlers[1]:
                    handlers[1]()
            now = time.monotonic()
            while self._timers and self._timers[0][0] <= now:
                if callback := heapq.heappop(self._timers)[2].callback:
                    callback()

    def stop(self) -> None:
        self._running = False

    def add_reader(self, fd: int, callback: Callback) -> None:
        self._set(fd, 0, callback)

    def remove_reader(self, fd: int) -> None:
        self._set(fd, 0, None)

    def add_writer(self, fd: int, callback: Callback) -> None:
        self._set(fd, 1, callback)

    def remove_writer(self, fd: int) -> None:
        self._set(fd, 1, None)

    def call_later(self, seconds: float, callback: Callback) -> Timer:
        if len(self._timers) >= self._compact_at:
            self._timers = sorted(entry for entry in self._timers if entry[2].callback)
            self._compact_at = 1024 + 2 * len(self._timers)
        timer = Timer(callback)
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), timer))
        return timer

    def call_from_thread(self, callback: Callback) -> None:
        self._mail.append(callback)
        with contextlib.suppress(BlockingIOError):  # A full pipe wakes the loop just as well.
            os.write(self._waker, b"\0")

    def on_signal(self, number: int, callback: Callback) -> None:
        signal.signal(number, lambda *_: self.call_from_thread(callback))

    def watch_child(self, pid: int, callback: Callable[[int], None]) -> None:
        """Reports each stop and the exit. Other children, such as the orphans that come to PID 1, are just reaped."""
        self.children[pid] = callback

    def _set(self, fd: int, slot: int, callback: Callback | None) -> None:
        handlers = self._handlers.pop(fd, None) or [None, None]
        if any(handlers):
            self._selector.unregister(fd)
        handlers[slot] = callback
        if events := selectors.EVENT_READ * bool(handlers[0]) | selectors.EVENT_WRITE * bool(handlers[1]):
            self._selector.register(fd, events, handlers)
            self._handlers[fd] = handlers

    def _read_mail(self, wake: int) -> None:
        os.read(wake, 65536)
        for _ in range(len(self._mail)):
            self._mail.popleft()()

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            except ChildProcessError:
                return
            if not pid:
                return
            callback = self.children.get(pid) if os.WIFSTOPPED(status) else self.children.pop(pid, None)
            if callback:
                callback(status)


class Worker:
    """Runs slow jobs in order on a thread of its own. After a failure, nothing queued before it is confirmed."""

    def __init__(self, loop: Loop, on_error: Callable[[Exception], None]) -> None:
        self.loop, self.on_error = loop, on_error
        self._jobs: SimpleQueue[Callback] = SimpleQueue()
        self._is_busy, self._ticks = False, 0
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, job: Callback) -> None:
        self._jobs.put(job)

    def then(self, callback: Callback) -> None:
        """Calls back on the loop when every job so far has ended, and after `on_error` for any that failed."""
        self.submit(lambda: self.loop.call_from_thread(callback))

    def tick(self) -> int:
        """How many ticks the job in hand has lasted. Unlike seconds, they stand still while we are suspended."""
        self._ticks += self._is_busy
        return self._ticks

    def wait(self, timeout: float) -> bool:
        idle = threading.Event()
        self.submit(idle.set)
        return idle.wait(timeout)

    def _work(self) -> None:
        while True:
            job = self._jobs.get()
            self._is_busy = True
            try:
                job()
            except Exception as error:
                self._report(error)
            self._is_busy, self._ticks = False, 0

    def _report(self, error: Exception) -> None:
        self.loop.call_from_thread(lambda: self.on_error(error))
