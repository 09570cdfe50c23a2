import os
import re
import sys
from collections.abc import Callable
from typing import Any

import click

from killcord import control
from killcord.cli.options import Target, targeted
from killcord.config import values
from killcord.config.schema import Config
from killcord.errors import ConfigError, KillcordError
from killcord.store import enforced, registry, sentinel

_READERS: dict[str, Callable[[object], object]] = {
    "max_usd": values.amount,
    "max_tokens": values.positive,
    "max_turns": values.positive,
    "max_actions": values.positive,
    "max_time": values.duration,
    "lockout": values.pattern,
}


@click.command(context_settings={"allow_interspersed_args": False})
@targeted
@click.option("--service", is_flag=True, help="Stay up: wait while locked, and restart the agent as `restart` says.")
@click.option("--max-usd", metavar="N", help="Ceiling on dollars for this run.")
@click.option("--max-tokens", metavar="N", help="Ceiling on tokens for this run.")
@click.option("--max-turns", metavar="N", help="Ceiling on model calls for this run.")
@click.option("--max-actions", metavar="N", help="Ceiling on actions (tool calls) for this run.")
@click.option("--max-time", metavar="TIME", help="Ceiling on this run's length, such as 30m.")
@click.option("--limit", multiple=True, metavar="N/TIME", help="A limit across runs, such as 150/24h or 20usd/7d.")
@click.option("--quiet-hours", multiple=True, metavar="FROM-TO", help="Local hours with no actions: 18:00-01:00.")
@click.option("--lockout", multiple=True, metavar="REGEX", help="Kill and lock when the agent's output shows this.")
@click.option("--isolation", type=click.Choice(["auto", "strict", "none"]), help="How far to wall the agent off.")
@click.option("--observe-only", is_flag=True, help="Only warn on your bounds, to gather runs for `calibrate`.")
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def run(target: Target, service: bool, **options: Any) -> None:
    """Run an agent under the breaker.

    Example: killcord run --limit 150/24h -- python bot.py

    Exits with the agent's own status, 124 if it was stopped or is locked, and 125 for killcord's own errors.
    """
    _open_standard_streams()
    config = target.written_config(as_settings(options))
    require_command(config)
    if sys.platform == "linux" and os.path.realpath("/proc/self") != f"/proc/{os.getpid()}":
        raise KillcordError("/proc is missing, or is another PID namespace's. Mount one for this namespace.")
    folder = target.folder_to_run(config)
    if info := control.lock_or_find(folder):
        raise KillcordError(
            f"{config.name} is already running (pid {info.pid}). To run another beside it, give that one a --name."
        )
    registry.register(folder)
    if config.fleet and not service and sentinel.find(folder.path):
        control.follow_fleet(folder, config)  # A person may have lifted the lock on another host.
    from killcord.daemon.supervisor import Supervisor

    in_force = enforced.choose(folder, config)
    if not in_force.config.lanes[0].command:
        raise ConfigError(f"the config gained lanes while the agent ran. To accept them: {folder.command('reload')}")
    # Straight out: a thread that is stuck on a disk or a reader must not hold up the exit.
    os._exit(Supervisor(folder, in_force, service=service).run())


def require_command(config: Config) -> None:
    if not config.lanes[0].command:
        raise ConfigError("there is nothing to run. Give a command after --, or set `command` in the config.")


def as_settings(options: dict[str, Any]) -> dict[str, Any]:
    """The flags in the config file's shape, so that one reader serves both. An error here names the flag."""
    for option, read in _READERS.items():
        for text in options[option] if option == "lockout" else filter(None, [options[option]]):
            try:
                read(text)
            except ValueError as error:
                raise ConfigError(f"--{option.replace('_', '-')} {text!r} {error}") from None
    settings = {
        "command": list(options["command"]),
        "run": {key[4:]: value for key, value in options.items() if key.startswith("max_") and value is not None},
        "limit": [_limit(text) for text in options["limit"]],
        "quiet_hours": [_quiet_hours(text) for text in options["quiet_hours"]],
        "lockout": [{"match": text} for text in options["lockout"]],
        "isolation": options["isolation"],
        "observe_only": options["observe_only"],
    }
    return {key: value for key, value in settings.items() if value}


def _limit(text: str) -> dict[str, str]:
    if not (found := re.fullmatch(r"\s*(\$?)([\d_.]+)\s*([A-Za-z_]*)\s*/(.+)", text)):
        raise ConfigError(f"--limit {text!r} is not an amount per time. Write it as 150/24h or 20usd/7d.")
    return {"max": found[2], "count": found[3] or ("usd" if found[1] else "actions"), "per": found[4]}


def _quiet_hours(text: str) -> dict[str, str]:
    start, dash, end = text.partition("-")
    if not dash:
        raise ConfigError(f"--quiet-hours {text!r} has no end. Write it as 18:00-01:00.")
    return {"from": start, "to": end}


def _open_standard_streams() -> None:
    """If one were closed, the journal could get its number, and with it the agent's output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
