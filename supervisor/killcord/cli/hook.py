import os
import sys

import click

from killcord.errors import KillcordError
from killcord.hooks import gate

_ANSWERER_HELP = """Be {}'s hook, when you wire it by hand.

Reads one event from standard input. Exits with 2 to block the call, as it always does outside `killcord run`.
"""


@click.group()
def hook() -> None:
    """Check a coding client's tool calls before they run.

    `killcord run` wires Claude Code and Codex by itself. Gemini CLI needs `killcord hook install gemini`, once.
    """


def _add_answerer(client: str) -> None:
    @hook.command(client, help=_ANSWERER_HELP.format(client))
    @click.option("--hold", type=click.FloatRange(0, 86400), default=gate.HOLDS_BY_HAND_S[client], metavar="SECONDS",
                  show_default=True, help="How long a call may wait. Keep it under the hook's timeout.")  # fmt: skip
    def answer(hold: float) -> None:
        sys.exit(gate.main(client, hold, os.environ.get("KILLCORD_SOCKET", "")))


for _client in gate.HOLDS_BY_HAND_S:
    _add_answerer(_client)

_client_argument = click.argument("client", type=click.Choice(list(gate.HOLDS_BY_HAND_S)))
_dry_run_option = click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")


def _extension(client: str) -> tuple[str, dict[str, object]]:
    from killcord.hooks import gemini
    from killcord.hooks.client import Start

    if client != "gemini":
        click.echo(f"Nothing to do: `killcord run -- {client}` wires its hooks each time, and leaves no file.")
        sys.exit(0)
    return gemini.extension_folder(Start([], dict(os.environ), os.getcwd())), gemini.extension_files()


@hook.command()
@_client_argument
@_dry_run_option
def install(client: str, dry_run: bool) -> None:
    """Add the hooks to Gemini CLI.

    They go in an extension, which does nothing outside `killcord run`. Claude Code and Codex need no install.
    """
    from killcord.hooks.client import as_json, write_files

    folder, files = _extension(client)
    if not dry_run:
        write_files(folder, files)
    for name, content in files.items():
        click.echo(
            f"{'Would write' if dry_run else 'Wrote'} {os.path.join(folder, name)}:\n{as_json(content).decode()}"
        )
    click.echo(f"No other file changes. To undo: killcord hook uninstall {client}")


@hook.command()
@_client_argument
@_dry_run_option
def uninstall(client: str, dry_run: bool) -> None:
    """Remove what `install` added."""
    folder, files = _extension(client)
    present = [path for name in files if os.path.lexists(path := os.path.join(folder, name))]
    for path in present:
        if not dry_run:
            os.remove(path)
        click.echo(f"{'Would remove' if dry_run else 'Removed'} {path}")
    if not present:
        click.echo(f"Nothing to remove: no hooks are installed in {folder}.")
    for empty in () if dry_run else (os.path.join(folder, "hooks"), folder):
        if os.path.isdir(empty) and not os.listdir(empty):
            os.rmdir(empty)


@hook.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def exec_(command: tuple[str, ...]) -> None:
    """Start a client from a wrapper script, with hooks and metering.

    Needed only if the script gives the client's full path or uses npx:

        killcord hook exec -- npx @openai/codex exec "fix the build"

    Outside `killcord run` it starts the client as it is.
    """
    from killcord.hooks.client import find
    from killcord.hooks.start import become

    if not find(list(command)):
        raise KillcordError(f"{command[0]} is not claude, codex or gemini. Put the client's own command after --.")
    become(list(command))
