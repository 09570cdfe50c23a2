"""Tells the engine the time, and tells it when the wall clock jumped or the machine slept."""

import sys
import time
from functools import cache

from killcord.engine.engine import Engine

_TOLERANCE_S = 0.5

if sys.platform == "linux":
    _COUNTS_SLEEP = time.CLOCK_BOOTTIME
else:
    _COUNTS_SLEEP = time.CLOCK_MONOTONIC  # On macOS this one runs on in sleep, and time.monotonic() does not.


@cache
def boot_id() -> str:
    if sys.platform == "linux":
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    import ctypes

    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    if ctypes.CDLL(None).sysctlbyname(b"kern.bootsessionuuid", value, ctypes.byref(size), None, ctypes.c_size_t(0)):
        raise OSError("cannot read kern.bootsessionuuid")
    return value.value.decode()


def uptime() -> float:
    return time.clock_gettime(_COUNTS_SLEEP)


class Clock:
    def __init__(self) -> None:
        self._asleep = uptime() - time.monotonic()

    def now(self, engine: Engine) -> float:
        """Unix time, which moves only forwards except at a `clock` record."""
        up = time.clock_gettime(_COUNTS_SLEEP)
        anchor, slept = time.time() - up, up - time.monotonic() - self._asleep
        state = engine.state
        if abs(anchor - state.anchor) > _TOLERANCE_S or slept > _TOLERANCE_S or state.boot != boot_id():
            self._asleep += slept
            engine.sync_clock(boot_id(), anchor, max(0.0, round(slept, 3)), up + anchor)
        return up + state.anchor

    def count_as_sleep(self, seconds: float) -> None:
        self._asleep -= seconds
