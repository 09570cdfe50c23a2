"""The command line. Each command is the object of its own name in a module here, imported only when it is used."""

import os
import sys
from importlib import import_module

import click

from killcord.errors import EXIT_ERROR, KillcordError

_SECTIONS = {
    "Set up": {"demo": "demo", "init": "init", "check": "check", "install": "install", "uninstall": "install"},
    "Run and stop": {"run": "run", "trip": "lock", "resume": "lock", "reload": "reload"},
    "Answer": {"approvals": "approvals", "approve": "approvals", "reject": "approvals"},
    "Look": {"status": "status", "log": "log", "report": "report", "dashboard": "dashboard", "export": "export"},
    "Tune and rehearse": {"calibrate": "calibrate", "replay": "replay", "drill": "drill"},
    "For agents": {"act": "act", "done": "act", "observe": "act", "parked": "act", "hook": "hook", "mcp": "mcp"},
    "Shell": {"completion": "completion"},
}
_MODULES = {name: module for section in _SECTIONS.values() for name, module in section.items()}
# What other tools call them. Spelling alone would take `kill` for `drill`.
_ALSO_CALLED = {
    "run": ("start",),
    "trip": ("stop", "kill", "lock", "pause", "halt"),
    "resume": ("unlock", "reset", "restart", "continue"),
    "status": ("ls", "list", "ps", "show"),
    "reject": ("deny",),
    "approve": ("allow",),
    "check": ("validate", "config"),
    "--help": ("help",),
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            if ctx.resilient_parsing:
                return None
            from killcord.config.values import suggest

            meant = [f"Did you mean {name!r}?" for name, others in _ALSO_CALLED.items() if cmd_name in others]
            ctx.fail(f"No such command {cmd_name!r}. {meant[0] if meant else suggest(cmd_name, _MODULES)}")
        command: click.Command = getattr(import_module(f"{__name__}.{_MODULES[cmd_name]}"), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            commands = {name: self.get_command(ctx, name) for name in names}
            with formatter.section(title):
                formatter.write_dl([(name, it.get_short_help_str(90)) for name, it in commands.items() if it])


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="killcord")
def killcord() -> None:
    """Run an AI agent, count what it does, and stop it without asking.

    Try `killcord demo`, then `killcord run --max-usd 5 -- YOUR_AGENT`.
    """


def main() -> None:
    """Our own errors all exit 125, so that none can be taken for the agent's status."""
    try:
        status = killcord.main(prog_name="killcord", standalone_mode=False)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        if isinstance(error, click.UsageError) and (hint := _usage_hint(error)):
            click.echo(hint, err=True)
        status = EXIT_ERROR
    except click.Abort:
        status = 130
    except BrokenPipeError:
        os._exit(141)
    except (KillcordError, OSError) as error:
        from killcord.text import plain_lines

        path = getattr(error, "filename", None)
        said = f"cannot use {path}: {error.strerror}." if path and isinstance(error, OSError) else str(error)
        click.echo(f"killcord: {plain_lines(said)}", err=True)
        status = EXIT_ERROR
    sys.exit(status)


def _usage_hint(error: click.UsageError) -> str:
    ctx = error.ctx
    if ctx and not ctx.parent and isinstance(error, click.NoSuchOption):
        return f"Options go after the command: killcord COMMAND {error.option_name} …"
    if ctx and "extra argument" in error.message and any("--name" in param.opts for param in ctx.command.params):
        return f"To choose an agent: {ctx.command_path} --name AGENT"
    return ""
