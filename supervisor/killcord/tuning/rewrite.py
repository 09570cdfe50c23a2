"""Changes settings under [run] in a person's config, and nothing else in it."""

import codecs
import os
import shutil
import tempfile
import tomllib
from collections.abc import Mapping

import tomlkit

from killcord.config import load
from killcord.errors import ConfigError


def set_ceilings(path: str, settings: Mapping[str, object]) -> None:
    before = load.read_bytes(path) if os.path.exists(path) else b""
    text = before.decode("utf-8-sig")
    document = tomlkit.parse(text.replace("\r\n", "\n"))
    document.setdefault("run", tomlkit.table())
    for key, value in settings.items():
        document["run"][key] = value
    after = tomlkit.dumps(document).replace("\n", "\r\n" if "\r\n" in text else "\n").encode()
    expected = tomllib.loads(text)
    if tomllib.loads(after.decode()) != expected | {"run": expected.get("run", {}) | dict(settings)}:
        raise ConfigError(f"{path} is laid out in a way that cannot be edited safely. Set these by hand: {settings}")
    real = os.path.realpath(path)
    with tempfile.TemporaryDirectory(dir=os.path.dirname(real)) as folder:
        draft = os.path.join(folder, "draft")
        with open(draft, "wb") as file:
            file.write(codecs.BOM_UTF8 * before.startswith(codecs.BOM_UTF8) + after)
            file.flush()
            os.fsync(file.fileno())
        if os.path.exists(real):
            shutil.copymode(real, draft)
            if os.geteuid() == 0:
                os.chown(draft, os.stat(real).st_uid, os.stat(real).st_gid)
        os.replace(draft, real)
