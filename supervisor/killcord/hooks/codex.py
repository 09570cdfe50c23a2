"""Codex takes hooks and its base URL only from files and from -c flags. So flags it is."""

import os
import re
from typing import Any

import msgspec

from killcord.hooks.client import TIMEOUT_S, Start, dig, hook_table, parse, read_text

VARIABLE = "OPENAI_BASE_URL"
_API_URL = "https://api.openai.com/v1"
_CHATGPT_URL = "https://chatgpt.com/backend-api/codex"
_CONFIG = ("-c", "--config")


def upstream(start: Start) -> str | None:
    """None if it cannot be known. A wrong guess would send the user's credentials to the wrong server."""
    if "--oss" in start.options():
        return None
    if url := _setting(start, *_url_key(start)):
        return str(url)
    if _provider(start) != "openai":
        return None
    auth = parse(read_text(_in_home(start, "auth.json")))
    key_in_force = start.env.get("CODEX_API_KEY") and (not auth or {"exec", "e"} & set(start.options()))
    if key_in_force or (auth.get("OPENAI_API_KEY") and auth.get("auth_mode") != "chatgpt"):
        return start.env.get(VARIABLE) or _API_URL
    return _CHATGPT_URL if auth.get("tokens") else None


def wire(start: Start, proxy_url: str | None) -> None:
    ours: dict[str, object] = {}
    if command := start.hook("codex"):
        ours["hooks"] = _with_ours(dig(_flags(start), "hooks") or {}, command)
        if any(feature == "hooks" for _, feature in start.flag("--disable")):
            start.unhooked("codex", "drop --disable hooks")
        else:
            ours["features.hooks"] = True  # Always, since any trusted project's config could switch them off.
            if _setting(start, "features", "hooks") is False:
                start.overridden("codex", "features.hooks")
    if proxy_url:
        ours[".".join(_url_key(start))] = proxy_url
    elif proxy_url is not None:
        start.unmetered("codex", "its server is unknown. Log in first, or set its base URL in its config.toml")
    # Beside the user's last -c: later ones win, and those after a subcommand are a list of their own.
    at = max((place.stop for place, _ in start.flag(*_CONFIG)), default=0)
    start.args[at:at] = [word for key, value in ours.items() for word in ("-c", f"{key}={_inline(value)}")]


def _with_ours(theirs: dict[str, Any], command: str) -> dict[str, Any]:
    """Codex skips a hook unless its hash is on record. Recording ours leaves every other hook under review."""
    from hashlib import sha256

    hooks = theirs | {"state": dict(theirs.get("state", {}))}
    for event, (group,) in hook_table(
        command, "PreToolUse", ("PostToolUse", "PermissionRequest", "Stop"), TIMEOUT_S
    ).items():
        label = re.sub(r"(?<=.)(?=[A-Z])", "_", event).lower()
        identity = {"event_name": label, "hooks": [group["hooks"][0] | {"async": False}]}
        digest = sha256(msgspec.json.encode(identity, order="sorted")).hexdigest()
        hooks[event] = [*theirs.get(event, ()), group]
        key = f"/<session-flags>/config.toml:{label}:{len(hooks[event]) - 1}:0"
        hooks["state"][key] = {"trusted_hash": f"sha256:{digest}", "enabled": True}
    return hooks


def _inline(value: object) -> str:
    """One line of TOML, whose strings, numbers and booleans are JSON's."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{_inline(key)}={_inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_inline, value)) + "]"
    return msgspec.json.encode(value).decode()


def _provider(start: Start) -> str:
    return str(_setting(start, "model_provider") or "openai")


def _url_key(start: Start) -> tuple[str, ...]:
    provider = _provider(start)
    return ("openai_base_url",) if provider == "openai" else ("model_providers", provider, "base_url")


def _in_home(start: Start, name: str) -> str:
    return os.path.join(start.cwd, start.env.get("CODEX_HOME") or start.home(".codex"), name)


def _flags(start: Start) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for _, assignment in start.flag(*_CONFIG):
        key, _, text = assignment.partition("=")
        *path, last = key.strip().split(".")
        table = settings
        for name in path:
            if not isinstance(table.get(name), dict):
                table[name] = {}
            table = table[name]
        table[last] = parse(f"value = {text}", toml=True).get("value", text.strip().strip("\"'"))
    return settings


def _setting(start: Start, *keys: str) -> Any:
    """A project's own config is left out: Codex lets it choose neither provider nor URL."""
    profile = start.last("-p", "--profile")
    files = ([f"{profile}.config.toml"] if profile else []) + ["config.toml"]
    layers = [_flags(start), *(parse(read_text(_in_home(start, name)), toml=True) for name in files)]
    return next((value for layer in layers if (value := dig(layer, *keys)) is not None), None)
