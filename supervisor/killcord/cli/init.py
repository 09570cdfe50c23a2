from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from killcord import shipped
from killcord.config import load
from killcord.config.schema import Config, Telegram
from killcord.config.tables import read_table
from killcord.errors import KillcordError
from killcord.text import plain

if TYPE_CHECKING:
    from tomlkit import TOMLDocument

PRESETS = {
    "social-bot": "a daily cap, quiet hours and a lockout signal",
    "coding-agent": "a budget for each session, and approval for git push",
    "service": "ceilings for each conversation, and a daily budget",
    "scheduled-job": "ceilings for each start, and a lock if they keep being hit",
}
_DEFAULT_PRESET = "service"
_TELEGRAM = Telegram(0)


class _WithAgentCommand(click.Command):
    """Keeps what follows -- apart, so that a mistyped preset is never taken for the agent's command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


@click.command(
    cls=_WithAgentCommand,
    epilog="\b\nPresets:\n" + "\n".join(f"  {name:15}{summary}" for name, summary in PRESETS.items()),
)
@click.argument("preset", type=click.Choice(list(PRESETS)), required=False, metavar="[PRESET]")
@click.option("--preset", "preset_option", type=click.Choice(list(PRESETS)), hidden=True)
@click.option("-c", "--config", "file", type=click.Path(dir_okay=False), default=load.DEFAULT_FILE, show_default=True)
@click.option("--name", help="The agent's name. Default: made from the file's path.")
@click.option("--force", is_flag=True, help="Replace the file, keeping the old one beside it.")
@click.option("--telegram", is_flag=True, help="Find your Telegram chat, and add it to a new or existing config.")
@click.option("--token-file", metavar="FILE", help=f"The bot's token. Default: {_TELEGRAM.token_file}.")
@click.option("--api-url", metavar="URL", help="Your own Bot API server, if you run one.")
@click.pass_context
def init(
    ctx: click.Context,
    /,
    preset: str | None,
    preset_option: str | None,
    file: str,
    name: str | None,
    force: bool,
    telegram: bool,
    **telegram_options: str | None,
) -> None:
    """Write a commented config to start from.

    Without a preset it asks which, or with no terminal takes `service`.
    """
    import tomlkit

    from killcord.config.save import save

    path, preset = Path(load.find(file)), preset or preset_option
    if any(telegram_options.values()) and not telegram:
        raise KillcordError("--token-file and --api-url need --telegram. Add it.")
    exists = os.path.lexists(path)
    is_amending = exists and telegram and not (preset or name or ctx.meta["command"])
    if is_amending:
        load.load(str(path))
        document = tomlkit.parse(path.read_text(encoding="utf-8-sig"))
    elif exists and not force:
        raise KillcordError(f"{path} exists already. Edit it, choose another with -c, or replace it with --force.")
    else:
        preset = preset or _ask_preset()
        document = tomlkit.parse(shipped.read("config", f"{preset}.toml"))
        document.update({key: value for key, value in {"command": ctx.meta["command"], "name": name}.items() if value})
        _read(document, path)
    if telegram:
        _add_telegram(document, path, telegram_options)
    path.parent.mkdir(parents=True, exist_ok=True)
    if exists and not is_amending:
        click.echo(plain(f"Kept the old file as {_keep_old(path)}."))
    save(str(path), document.as_string())
    where = "" if file == load.DEFAULT_FILE else f" -c {shlex.quote(file)}"
    if is_amending:
        click.echo(plain(f"Added Telegram to {path}. If the agent is running, apply it with: killcord reload{where}"))
    else:
        click.echo(plain(f"Wrote {path} from the {preset} preset. Read it, and make its command and numbers yours."))
    click.echo(plain(f"Then run: killcord check{where}{' --send-test' * telegram}"))


def _ask_preset() -> str:
    if not (sys.stdin and sys.stdin.isatty()):
        return _DEFAULT_PRESET
    for number, (name, summary) in enumerate(PRESETS.items(), 1):
        click.echo(f"  {number}  {name:15}{summary}")
    chosen: int = click.prompt("Which is most like your agent?", type=click.IntRange(1, len(PRESETS)))
    return list(PRESETS)[chosen - 1]


def _read(document: TOMLDocument, path: Path) -> Config:
    return read_table(Config, document.unwrap(), source="the command line", folder=str(path.parent))


def _add_telegram(document: TOMLDocument, path: Path, options: dict[str, str | None]) -> None:
    from killcord.alerts import checks

    table: Any = document.setdefault("telegram", {})
    table.setdefault("chat_id", 0)
    if options["token_file"]:
        table["token_file"] = os.path.abspath(os.path.expanduser(options["token_file"]))
    if options["api_url"]:
        table["api_url"] = options["api_url"]
    settings = _read(document, path).telegram
    assert settings
    is_new_token = not os.path.lexists(settings.token_file)
    if is_new_token:
        _ask_token(Path(settings.token_file))
    try:
        bot = checks.bot_name(settings)
    except KillcordError:
        if is_new_token:  # Or the next try would not ask again.
            os.unlink(settings.token_file)
        raise
    code = os.urandom(4).hex()  # So that a stranger who writes to the bot first is never picked.
    click.echo(f"Open https://t.me/{bot}?start={code} and press Start. Or, in a group, send: /start@{bot} {code}")
    chat = checks.find_chat(settings, code)
    click.echo(f"Found {chat.title}.")
    table["chat_id"] = chat.id
    if chat.is_group and chat.user not in settings.users:
        table["users"] = [*settings.users, chat.user]


def _ask_token(path: Path) -> None:
    from killcord.store import disk

    if sys.stdin and sys.stdin.isatty():
        token = click.prompt("Send /newbot to @BotFather in Telegram, and paste the token here", hide_input=True)
    else:
        token = sys.stdin.readline() if sys.stdin else ""
    if not token.strip():
        raise KillcordError(f"there is no bot token. Get one from @BotFather, and save it as {path} or pipe it in.")
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    disk.replace(str(path), token.strip().encode() + b"\n")


def _keep_old(path: Path) -> Path:
    from itertools import count

    names = (path.with_name(f"{path.name}.old{number or ''}") for number in count())
    return path.rename(next(name for name in names if not os.path.lexists(name)))
