"""Claude Code takes hooks from a plugin named in its environment, however it is started."""

import os
import re
from typing import Any

import msgspec

from killcord.hooks.client import TIMEOUT_S, Start, dig, folders_up, hook_table, parse, read_text

VARIABLE = "ANTHROPIC_BASE_URL"
_OTHER_CLOUDS = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY")


def plugin_files(command: str) -> dict[str, object]:
    others = ("PostToolUse", "PostToolUseFailure", "PermissionRequest", "Stop")
    hooks = hook_table(command, "PreToolUse", others, TIMEOUT_S)
    hooks["PreToolUse"][0]["hooks"][0]["onFailure"] = "block"
    return {".claude-plugin/plugin.json": {"name": "killcord"}, "hooks/hooks.json": {"hooks": hooks}}


def upstream(start: Start) -> str | None:
    """A base URL in its settings beats the one in its environment."""
    return _setting(start, "env", VARIABLE)[1] or None


def wire(start: Start, proxy_url: str | None) -> None:
    """A second --settings replaces the first, which a wrapper may pass unseen. So one is added only at need."""
    ours: dict[str, Any] = {}
    if start.hook("claude"):
        if off := [flag for flag in ("--bare", "--safe-mode") if flag in start.options()]:
            start.unhooked("claude", f"{off[0]} turns hooks off. Drop it")
        elif _setting(start, "disableAllHooks")[1]:
            ours["disableAllHooks"] = False
            start.notes.append(
                "claude's disableAllHooks is overridden, so its other hooks run too (or set hooks = false)"
            )
    if proxy_url is not None:
        clouds = [name for name in _OTHER_CLOUDS if _is_on(_setting(start, "env", name)[1])]
        if clouds:
            start.unmetered("claude", f"{clouds[0]} sends its calls where the proxy cannot follow")
        elif proxy_url and _setting(start, "env", VARIABLE)[0] in ("project", "local") and not _is_trusted(start):
            start.unmetered("claude", "this folder sets its own base URL. Trust the folder in claude, then start again")
        elif proxy_url:
            ours["env"] = {VARIABLE: proxy_url}
    if ours:
        _add_settings(start, ours)


def _is_on(value: object) -> bool:
    return str(value).lower() in ("1", "true", "yes", "on")


def _setting(start: Start, *keys: str) -> tuple[str, Any]:
    """The source that decides a setting, and its value."""
    files = {
        "local": os.path.join(start.cwd, ".claude", "settings.local.json"),
        "project": os.path.join(start.cwd, ".claude", "settings.json"),
        "user": os.path.join(start.env.get("CLAUDE_CONFIG_DIR") or start.home(".claude"), "settings.json"),
    }
    chosen = start.last("--setting-sources")
    sources = {"flag": parse(_flag_text(start))}
    sources |= {name: parse(read_text(path)) for name, path in files.items() if chosen is None or name in chosen}
    found = ((name, dig(settings, *keys)) for name, settings in sources.items())
    return next((each for each in found if each[1] is not None), ("", None))


def _flag_file(start: Start) -> str:
    value = start.last("--settings") or "{}"
    return "" if value.lstrip().startswith("{") else os.path.abspath(os.path.join(start.cwd, value))


def _flag_text(start: Start) -> str:
    return read_text(file) if (file := _flag_file(start)) else start.last("--settings") or "{}"


def _is_trusted(start: Start) -> bool:
    """Forcing an untrusted folder's URL on the client would send it the user's key before they had agreed."""
    if {"-p", "--print"} & set(start.options()):
        return True
    known = parse(read_text(os.path.join(start.env.get("CLAUDE_CONFIG_DIR") or start.home(), ".claude.json")))
    return any(dig(known, "projects", folder, "hasTrustDialogAccepted") for folder in folders_up(start.cwd))


def _add_settings(start: Start, ours: dict[str, Any]) -> None:
    theirs, file = parse(_flag_text(start)), _flag_file(start)
    if not theirs and "".join(_flag_text(start).split()) != "{}":
        return  # The client will say what is wrong with them.
    if file and not start.scratch:  # It may hold a key, which must not go on a command line.
        start.notes.append(
            f"WARNING: claude's settings turn off its hooks or bypass the proxy. Undo that, or drop {file}"
        )
        return
    text = msgspec.json.encode(theirs | ours | {"env": (dig(theirs, "env") or {}) | ours.get("env", {})}).decode()
    if file:  # In a permission rule, /path starts at the folder of the file that holds it.
        folder = msgspec.json.encode(os.path.dirname(file)).decode()[1:-1]
        text = re.sub(r'"(Read|Edit|Write)\(/(?!/)', lambda rule: f'"{rule[1]}(/{folder}/', text)
    if start.scratch:
        path = os.path.join(start.scratch, f"settings-{os.urandom(4).hex()}.json")
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as merged:
            merged.write(text)
        text = path
    place = next((place for place, _ in reversed(list(start.flag("--settings")))), slice(0, 0))
    start.args[place] = ["--settings", text]
