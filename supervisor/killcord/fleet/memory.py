"""What a host keeps of its group on disk, so that a store which comes back empty refills no budget."""

import os
import socket

import msgspec
from msgspec import Struct, field

from killcord.config.schema import Config
from killcord.engine.window import Window
from killcord.fleet.entries import GroupState, Spend
from killcord.store import disk
from killcord.store.folder import StateFolder

FILE = "fleet.json"


class Memory(Struct):
    group: str
    host: str
    state: GroupState = field(default_factory=GroupState)
    ahead_s: float = 0.0  # The group's clock less this host's wall clock, for `status`.
    reset_at: float | None = None  # The last `resume --reset` that the local counters followed.
    unsent: list[Spend] = []
    version: int = 1


def recall(folder: StateFolder, config: Config) -> Memory:
    """The store is the record and this is only its copy, so one that cannot be read is started again."""
    assert config.fleet
    try:
        memory = msgspec.json.decode(disk.read(folder.file(FILE)) or b"", type=Memory)
        if memory.group == config.fleet.group:
            return memory
    except (ValueError, RecursionError):
        pass
    return Memory(config.fleet.group, f"{config.name} on {socket.gethostname()} #{os.urandom(4).hex()}")


def shared_windows(folder: StateFolder, config: Config, stepped: float) -> dict[str, Window]:
    """The group's windows as this host last saw them, on its own steady clock."""
    memory = recall(folder, config)
    shift = memory.ahead_s + stepped
    for window in memory.state.counters.windows.values():
        window.times = [time - shift for time in window.times]
        window.tripped_until -= shift
    return memory.state.counters.windows
