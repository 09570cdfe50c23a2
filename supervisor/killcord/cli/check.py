import os
import shlex

import click

from killcord.cli.options import Target, echo_json, json_option, targeted
from killcord.config.describe import bounds, changes
from killcord.config.schema import Config
from killcord.errors import EXIT_ERROR, KillcordError
from killcord.insight.review import idle_bounds, missing_commands, silent_scripts
from killcord.store import enforced, sentinel
from killcord.store.folder import StateFolder
from killcord.text import mask, plain


@click.command()
@targeted
@json_option
@click.option("--send-test", is_flag=True, help="Also send a test alert to every channel.")
def check(target: Target, as_json: bool, send_test: bool) -> int:
    """Say what the config means, in plain words.

    Exits 125 if the config is wrong or a test alert fails. Warnings leave the status at 0.
    """
    from killcord.insight.terminal import items, sections

    folder = target.folder()
    in_force = enforced.read(folder)
    config = _written(target, in_force)
    differences = changes(in_force.config, config) if in_force else []
    warnings = _warnings(config, folder, in_force.config if in_force and not differences else None)
    tests = _send_test(config) if send_test else []
    status = EXIT_ERROR if any(error for _, error in tests) else 0
    commands = [f"{lane.name}: " * bool(lane.name) + mask(shlex.join(lane.command)) for lane in config.lanes]
    if as_json:
        echo_json(
            {
                "file": config.file or None,
                "name": config.name,
                "state_dir": folder.path,
                "commands": list(filter(None, commands)),
                "bounds": bounds(config),
                "warnings": warnings,
                "differences": differences,
                "test_alerts": [{"channel": name, "error": error or None} for name, error in tests],
            }
        )
        return status
    lines = [plain(f"{config.file} is valid." if config.file else "There is no config file.")]
    lines += items([f"agent: {config.name}", f"state: {folder.path}"])
    lines += items([f"runs:  {command or 'the command that you give after --'}" for command in commands])
    titled = {
        "Bounds": items(bounds(config)),
        f"Not what is in force. To apply it, run: {plain(folder.command('reload'))}": items(differences),
        "Warnings": items(warnings, "yellow"),
        "Test alerts": items([f"{name}: {f'FAILED: {error}' if error else 'delivered'}" for name, error in tests]),
    }
    click.echo("\n".join(lines + sections(titled)))
    return status


def _written(target: Target, in_force: enforced.Enforced | None) -> Config:
    """The file as a reload would read it: with the flags of the last start."""
    if in_force and not in_force.config.file and not target.file and not os.path.lexists(in_force.watched):
        return in_force.config
    if in_force and (not target.file or os.path.abspath(target.file) == in_force.watched):
        return in_force.reread()
    config = target.written_config()
    if not config.file:
        raise KillcordError("there is no killcord.toml here. Write one with `killcord init`, or name one with -c.")
    return config


def _warnings(config: Config, folder: StateFolder, in_force: Config | None) -> list[str]:
    from killcord.alerts.checks import problems
    from killcord.insight.status import read_status

    found = [*missing_commands(config), *idle_bounds(config), *problems(config)]
    if sentinel.find(folder.path):
        found.append(f"it is locked, and will not start until you run: {folder.command('resume')}")
    if in_force:  # What has really fed each bound is known only from a start.
        found += [f"nothing has fed the {line}" for line in read_status(folder, in_force).unfed]
    else:
        found += silent_scripts(config)
    return found


def _send_test(config: Config) -> list[tuple[str, str]]:
    from killcord.alerts.checks import send_test

    if not (results := send_test(config)):
        raise KillcordError("the config has no alert channel to test. Add one with `killcord init --telegram`.")
    return results
