"""Reads the journal. Needs no lock, and never slows the writer."""

import os
from collections.abc import Iterator

import msgspec

from killcord.engine.records import FORMAT_VERSION, AnyRecord, Header, Record
from killcord.errors import KillcordError
from killcord.store import disk

_decoder = msgspec.json.Decoder(AnyRecord)


def segment_path(journal: str, segment: int) -> str:
    return os.path.join(journal, f"{segment:08}.jsonl")


def segments(journal: str) -> list[int]:
    try:
        names = os.listdir(journal)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(int(name[:-6]) for name in names if name.endswith(".jsonl") and name[:-6].isdecimal())


def check_version(version: int, path: str) -> None:
    if version > FORMAT_VERSION:
        raise KillcordError(f"{path} has format {version}, from a newer killcord. Upgrade killcord to open it.")


class Cursor:
    """A place in the journal. Each `read` gives what was written since the last, so it can follow a live one."""

    def __init__(self, journal: str, segment: int = 0, offset: int = 0) -> None:
        self.journal, self.segment, self.offset = journal, segment, offset
        self.damage = ""  # The first unreadable line that was skipped.
        self.only_holes = True  # Every such line had zero bytes in it, as a power cut leaves.

    def read(self) -> Iterator[Record]:
        for batch in self.batches():
            yield from batch

    def batches(self) -> Iterator[list[Record]]:
        """A file's worth at most. An unfinished last line is left for later."""
        for segment in segments(self.journal):
            if segment < self.segment:
                continue
            if segment > self.segment:
                self.segment, self.offset = segment, 0
            path = segment_path(self.journal, segment)
            try:
                with disk.open_to_read(path) as file:
                    file.seek(self.offset)
                    data = file.read()
            except FileNotFoundError:  # Retention took it.
                continue
            data = data[: data.rfind(b"\n") + 1]
            batch = self._decode(data, path)
            self.offset += len(data)
            yield batch

    def _decode(self, data: bytes, path: str) -> list[Record]:
        batch: list[Record]
        try:
            batch = list(_decoder.decode_lines(data))
        except (ValueError, RecursionError):
            batch = list(self._salvage(data, path))
        if batch and isinstance(batch[0], Header):
            check_version(batch[0].version, path)
            del batch[0]
        return batch

    def _salvage(self, data: bytes, path: str) -> Iterator[Record]:
        offset = self.offset
        for line in data.split(b"\n"):
            try:
                if line.strip():
                    yield _decoder.decode(line)
            except (ValueError, RecursionError):
                self.damage = self.damage or f"{path} has an unreadable record at byte {offset}"
                self.only_holes &= b"\0" in line
            offset += len(line) + 1
