"""Writes that survive a crash."""

import contextlib
import fcntl
import os
import sys
from io import BufferedReader

Identity = tuple[int, int, int]  # Inode, size, and time of the last write in nanoseconds.


def sync(fd: int) -> None:
    if sys.platform == "darwin":
        # There, fsync leaves data in the drive's cache. Not every file system has the stronger call.
        with contextlib.suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    os.fsync(fd)


def sync_paths(*paths: str) -> None:
    for path in paths:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            sync(fd)
        finally:
            os.close(fd)


def replace(path: str, data: bytes, *, durable: bool = True) -> None:
    """A reader sees the old content or the new, never a part."""
    draft = f"{path}.new"
    remove(draft)
    with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
        file.flush()
        if durable:
            sync(file.fileno())
    os.rename(draft, path)
    if durable:
        sync_paths(os.path.dirname(path))


def open_to_read(path: str) -> BufferedReader:
    """Does not hang on a pipe that was left in the file's place."""
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def read(path: str) -> bytes | None:
    """None if there is no such file."""
    try:
        with open_to_read(path) as file:
            return file.read() or b""
    except (FileNotFoundError, NotADirectoryError):
        return None


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def identity(path: str) -> Identity | None:
    """Changes when a file is replaced, cut or written to."""
    try:
        stat = os.stat(path)
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def inode(path: str) -> int | None:
    found = identity(path)
    return found[0] if found else None
