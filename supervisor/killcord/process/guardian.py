"""The agent's parent. It kills the tree and locks if the supervisor dies, freezes or wedges.

    supervisor ── guardian ── agent ── whatever the agent starts

Both are subreapers, so whichever survives holds every orphan. The supervisor writes one-byte orders to `channel`
and reads lines of news from it. Each side writes to `pulse` as it lives, and reads it only when it is awake anyway.
"""

from __future__ import annotations

import marshal
import os
import select
import signal
import time

from killcord.process.libc import PR_SET_NAME, Thaw, prctl
from killcord.process.spawn import catchable_signals, spawn
from killcord.process.tree import (
    GUARDIAN_NAME,
    KILL_WAIT_S,
    become_subreaper,
    children_file,
    is_busy,
    open_tree,
    remove_cgroup,
    send,
)
from killcord.process.walls import guard_memory
from killcord.store import sentinel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from killcord.process.spawn import Spec

# A byte below TO_GROUP is a signal for the agent; add TO_GROUP for its process group.
TO_GROUP = 100
KILL, FREEZE, SUSPEND, THAW, STOPPING, DISMISS = range(200, 206)

# Misses are counted, not seconds, so sleep or a paused container costs one miss however long it lasts.
CHECK_EVERY_S = 1.5
MISSES_ALLOWED = 3
MISSES_ALLOWED_WHILE_BUSY = 15  # For a supervisor that waits on a slow disk or for a processor. The tree is frozen.
_THAW_AFTER_S = 2
_SCAN_EVERY_S = 0.1


class Guardian:
    def __init__(self, channel: int, pulse: int, spec: Spec) -> None:
        self.channel, self.pulse, self.spec = channel, pulse, spec
        self.supervisor = os.getppid()
        self.agent = 0
        self.status: int | None = None
        self.swept = self.suspended = self.stopping = False
        self.misses = 0
        self.is_waiting = False  # The tree is frozen until the supervisor is heard again.
        self.own_children = os.open(children_file(), os.O_RDONLY) if spec["exact"] else -1
        self.tree = open_tree(os.getpid(), spec["token"], spec["cgroup"], exact=spec["exact"])
        self.wake, wake_writer = os.pipe()
        for fd in (self.wake, wake_writer, channel, pulse):
            os.set_blocking(fd, False)
        for number in catchable_signals():
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake_writer, warn_on_full_buffer=False)

    def run(self) -> None:
        self.agent, failure = spawn(self.spec)
        null = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1, 2):  # The agent's streams must close when the agent closes them.
            os.dup2(null, fd)
        self.tell(f"failed {failure}" if failure else f"started {self.agent}")
        if not self.agent:
            self.status = 125
        try:
            fault = self.watch()
        except OSError:  # Only a silent supervisor makes us open files.
            fault = "stopped responding"
        finally:
            self.kill()
        is_settled = bool(fault) and self.lock(fault)
        self.sweep()
        remove_cgroup(self.spec["cgroup"])
        if is_settled:
            self.remove_note()
        if fault and os.getppid() == self.supervisor:
            send(self.supervisor, signal.SIGKILL)  # It holds the state folder, which the next start needs.
        if is_settled and (lock := sentinel.find(self.spec["state_dir"])):
            from killcord.store.disk import sync_paths

            sync_paths(lock, self.spec["state_dir"])

    def watch(self) -> str:
        """Returns what became of the supervisor, or "" if it dismissed us."""
        check_at = time.monotonic() + CHECK_EVERY_S
        forks = getattr(self.tree, "forks", None)
        grew = True  # A new member may have forked before we asked to be told.
        thaw = Thaw() if self.spec["exact"] else None
        while True:
            if thaw:
                thaw.put_off(_THAW_AFTER_S)
            wait = max(0.0, check_at - time.monotonic())
            if not (self.spec["exact"] or (forks and not grew)):
                wait = min(wait, _SCAN_EVERY_S)
            sources = [self.channel, self.wake, *([forks] if forks else [])]
            ready = select.select(sources, [], [], wait)[0]
            if self.channel in ready:
                if not (orders := _read(self.channel)):
                    return "died"
                for order in orders:
                    if order == DISMISS:
                        return ""
                    self.obey(order)
                self.misses = 0
            grew = self.tree.refresh()
            self.reap()
            if self.status is not None:
                self.sweep()
            if time.monotonic() >= check_at:
                check_at = time.monotonic() + CHECK_EVERY_S
                if self.is_supervisor_lost():
                    return "stopped responding"

    def is_supervisor_lost(self) -> bool:
        if _read(self.pulse):
            self.misses = 0
            if self.is_waiting:
                self.is_waiting = False
                self.tree.signal(signal.SIGCONT)
        elif self.suspended or (not self.is_waiting and self.status is None and self.tree.is_frozen()):
            self.misses = 0
        else:
            self.misses += 1
        if self.misses >= MISSES_ALLOWED:
            if self.misses >= MISSES_ALLOWED_WHILE_BUSY or not is_busy(self.supervisor):
                return True
            self.is_waiting = True
        if self.suspended or self.is_waiting:
            self.tree.freeze()  # Nothing may run while nobody is judging.
        _write(self.pulse, b".")
        return False

    def obey(self, order: int) -> None:
        if order == KILL:
            self.sweep()
        elif order in (FREEZE, SUSPEND):
            self.suspended, self.is_waiting = order == SUSPEND, False
            self.tree.freeze()
        elif order == THAW:
            self.suspended = False
            self.tree.signal(signal.SIGCONT)
        elif order == STOPPING:
            self.stopping = True
        elif self.status is None:
            send(-self.agent if order > TO_GROUP else self.agent, order % TO_GROUP)

    def reap(self) -> bool:
        """Returns whether any child is left."""
        _read(self.wake)
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid == self.agent and self.status is None:
                if os.WIFSTOPPED(status):
                    self.tell(f"stopped {os.WSTOPSIG(status)}")
                else:
                    code = os.waitstatus_to_exitcode(status)
                    self.status = code if code >= 0 else 128 - code

    def kill(self) -> list[int]:
        if self.status is None:  # Until it is reaped, its group id cannot be anyone else's.
            send(-self.agent, signal.SIGKILL)
        try:
            return self.tree.signal(signal.SIGKILL)
        except OSError:  # Out of descriptors. Orphans come to us, so killing our children again and again gets all.
            own = [int(pid) for pid in os.pread(self.own_children, 1 << 20, 0).split(b" ")[:-1]]
            for pid in own:
                send(pid, signal.SIGKILL)
            return own

    def sweep(self) -> None:
        """Kills until the kernel says that no child is left, then reports, naming whatever would not die."""
        if self.swept:
            return
        deadline = time.monotonic() + KILL_WAIT_S
        while True:
            found = self.kill()
            if not (self.reap() or (found and not self.spec["exact"])):
                break
            if time.monotonic() > deadline:
                for pid in self.tree.members():
                    self.tell(f"survivor {self.tree.describe(pid)}")
                break
            _write(self.pulse, b".")
            select.select([self.wake], [], [], 0.002)
        self.swept = True
        self.tell(f"exited {128 + signal.SIGKILL if self.status is None else self.status}")

    def lock(self, fault: str) -> bool:
        """A stop that was asked for never locks, nor does the end of a container, whose first process that was."""
        folder = self.spec["state_dir"]
        try:
            if not (self.stopping or (self.supervisor == 1 and fault == "died") or sentinel.find(folder)):
                reason = f"the supervisor {fault}, so the guardian killed the agent. Was it killed, or out of memory?"
                sentinel.write(folder, f"supervisor:{fault}", reason, self.spec["resume"])
        except OSError:  # The note of a running agent stays, so the next start locks instead.
            return False
        return True

    def remove_note(self) -> None:
        """Only while it is still ours: the next supervisor may have started already."""
        path = os.path.join(self.spec["state_dir"], sentinel.RUNNING)
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as note:
                if self.spec["token"].encode() in (note.read() or b""):
                    os.unlink(path)
        except OSError:
            return

    def tell(self, news: str) -> None:
        _write(self.channel, news.replace("\n", " ").encode(errors="replace") + b"\n")


def _read(fd: int) -> bytes:
    try:
        return os.read(fd, 65536)
    except (BlockingIOError, ConnectionError):
        return b""


def _write(fd: int, data: bytes) -> None:
    try:
        os.write(fd, data)
    except (BlockingIOError, ConnectionError):  # A dead or stuck supervisor is `watch`'s business.
        return


def main(channel: int, pulse: int) -> None:
    prctl(PR_SET_NAME, GUARDIAN_NAME)
    with open(pulse, "rb", closefd=False) as source:
        spec: Spec = marshal.load(source)
    guard_memory(spec["walls"])
    if spec["exact"]:
        become_subreaper()
    if spec["owns_terminal"]:
        import fcntl
        import termios

        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    own = [os.dup(channel), os.dup(pulse)]  # Closed to the agent, and low enough for select().
    os.close(channel)
    os.close(pulse)
    Guardian(own[0], own[1], spec).run()
