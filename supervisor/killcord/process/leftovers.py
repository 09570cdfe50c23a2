"""A note of what is running, so that a later start can finish the job if supervisor and guardian both die."""

import os
import signal
import sys
import time

import msgspec
from msgspec import Struct

from killcord.engine.verdicts import Breach
from killcord.errors import KillcordError
from killcord.process.tree import KILL_WAIT_S, MARKER, remove_cgroup, stat_fields
from killcord.store import disk
from killcord.store.clock import boot_id
from killcord.store.folder import StateFolder


class RunningTree(Struct):
    token: str
    cgroup: str
    births: dict[int, float] = {}  # With its start time, a pid cannot be mistaken for a later process's.


class Running(Struct):
    world: str
    trees: list[RunningTree]
    stopping: bool


def birth(pid: int) -> float | None:
    """When a process started: in seconds since boot on Linux, and as Unix time elsewhere."""
    if sys.platform == "linux":
        fields = stat_fields(pid)
        return int(fields[19]) / os.sysconf("SC_CLK_TCK") if fields else None
    import psutil

    try:
        return psutil.Process(pid).create_time()
    except psutil.Error:
        return None


def world() -> str:
    """Changes at a reboot or a container restart, which end every process and are nobody's fault."""
    if sys.platform == "linux":
        return f"{boot_id()} {os.readlink('/proc/self/ns/pid')} {birth(1)}"
    return boot_id()


def note(folder: StateFolder, trees: list[RunningTree], *, stopping: bool) -> None:
    if trees:
        disk.replace(folder.running, msgspec.json.encode(Running(world(), trees, stopping)), durable=False)
    else:
        disk.remove(folder.running)


def clear_up(folder: StateFolder) -> Breach | None:
    """Kills whatever a dead supervisor left. The caller locks on a Breach, then removes the note."""
    try:
        running = msgspec.json.decode(disk.read(folder.running) or b"", type=Running)
    except ValueError:  # There is none, or a power cut emptied it.
        return None
    if running.world != world():
        return None
    survivors = [name for tree in running.trees for name in _kill(tree)]
    if running.stopping and not survivors:
        return None
    outcome = f"these would not die: {', '.join(survivors)}" if survivors else "what was left of it has been killed"
    return Breach("supervisor:died", f"the last supervisor died while the agent was running; {outcome}")


def _kill(noted: RunningTree) -> list[str]:
    import psutil

    from killcord.process.portable import PortableTree

    tree = PortableTree(-1, noted.token, noted.cgroup)
    for pid, born in noted.births.items():
        if birth(pid) == born:
            tree.known[pid] = psutil.Process(pid)
    if os.environ.get(MARKER) == noted.token or tree.contains(os.getppid()):
        raise KillcordError(
            "this command comes from inside the agent's own tree, so it is refused. A person must run it."
        )
    deadline = time.monotonic() + KILL_WAIT_S
    tree.freeze()
    while (left := tree.signal(signal.SIGKILL)) and time.monotonic() < deadline:
        time.sleep(0.002)
    remove_cgroup(noted.cgroup)
    return [tree.describe(pid) for pid in left]
