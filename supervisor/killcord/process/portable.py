"""A tree where there is no subreaper to hold it together: on macOS, and after both of our processes died.

A process belongs if it descends from a member, carries the tree's marker in its environment, or is in a group or
session that a member leads. One that sheds all three between two scans is missed.
"""

from __future__ import annotations

import contextlib
import os
import select
import sys
from collections.abc import Iterator

import psutil

from killcord.process.brand import read as read_brand
from killcord.process.tree import MARKER, Tree


class PortableTree(Tree):
    def __init__(self, root: int, token: str, cgroup: str = "", brand: int = 0) -> None:
        super().__init__(root, cgroup)
        self.token, self.brand = token, brand
        self.known: dict[int, psutil.Process] = {}  # These objects notice a reused pid.
        self.leaders: set[int] = set()
        self._strangers: set[int] = set()
        if sys.platform == "darwin":
            self.forks = select.kqueue()

    def refresh(self) -> bool:
        """Looks only at members and newcomers, so that its cost does not grow with the machine's other work."""
        if sys.platform == "darwin":
            self.forks.control(None, 1024, 0)  # The events only wake the guardian; the scan finds the children.
        self.known = {pid: process for pid, process in self.known.items() if process.is_running()}
        before = set(self.known)
        others: dict[psutil.Process, tuple[int, int, int]] = {}
        pids = set(psutil.pids())
        self._strangers &= pids
        for pid in pids - self._strangers:
            if pid in (0, 1, self.root, os.getpid()) or pid in self.spare:
                continue
            with contextlib.suppress(psutil.Error, OSError):
                process = self.known.get(pid) or psutil.Process(pid)
                others[process] = process.ppid(), os.getpgid(pid), os.getsid(pid)
        # The id of an empty group or session may go to a stranger.
        self.leaders &= {leader for _, group, session in others.values() for leader in (group, session)}
        self.leaders -= {process.pid for process in others if process.pid not in self.known}
        for process in others:
            if process.pid not in self.known and self.is_marked(process):
                self._adopt(process)
        grew = True
        while grew:
            grew = False
            for process, (parent, group, session) in others.items():
                related = parent == self.root or parent in self.known or not self.leaders.isdisjoint((group, session))
                if process.pid not in self.known and related:
                    self._adopt(process)
                    grew = True
        self.leaders |= self.known.keys()
        self._strangers |= {process.pid for process in others} - self.known.keys()
        return self.known.keys() != before

    def members(self) -> Iterator[int]:
        given: set[int] = set()
        for scan in (self.refresh, self._rescan):
            scan()
            for pid in self.known.keys() - given:
                given.add(pid)
                with contextlib.suppress(psutil.Error):
                    if self.known[pid].status() != psutil.STATUS_ZOMBIE:
                        yield pid

    def contains(self, pid: int) -> bool | None:
        if pid not in self.known:
            self.refresh()
        if pid not in self.known:
            self._rescan()
        return pid in self.known if psutil.pid_exists(pid) else None

    def describe(self, pid: int) -> str:
        with contextlib.suppress(psutil.Error):
            return f"{pid} ({self.known[pid].name()})"
        return str(pid)

    def is_marked(self, process: psutil.Process) -> bool:
        if self.brand and read_brand(process.pid) == self.brand:
            return True
        with contextlib.suppress(psutil.Error, OSError):
            return process.environ().get(MARKER) == self.token
        return False

    def _rescan(self) -> bool:
        """A stranger's pid may have gone to a member since the last look."""
        self._strangers.clear()
        return self.refresh()

    def _adopt(self, process: psutil.Process) -> None:
        self.known[process.pid] = process
        self.leaders.add(process.pid)
        if sys.platform == "darwin":
            flags = select.KQ_EV_ADD | select.KQ_EV_CLEAR
            with contextlib.suppress(OSError):  # It has exited already.
                self.forks.control([select.kevent(process.pid, select.KQ_FILTER_PROC, flags, select.KQ_NOTE_FORK)], 0)
