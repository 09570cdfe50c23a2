"""Replaces a person's config in one step, through any link, keeping its BOM, line ends, mode and owner."""

import codecs
import os
import shutil
import tempfile

from killcord.config import load
from killcord.errors import KillcordError


def save(path: str, text: str) -> None:
    real = os.path.realpath(path)
    before = load.read_bytes(real) if os.path.exists(real) else b""
    after = text.replace("\n", "\r\n" if b"\r\n" in before else "\n").encode()
    try:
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
    except OSError as error:
        raise KillcordError(f"cannot write {path}: {error.strerror}. Fix that, or choose another with -c.") from None
