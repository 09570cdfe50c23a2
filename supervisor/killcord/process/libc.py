"""The Linux calls that Python has no wrapper for."""

import os
import struct
import sys
import time

PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_NAME, PR_CAPBSET_DROP = 1, 4, 15, 24
PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 36, 38


def call(function: str, *arguments: int | bytes | None) -> int:
    """Bytes go as pointers. Raises OSError."""
    import ctypes

    wide = [ctypes.c_long(it) if isinstance(it, int) else it for it in arguments]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*wide)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def prctl(option: int, value: int | bytes) -> None:
    """Does nothing outside Linux."""
    if sys.platform == "linux":
        call("prctl", option, value, 0, 0, 0)


class Thaw:
    """A kernel timer that sends this process SIGCONT unless it is put off, so that SIGSTOP cannot hold it for good."""

    def __init__(self) -> None:
        import ctypes
        import signal

        self._library, self._timer = ctypes.CDLL("librt.so.1"), ctypes.c_void_p()
        event = struct.pack("Pi", 0, signal.SIGCONT).ljust(64, b"\0")
        self._is_made = self._library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer)) == 0

    def put_off(self, seconds: int) -> None:
        if self._is_made:
            self._library.timer_settime(self._timer, 0, struct.pack("4l", seconds, 0, seconds, 0), None)
