"""Writes the journal: append, rotate, checkpoint and retire. Whatever waits on the disk goes through `defer`."""

import os
import time
from binascii import crc32
from collections.abc import Callable, Sequence

import msgspec

from killcord.engine.records import FORMAT_VERSION, Header, Record
from killcord.engine.state import State
from killcord.protocol import encode
from killcord.store import disk
from killcord.store.folder import StateFolder
from killcord.store.reader import Cursor, segment_path, segments
from killcord.store.recovery import Checkpoint

SEGMENT_BYTES = 4 << 20
CHECKPOINT_RECORDS = 8000  # A restart, and `status`, read what came after the last one.
_AUDIT_CHUNK_BYTES = 256 << 10

Defer = Callable[[Callable[[], None]], None]

_encode_lines = msgspec.json.Encoder(decimal_format="number").encode_lines


class TamperedError(Exception):
    """Something else changed the journal."""


class Journal:
    def __init__(self, folder: StateFolder, end: Cursor, defer: Defer, *, appendable: bool) -> None:
        self.folder, self.defer = folder, defer
        self.segment = end.segment
        self.checkpointed = 0
        self._fd = -1
        self._size = self._crc = self._audited_at = 0
        self._last_write = (0, 0)
        self._unwritten = b""
        self._sealed: dict[str, disk.Identity | None] = {}  # Files that must not change.
        self._checkpoints_begun = self._checkpoints_ended = 0
        if appendable and end.offset and end.offset <= (disk.identity(self.path) or (0, 0, 0))[1]:
            self._fd = os.open(self.path, os.O_RDWR | os.O_APPEND)
            os.ftruncate(self._fd, end.offset)  # Drops a torn last record, which was never acknowledged.
            self._size, self._crc = end.offset, crc32(os.pread(self._fd, end.offset, 0))
            self._last_write = self._size, self._crc
            self._seal()
        else:
            self.rotate()

    @property
    def path(self) -> str:
        return segment_path(self.folder.journal, self.segment)

    @property
    def is_full(self) -> bool:
        return self._size >= SEGMENT_BYTES

    def append(self, records: Sequence[Record]) -> None:
        """On return the records survive this process. If it raises, they are kept for the next call."""
        self._unwritten += _encode_lines(records)
        stat = os.fstat(self._fd)
        if stat.st_size != self._size or not stat.st_nlink:
            raise TamperedError(f"{self.path} was {'cut or written to' if stat.st_nlink else 'deleted or replaced'}")
        self._last_write = self._size, self._crc
        while self._unwritten:
            written = os.write(self._fd, self._unwritten)
            self._size += written
            self._crc = crc32(self._unwritten[:written], self._crc)
            self._unwritten = self._unwritten[written:]

    def sync(self) -> None:
        fd = self._fd
        self.defer(lambda: disk.sync(fd))

    def rotate(self) -> None:
        """Goes on in a new file. The old one is kept as it is, damaged or not."""
        os.makedirs(self.folder.journal, 0o700, exist_ok=True)
        segment = max([self.segment, *segments(self.folder.journal)]) + 1
        path = segment_path(self.folder.journal, segment)
        old, self._fd = self._fd, os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o600)
        self.segment, self._size, self._crc = segment, 0, 0
        self._unwritten = encode(Header(version=FORMAT_VERSION)) + b"\n" + self._unwritten
        self._seal()

        def finish() -> None:
            if old >= 0:
                disk.sync(old)
                os.close(old)
            disk.sync_paths(self.folder.journal, self.folder.path)

        self.defer(finish)
        self.append([])

    def checkpoint(self, state: State) -> None:
        encoded = msgspec.json.encode(state)
        data = msgspec.json.encode(
            Checkpoint(FORMAT_VERSION, self.segment, *self._last_write, msgspec.Raw(encoded), crc32(encoded))
        )
        self.checkpointed = state.n
        self._checkpoints_begun += 1
        turn = self._checkpoints_begun

        def write() -> None:
            try:
                if turn == self._checkpoints_begun:  # A slow disk gets only the newest.
                    disk.replace(self.folder.checkpoint, data)
                    self._sealed[self.folder.checkpoint] = disk.identity(self.folder.checkpoint)
            finally:
                self._checkpoints_ended = turn

        self.sync()  # First, so that no power cut leaves a checkpoint ahead of its journal.
        self.defer(write)

    def retire(self, keep_s: float, max_bytes: int) -> None:
        """Deletes old files. The counters do not need them: call this just after a checkpoint."""
        old = {path: found for path, found in list(self._sealed.items()) if found and path.endswith(".jsonl")}
        total = sum(size for _, size, _ in old.values()) + SEGMENT_BYTES
        doomed = []
        for path, (_, size, modified_ns) in sorted(old.items()):
            if total <= max_bytes and modified_ns / 1e9 > time.time() - keep_s:
                break
            total -= size
            doomed.append(path)
            del self._sealed[path]

        def delete() -> None:
            for path in doomed:
                disk.remove(path)

        self.defer(delete)

    def inspect(self) -> None:
        """Raises TamperedError if anything of the journal is not as this writer left it."""
        settled = self._checkpoints_begun == self._checkpoints_ended
        live = os.fstat(self._fd)
        for path, expected in (self._sealed | {self.path: (live.st_ino, self._size, live.st_mtime_ns)}).items():
            if (settled or path != self.folder.checkpoint) and (found := disk.identity(path)) != expected:
                raise TamperedError(f"{path} was {'cut, written to or replaced' if found else 'deleted'}")

    def audit(self) -> None:
        """Reads the live file back, since an overwrite in place changes nothing that `inspect` could rely on."""
        fd, path, size, expected = self._fd, self.path, self._size, self._crc

        def read_back() -> None:
            found = 0
            for offset in range(0, size, _AUDIT_CHUNK_BYTES):
                found = crc32(os.pread(fd, min(_AUDIT_CHUNK_BYTES, size - offset), offset), found)
            if found != expected:
                raise TamperedError(f"{path} was cut or written to")

        if (changed_at := os.fstat(fd).st_ctime_ns) != self._audited_at:
            self._audited_at = changed_at
            self.defer(read_back)

    def _seal(self) -> None:
        paths = (segment_path(self.folder.journal, n) for n in segments(self.folder.journal) if n != self.segment)
        self._sealed = {path: disk.identity(path) for path in paths}
