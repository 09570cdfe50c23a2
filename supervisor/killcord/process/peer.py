"""The process at the other end of a Unix socket."""

import contextlib
import socket
import struct
import sys

from killcord.process.tree import stat_fields


def peer(sock: socket.socket) -> tuple[int, int]:
    """Its pid and uid."""
    if sys.platform == "linux":
        pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return pid, uid
    uid = struct.unpack_from("II", sock.getsockopt(0, 1, 76))[1]  # LOCAL_PEERCRED
    with contextlib.suppress(OSError):
        return sock.getsockopt(0, 2), uid  # LOCAL_PEERPID
    return -1, uid  # It has closed already. What it sent may be a lockout.


def is_suspended(pid: int) -> bool:
    if sys.platform == "linux":
        return stat_fields(pid)[:1] == [b"T"]
    import psutil

    with contextlib.suppress(psutil.Error, ValueError):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False
