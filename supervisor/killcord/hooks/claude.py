"""Claude Code takes hooks from a plugin named in its environment, however it is started."""

import os
import re
from typing import Any

import msgspec

from killcord.hooks.client import TIMEOUT_S, Start, dig, folders_up, hook_table, is_on, parse, read_text

VARIABLE = "ANTHROPIC_BASE_URL"
OTHER_CLOUDS = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY")


def plugin_files(command: str) -> dict[str, object]:
    others = ("PostToolUse", "PostToolUseFailure", "PermissionRequest", "Stop", "StopFailure")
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
        flags = [flag for flag in start.options() if flag in ("--bare", "--safe-mode")]
        if off := flags or _switched_on(start, "CLAUDE_CODE_SIMPLE", "CLAUDE_CODE_SAFE_MODE"):
            start.unhooked("claude", f"{off[0]} turns hooks off. Drop it")
        elif _setting(start, "disableAllHooks")[1]:
            ours["disableAllHooks"] = False
            start.overridden("claude", "disableAllHooks")
    if proxy_url is not None:
        if clouds := _switched_on(start, *OTHER_CLOUDS):
            start.unmetered("claude", f"{clouds[0]} sends its calls where the proxy cannot follow")
        elif proxy_url and _setting(start, "env", VARIABLE)[0] in ("project", "local") and not _is_trusted(start):
            start.unmetered("claude", "this folder sets its own base URL. Trust the folder in claude, then start again")
        elif proxy_url:
            ours["env"] = {VARIABLE: proxy_url}
    if ours:
        _add_settings(start, ours)


def _switched_on(start: Start, *variables: str) -> list[str]:
    return [name for name in variables if is_on(_setting(start, "env", name)[1] or start.env.get(name))]


def _setting(start: Start, *keys: str) -> tuple[str, Any]:
    """The source that decides a setting, and its value."""
    files = [
        ("local", os.path.join(_repository(start), ".claude", "settings.local.json")),
        ("local", os.path.join(start.cwd, ".claude", "settings.local.json")),
        ("project", os.path.join(start.cwd, ".claude", "settings.json")),
        ("user", os.path.join(start.env.get("CLAUDE_CONFIG_DIR") or start.home(".claude"), "settings.json")),
    ]
    chosen = start.last("--setting-sources")
    sources = [("flag", parse(_flag_text(start)))]
    sources += [(name, parse(read_text(path))) for name, path in files if chosen is None or name in chosen]
    sources.append(("global", {"env": _global_config(start).get("env")}))
    found = ((name, dig(settings, *keys)) for name, settings in sources)
    return next((each for each in found if each[1] is not None), ("", None))


def _global_config(start: Start) -> dict[str, Any]:
    return parse(read_text(os.path.join(start.env.get("CLAUDE_CONFIG_DIR") or start.home(), ".claude.json")))


def _repository(start: Start) -> str:
    """Where it keeps local settings: the top of the main worktree, unless that is another user's."""
    top = next((folder for folder in folders_up(start.cwd) if os.path.exists(f"{folder}/.git")), start.cwd)
    if linked := re.match(r"gitdir: (.*)/\.git/worktrees/", read_text(f"{top}/.git")):
        top = os.path.normpath(os.path.join(top, linked[1]))
    parts = filter(os.path.lexists, (top, f"{top}/.git", f"{top}/.claude"))
    return top if all(os.lstat(part).st_uid == os.geteuid() for part in parts) else start.cwd


def _flag_file(start: Start) -> str:
    value = start.last("--settings") or "{}"
    return "" if value.lstrip().startswith("{") else os.path.abspath(os.path.join(start.cwd, value))


def _flag_text(start: Start) -> str:
    return read_text(file) if (file := _flag_file(start)) else start.last("--settings") or "{}"


def _is_trusted(start: Start) -> bool:
    """Forcing an untrusted folder's URL on the client would send it the user's key before they had agreed."""
    if {"-p", "--print"} & set(start.options()):
        return True
    known, folders = _global_config(start), (*folders_up(start.cwd), _repository(start))
    return any(dig(known, "projects", folder, "hasTrustDialogAccepted") for folder in folders)


def _add_settings(start: Start, ours: dict[str, Any]) -> None:
    theirs, file = parse(_flag_text(start)), _flag_file(start)
    if not theirs and "".join(_flag_text(start).split()) != "{}":
        return  # The client will say what is wrong with them.
    if file and not start.scratch:  # It may hold a key, which must not go on a command line.
        why = f"killcord cannot add to {file} here. Move its settings into claude's own settings.json"
        if "disableAllHooks" in ours:
            start.unhooked("claude", why)
        if "env" in ours:
            start.unmetered("claude", why)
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
