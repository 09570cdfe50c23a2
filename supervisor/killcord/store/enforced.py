"""The config in force, kept in the state folder because the agent may be able to edit the user's file."""

import json
import os

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from killcord.config import load
from killcord.config.merge import both
from killcord.config.schema import Config
from killcord.errors import ConfigError, KillcordError
from killcord.store import disk
from killcord.store.folder import StateFolder
from killcord.text import digest


class Enforced(Struct):
    config: Config
    accepted: Config  # The last one that a person is known to have chosen.
    watched: str  # Its file, or where one would be picked up.
    suspect: bool = False  # A change to that file may be the agent's.
    version: int = 1

    @property
    def is_disputed(self) -> bool:
        return self.config != self.accepted

    def file_changed(self) -> bool:
        try:
            data = load.read_bytes(self.watched) if os.path.lexists(self.watched) else b""
        except ConfigError:
            return True
        return digest(data) != self.accepted.file_digest

    def reread(self) -> Config:
        """The file as it is now, with the flags of the last start."""
        old = self.config
        new = load.load(self.watched, {name: value for name, value in old.flags.items() if name != "command"})
        is_typed = "command" in old.flags and not new.lane
        return replace(new, command=old.command, workdir=old.workdir, flags=old.flags) if is_typed else new

    def save(self, folder: StateFolder, *, durable: bool = True) -> None:
        kept = replace(self, config=_without_typed_words(self.config), accepted=_without_typed_words(self.accepted))
        # Unlike msgspec, json can carry a command or a folder whose bytes are not UTF-8.
        disk.replace(folder.enforced, json.dumps(msgspec.to_builtins(kept)).encode(), durable=durable)


def _without_typed_words(config: Config) -> Config:
    """What follows the program on a command line may be a prompt or a key, and each start brings its own."""
    if "command" not in config.flags:
        return config
    program = config.command[:1]
    return replace(config, command=program, flags=config.flags | {"command": list(program)})


def accept(config: Config) -> Enforced:
    return Enforced(config, config, config.file or os.path.abspath(load.DEFAULT_FILE))


def read(folder: StateFolder) -> Enforced | None:
    try:
        data = disk.read(folder.enforced)
        return msgspec.convert(json.loads(data), Enforced) if data else None
    except OSError as error:
        raise KillcordError(f"cannot read {folder.enforced}: {error.strerror}. Run this as its owner.") from None
    except (ValueError, RecursionError):
        raise KillcordError(
            f"{folder.enforced} is damaged. Check that your config is as you want it, then delete that file."
        ) from None


def choose(folder: StateFolder, config: Config) -> Enforced:
    """What a start with this config enforces."""
    old = read(folder)
    if old and old.suspect and old.accepted.file_digest != config.file_digest:
        return Enforced(both(old.accepted, config), old.accepted, old.watched, suspect=True)
    return accept(config)
