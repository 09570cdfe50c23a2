"""A note of what is running, so that a later start can finish the job if supervisor and guardian both die."""

import contextlib
import os
import signal
import sys
import time

import msgspec
from msgspec import Struct

from killcord.engine.verdicts import Breach
from killcord.errors import KillcordError
from killcord.process import brand
from killcord.process.tree import KILL_WAIT_S, MARKER, is_exact, remove_cgroup, stat_fields
from killcord.store import disk
from killcord.store.clock import boot_id
from killcord.store.folder import StateFolder
from killcord.text import digest

_ENCLOSING = ".enclosing"
_REFUSAL = "this command comes from inside an agent's tree, so it is refused. A person must run it."


class RunningTree(Struct):
    token: str
    cgroup: str
    births: dict[int, float] = {}  # With its start time, a pid cannot be mistaken for a later process's.

    @property
    def own_cgroup(self) -> str:
        """The agent may have written the note, so it is believed only if it names one of ours."""
        return self.cgroup if os.path.basename(self.cgroup) == f"killcord-{self.token}" else ""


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


def brand_of(folder: StateFolder) -> int:
    """It needs no file, so it finds leftovers that deleted the note. The same path in a container is another agent."""
    if not is_exact():
        return 0
    place = f"{world()} {os.readlink('/proc/self/ns/mnt')} {os.stat('/')[1:3]} {folder.path}"
    return brand.FLOOR + int(digest(os.fsencode(place))[:12], 16)


def note(folder: StateFolder, trees: list[RunningTree], *, stopping: bool) -> None:
    if not trees:
        return disk.remove(folder.running)
    if outer := _enclosing_tree():
        disk.replace(folder.file(_ENCLOSING), outer, durable=False)
    return disk.replace(folder.running, msgspec.json.encode(Running(world(), trees, stopping)), durable=False)


def require_person(folder: StateFolder) -> None:
    """With no supervisor to ask. An agent may loosen only what it ran itself, such as `killcord demo`."""
    if (outer := _enclosing_tree()) and outer != disk.read(folder.file(_ENCLOSING)):
        raise KillcordError(_REFUSAL)


def clear_up(folder: StateFolder) -> Breach | None:
    """Kills whatever a dead supervisor left. The caller locks on a Breach, then removes the note."""
    running, own_brand = _read_note(folder), brand_of(folder)
    if not running and any(_is_alive(pid) for pid in brand.bearers(own_brand)):
        running = Running(world(), [RunningTree(os.urandom(8).hex(), "")], stopping=False)
    if not running:
        return None
    survivors = [name for tree in running.trees for name in _kill(tree, own_brand)]
    if running.stopping and not survivors:
        return None
    outcome = f"these would not die: {', '.join(survivors)}" if survivors else "what was left of it has been killed"
    return Breach("supervisor:died", f"the last supervisor died while the agent was running; {outcome}")


def _enclosing_tree() -> bytes:
    return os.fsencode(str(brand.read(os.getpid()) or os.environ.get(MARKER, "")))


def _read_note(folder: StateFolder) -> Running | None:
    try:
        running = msgspec.json.decode(disk.read(folder.running) or b"", type=Running)
    except ValueError:  # There is none, or a power cut emptied it.
        return None
    if running.world == world():
        return running
    for tree in running.trees:
        remove_cgroup(tree.own_cgroup)
    return None


def _is_alive(pid: int) -> bool:
    return stat_fields(pid)[:1] not in ([], [b"Z"], [b"X"])


def _kill(noted: RunningTree, own_brand: int) -> list[str]:
    import psutil

    from killcord.process.portable import PortableTree

    tree = PortableTree(-1, noted.token, noted.own_cgroup, brand=own_brand)
    for pid, born in noted.births.items():
        with contextlib.suppress(psutil.Error):
            if birth(pid) == born:
                tree.known[pid] = psutil.Process(pid)
    if tree.is_marked(psutil.Process()) or tree.contains(os.getppid()):
        raise KillcordError(_REFUSAL)
    deadline = time.monotonic() + KILL_WAIT_S
    tree.freeze()
    while (left := tree.signal(signal.SIGKILL)) and time.monotonic() < deadline:
        time.sleep(0.002)
    remove_cgroup(noted.own_cgroup)
    return [tree.describe(pid) for pid in left]
