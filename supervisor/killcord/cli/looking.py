"""What the commands that only look have in common."""

import math
import os
import time

import click

from killcord.cli.options import Target, no_such_agent
from killcord.config.load import DEFAULT_FILE
from killcord.config.schema import Config
from killcord.errors import KillcordError
from killcord.store import enforced, registry
from killcord.store.folder import StateFolder
from killcord.units import moment


def chosen_agent(target: Target) -> tuple[StateFolder, Config]:
    """A mistyped name is an error, or it would pass for an agent that has done nothing."""
    folder = target.folder()
    if found := enforced.read(folder):
        return folder, found.config
    config = target.written_config()
    has_file = target.file or (os.path.lexists(DEFAULT_FILE) and not target.is_given)
    if not has_file and not os.path.isdir(folder.journal):
        raise no_such_agent(folder.journal, (each.name for _, each in every_agent()))
    return folder, config


def means_every_agent(target: Target) -> bool:
    """No agent is named, and this folder has none."""
    return not (target.is_given or os.path.lexists(DEFAULT_FILE) or os.path.isdir(target.folder().path))


def every_agent() -> list[tuple[StateFolder, Config]]:
    return sorted(((folder, found.config) for folder, found in registry.agents()), key=lambda agent: agent[1].name)


def past_time(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    from killcord.insight.log import parse_time

    try:
        return None if text is None else parse_time(text, time.time())
    except (ValueError, OverflowError):
        raise click.BadParameter(
            f'{text!r} is not a time. Write 2h, 03:10, yesterday, 2027-01-02 or "2027-01-02 03:10".'
        ) from None


def period(since: float | None, until: float | None) -> tuple[float, float]:
    if since is not None and until is not None and since > until:
        raise click.UsageError(f"--since ({moment(since)}) is after --until ({moment(until)}). Give dates with them.")
    return -math.inf if since is None else since, math.inf if until is None else until


def check_lane(config: Config, lane: str | None) -> None:
    if lane is not None and lane not in (names := [each.name for each in config.lane]):
        hint = f"Use one of: {', '.join(names)}." if names else "It has no [[lane]] tables; leave --lane out."
        raise KillcordError(f"{config.name} has no lane called {lane!r}. {hint}")


def yield_to_supervisors() -> None:
    """For long reads: on a busy machine, a decision gets the processor first."""
    os.nice(10)
