"""Finds the config, reads it, adds the flags, and works out the agent's name and state folder."""

import codecs
import math
import os
import re
import stat
import sys
import tomllib
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from msgspec.structs import replace

from killcord.config.schema import BUILT_IN_LIMITS, Approvals, Config, Limit
from killcord.config.tables import read_table
from killcord.errors import ConfigError
from killcord.text import digest, preview

DEFAULT_FILE = "killcord.toml"
MAX_FILE_BYTES = 1 << 20
# A key of more than 32 dotted parts. tomllib's time and memory grow with the square of their number.
_DEEP_KEY = r"""(?:\.[ \t]*+(?:[\w-]++|"(?:\\.|[^"\\\n])*+"|'[^'\n]*+')[ \t]*+){32}"""
_MISNAMED = ("killcord.toml.txt", "killcord.toml.toml", "Killcord.toml", "killcord.TOML", ".killcord.toml",
             "killcord.tml", "killcord.yaml", "killcord.yml", "kilcord.toml", "killchord.toml")  # fmt: skip


def load(file: str | None, flags: Mapping[str, Any] | None = None) -> Config:
    """`flags` has the file's shape. Its lists add to the file's and its other values win."""
    flags = dict(flags or {})
    path = find(file)
    data = read_bytes(path) if path else b""
    folder = os.path.dirname(path) or os.getcwd()
    table = parse(data, path)
    config = read_table(Config, table, source=path, folder=folder)  # Alone, so that an error names the right source.
    if flags:
        config = read_table(Config, _overlay(table, flags), source="the command line", folder=folder)
    if "approval" in table and not config.approval.rules and config.approval.on_answer == Approvals().on_answer:
        raise ConfigError(f'{path}: [approval] does not say what needs approval. Add kind = ["publish"].')
    name = config.name or default_name(path)
    config = replace(
        config,
        name=name,
        state_dir=config.state_dir or os.path.join(state_home(), name),
        lane=tuple(replace(ln, limit=tuple(replace(it, lane=ln.name) for it in ln.limit)) for ln in config.lane),
        file=path,
        file_digest=digest(data),
        workdir=os.getcwd() if "command" in flags else folder,
        flags=flags,
    )
    return _only_observing(config) if config.observe_only else config


def find(file: str | None) -> str:
    """The config's absolute path, or "" if there is none."""
    if file == "":
        raise ConfigError("-c was given an empty path, perhaps from a variable that is not set. Name the config.")
    if file or os.path.lexists(DEFAULT_FILE):
        return os.path.abspath(file or DEFAULT_FILE)
    if misnamed := next(filter(os.path.isfile, _MISNAMED), None):
        raise ConfigError(f"{os.path.abspath(misnamed)} would be ignored, with all its bounds. Name it {DEFAULT_FILE}.")
    return ""


def read_bytes(path: str) -> bytes:
    try:
        # The supervisor reads this too, and must not hang on a pipe that the agent left in the file's place.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as stream:
            if not stat.S_ISREG(os.fstat(stream.fileno()).st_mode) and path != os.devnull:
                raise ConfigError(f"{path} is a pipe or a device, which cannot be read again. Save it as a file.")
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"{path}: {error.strerror}. Check the path, or write a config with `killcord init`."
        ) from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over 1 MiB, which no config needs. Check that it is the right file.")
    if not data.removeprefix(codecs.BOM_UTF8).strip() and path != os.devnull:
        raise ConfigError(f"{path} is empty, as a failed save leaves it. Write its bounds again, or delete it.")
    return data


def parse(data: bytes, path: str) -> dict[str, Any]:
    try:
        text = data.decode("utf-8-sig")
        if re.search(_DEEP_KEY, text):
            raise RecursionError
        return tomllib.loads(text, parse_float=Decimal)
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from None
    except RecursionError:
        raise ConfigError(f"{path} nests lists or tables too deeply. Check that it is the right file.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.{_syntax_hint(text, str(error))}") from None
    except (ValueError, ArithmeticError):
        raise ConfigError(f"{path} holds a number too large to read. Check that it is the right file.") from None


def _syntax_hint(text: str, error: str) -> str:
    lines = text.split("\n")
    number = re.search(r"line (\d+)", error)
    line = (lines[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2])[:500]
    if not number and (line.count("[") > line.count("]") or re.search("Unclosed|Unterminated|Expected \"'", error)):
        return " Look for a quote or a bracket that was never closed."
    if "overwrite" in error and "=" in line:
        return f"\n  {preview(line.strip())}\nIt is set twice. Remove one, or start a new table above it."
    hints = {
        "\0": "The file looks like UTF-16. Save it again with the encoding UTF-8.",
        r"\r.": "Its lines end in a bare carriage return. Save it again with LF or CRLF line ends.",
        "[\u2018\u2019\u201c\u201d]": 'Replace the curly quotes with straight ones (").',
        r"[^\S \t\r]|[\u200b\ufeff]": "It holds an invisible or non-breaking space. Type the line again.",
        r'".*\\': "Put text with backslashes in single quotes.",
        r"^\s*\[\w+\]": "A table that repeats takes double brackets, such as [[limit]]; others may appear once.",
        r"^\s*```": "Remove the ``` lines, which were copied with the example.",
        r"^\s*(;|//)": "Start a comment with #.",
        r"^\s*[\w-]+:": 'This is TOML, not YAML. Write it as key = "value".',
        r"=\s*[\d.]+[, ]\d": "Write numbers without commas or spaces, such as 10_000 or 2.50.",
        r"=\s*[^\s\"'\[]": 'Put text, durations and times in quotes, such as "24h"; true and false are lower case.',
    }
    hint = next((hint for sign, hint in hints.items() if re.search(sign, line)), 'Write it as key = "value".')
    return f"\n  {preview(line.strip())}\n{hint}"


def _overlay(table: dict[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(table)
    for key, value in flags.items():
        old = table.get(key)
        if isinstance(value, dict) and isinstance(old, dict):
            merged[key] = _overlay(old, value)
        elif isinstance(value, list) and key != "command" and old is not None:
            merged[key] = (old if isinstance(old, list) else [old]) + value
        else:
            merged[key] = value
    return merged


def default_name(path: str) -> str:
    """The same with or without ./killcord.toml, so that adding or deleting that file cannot shed a lock."""
    folder, file = os.path.split(path or os.path.abspath(DEFAULT_FILE))
    folder = os.path.realpath(folder)
    label = os.path.basename(folder) if file == DEFAULT_FILE else os.path.splitext(file)[0]
    label = re.sub(r"[^A-Za-z0-9]+", "-", label).strip("-")[:24] or "agent"
    return f"{label}-{digest(os.fsencode(os.path.join(folder, file)))[:6]}"


def state_home() -> str:
    usual = "~/Library/Application Support" if sys.platform == "darwin" else "~/.local/state"
    chosen = os.environ.get("XDG_STATE_HOME", "")
    return os.path.join(chosen if os.path.isabs(chosen) else os.path.expanduser(usual), "killcord")


def _only_observing(config: Config) -> Config:
    """Lockouts, approvals and the built-in limits stay in force: gathering runs is no reason to go unguarded."""

    def warning(limits: tuple[Limit, ...]) -> tuple[Limit, ...]:
        return tuple(replace(limit, on_breach="warn") for limit in limits)

    return replace(
        config,
        limit=(*warning(config.limit), *_raised_built_ins(config)),
        lane=tuple(replace(lane, limit=warning(lane.limit)) for lane in config.lane),
        quiet_hours=tuple(replace(hours, on_breach="warn") for hours in config.quiet_hours),
        run=replace(config.run, on_breach="warn"),
        loops=replace(config.loops, on_breach="warn"),
    )


def _raised_built_ins(config: Config) -> Iterator[Limit]:
    """A built-in limit that comes back into force must not kill work that the config's own limits allow."""
    for built_in in BUILT_IN_LIMITS:
        own = (it for it in config.limit if it.count == built_in.count and not it.kind and it.on_breach != "warn")
        allowed = min((it.max * math.ceil(built_in.per / it.per) for it in own), default=built_in.max)
        if allowed > built_in.max:
            yield replace(built_in, max=allowed)
