"""Limits, keys and the lock, shared between machines through one ordered log. docs/fleet.md explains it."""

from importlib.util import find_spec

from killcord.errors import KillcordError


def require_extra() -> None:
    if not (find_spec("redis") and find_spec("hiredis")):
        raise KillcordError("[fleet] needs redis-py and hiredis. Install killcord again with its `fleet` extra.")
