"""Finds and signals every process that an agent started. The guardian uses this, so imports are few."""

from __future__ import annotations

import os
import signal
import sys

from killcord.process.libc import PR_SET_CHILD_SUBREAPER, prctl

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterator

MARKER = "KILLCORD_TREE"
GUARDIAN_NAME = b"killcord-guard"  # Out of the way of a careless `pkill python`.
KILL_WAIT_S = 5.0


def is_exact() -> bool:
    """Whether the kernel can list a subreaper's descendants. KILLCORD_PORTABLE lets Linux test the macOS way."""
    return os.path.exists(children_file()) and not os.environ.get("KILLCORD_PORTABLE")


def children_file() -> str:
    return f"/proc/self/task/{os.getpid()}/children"


def become_subreaper() -> None:
    prctl(PR_SET_CHILD_SUBREAPER, 1)


def send(pid: int, number: int) -> None:
    """A negative pid names a group. One that is gone, or is another user's, shows up in the final count instead."""
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return


def read_proc(path: str) -> bytes:
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return file.readall()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def stat_fields(pid: int) -> list[bytes]:
    """From the state onwards: [1] is the parent and [19] the start time in ticks. Empty if it is gone."""
    return read_proc(f"{pid}/stat").rpartition(b")")[2].split()


def threads(pid: int) -> list[int]:
    try:
        return [int(thread) for thread in os.listdir(f"/proc/{pid}/task")]
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []


def children(pid: int) -> list[int]:
    return [int(child) for thread in threads(pid) for child in read_proc(f"{pid}/task/{thread}/children").split()]


def is_busy(pid: int) -> bool:
    """Whether it is running, or waits only on the machine: for a disk, memory or a processor."""
    states = {state for thread in threads(pid) for state in stat_fields(thread)[:1]}
    return b"T" not in states and not states.isdisjoint((b"R", b"D"))


def guardians_above(pid: int) -> set[int]:
    found = set()
    while pid > 0 and (stat := read_proc(f"{pid}/stat")):
        if b"(%s)" % GUARDIAN_NAME in stat:
            found.add(pid)
        pid = int(stat.rpartition(b")")[2].split()[1])
    return found


class Tree:
    """Everything below `root`, which is a subreaper, so nothing that the agent starts can leave."""

    def __init__(self, root: int, cgroup: str = "") -> None:
        self.root, self.cgroup = root, cgroup
        self.spare: Container[int] = ()  # Children of `root` that are not the agent's.

    def members(self) -> Iterator[int]:
        """Parents first. Each one's children are listed before it is given out, and so before it can be killed."""
        queue = [pid for pid in children(self.root) if pid not in self.spare]
        for pid in queue:
            queue += children(pid)
            yield pid

    def contains(self, pid: int) -> bool | None:
        """None if the process is gone, so that nobody can tell."""
        lost = None
        while True:
            ancestor = pid
            while ancestor not in (0, self.root) and (fields := stat_fields(ancestor)):
                ancestor = int(fields[1])
            if ancestor in (0, self.root):
                return ancestor == self.root
            if ancestor == pid:
                return None
            if ancestor == lost:  # It did not exit, which would have moved its children: it is hidden from us.
                return pid in self.members()
            lost = ancestor

    def refresh(self) -> bool:
        """Returns whether it found new members. The kernel keeps this tree current."""
        return False

    def signal(self, number: int) -> list[int]:
        if number == signal.SIGKILL and self.cgroup:
            kill_cgroup(self.cgroup)
        signalled = []
        for pid in self.members():
            send(pid, number)
            signalled.append(pid)
        return signalled

    def freeze(self) -> None:
        stopped: set[int] = set()
        for _ in range(100):  # Until a pass finds nothing that was forked during the last.
            before, stopped = stopped, set(self.signal(signal.SIGSTOP))
            if before == stopped:
                return

    def is_frozen(self) -> bool:
        return sys.platform == "linux" and all(stat_fields(pid)[:1] in ([b"T"], [b"Z"]) for pid in self.members())

    def describe(self, pid: int) -> str:
        return f"{pid} ({read_proc(f'{pid}/comm').decode(errors='replace').strip()})"


def open_tree(root: int, token: str, cgroup: str, *, exact: bool) -> Tree:
    if exact:
        return Tree(root, cgroup)
    from killcord.process.portable import PortableTree

    return PortableTree(root, token, cgroup)


def make_cgroup(token: str) -> str:
    """A new cgroup below ours that can be killed at a stroke, or "" where that cannot be had."""
    own = next((line[3:] for line in os.fsdecode(read_proc("self/cgroup")).splitlines() if line[:3] == "0::"), None)
    mounts = [line.split() for line in os.fsdecode(read_proc("self/mountinfo")).splitlines() if " - cgroup2 " in line]
    for _, _, _, root, mount, *_ in mounts:
        if own is None or not own.startswith(root):
            continue
        parent = os.path.join(mount, own.removeprefix(root).lstrip("/"))
        path = os.path.join(parent, f"killcord-{token}")
        try:
            os.mkdir(path)
        except OSError:
            continue
        if os.path.exists(f"{path}/cgroup.kill") and os.access(f"{parent}/cgroup.procs", os.W_OK):
            return path
        os.rmdir(path)
    return ""


def kill_cgroup(cgroup: str) -> None:
    try:
        with open(f"{cgroup}/cgroup.kill", "wb", buffering=0) as file:
            file.write(b"1")
    except OSError:  # It is gone or barred. The walk that follows does not depend on it.
        return


def remove_cgroup(cgroup: str) -> None:
    for folder, _, _ in os.walk(cgroup, topdown=False) if cgroup else ():
        try:
            os.rmdir(folder)
        except OSError:  # A survivor is in it, and has been named.
            return
