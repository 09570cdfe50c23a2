"""Builds the walls that isolation.py planned: `enclose` in the guardian, then `enter` in the agent's fork.

Under `strict` the guardian stays outside. Its first child is the namespace's PID 1, and its second is the agent.
"""

from __future__ import annotations

import errno
import os
import signal
import struct

from killcord.process.libc import (
    PR_CAPBSET_DROP,
    PR_SET_DUMPABLE,
    PR_SET_NAME,
    PR_SET_NO_NEW_PRIVS,
    PR_SET_PDEATHSIG,
    call,
    prctl,
)
from killcord.process.tree import read_proc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypedDict

    class Walls(TypedDict):
        scope_signals: bool
        namespaces: bool
        pinned: list[str]  # Parents first. They stay writable, but a mount point cannot be renamed.
        emptied: list[str]  # Folders that show nothing but `runtime`.
        runtime: str
        read_only: list[str]
        hidden: list[str]
        user: tuple[str, int, int] | None  # Its name, uid and gid.


# These have the same numbers on every architecture but alpha and mips.
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR, _LANDLOCK_CREATE_RULESET, _LANDLOCK_RESTRICT_SELF = 428, 429, 442, 444, 446

_LANDLOCK_SCOPE_SIGNAL = 2
_CLONE_NEWNS, _CLONE_NEWUSER, _CLONE_NEWPID = 0x20000, 0x10000000, 0x20000000
_MS_NOSUID_NODEV_NOEXEC, _MS_REC, _MS_SLAVE = 0xE, 0x4000, 0x80000
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x100, 0x1000, 0x8000
_OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH, _MOUNT_ATTR_RDONLY = 1, 4, 1
_CAPABILITY_VERSION_3 = 0x20080522

# Enough for root to own files, switch users and use the network. None can mount, trace, or open a file by its handle.
# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, NET_BIND_SERVICE, NET_RAW, SYS_CHROOT, AUDIT_WRITE, SETFCAP
_ROOT_KEEPS = (0, 1, 3, 4, 5, 6, 7, 10, 13, 18, 29, 31)


def signal_scope() -> int:
    """A Landlock ruleset that stops signals and tracing at the tree's edge. Raises OSError before Linux 6.12."""
    rules = struct.pack("QQQ", 0, 0, _LANDLOCK_SCOPE_SIGNAL)
    return call("syscall", _LANDLOCK_CREATE_RULESET, rules, len(rules), 0)


def guard_memory(walls: Walls) -> None:
    """Where no wall does it, keeps an agent that is not root from tracing this process or opening its memory."""
    if not (walls["namespaces"] or walls["scope_signals"]):
        prctl(PR_SET_DUMPABLE, 0)


def enclose(walls: Walls) -> None:
    """Puts every later child in a new PID namespace, which the kernel empties when the caller dies."""
    if not walls["namespaces"]:
        return
    try:
        call("unshare", _CLONE_NEWPID)
    except PermissionError:
        uid, gid = os.geteuid(), os.getegid()
        call("unshare", _CLONE_NEWUSER | _CLONE_NEWPID)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            with open(f"/proc/self/{name}", "wb", buffering=0) as file:
                file.write(text.encode())
    lifeline, held = os.pipe()
    is_sealed, sealing = os.pipe()
    if not os.fork():
        try:
            prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            prctl(PR_SET_DUMPABLE, 0)  # Its /proc folder leads to the files as they are outside.
            prctl(PR_SET_NAME, b"killcord-init")
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the orphans.
            os.dup2(lifeline, 0)
            os.close(held)
            for fd in map(int, os.listdir("/proc/self/fd")):
                os.closerange(max(fd, 1), fd + 1)
            os.read(0, 1)
        finally:
            os._exit(0)
    os.close(sealing)
    os.read(is_sealed, 1)
    os.close(is_sealed)
    os.close(lifeline)


def enter(walls: Walls) -> None:
    if walls["namespaces"]:
        _mount(walls)
        _shed_capabilities()
    if walls["scope_signals"]:
        _scope_signals()
    if walls["user"]:
        name, uid, gid = walls["user"]
        os.initgroups(name, gid)
        os.setgid(gid)
        os.setuid(uid)


def _scope_signals() -> None:
    ruleset = signal_scope()
    try:
        call("syscall", _LANDLOCK_RESTRICT_SELF, ruleset, 0)
    except PermissionError:  # Only root may do it and still run setuid programs.
        prctl(PR_SET_NO_NEW_PRIVS, 1)
        call("syscall", _LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _mount(walls: Walls) -> None:
    call("unshare", _CLONE_NEWNS)
    call("mount", None, b"/", None, _MS_REC | _MS_SLAVE, None)
    call("mount", b"proc", b"/proc", b"proc", _MS_NOSUID_NODEV_NOEXEC, None)
    for path in walls["pinned"]:
        _attach(_clone(path, read_only=False), path)
    runtime = _clone(walls["runtime"])
    for path in walls["emptied"]:
        call("mount", b"tmpfs", os.fsencode(path), b"tmpfs", _MS_NOSUID_NODEV_NOEXEC, b"mode=0711")
    os.makedirs(walls["runtime"], exist_ok=True)
    _attach(runtime, walls["runtime"])
    for path in walls["read_only"]:
        _attach(_clone(path), path)
    for path in filter(os.path.exists, walls["hidden"]):
        _attach(_clone(os.devnull), path)


def _clone(path: str, *, read_only: bool = True) -> int:
    """Unlike mount(2), these calls can cover a symbolic link, and make a whole subtree read-only."""
    flags = _OPEN_TREE_CLONE | _AT_RECURSIVE | _AT_SYMLINK_NOFOLLOW
    tree = call("syscall", _OPEN_TREE, _AT_FDCWD, os.fsencode(path), flags)
    change = struct.pack("QQQQ", _MOUNT_ATTR_RDONLY * read_only, 0, 0, 0)
    call("syscall", _MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH | _AT_RECURSIVE, change, len(change))
    return tree


def _attach(tree: int, path: str) -> None:
    call("syscall", _MOVE_MOUNT, tree, b"", _AT_FDCWD, os.fsencode(path), _MOVE_MOUNT_F_EMPTY_PATH)
    os.close(tree)


def _shed_capabilities() -> None:
    """Whatever it runs, setuid programs included, can never have the rest again."""
    keep = _ROOT_KEEPS if os.geteuid() == 0 else ()
    for capability in range(64):
        try:
            if capability not in keep:
                prctl(PR_CAPBSET_DROP, capability)
        except OSError as error:
            if error.errno != errno.EINVAL:  # That means past the kernel's last one.
                raise
    permitted = int(read_proc("self/status").partition(b"CapPrm:")[2].split()[0], 16)
    kept = permitted & sum(1 << capability for capability in keep)
    call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), struct.pack("6I", kept, kept, 0, 0, 0, 0))
