"""Follows the journal and runs the errands, until the supervisor is gone and they have had a last try."""

import asyncio
import contextlib
import os
import select
import sys
import time

from killcord import control, protocol
from killcord.alerts import outbox
from killcord.alerts.bot import Bot
from killcord.alerts.cards import Cards
from killcord.alerts.doorbell import Doorbell
from killcord.alerts.errands import Channel, Delivery, Errand, FailedError, Post
from killcord.alerts.follower import FAILURE, TELEGRAM, Follower
from killcord.alerts.heartbeat import Heartbeat
from killcord.alerts.listener import Listener
from killcord.alerts.urls import UrlChannel, read_urls
from killcord.alerts.wiring import LINGER_S
from killcord.config.schema import Config
from killcord.errors import KillcordError
from killcord.store import sentinel
from killcord.store.folder import StateFolder

_LOOK_EVERY_S = 0.2
_RETRY_AFTER_S = (0.25, 30.0)
_FAILURES_BEFORE_WARNING = 5
_LAST_TRIES_S = 2.0  # A person may be waiting for their prompt.
_GUARDIAN_WAIT_S = 3.0


class Runner:
    """Runs one errand's steps, backing off while they fail."""

    def __init__(self, post: Post, errand: Errand) -> None:
        self.post, self.errand = post, errand
        self.task: asyncio.Task[None] | None = None
        self.failure: FailedError | None = None
        self.not_before = 0.0
        self._failures = 0

    def poke(self) -> None:
        if self.task and self.task.done():
            self.task.result()  # A bug ends the process, and the supervisor says so.
            self.task = None
        if not self.task and time.monotonic() >= self.not_before and self.errand.is_due():
            self.task = asyncio.create_task(self._work())

    async def _work(self) -> None:
        try:
            while self.errand.is_due():
                await self.errand.run()
                self.failure, self._failures = None, 0
        except FailedError as failure:
            shortest, longest = _RETRY_AFTER_S
            backoff = longest if failure.lasting else min(longest, shortest * 2 ** min(self._failures, 10))
            self.not_before = time.monotonic() + (failure.retry_in or backoff)
            self.failure, self._failures = failure, self._failures + 1
            if not self.post.is_ending and (failure.lasting or self._failures >= _FAILURES_BEFORE_WARNING):
                topic = TELEGRAM if self.errand.name.startswith(TELEGRAM) else self.errand.name
                self.post.warnings[FAILURE + topic] = f"{self.complaint} It will be retried."

    @property
    def complaint(self) -> str:
        return f"{self.errand.name} failed: {str(self.failure or 'it took too long').rstrip('.')}."


class Courier:
    def __init__(self, folder: StateFolder, config: Config) -> None:
        """The caller has taken its turn at the outbox."""
        self.post = Post(folder, config, outbox.load(folder))
        self.runners = [Runner(self.post, errand) for errand in _errands(self.post)]
        self.follower = Follower(folder, config, self.post.outbox)
        self._reporting: asyncio.Task[None] | None = None

    async def run(self, parent: int) -> list[Runner]:
        """Returns those that still owe a person something."""
        lifeline = asyncio.Event()
        if not select.select([0], [], [], 0)[0]:  # It closes, and is never written to.
            asyncio.get_running_loop().add_reader(0, lifeline.set)
            while not lifeline.is_set():
                self._step()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(lifeline.wait(), _LOOK_EVERY_S)
            asyncio.get_running_loop().remove_reader(0)
        self.post.is_ending = True
        began = time.monotonic()
        await self._mourn(parent)
        await self._finish(began + LINGER_S - 2)
        return [it for it in self.runners if not isinstance(it.errand, Listener | Heartbeat) and it.errand.is_due()]

    def _step(self) -> None:
        self.follower.advance(last=self.post.is_ending)
        for runner in self.runners:
            runner.poke()
        if self.post.warnings and not self._reporting:
            self._reporting = asyncio.create_task(self._report())

    async def _report(self) -> None:
        """Through the supervisor, a warning reaches the terminal, the journal and the other channels."""
        while self.post.warnings:
            topic, text = self.post.warnings.popitem()
            with contextlib.suppress(KillcordError, OSError):
                if self.post.folder.supervisor():
                    await asyncio.to_thread(control.send, self.post.folder, protocol.Notify(topic, text))
                else:
                    print(f"killcord: warning: {text}", file=sys.stderr)
        self._reporting = None

    async def _mourn(self, parent: int) -> None:
        """A supervisor that means to exit waits for us. After one that died, the guardian is about to lock."""
        folder = self.post.folder

        def is_unattended() -> bool:
            return os.path.exists(folder.running) and not sentinel.find(folder.path) and not folder.supervisor()

        # Its socket may outlast its pipe by a moment.
        await asyncio.sleep(0.05 if os.path.exists(folder.running) else 0)
        deadline = time.monotonic() + _GUARDIAN_WAIT_S
        while is_unattended() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        if is_unattended() and os.getppid() != parent:
            advice = f"Parts of the agent may be running unwatched. End them now with: {folder.command('trip')}"
            self.follower.tell(outbox.Alert(time.time(), "the supervisor and its guardian DIED", [], advice, True))

    async def _finish(self, deadline: float) -> None:
        last_try = time.monotonic() + _LAST_TRIES_S
        for runner in self.runners:
            if not (runner.failure and runner.failure.retry_in):
                runner.not_before = 0.0
        while time.monotonic() < deadline:
            self._step()
            if tasks := [task for task in (self._reporting, *(it.task for it in self.runners)) if task]:
                await asyncio.wait(tasks, timeout=_LOOK_EVERY_S, return_when=asyncio.FIRST_COMPLETED)
            elif any(it.errand.is_due() and it.not_before < last_try for it in self.runners):
                await asyncio.sleep(0.05)
            else:
                return


def _errands(post: Post) -> list[Errand]:
    config, box = post.config, post.outbox
    channels: list[Channel] = []
    errands: list[Errand] = []
    if config.telegram:
        channels.append(bot := Bot(config.telegram))
        errands += [Cards(post, bot), Listener(post, bot)]
    else:
        box.cards.clear()
    if path := config.alerts.urls_file:
        try:
            names = list(read_urls(path))
        except FailedError as failure:  # What is meant for the channels that it listed before is kept for them.
            names = [name for name in box.queues if name != TELEGRAM]
            post.warnings["urls_file"] = str(failure)
        channels += [UrlChannel(path, name) for name in names]
    if config.approval.on_answer:
        errands.append(Doorbell(post))
    if config.alerts.heartbeat_url:
        errands.append(Heartbeat(post))
    box.queues = {it.name: box.queues.get(it.name) or outbox.Queue() for it in channels}
    return [*(Delivery(post, it) for it in channels), *errands]
