"""Where an export had got to, kept beside the state folders so that a restart neither repeats nor drops anything."""

import os
from binascii import crc32
from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from killcord.config.load import state_home
from killcord.engine.records import Record
from killcord.store import disk
from killcord.store.reader import Cursor, segment_path, segments
from killcord.text import digest

Memory = TypeVar("Memory")

_SIGNED_BYTES = 256


def export_file(name: str) -> str:
    """The state home is hidden from agents, wherever isolation is in force."""
    folder = os.path.join(state_home(), ".export")
    os.makedirs(folder, 0o700, exist_ok=True)
    return os.path.join(folder, name)


class _Saved(Struct):
    segment: int
    offset: int
    signature: int | None  # Of the bytes before `offset`. It tells this journal from a new one in the same place.
    memory: msgspec.Raw


class Bookmark(Generic[Memory]):
    """A place in a journal, and what one reader had made of everything before it."""

    def __init__(self, journal: str, reader: str, kind: type[Memory], *, afresh: bool = False) -> None:
        self._path = export_file(digest(os.fsencode(f"{reader} {journal}")) + ".json")
        self._kind = kind
        self._begin(journal)
        try:
            saved = msgspec.json.decode((not afresh and disk.read(self._path)) or b"", type=_Saved)
            self.memory = msgspec.json.decode(saved.memory, type=kind)
        except ValueError:
            return
        self._cursor, self._signature = Cursor(journal, saved.segment, saved.offset), saved.signature

    def batches(self) -> Iterator[list[Record]]:
        cursor = self._cursor
        signature = self._sign()
        was_retired = signature is None and any(segment > cursor.segment for segment in segments(cursor.journal))
        if signature != self._signature and not was_retired:
            self._begin(cursor.journal)
        for batch in self._cursor.batches():
            self._signature = self._sign()
            if batch:
                yield batch

    def save(self) -> None:
        memory = msgspec.Raw(msgspec.json.encode(self.memory))
        saved = _Saved(self._cursor.segment, self._cursor.offset, self._signature, memory)
        own = f"{self._path}.{os.getpid()}"  # Two exports may save at once.
        disk.replace(own, msgspec.json.encode(saved), durable=False)
        os.rename(own, self._path)

    def _begin(self, journal: str) -> None:
        self._cursor, self.memory = Cursor(journal), self._kind()
        self._signature = self._sign()

    def _sign(self) -> int | None:
        cursor = self._cursor
        try:
            with open(segment_path(cursor.journal, cursor.segment), "rb") as file:
                start = file.seek(max(0, cursor.offset - _SIGNED_BYTES))
                return crc32(file.read(cursor.offset - start))
        except FileNotFoundError:
            return None
