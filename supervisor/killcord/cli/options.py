"""What most commands share: choosing an agent, and printing JSON."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import click
import msgspec

from killcord import protocol
from killcord.config.load import DEFAULT_FILE, load
from killcord.config.schema import Config
from killcord.errors import KillcordError
from killcord.store import enforced, registry
from killcord.store.folder import StateFolder


class Target(msgspec.Struct):
    """The agent that a command line means."""

    file: str | None
    name: str | None
    state_dir: str | None

    @property
    def is_given(self) -> bool:
        return bool(self.file or self.name or self.state_dir)

    def folder(self) -> StateFolder:
        return registry.locate(self.file, self.name, self.state_dir)

    def folder_to_run(self, config: Config) -> StateFolder:
        return registry.edited_agent(self.file, self.name, self.state_dir) or StateFolder(config.state_dir)

    def written_config(self, flags: Mapping[str, Any] | None = None) -> Config:
        """The config file as it is now."""
        chosen = {"name": self.name, "state_dir": self.state_dir and os.path.abspath(self.state_dir)}
        return load(self.file, {key: value for key, value in chosen.items() if value} | dict(flags or {}))

    def config(self) -> Config:
        """What is in force, or was at the last start, flags and all. For an agent that has never run, its file."""
        found = enforced.read(self.folder())
        return found.config if found else self.written_config()

    def send(self, request: protocol.Control) -> dict[str, Any]:
        from killcord import control

        folder = self.folder()
        is_new = not os.path.isdir(folder.path)
        if is_new and not self.file and (self.name or self.state_dir or not os.path.exists(DEFAULT_FILE)):
            raise no_such_agent(folder.path, (found.config.name for _, found in registry.agents()))
        reply = control.send(folder, request, None if enforced.read(folder) else self.written_config())
        if not reply["running"]:
            control.deliver_alerts(folder)
        return reply


def no_such_agent(missing: str, names: Iterable[str]) -> KillcordError:
    known = ", ".join(names)
    hint = f"Choose one with --name: {known}." if known else "Give its config with -c."
    return KillcordError(f"no such agent has run here (there is no {missing}). {hint}")


def _complete_name(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    return [found.config.name for _, found in registry.agents() if found.config.name.startswith(typed)]


def targeted(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds -c, --name and --state-dir, and passes them as `target`."""

    @click.option("-c", "--config", "file", type=click.Path(), metavar="FILE", help="Default: ./killcord.toml, if any.")
    @click.option("--name", shell_complete=_complete_name, help="The agent's name.")
    @click.option("--state-dir", type=click.Path(), metavar="FOLDER", help="The agent's state folder.")
    @functools.wraps(command)
    def with_target(file: str | None, name: str | None, state_dir: str | None, **options: Any) -> Any:
        return command(target=Target(file, name, state_dir), **options)

    return with_target


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def echo_json(value: object) -> None:
    click.echo(msgspec.json.format(protocol.encode(value)))
