"""Declared runs, and how the current one follows work into tasks and threads."""

from __future__ import annotations

import functools
import os
import threading
from contextvars import ContextVar

from agent_shim import _link
from agent_shim._errors import STOPPED, Stopped, refusal
from agent_shim._values import encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any, TypeVar

    from agent_shim._link import Reply

    T = TypeVar("T")

_current: ContextVar[Run | None] = ContextVar("agent_shim.run", default=None)
PROXY = os.environ.get("KILLCORD_PROXY", "").rstrip("/")
_inherited = os.environ.get("KILLCORD_RUN")


class Run:
    """One task or conversation, for `with` or `async with`. Its ceilings and loop rules are its own."""

    def __init__(self, name: str | None = None, *, hold: float | None = None) -> None:
        self.id = ""
        self.report: dict[str, Any] | None = None  # Once it has ended.
        self._begin = encode({"op": "begin", "name": name or None, "hold": hold})

    def __enter__(self) -> Run:
        return self._enter(_link.ask(self._begin))

    async def __aenter__(self) -> Run:
        return self._enter(await _link.ask_async(self._begin))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if line := self._leave(error):
            self._ended(_link.ask(line), error)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if line := self._leave(error):
            self._ended(await _link.tell_async(line), error)

    def carry(self, function: Callable[..., T]) -> Callable[..., T]:
        """`function`, made to belong to this run wherever it is called: for queues and pools of your own."""
        return _within(self, function)

    def _enter(self, reply: Reply) -> Run:
        if "run" not in reply:
            raise refusal(reply)
        _follow_threads()
        watch_http()
        self.id, self.report, self._is_open = reply["run"], None, True
        self._pid, self._outer = os.getpid(), _current.get()
        _current.set(self)
        return self

    def _leave(self, error: BaseException | None) -> bytes | None:
        # Not a token's reset, which fails when a generator is closed from another task.
        if _current.get() is self:
            _current.set(self._outer)
        if self._pid != os.getpid():  # A forked child is only passing through its parent's block.
            return None
        self._is_open = False
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        return encode({"op": "end", "run": self.id, "error": not is_clean})

    def _ended(self, reply: Reply, error: BaseException | None) -> None:
        if "report" not in reply:
            raise refusal(reply)
        self.report = reply["report"]
        if isinstance(error, Stopped):
            error.report = error.report or self.report
        elif error is None:
            self._raise_if_stopped()

    def _raise_if_stopped(self) -> None:
        if self.report and self.report["outcome"] == "stopped":
            stop = Stopped(STOPPED)
            stop.rule, stop.report = self.report["rule"].partition(":")[0], self.report
            raise stop


def current_run() -> str | None:
    """The id of the run that this code belongs to. Work that outlives its run belongs to whatever enclosed it."""
    run = _current.get()
    while run:
        if run._is_open:
            return run.id
        run._raise_if_stopped()
        run = run._outer
    return _inherited


def leave_ended_run(complaint: str) -> bool:
    """Whether the supervisor's complaint is that one of our runs is over. A forked worker learns of it no other way."""
    run = _current.get()
    while run and not complaint.startswith(f"no open run is called {run.id!r}"):
        run = run._outer
    if run:
        run._is_open = False
    return run is not None


def watch_http() -> ModuleType | None:
    """Returns the module that works beside the proxy, if that is on."""
    if not PROXY:
        return None
    from agent_shim import _proxy

    _proxy.watch_clients()
    return _proxy


def _within(run: Run | None, function: Callable[..., T]) -> Callable[..., T]:
    def carried(*args: Any, **kwargs: Any) -> T:
        token = _current.set(run)
        try:
            return function(*args, **kwargs)
        finally:
            _current.reset(token)

    return carried


@functools.cache
def _follow_threads() -> None:
    """Tasks inherit context variables and threads do not, so a thread's actions would escape the run's ceilings."""
    from concurrent.futures import ThreadPoolExecutor

    start = threading.Thread.start
    submit: Any = ThreadPoolExecutor.submit

    @functools.wraps(start)
    def start_in_run(thread: threading.Thread) -> None:
        if run := _current.get():
            body = _within(run, thread.run)

            def run_once() -> None:
                vars(thread).pop("run", None)  # Or the thread would refer to itself, and keep its arguments alive.
                body()

            thread.run = run_once  # type: ignore[method-assign]
        start(thread)

    @functools.wraps(submit)
    def submit_in_run(pool: ThreadPoolExecutor, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Any:
        run = _current.get()
        # A worker that this call starts will serve other runs too, so the job belongs to the run and the worker not.
        return _within(None, submit)(pool, _within(run, function) if run else function, *args, **kwargs)

    threading.Thread.start = start_in_run  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_in_run  # type: ignore[method-assign, assignment]
