"""A mark that every descendant of an agent inherits, and that clearing the environment does not remove.

It is the limit on file locks, which Linux has passed on but ignored since 2.4.25.
"""

import os
import resource

from killcord.process.tree import read_proc

_RLIMIT_LOCKS = 10
FLOOR = 1 << 56  # Above any limit that someone might really set.


def apply(brand: int) -> None:
    if brand and resource.getrlimit(_RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(_RLIMIT_LOCKS, (brand, resource.RLIM_INFINITY))


def read(pid: int) -> int:
    """0 if it has none."""
    limit = read_proc(f"{pid}/limits").partition(b"Max file locks")[2].split(None, 1)[:1]
    return int(limit[0]) if limit and limit[0].isdigit() and int(limit[0]) >= FLOOR else 0


def bearers(brand: int) -> list[int]:
    return [pid for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if read(pid) == brand] if brand else []
