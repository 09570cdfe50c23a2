"""Follows one log file from its present end, through rotation, truncation and late creation."""

import os
import stat
import time

from killcord.daemon.lockouts import Scanner
from killcord.loop import Loop

_CHUNK_BYTES = 256 << 10
_MARK_BYTES = 256
_MAX_TRIMMED_BYTES = 16 << 20
_CONFIRM_AFTER_S = 0.05


class _OpenLog:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.offset = 0
        self.mark = b""  # The bytes just before `offset`. If they change, the file was rewritten.
        self.modified = self.suspected = 0
        self.confirm_at = 0.0

    def skip_to(self, offset: int) -> None:
        self.offset, self.modified = offset, os.fstat(self.fd).st_mtime_ns
        self.mark = os.pread(self.fd, min(offset, _MARK_BYTES), max(0, offset - _MARK_BYTES))

    def continues(self, offset: int, mark: bytes) -> bool:
        return os.pread(self.fd, len(mark), offset - len(mark)) == mark

    def copied_from(self, old: "_OpenLog") -> int:
        """How much of this file is old lines: an editor saved them again, or `tail` kept the last of them."""
        size = os.fstat(self.fd).st_size
        if os.fstat(old.fd).st_nlink:
            return 0
        if size > old.offset and self.continues(old.offset, old.mark):
            return old.offset
        if len(old.mark) == _MARK_BYTES and size != old.offset:  # Fewer bytes may well be written twice.
            head = os.pread(self.fd, min(old.offset, _MAX_TRIMMED_BYTES), 0)
            kept = head[: head.find(old.mark) + _MARK_BYTES] if old.mark in head else b""
            if old.continues(old.offset, kept):
                return len(kept)
        return 0


class LogFile:
    def __init__(self, loop: Loop, path: str, scanner: Scanner) -> None:
        self.loop, self.path, self.scanner = loop, path, scanner
        self.problem = ""
        self._logs: list[_OpenLog] = []  # The file, after the one it replaced, which its writer may still have open.
        self.skip_old_lines()

    def skip_old_lines(self) -> None:
        self._reopen()
        self.scanner.forget()
        for log in self._logs:
            log.skip_to(os.fstat(log.fd).st_size)

    def poll(self, *, to_the_end: bool = False) -> None:
        self._reopen()
        for log in self._logs:
            while self._read(log):
                if not to_the_end:  # A flood must not keep the loop from its other work.
                    self.loop.call_later(0, self.poll)
                    return
        if to_the_end:
            self.scanner.feed(b"")

    def close(self) -> None:
        while self._logs:
            os.close(self._logs.pop().fd)

    def _reopen(self) -> None:
        try:
            found = os.stat(self.path)
            if any(os.path.samestat(found, os.fstat(log.fd)) for log in self._logs):
                return
            if not stat.S_ISREG(found.st_mode):
                raise OSError(0, "it is not a plain file")
            new = _OpenLog(os.open(self.path, os.O_RDONLY | os.O_NONBLOCK))
        except FileNotFoundError:
            return
        except OSError as error:
            self.problem = f"cannot watch {self.path}: {error.strerror}"
            return
        self.problem = ""
        if self._logs:
            new.skip_to(new.copied_from(self._logs[-1]))
        if len(self._logs) == 2:
            os.close(self._logs.pop(0).fd)
        self._logs.append(new)

    def _read(self, log: _OpenLog) -> bool:
        """Returns whether there may be more."""
        found = os.fstat(log.fd)
        if found.st_size == log.offset:
            # The same size, newly written and not merely touched: rewritten, or an append that is just landing.
            if found.st_mtime_ns in (log.modified, found.st_atime_ns):
                log.modified = found.st_mtime_ns
                return False
            if log.suspected != found.st_mtime_ns:
                log.suspected, log.confirm_at = found.st_mtime_ns, time.monotonic() + _CONFIRM_AFTER_S
                self.loop.call_later(_CONFIRM_AFTER_S, self.poll)
            if time.monotonic() < log.confirm_at:
                return False
        if found.st_size <= log.offset or not log.continues(log.offset, log.mark):
            self.scanner.feed(b"")
            log.skip_to(0)
        if data := os.pread(log.fd, _CHUNK_BYTES, log.offset):
            log.skip_to(log.offset + len(data))
            self.scanner.feed(data)
        return len(data) == _CHUNK_BYTES
