"""The sidecar's jobs. Each is retried by itself, so that one dead channel holds up no other."""

import socket
import time
from collections import defaultdict
from typing import Protocol

from killcord.alerts.outbox import Alert, Outbox
from killcord.config.schema import Config
from killcord.errors import KillcordError
from killcord.store.folder import StateFolder
from killcord.units import moment

BURST = 5
REFILL_EVERY_S = 60.0
_LINES_IN_SUMMARY = 8


class FailedError(KillcordError):
    """Its message holds no secret. `lasting` means that only a person can mend the cause."""

    def __init__(self, message: str, *, lasting: bool = False, retry_in: float = 0.0) -> None:
        super().__init__(message)
        self.lasting, self.retry_in = lasting, retry_in


class RefusedError(FailedError):
    """The channel works, but will not take this one request."""


class Post:
    """What the errands share."""

    def __init__(self, folder: StateFolder, config: Config, outbox: Outbox) -> None:
        self.folder, self.config, self.outbox = folder, config, outbox
        self.is_ending = False
        self.warnings: dict[str, str] = {}  # By topic, until the supervisor is told.

    def save(self) -> None:
        self.outbox.save(self.folder)


class Errand(Protocol):
    name: str

    def is_due(self) -> bool: ...

    async def run(self) -> None:
        """Does one step. Raises FailedError."""


class Channel(Protocol):
    name: str

    async def send(self, title: str, lines: list[str], tail: str, *, urgent: bool) -> None: ...


class Delivery:
    """Empties one channel's queue. A few alerts go one by one; more are folded into a summary a minute."""

    def __init__(self, post: Post, channel: Channel) -> None:
        self.post, self.channel, self.name = post, channel, channel.name
        self.queue = post.outbox.queues[channel.name]
        self._rested_at = 0.0  # When the whole burst is allowed again.

    def is_due(self) -> bool:
        return bool(self._next())

    async def run(self) -> None:
        batch = self._next()
        dropped = self.queue.dropped if len(batch) > 1 else 0
        try:
            await send(self.channel, self.post.config.name, batch[0] if len(batch) == 1 else self._fold(batch, dropped))
        except RefusedError:  # It must not block the rest.
            self.queue.alerts += self._take(batch)
            raise
        dropped += len(batch) - len(self._take(batch))  # Those that overflowed meanwhile were told after all.
        self.queue.dropped = max(0, self.queue.dropped - dropped)
        self.post.save()
        if not batch[0].urgent:
            self._rested_at = max(self._rested_at, time.monotonic()) + REFILL_EVERY_S

    def _take(self, batch: list[Alert]) -> list[Alert]:
        chosen = set(map(id, batch))
        taken = [it for it in self.queue.alerts if id(it) in chosen]
        self.queue.alerts = [it for it in self.queue.alerts if id(it) not in chosen]
        return taken

    def _next(self) -> list[Alert]:
        ready = [it for it in self.queue.alerts if self.post.is_ending or not it.due or it.due <= time.time()]
        urgent, ordinary = [it for it in ready if it.urgent], [it for it in ready if not it.urgent]
        allowance = BURST - max(0.0, self._rested_at - time.monotonic()) / REFILL_EVERY_S
        if len(urgent) > BURST:  # After a long outage, only the last of them is news.
            return urgent[:-1]
        if len(ordinary) <= allowance:
            return ready[:1]
        return urgent[:1] or (ordinary if allowance >= 1 or self.post.is_ending else [])

    def _fold(self, batch: list[Alert], dropped: int) -> Alert:
        kinds: defaultdict[str, list[Alert]] = defaultdict(list)
        for alert in batch:
            kinds[alert.title].append(alert)
        lines = []
        for title, alerts in kinds.items():
            details = list(dict.fromkeys(it.lines[0][:200] for it in reversed(alerts) if it.lines))
            lines += [f"{len(alerts)} x {title}", *(f"  {line}" for line in details[:_LINES_IN_SUMMARY])]
            lines += ["  …"] * (len(details) > _LINES_IN_SUMMARY)
        lines += [f"and {dropped:,} earlier"] * bool(dropped)
        advice = f"They began at {moment(batch[0].at)}. For all of them: {self.post.folder.command('log')}"
        if any(it.subject in self.post.outbox.questions for it in batch):
            advice += "\nFor what waits on you: killcord approvals"
        return Alert(batch[-1].at, f"{len(batch) + dropped:,} alerts", lines, advice)


async def send(channel: Channel, agent: str, alert: Alert) -> None:
    tail = f"{alert.advice}\n{moment(alert.at)}, on {socket.gethostname()}".strip()
    await channel.send(f"killcord, {agent}: {alert.title}", alert.lines, tail, urgent=alert.urgent)
