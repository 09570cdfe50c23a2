"""What systemd and launchd have in common: a few files for each agent, and a program that loads them."""

import os
import shlex
import string
import subprocess
from abc import ABC, abstractmethod
from pathlib import Path

from killcord import shipped
from killcord.errors import KillcordError
from killcord.service.plan import MARK, Plan
from killcord.store import disk

SUDO = 'sudo env PATH="$PATH" '  # sudo's own PATH has neither killcord nor the agent.


class Manager(ABC):
    def __init__(self, name: str, *, system: bool) -> None:
        self.name, self.system = name, system

    @property
    @abstractmethod
    def paths(self) -> list[Path]:
        """Every file that this agent could have."""

    @abstractmethod
    def render(self, plan: Plan) -> dict[Path, str]: ...

    @abstractmethod
    def start(self, plan: Plan) -> None: ...

    @abstractmethod
    def stop(self) -> None:
        """Also keeps it from starting at the next boot. Its files are still there."""

    @abstractmethod
    def refresh(self) -> None:
        """Has the manager read its files again. Raises if it cannot be reached."""

    @abstractmethod
    def advice(self, plan: Plan) -> list[str]: ...

    def installed(self) -> list[Path]:
        found = [path for path in self.paths if os.path.lexists(path)]
        for path in found:
            if MARK.encode() not in (disk.read(str(path)) or b""):
                raise KillcordError(f"killcord did not write {path}, so it leaves it alone. Move it, or use --name.")
        return found

    def install(self, plan: Plan) -> list[Path]:
        files, old = self.render(plan), self.installed()
        if old and plan.mark.encode() not in old[0].read_bytes():
            raise KillcordError(
                f"{old[0]} runs another agent called {self.name}, with its own state folder. "
                f"Give this one a --name, or first run: {self.uninstall_command}"
            )
        self.refresh()
        self.uninstall()
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            disk.replace(str(path), text.encode())
            path.chmod(0o600 if self.is_private(path, plan) else 0o644)
        self.refresh()
        self.start(plan)
        return list(files)

    def uninstall(self) -> list[Path]:
        if found := self.installed():
            self.stop()
            for path in found:
                path.unlink()
            self.refresh()
        return found

    def is_private(self, path: Path, plan: Plan) -> bool:
        return bool(plan.private_environment)

    @property
    def uninstall_command(self) -> str:
        return f"{SUDO * self.system}killcord uninstall --name {self.name}{' --system' * self.system}"


def fill(folder: str, template: str, **values: object) -> str:
    """The caller escapes each value. A line whose value is empty is left out."""
    lines = shipped.read(folder, template).splitlines()
    kept = (line for line in lines if not (line.startswith("$") and not values[line[1:]]))
    return string.Template("\n".join(kept) + "\n").substitute(values)


def call(*argv: str, fix: str, accept: tuple[int, ...] = ()) -> int:
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise KillcordError(
            f"this machine has no {argv[0]}. Have its own service manager start `killcord run --service`, "
            "or see the files with --print."
        ) from None
    if done.returncode not in (0, *accept):
        raise KillcordError(f"`{shlex.join(argv)}` failed: {done.stderr.strip() or done.returncode}\n{fix}")
    return done.returncode
