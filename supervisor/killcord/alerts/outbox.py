"""What has yet to be delivered, saved with the place in the journal that it was read up to."""

import contextlib
import fcntl
import os
import time

import msgspec
from msgspec import Struct

from killcord.alerts.questions import Question
from killcord.engine.records import Act
from killcord.store import disk
from killcord.store.folder import StateFolder

MAX_QUEUED = 200


class Alert(Struct, omit_defaults=True):
    """`title` and `advice` are our words. Whatever may have come from the agent is in `lines`, escaped."""

    at: float
    title: str
    lines: list[str] = []
    advice: str = ""
    urgent: bool = False  # No storm holds it back.
    subject: str = ""  # The request or key whose settling makes it needless.
    due: float = 0.0


class Queue(Struct, omit_defaults=True):
    alerts: list[Alert] = []
    dropped: int = 0

    def add(self, alert: Alert) -> None:
        self.alerts.append(alert)
        if len(self.alerts) > MAX_QUEUED:
            del self.alerts[next((n for n, it in enumerate(self.alerts) if not it.urgent), 0)]
            self.dropped += 1


class Card(Struct):
    """A question's message in Telegram."""

    lines: list[str]
    chat: int
    message: int = 0
    footer: str = ""


class Outbox(Struct):
    n: int  # The last record that was read, and its time.
    at: float
    resumed_at: float  # A /stop from before this is stale.
    segment: int = 0
    locked: bool = False  # As far as the journal knows.
    told_lock: str = ""  # A lock that was told from its sentinel, ahead of the journal.
    intents: dict[int, Act] = {}
    queues: dict[str, Queue] = {}
    questions: dict[str, Question] = {}
    cards: dict[str, Card] = {}
    bells: list[Question] = []

    def save(self, folder: StateFolder) -> None:
        with contextlib.suppress(OSError):  # A full disk is just when the alert must still go out.
            disk.replace(_path(folder, "outbox.json"), msgspec.json.encode(self))


def load(folder: StateFolder) -> Outbox:
    """A new one starts at this start of the supervisor, so that turning alerts on does not replay history."""
    try:
        return msgspec.json.decode(disk.read(_path(folder, "outbox.json")) or b"", type=Outbox)
    except (ValueError, OSError):
        info, now = folder.supervisor(), time.time()
        since = max(info.started_at if info else 0.0, now - 30)
        return Outbox(n=1 << 62, at=since, resumed_at=since)


def _path(folder: StateFolder, name: str) -> str:
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder.file("alerts"), 0o700)
    return folder.file("alerts", name)


def take_turn(folder: StateFolder) -> int:
    """One process at a time works on an outbox. The lock is on its folder, so it needs no room on the disk."""
    fd = os.open(_path(folder, "."), os.O_RDONLY)
    fcntl.flock(fd, fcntl.LOCK_EX)
    return fd


def lock(path: str) -> int | None:
    """A descriptor that holds the lock until it is closed, or None if another process has it."""
    fd = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return fd
