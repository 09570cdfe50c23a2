from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from killcord.cli.options import Target, echo_json, json_option, targeted
from killcord.cli.run import as_settings, require_command, run
from killcord.config import values
from killcord.errors import ConfigError, KillcordError
from killcord.store import enforced, sentinel
from killcord.text import plain
from killcord.units import span

if TYPE_CHECKING:
    from killcord.service.manager import Manager

_RUN_PARAMS = [param for param in run.params if param.name not in ("file", "name", "state_dir", "service")]


def _manager_options(command: Callable[..., Any]) -> Callable[..., Any]:
    command = click.option(
        "--launchd/--systemd", default=sys.platform == "darwin", help="The service manager. Default: this system's."
    )(command)
    return click.option("--system/--user", help="The system's service (needs root), or yours (the default).")(command)


@click.command(context_settings={"allow_interspersed_args": False})
@targeted
@_manager_options
@click.option("--every", metavar="TIME", help="Run it as a job: now, and then at this interval, such as 1h.")
@click.option("--env", multiple=True, metavar="NAME[=VALUE]", help="Give it this variable, such as an API key.")
@click.option("--run-as", metavar="USER", help="With --system, who runs it. Default: whoever called sudo.")
@click.option("--print", "only_print", is_flag=True, help="Print the files, and change nothing.")
@json_option
def install(
    target: Target,
    system: bool,
    launchd: bool,
    every: str | None,
    env: tuple[str, ...],
    run_as: str | None,
    only_print: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Keep the agent running under systemd or launchd.

    It starts now, with your PATH. Installing again replaces the service and restarts it. It takes the bounds and the
    command that `run` takes.
    """
    from killcord.insight.review import missing_commands
    from killcord.service.manager import SUDO
    from killcord.service.plan import adopt_account, make_plan

    if run_as and not system:
        raise KillcordError("--run-as needs --system. A user service always runs as you.")
    settings = as_settings(options)
    user = adopt_account(run_as, target.written_config(settings)) if system else ""
    config = target.written_config(settings)
    require_command(config)
    folder = target.folder_to_run(config)
    plan = make_plan(config, folder.path, _run_args(options), user=user, every_s=_interval(every), env=env)
    manager = _manager(config.name, system=system, launchd=launchd)
    if only_print:
        return _print({str(path): text for path, text in manager.render(plan).items()}, as_json=as_json)
    _require_rights("install", system=system)
    if missing := missing_commands(config):
        raise KillcordError(missing[0] + f" Under sudo, keep yours with: {SUDO}killcord …" * system)
    if not manager.installed() and (info := folder.supervisor()):
        raise KillcordError(f"{config.name} is already running (pid {info.pid}). Stop it, then install it.")
    is_disputed = enforced.choose(folder, config).is_disputed
    files = manager.install(plan)
    is_locked = bool(sentinel.find(folder.path))
    if as_json:
        return echo_json({"name": config.name, "files": list(map(str, files)), "locked": is_locked})
    state = f"It runs now, and every {span(plan.every_s)}." if plan.every_s else "It has been started."
    if is_locked:
        state = f"It is locked, so the agent stays down until you run: {folder.command('resume')}"
    lines = [*(f"Wrote {path}" for path in files), state, f"Its state: {folder.command('status')}"]
    if plan.left_behind:
        flags = " ".join(f"--env {name}" for name in plan.left_behind)
        lines.append(f"It does not get this shell's keys and base URLs. If it needs them, install again with: {flags}")
    if is_disputed:
        lines.append(f"The config changed while the agent ran. To accept the change, run: {folder.command('reload')}")
    return click.echo("\n".join(map(plain, lines + manager.advice(plan))))


install.params += _RUN_PARAMS


@click.command()
@targeted
@_manager_options
@json_option
def uninstall(target: Target, system: bool, launchd: bool, as_json: bool) -> None:
    """Stop the agent's service and remove it.

    Its journal, counters and any lock stay in the state folder.
    """
    _require_rights("uninstall", system=system)
    name = target.name or target.config().name
    try:
        values.name(name)
    except ValueError as error:
        raise KillcordError(f"--name {name!r} {error}") from None
    removed = _manager(name, system=system, launchd=launchd).uninstall()
    other = _manager(name, system=not system, launchd=launchd)
    if not removed and os.path.exists(other.paths[0]):
        raise KillcordError(f"{name} is installed as {other.paths[0]}. Run: {other.uninstall_command}")
    if as_json:
        return echo_json({"name": name, "files": list(map(str, removed))})
    if not removed:
        return click.echo(f"{name} is not installed, so nothing was stopped. `killcord status` shows what is running.")
    lines = [*(f"Removed {path}" for path in removed), "Its journal, counters and any lock are kept."]
    return click.echo("\n".join(map(plain, lines)))


def _manager(name: str, *, system: bool, launchd: bool) -> Manager:
    from killcord.service.launchd import Launchd
    from killcord.service.systemd import Systemd

    return Launchd(name, system=system) if launchd else Systemd(name, system=system)


def _require_rights(verb: str, *, system: bool) -> None:
    from killcord.process.tree import MARKER
    from killcord.service.manager import SUDO

    if MARKER in os.environ:
        raise KillcordError(f"`{verb}` is refused from inside an agent's tree. A person must run it.")
    if system and os.geteuid():
        raise KillcordError(f"--system needs root. Run: {SUDO}killcord {verb} --system …")


def _interval(text: str | None) -> int | None:
    try:
        seconds = None if text is None else values.duration(text)
    except ValueError as error:
        raise ConfigError(f"--every {text!r} {error}") from None
    if seconds is not None and seconds < 1:
        raise ConfigError(f"--every {text!r} is too short. Use at least 1s, or leave it out to keep the agent running.")
    return None if seconds is None else round(seconds)


def _run_args(options: dict[str, Any]) -> list[str]:
    """The flags and the command that were given, as `run` takes them."""
    args = []
    for param in _RUN_PARAMS:
        if isinstance(param, click.Option) and (given := options[str(param.name)]):
            each = given if param.multiple else [given]
            args += [param.opts[-1] if param.is_flag else f"{param.opts[-1]}={value}" for value in each]
    return [*args, "--", *options["command"]] if options["command"] else args


def _print(files: dict[str, str], *, as_json: bool) -> None:
    if as_json:
        return echo_json(files)
    # One file is printed bare, so that it can be redirected.
    shown = [text if len(files) == 1 else f"# {plain(path)}\n{text}" for path, text in files.items()]
    return click.echo("\n".join(shown), nl=False)
