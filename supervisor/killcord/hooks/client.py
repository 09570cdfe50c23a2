"""What wiring any coding client needs: finding it in a command, and reading its flags and settings."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

HOLD_S = 3600  # How long a wired hook holds a call.
TIMEOUT_S = HOLD_S + 60  # The client would run the call if this came first.
HOOK_VARIABLE = "KILLCORD_HOOK"  # The gate's command, with CLIENT where the client's name goes.

PACKAGES = {"claude": "@anthropic-ai/claude-code", "codex": "@openai/codex", "gemini": "@google/gemini-cli"}
_RUNNERS = re.compile(r"npx|pnpx|bunx|pnpm|yarn|dlx|node|nice|nohup|timeout|caffeinate")


class Start(msgspec.Struct):
    """One start of a client. Wiring changes `args` and `env`, and adds to `notes`."""

    args: list[str]  # What follows the client's name.
    env: dict[str, str]
    cwd: str
    notes: list[str] = []
    scratch: str = ""  # A private folder that outlives the client, if there is one.
    is_hooked: bool = True
    is_metered: bool = True

    def home(self, *parts: str) -> str:
        return os.path.join(self.env.get("HOME", "/"), *parts)

    def options(self) -> list[str]:
        return self.args[: self.args.index("--")] if "--" in self.args else self.args

    def flag(self, *names: str) -> Iterator[tuple[slice, str]]:
        """Each use of a flag that takes a value: where it is in `args`, and the value."""
        options = self.options()
        for at, word in enumerate(options):
            for name in names:
                if word == name and at + 1 < len(options):
                    yield slice(at, at + 2), options[at + 1]
                elif word.startswith(name + "=") or (len(name) == 2 and word.startswith(name) and word != name):
                    yield slice(at, at + 1), word[len(name) :].removeprefix("=")

    def last(self, *names: str) -> str | None:
        return next((value for _, value in reversed(list(self.flag(*names)))), None)

    def hook(self, client: str) -> str:
        """Empty when hooks are off."""
        return hook_for(client, self.env.get(HOOK_VARIABLE, ""))

    def unhooked(self, client: str, why: str) -> None:
        self.is_hooked = False
        self.notes.append(
            f"WARNING: {client}'s tool calls are NOT checked before they run, or held for approval: {why}"
        )

    def overridden(self, client: str, setting: str) -> None:
        self.notes.append(
            f"{client}'s {setting} is overridden, so its other hooks run too. "
            "To leave them all off, set hooks = false in killcord's config"
        )

    def unmetered(self, client: str, why: str) -> None:
        self.is_metered = False
        self.notes.append(f"WARNING: {client}'s turns, tokens and dollars are NOT counted: {why}")


def find(argv: list[str]) -> tuple[str, int] | None:
    """The client that a command starts, directly or through npx and the like, and where its own arguments begin."""
    found = None
    for at, word in enumerate(argv):
        program = os.path.basename(word).removesuffix(".js")
        named = [name for name, package in PACKAGES.items() if program == name or f"{word}@".startswith(f"{package}@")]
        if named:
            found = named[0], at + 1
            if at == 0 or argv[at - 1] not in ("-p", "--package"):
                break
        elif not (_RUNNERS.fullmatch(program) or (at and re.match(r"[-\d]", word))):
            return None
    return found


def hook_for(client: str, command: str) -> str:
    return command.replace(" CLIENT ", f" {client} ", 1)


def hook_table(command: str, before: str, others: tuple[str, ...], timeout: int, **extra: str) -> dict[str, list[Any]]:
    """The shape that all three clients share. If the gate cannot run, the call is blocked and nothing else is."""

    def entry(fallback: str) -> list[Any]:
        return [{"hooks": [{"type": "command", "command": f"{command} || {fallback}", "timeout": timeout, **extra}]}]

    return {before: entry("exit 2")} | {event: entry("true") for event in others}


def read_text(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def read_dotenv(path: str) -> dict[str, str]:
    """The values that are one plain word, as URLs and keys are. A pipe, as secret managers make, is left unread."""
    text = read_text(path) if os.path.isfile(path) else ""
    return dict(re.findall(r"""(?m)^[ \t]*(?:export +)?(\w+) *= *["']?([^\s"'#]+)""", text))


def parse(text: str, *, toml: bool = False) -> dict[str, Any]:
    """Settings that cannot be read count as none: saying what is wrong with them is the client's job."""
    try:
        return tomllib.loads(text) if toml else msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError):
        return {}


def dig(table: Any, *keys: str) -> Any:
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table


def is_on(value: object) -> bool:
    return str(value).lower() in ("1", "true", "yes", "on")


def folders_up(folder: str) -> Iterator[str]:
    yield folder
    while (parent := os.path.dirname(folder)) != folder:
        yield parent
        folder = parent


def as_json(content: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(content)) + b"\n"


def write_files(folder: str, files: Mapping[str, object], mode: int = 0o644) -> None:
    """Bytes as they are and anything else as JSON, readable by an agent that runs as another user."""
    umask = os.umask(0o022)
    try:
        for name, content in files.items():
            os.makedirs(os.path.dirname(path := os.path.join(folder, name)), exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
                file.write(content if isinstance(content, bytes) else as_json(content))
    finally:
        os.umask(umask)
