"""Puts killcord's code back if it is moved.

A mount point can be renamed from a namespace in which it is not one, and any nested sandbox makes such a namespace.
Barring those would bar the sandboxes that coding agents rely on.
"""

import contextlib
import os
import sys
import time
from collections.abc import Iterable

from killcord.process.isolation import movable_steps


class Anchors:
    def __init__(self, paths: Iterable[str]) -> None:
        self._held: dict[str, int] = {}
        if sys.platform == "linux":
            for step in sorted({step for path in paths if os.path.exists(path) for step in movable_steps(path)}):
                self._held[step] = os.open(step, os.O_PATH | os.O_NOFOLLOW)

    def moved(self) -> list[str]:
        """Parents first. What was deleted is left out: the agent cannot empty these folders, but an upgrade does."""
        return [path for path, fd in self._held.items() if os.fstat(fd).st_nlink and _whereabouts(fd) != path]

    def put_back(self) -> None:
        """Whatever took a place is kept beside it."""
        for path, fd in self._held.items():
            with contextlib.suppress(OSError):  # The sentinel names the path either way.
                if path in self.moved():
                    if os.path.lexists(path):
                        os.rename(path, f"{path}.impostor-{time.time_ns()}")
                    os.rename(_whereabouts(fd), path)

    def close(self) -> None:
        for fd in self._held.values():
            os.close(fd)


def _whereabouts(fd: int) -> str:
    return os.readlink(f"/proc/self/fd/{fd}")
