"""Plans what `isolation` and `user` mean on this machine, and refuses to start where they cannot be had."""

from __future__ import annotations

import contextlib
import os
import pwd
import site
import stat
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING

from killcord.config.load import state_home
from killcord.config.schema import Config
from killcord.errors import ConfigError, KillcordError
from killcord.process.walls import enclose, enter, signal_scope

if TYPE_CHECKING:
    from killcord.process.walls import Walls

# Owning these files is enough to command the kernel, with no capability.
_ROOTS_CONTROLS = ("/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs")


class Isolation:
    """The level and the user are fixed while killcord runs. The files to protect follow a reload."""

    def __init__(self, config: Config, runtime: str) -> None:
        self._runtime = runtime
        self.account = _find_account(config.user) if config.user else None
        self.is_strict = config.isolation == "strict"
        obstacle = _obstacle_to_scoping() if config.isolation == "auto" else ""
        self._scopes_signals = config.isolation == "auto" and not obstacle
        self.code = _own_code(config.workdir) if self.is_strict else []
        if self.is_strict:
            if _is_within(os.path.realpath(config.workdir), os.path.realpath(config.state_dir)):
                raise ConfigError('isolation = "strict" hides the state folder, and the agent works in it. Move it.')
            _rehearse(self.walls(config))
        self.notes = list(self._explain(config, obstacle))

    @property
    def is_sealed(self) -> bool:
        """Such an agent must not share our terminal, where it could type commands for the person's shell."""
        return self.is_strict or self.account is not None

    def environment(self, env: dict[str, str]) -> dict[str, str]:
        if not (account := self.account):
            return env
        theirs = {name: value for name, value in env.items() if not name.startswith(("XDG_", "SUDO_"))}
        return theirs | {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name}

    def walls(self, config: Config) -> Walls:
        account = self.account
        user = (account.pw_name, account.pw_uid, account.pw_gid) if account else None
        kept: list[str] = []
        hidden: list[str] = []
        emptied: list[str] = []
        if self.is_strict:
            emptied = [config.state_dir, state_home()]  # Or the journal would tell the agent its counts.
            kept = [*emptied, self._runtime, config.file, *self.code, "/sys"]
            hidden = [*config.secret_files, *_files_in(os.environ.get("CREDENTIALS_DIRECTORY", ""))]
            if os.geteuid() == 0 and not account:
                kept += _ROOTS_CONTROLS
                hidden += [path for path in _files_in("/dev") if stat.S_ISBLK(os.lstat(path).st_mode)]
        read_only = _outermost(kept)
        on_the_way = {step for path in kept + hidden if os.path.exists(path) for step in movable_steps(path)}
        return {
            "scope_signals": self._scopes_signals,
            "namespaces": self.is_strict,
            "pinned": sorted(step for step in on_the_way if not any(_is_within(step, it) for it in read_only)),
            "emptied": _outermost(emptied),
            "runtime": os.path.realpath(self._runtime),
            "read_only": read_only,
            "hidden": _outermost(hidden),
            "user": user,
        }

    def _explain(self, config: Config, obstacle: str) -> Iterator[str]:
        setting = f'isolation = "{config.isolation}"'
        if self.is_strict:
            yield f"{setting}: own PID and mount namespaces; config and killcord read-only; state and secrets hidden"
            if os.stat(__file__).st_nlink > 1:
                yield "killcord's files are hard links, writable by their other names. Reinstall with UV_LINK_MODE=copy"
            if open_paths := [path for path in sys.path if _is_within(config.workdir, os.path.realpath(path))]:
                yield f"killcord's Python imports from {open_paths[0] or '.'}, where the agent can write. Avoid that"
        elif self._scopes_signals:
            yield (
                f"{setting}: the agent cannot signal or trace processes outside its tree (Landlock)"
                f'{", or use sudo" * (os.geteuid() != 0)}. To allow that, set isolation = "none"'
            )
        elif not self.account:
            why = f" is skipped, as {obstacle}" if obstacle else ""
            remedy = 'isolation = "strict"' if sys.platform == "linux" else "`user`"
            yield f"{setting}{why}: the agent can signal killcord, which locks. To prevent it, set {remedy}"
        if self.account:
            yield f'user = "{self.account.pw_name}": the agent cannot signal killcord or open its state folder'


def movable_steps(path: str) -> Iterator[str]:
    """Each folder and link on the way to a path that this user could rename, the path itself included."""
    while path != (parent := os.path.dirname(path)):
        step = os.path.join(os.path.realpath(parent), os.path.basename(path))
        holder = os.path.dirname(step)
        is_ours = os.access(holder, os.W_OK) or os.stat(holder).st_uid == os.geteuid()
        if is_ours and not (os.path.ismount(step) or step.startswith(("/proc/", "/dev/"))):
            yield step
        if os.path.islink(step):
            yield from movable_steps(os.path.normpath(os.path.join(holder, os.readlink(step))))
        path = parent


def _find_account(name: str) -> pwd.struct_passwd:
    try:
        account = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except (KeyError, ValueError, OverflowError):
        raise ConfigError(f"user = {name!r}: there is no such user. Create it, or check the name.") from None
    if account.pw_uid in (0, os.geteuid()):
        raise ConfigError(f"user = {name!r} is root or killcord's own user, so it protects nothing. Choose another.")
    if os.geteuid() != 0:
        raise ConfigError(f"user = {name!r} needs killcord to run as root. Use sudo or a system service.")
    return account


def _obstacle_to_scoping() -> str:
    for fd in (0, 1, 2):
        with contextlib.suppress(OSError):
            if os.tcgetpgrp(fd) == os.getpgrp():
                return "a person is at the terminal"
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.close(signal_scope())
            return ""
    return "this system has no Landlock signal scoping (Linux 6.12)"


def _own_code(workdir: str) -> list[str]:
    """Whatever killcord's processes run or import, now or at the next start."""
    places = [sys.executable, sys.argv[0], sys.prefix, sys.base_prefix, *sys.path]
    for package in ("killcord", "agent_shim"):
        spec = find_spec(package)
        assert spec and spec.submodule_search_locations
        places += spec.submodule_search_locations
    if site.ENABLE_USER_SITE:
        places.append(site.getusersitepackages())
        with contextlib.suppress(OSError):  # Or the agent could make it, and fill it.
            os.makedirs(places[-1], exist_ok=True)
    present = [os.path.abspath(path) for path in places if os.path.exists(path)]
    return [path for path in present if not _is_within(workdir, os.path.realpath(path))]


def _rehearse(walls: Walls) -> None:
    """Builds the walls once with nobody inside, so that a failure is killcord's own and no crash of the agent."""
    advice = 'Set `user`, or isolation = "auto".'
    if sys.platform != "linux":
        raise KillcordError(f'isolation = "strict" needs Linux namespaces, which this system lacks. {advice}')
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            enclose(walls)
            if inner := os.fork():
                os.waitpid(inner, 0)
            else:
                enter(walls)
                os.write(writer, b"ok")
        except OSError as error:
            os.write(writer, os.fsencode(error.strerror or str(error)))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as outcome:
        cause = os.fsdecode(outcome.read())
    os.waitpid(pid, 0)
    if cause != "ok":
        raise KillcordError(
            f'isolation = "strict" cannot make its namespaces here ({cause or "the attempt was killed"}), so the agent '
            "was not started. It needs Linux 5.12, and root or user namespaces. Those may be barred by the sysctls "
            "user.max_user_namespaces and kernel.apparmor_restrict_unprivileged_userns, or by a container's seccomp "
            f"profile and masked /proc. Lift that bar. Or: {advice}"
        )


def _files_in(folder: str) -> list[str]:
    return [entry.path for entry in os.scandir(folder)] if os.path.isdir(folder) else []


def _outermost(paths: list[str]) -> list[str]:
    real = {os.path.realpath(path) for path in paths if os.path.exists(path)}
    return sorted(path for path in real if not any(_is_within(path, other) for other in real - {path}))


def _is_within(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))
