"""Gemini CLI takes hooks only from files in its home, so they are installed once, as an extension.

The extension runs whatever GEMINI_CLI_KILLCORD holds, and so does nothing outside `killcord run`. Gemini passes
variables with that prefix to hooks even when it withholds all others.
"""

import os
import re
import sys
from fnmatch import fnmatch

from killcord.hooks.client import TIMEOUT_S, Start, dig, folders_up, hook_table, is_on, parse, read_dotenv, read_text

VARIABLE = "GOOGLE_GEMINI_BASE_URL"
HOOK_VARIABLE = "GEMINI_CLI_KILLCORD"
EXTENSION = "killcord"
INSTALL = "killcord hook install gemini"
_KEY_AUTH = "gemini-api-key"
_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.S)


def extension_folder(start: Start) -> str:
    return _in_home(start, ".gemini", "extensions", EXTENSION)


def extension_files() -> dict[str, object]:
    others = ("AfterTool", "Notification", "AfterAgent")
    hooks = hook_table(f'eval "${{{HOOK_VARIABLE}-}}"', "BeforeTool", others, TIMEOUT_S * 1000, name=EXTENSION)
    return {"gemini-extension.json": {"name": EXTENSION, "version": "1.0.0"}, "hooks/hooks.json": {"hooks": hooks}}


def upstream(start: Start) -> str | None:
    """A .env file's base URL, which the proxy's in the environment would hide."""
    return None if start.env.get(VARIABLE) else _dotenv(start, VARIABLE, trusted=_is_trusted(start))


def wire(start: Start, proxy_url: str | None) -> None:
    if start.hook("gemini"):
        _wire_hooks(start)
    if proxy_url is None:
        return
    if proxy_url:
        start.env[VARIABLE] = proxy_url
    auth = _setting(start, "security", "auth", "selectedType")
    if not auth and "true" in (start.env.get("GOOGLE_GENAI_USE_GCA"), start.env.get("GOOGLE_GENAI_USE_VERTEXAI")):
        auth = "a Google account"
    if auth and auth not in (_KEY_AUTH, "gateway"):
        start.unmetered("gemini", f"it signs in with {auth}. Choose an API key with /auth, or use --max-actions")
    elif not auth and (start.env.get("GEMINI_API_KEY") or _dotenv(start, "GEMINI_API_KEY", trusted=True)):
        # Given a base URL and no choice of its own, it would pick a kind of sign-in that it then rejects.
        start.env["GEMINI_CLI_AUTH_OVERRIDE"] = _KEY_AUTH


def _wire_hooks(start: Start) -> None:
    if any(parse(read_text(f"{extension_folder(start)}/{name}")) != it for name, it in extension_files().items()):
        start.unhooked("gemini", f"its hooks are missing or out of date. Run this once: {INSTALL}")
    elif _setting(start, "hooksConfig", "enabled") is False:
        start.unhooked("gemini", "remove hooksConfig.enabled from its settings.json")
    elif EXTENSION in str(_setting(start, "hooksConfig", "disabled")):
        start.unhooked("gemini", f"remove {EXTENSION} from hooksConfig.disabled in its settings.json")
    elif _is_in_container(start):
        start.unhooked("gemini", "its sandbox is a container, which cannot reach killcord. Turn the sandbox off")
    elif chosen := list(start.flag("-e", "--extensions")):
        place, names = chosen[-1]
        start.args[place] = ["-e", EXTENSION] if names == "none" else ["-e", EXTENSION, "-e", names]
    elif _is_disabled(start):
        start.unhooked("gemini", f"its extension is disabled. Run: gemini extensions enable {EXTENSION}")


def _is_in_container(start: Start) -> bool:
    """Only on macOS is the default sandbox not one."""
    by_flag = bool({"-s", "--sandbox"} & set(start.options()))
    kind = start.env.get("GEMINI_SANDBOX") or by_flag or _setting(start, "tools", "sandbox")
    return kind in ("docker", "podman") or (is_on(kind) and sys.platform != "darwin")


def _is_disabled(start: Start) -> bool:
    """The last rule that covers the working folder decides."""
    enablement = _read(_in_home(start, ".gemini", "extensions", "extension-enablement.json"))
    rules = dig(enablement, EXTENSION, "overrides") or ()
    covering = [rule for rule in rules if fnmatch(f"{start.cwd}/", rule.removeprefix("!"))]
    return bool(covering) and covering[-1].startswith("!")


def _in_home(start: Start, *parts: str) -> str:
    return os.path.join(start.env.get("GEMINI_CLI_HOME") or start.home(), *parts)


def _read(path: str) -> object:
    return parse(_COMMENT.sub(r"\1", read_text(path)))


def _setting(start: Start, *keys: str) -> object:
    files = (os.path.join(start.cwd, ".gemini", "settings.json"), _in_home(start, ".gemini", "settings.json"))
    return next((value for file in files if (value := dig(_read(file), *keys)) is not None), None)


def _is_trusted(start: Start) -> bool:
    """An untrusted folder must not choose where the user's key goes."""
    if said := start.env.get("GEMINI_CLI_TRUST_WORKSPACE"):
        return said == "true"
    if dig(_read(_in_home(start, ".gemini", "settings.json")), "security", "folderTrust", "enabled") is False:
        return True
    rules = _read(_in_home(start, ".gemini", "trustedFolders.json"))
    assert isinstance(rules, dict)
    rules |= {os.path.dirname(path): rule for path, rule in rules.items() if rule == "TRUST_PARENT"}
    nearest = next((rules[folder] for folder in folders_up(start.cwd) if folder in rules), "DO_NOT_TRUST")
    return nearest != "DO_NOT_TRUST" or "--skip-trust" in start.options()


def _dotenv(start: Start, name: str, *, trusted: bool) -> str | None:
    """From the first .env file on the way up, and then in its home."""
    folders = [*folders_up(start.cwd)] * ("--ignore-env" not in start.options()) + [_in_home(start)]
    files = (os.path.join(folder, file) for folder in folders for file in (".gemini/.env", ".env"))
    return read_dotenv(next(filter(os.path.isfile, files), "")).get(name) if trusted else None
