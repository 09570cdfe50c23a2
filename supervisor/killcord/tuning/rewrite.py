"""Changes settings under [run] in a person's config, and nothing else in it."""

import os
import tomllib
from collections.abc import Mapping

import tomlkit

from killcord.config import load
from killcord.config.save import save
from killcord.errors import ConfigError


def set_ceilings(path: str, settings: Mapping[str, object]) -> None:
    text = load.read_bytes(path).decode("utf-8-sig") if os.path.exists(path) else ""
    document = tomlkit.parse(text.replace("\r\n", "\n"))
    document.setdefault("run", tomlkit.table())
    for key, value in settings.items():
        document["run"][key] = value
    after = tomlkit.dumps(document)
    expected = tomllib.loads(text)
    if tomllib.loads(after) != expected | {"run": expected.get("run", {}) | dict(settings)}:
        raise ConfigError(f"{path} is laid out in a way that cannot be edited safely. Set these by hand: {settings}")
    save(path, after)
