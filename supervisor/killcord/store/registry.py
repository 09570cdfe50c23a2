"""Which agents this user has, and which of them a command means."""

import contextlib
import os
from collections.abc import Iterator

from killcord.config import load
from killcord.errors import ConfigError, KillcordError
from killcord.store import enforced
from killcord.store.enforced import Enforced
from killcord.store.folder import StateFolder
from killcord.text import digest


def _index() -> str:
    return os.path.join(load.state_home(), ".agents")


def register(folder: StateFolder) -> None:
    # An agent with its own `state_dir` must start even where there is no home to list it in.
    with contextlib.suppress(OSError):
        os.makedirs(_index(), 0o700, exist_ok=True)
        os.symlink(folder.path, os.path.join(_index(), digest(os.fsencode(folder.path))))


def agents() -> Iterator[tuple[StateFolder, Enforced]]:
    """Every agent that has run as this user and whose state is still there."""
    for name in sorted(os.listdir(_index())) if os.path.isdir(_index()) else ():
        with contextlib.suppress(OSError, KillcordError):
            folder = StateFolder(os.readlink(os.path.join(_index(), name)))
            if found := enforced.read(folder):
                yield folder, found


def locate(file: str | None, name: str | None = None, state_dir: str | None = None) -> StateFolder:
    """Works even when the config is broken or now names another folder: an edit must not shed a lock or a budget."""
    if state_dir:
        return StateFolder(os.path.abspath(state_dir))
    if name and not file and (named := [folder for folder, found in agents() if found.config.name == name]):
        if len(named) > 1:
            choices = " or ".join(folder.path for folder in named)
            raise KillcordError(f"more than one agent is called {name}. Choose with --state-dir {choices}.")
        return named[0]
    if edited := edited_agent(file, name, state_dir):
        return edited
    try:
        return StateFolder(load.load(file, {"name": name} if name else {}).state_dir)
    except ConfigError:
        if len(own := _started_from(file, name)) != 1:
            raise
        return own[0][0]


def edited_agent(file: str | None, name: str | None, state_dir: str | None) -> StateFolder | None:
    """The agent whose config this is, if the file changed while it ran and so cannot be believed about its name."""
    own = [] if state_dir else _started_from(file, name)
    return next((folder for folder, found in own if found.suspect and found.file_changed()), None)


def _started_from(file: str | None, name: str | None) -> list[tuple[StateFolder, Enforced]]:
    watched = os.path.abspath(file or load.DEFAULT_FILE)

    def is_meant(found: Enforced) -> bool:
        flags = found.accepted.flags
        is_installed = "state_dir" in flags and bool(found.accepted.file)  # A unit pins the name that the file gave.
        return found.watched == watched and (flags.get("name") == name or (name is None and is_installed))

    return [(folder, found) for folder, found in agents() if is_meant(found)]
