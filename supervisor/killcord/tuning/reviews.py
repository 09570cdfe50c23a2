"""The history of `calibrate --write`, kept in the state folder. `status` reads it, so this stays light."""

import contextlib
from itertools import islice

import msgspec
from msgspec import Struct

from killcord import protocol
from killcord.config.describe import ceiling_words
from killcord.config.schema import Config
from killcord.engine.records import AnyRecord
from killcord.store import disk
from killcord.store.folder import StateFolder
from killcord.store.reader import segment_path, segments

FILE = "calibrations.jsonl"
REVIEW_EVERY_DAYS = 30

Setting = int | float | str | None


class Review(Struct):
    at: float
    runs: int
    old: dict[str, Setting]
    new: dict[str, Setting]


def history(folder: StateFolder) -> list[Review]:
    found = []
    for line in (disk.read(folder.file(FILE)) or b"").splitlines():
        with contextlib.suppress(ValueError):
            found.append(msgspec.json.decode(line, type=Review))
    return found


def record(folder: StateFolder, review: Review) -> None:
    disk.replace(folder.file(FILE), (disk.read(folder.file(FILE)) or b"") + protocol.encode(review) + b"\n")


def overdue(folder: StateFolder, config: Config, now: float) -> str | None:
    """What to tell a person whose ceilings have gone a month without a review."""
    reviews = history(folder)
    if not reviews and not ceiling_words(config.run):
        return None
    days = int((now - (reviews[-1].at if reviews else _first_use(folder) or now)) // 86400)
    if days < REVIEW_EVERY_DAYS:
        return None
    since = f"last calibrated {days} days ago" if reviews else f"not calibrated in {days} days of use"
    return f"a review of the run ceilings is overdue: {since}. Run `killcord calibrate`, then add --write."


def _first_use(folder: StateFolder) -> float | None:
    with contextlib.suppress(OSError, ValueError, IndexError):
        with open(segment_path(folder.journal, segments(folder.journal)[0]), "rb") as lines:
            _header, first = islice(lines, 2)
        return float(msgspec.json.Decoder(AnyRecord).decode(first).at)
    return None
