"""How each agent is started, and which helpers run beside it. Gateways adjust both before the first start."""

import contextlib
import fcntl
import os
import shutil
import sys
from importlib import import_module
from importlib.util import find_spec

from msgspec import Struct

from killcord.config.schema import Config
from killcord.daemon.server import MAX_PATH_BYTES, SOCKET_NAME
from killcord.process.isolation import Isolation
from killcord.store import disk
from killcord.store.folder import StateFolder

# Each has `wire(config, launches, runtime) -> Sidecar | None`, and imports nothing heavy.
GATEWAYS = ("killcord.proxy.wiring", "killcord.hooks.wiring")

_SERVICE_MANAGER_ONLY = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "CREDENTIALS_DIRECTORY")


class Launch(Struct):
    argv: list[str]
    env: dict[str, str]
    cwd: str
    isolation: Isolation
    notes: list[str] = []  # Said at the start and shown by `status`.


class Sidecar(Struct):
    """`python -m module STATE_DIR *args`, outside every agent's tree, with KILLCORD_SOCKET set.

    It is restarted if it dies. When its standard input closes it has `linger_s` to finish and exit.
    """

    module: str
    args: list[str] = []
    fds: list[int] = []
    linger_s: float = 2.0


class Runtime:
    """The folder of what an agent must reach: the socket, the shim, and whatever a gateway adds.

    It is in the state folder unless that path is too long for a socket, or closed to the agent's user.
    """

    def __init__(self, folder: StateFolder, *, shared: bool) -> None:
        self.shared = shared
        self._link = folder.file(".runtime")
        self.remove()
        self.path = self._link
        if shared or len(os.fsencode(os.path.join(self.path, SOCKET_NAME))) > MAX_PATH_BYTES or ":" in self.path:
            self.path = f"/tmp/killcord-{os.urandom(8).hex()}"
            os.mkdir(self.path, 0o700)
            fcntl.flock(os.open(self.path, os.O_RDONLY), fcntl.LOCK_SH)  # Or systemd-tmpfiles would age it out.
        self.socket = os.path.join(self.path, SOCKET_NAME)
        self.python_path = os.path.join(self.path, "python")
        self.build()

    def build(self) -> None:
        os.makedirs(self.python_path, exist_ok=True)
        if self.path != self._link and not os.path.lexists(self._link):
            os.symlink(self.path, self._link)
        # A folder that holds only the shim: our other packages must not shadow the agent's.
        spec, shim = find_spec("agent_shim"), os.path.join(self.python_path, "agent_shim")
        assert spec and spec.origin
        if self.shared:
            shutil.copytree(os.path.dirname(spec.origin), shim, dirs_exist_ok=True)
            os.chmod(self.python_path, 0o755)
        elif not os.path.lexists(shim):
            os.symlink(os.path.dirname(spec.origin), shim)
        os.chmod(self.path, 0o711 if self.shared else 0o700)

    def remove(self) -> None:
        """Also clears what a supervisor that died left behind."""
        if os.path.islink(self._link):
            target = os.readlink(self._link)
            if os.path.dirname(target) == "/tmp" and os.path.basename(target).startswith("killcord-"):
                shutil.rmtree(target, ignore_errors=True)
            with contextlib.suppress(OSError):
                disk.remove(self._link)
        shutil.rmtree(self._link, ignore_errors=True)


def own_environment(runtime: Runtime) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in _SERVICE_MANAGER_ONLY}
    return env | {"KILLCORD_SOCKET": runtime.socket}


def prepare(config: Config, runtime: Runtime) -> tuple[dict[str, Launch], list[Sidecar]]:
    """A Launch for each lane, by name."""
    isolation = Isolation(config, runtime.path)
    env = isolation.environment(own_environment(runtime))
    env["PYTHONPATH"] = os.pathsep.join(filter(None, (env.get("PYTHONPATH"), runtime.python_path)))
    if config.lockout:
        env["PYTHONUNBUFFERED"] = "1"  # Or a print would sit in a buffer while the agent carried on.
    launches = {
        lane.name: Launch(list(lane.command), dict(env), config.workdir, isolation, list(isolation.notes))
        for lane in config.lanes
    }
    sidecars = [import_module(name).wire(config, launches, runtime) for name in GATEWAYS]
    return launches, [sidecar for sidecar in sidecars if sidecar]


def sidecar_argv(sidecar: Sidecar, folder: StateFolder) -> list[str]:
    # -P keeps the working folder, where the agent writes, off the import path.
    return [sys.executable, "-P", "-m", sidecar.module, folder.path, *sidecar.args]
