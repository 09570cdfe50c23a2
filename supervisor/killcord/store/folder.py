"""One agent's state folder: where things are in it, and who may write to it."""

import fcntl
import os
import shlex
import stat

import msgspec
from msgspec import Struct

from killcord.errors import KillcordError
from killcord.store import disk, sentinel


class SupervisorInfo(Struct):
    """What a running supervisor says of itself."""

    pid: int
    socket: str
    service: bool
    started_at: float
    containment: str
    notes: list[str] = []


class StateFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.journal = self.file("journal")
        self.checkpoint = self.file("checkpoint.json")
        self.enforced = self.file("enforced.json")
        self.running = self.file(sentinel.RUNNING)
        self.info_file = self.file("supervisor.json")
        self._lock = -1

    def file(self, *parts: str) -> str:
        return os.path.join(self.path, *parts)

    def command(self, words: str) -> str:
        """A killcord command that reaches this agent from any folder."""
        parent, name = os.path.split(self.path)
        from killcord.config.load import state_home

        target = f"--name {name}" if parent == state_home() else f"--state-dir {shlex.quote(self.path)}"
        return f"killcord {words} {target}"

    def try_lock(self) -> bool:
        """Makes this process the one writer, until it exits. The lock is on the folder, so no file can go stale."""
        try:
            if os.path.lexists(self.path) and not os.path.isdir(self.path) and self._lock < 0:
                raise NotADirectoryError(0, "it is not a folder")
            if os.path.isdir(self.path) and os.stat(self.path).st_mode & stat.S_ISVTX:
                raise PermissionError(0, "other users share it, and it needs a folder of its own")
            sentinel.make_folder(self.path)
            if self.is_intact():
                return True
            fd = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise KillcordError(
                f"cannot use the state folder {self.path}: {error.strerror}. Fix that, or set `state_dir`."
            ) from None
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            return False
        self.unlock()
        self._lock = fd
        owner = os.fstat(fd).st_uid
        if owner != os.geteuid() and os.path.exists(self.checkpoint) and os.stat(self.checkpoint).st_uid == owner:
            raise KillcordError(f"{self.path} belongs to uid {owner}, who could not read our files. Run this as them.")
        return True

    def unlock(self) -> None:
        if self._lock >= 0:
            os.close(self._lock)
            self._lock = -1

    def is_intact(self) -> bool:
        """Whether the folder at this path is still the one that was locked."""
        return self._lock >= 0 and os.fstat(self._lock).st_ino == disk.inode(self.path)

    def supervisor(self) -> SupervisorInfo | None:
        """The running supervisor, if any. Takes no lock, so looking never gets in the way of a start."""
        import socket

        try:
            info = msgspec.json.decode(disk.read(self.info_file) or b"", type=SupervisorInfo)
            with socket.socket(socket.AF_UNIX) as probe:
                probe.settimeout(1)
                probe.connect(info.socket)
        except (BlockingIOError, TimeoutError):
            return info
        except (OSError, ValueError):
            return None
        return info
