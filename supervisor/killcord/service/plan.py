"""What a service will run, as whom and where, in terms that every service manager shares."""

import math
import os
import pwd
import sys
from collections.abc import Sequence

from msgspec import Struct

from killcord.config.schema import Config
from killcord.errors import KillcordError
from killcord.text import digest

MARK = "Written by `killcord install`, which replaces any edits."

# They decide where libraries and state are found, and which hours are quiet.
_INHERITED = ("LANG", "LC_ALL", "LD_LIBRARY_PATH", "TZ", "XDG_STATE_HOME")
_PROVIDER_SETTINGS = ("_API_KEY", "_AUTH_TOKEN", "_BASE_URL", "_API_BASE")
_WIND_DOWN_S = 30  # After the agent's grace: confirming the deaths, the last alert and the checkpoint.


class Plan(Struct, kw_only=True):
    name: str
    state_dir: str
    argv: list[str]
    workdir: str
    environment: dict[str, str]
    private_environment: dict[str, str]  # From --env, which may hold keys.
    user: str  # Empty unless the service is the system's.
    stop_timeout_s: int
    every_s: int | None

    @property
    def mark(self) -> str:
        """Heads each file, so that nobody else's is ever replaced, nor that of another agent with the same name."""
        return f"{MARK} Agent {digest(os.fsencode(self.state_dir))[:12]}."

    @property
    def left_behind(self) -> list[str]:
        """Variables of this shell that an agent is likely to miss."""
        return sorted(it for it in os.environ.keys() - self.private_environment if it.endswith(_PROVIDER_SETTINGS))


def make_plan(
    config: Config, state_dir: str, run_args: Sequence[str], *, user: str, every_s: int | None, env: Sequence[str]
) -> Plan:
    # Pinned, so that no later edit of the config can move the service to a folder without its lock and counters.
    pinned = [f"--name={config.name}", f"--state-dir={state_dir}", *[f"--config={config.file}"] * bool(config.file)]
    folders = (os.path.abspath(os.path.expanduser(folder)) for folder in os.get_exec_path() if folder)
    plan = Plan(
        name=config.name,
        state_dir=state_dir,
        # -P keeps the working folder, where the agent writes, off the import path.
        argv=[sys.executable, "-P", "-m", "killcord", "run", *["--service"] * (not every_s), *pinned, *run_args],
        workdir=config.workdir,
        environment={"PATH": os.pathsep.join(dict.fromkeys(folders)), "HOME": os.path.expanduser("~")}
        | {name: os.environ[name] for name in _INHERITED if name in os.environ},
        private_environment=dict(map(_variable, env)),
        user=user,
        stop_timeout_s=math.ceil(config.stop_grace) + _WIND_DOWN_S,
        every_s=every_s,
    )
    try:
        "".join([*plan.argv, plan.workdir, *plan.environment.values(), *plan.private_environment.values()]).encode()
    except UnicodeEncodeError:
        raise KillcordError(
            "a path, argument or variable is not UTF-8, which a service's must be. Rename it."
        ) from None
    return plan


def adopt_account(chosen: str | None, config: Config) -> str:
    """Picks the system service's user, and takes on their home: `~` and the state folder must be theirs, not sudo's."""
    uid = os.geteuid()
    # To start the agent as `user`, killcord itself must be root.
    name = chosen or ("root" if config.user else os.environ.get("SUDO_USER") if uid == 0 else None)
    try:
        account = pwd.getpwnam(name) if name else pwd.getpwuid(uid)
    except KeyError:
        raise KillcordError(f"there is no user {name or uid}. Name an existing one with --run-as.") from None
    if account.pw_uid != uid:
        os.environ["HOME"] = account.pw_dir
        os.environ.pop("XDG_STATE_HOME", None)
    return account.pw_name


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name.isascii() and name.isidentifier()):
        raise KillcordError("--env takes a variable's name, such as OPENAI_API_KEY, or NAME=VALUE.")
    if not equals and name not in os.environ:
        raise KillcordError(f"--env {name}: that variable is not set here. Export it, or write --env {name}=VALUE.")
    return name, value if equals else os.environ[name]
