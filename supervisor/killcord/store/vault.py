"""What is kept whole beside the journal: arguments that await approval, and the results of keyed actions."""

import os
import re
from collections.abc import Container
from typing import Any

import msgspec
from msgspec import Struct

from killcord.engine.records import Asked
from killcord.store import disk
from killcord.store.folder import StateFolder
from killcord.text import digest, fingerprint


class KeyedResult(Struct, tag_field="verdict", tag="done", omit_defaults=True):
    result: Any
    error: bool = False
    reason: str = ""  # Why there is no result to give.


class Vault:
    def __init__(self, folder: StateFolder) -> None:
        self.approvals, self.keys = folder.file("approvals"), folder.file("keys")

    def make_folders(self) -> None:
        for folder in (self.approvals, self.keys):
            os.makedirs(folder, 0o700, exist_ok=True)

    def keep_content(self, asked: Asked, args: object, key: str | None) -> str | None:
        """Returns the path if it was written, and so still has to be synced."""
        content = {"args": args, "key": key}
        data, path = msgspec.json.encode(content), self._content_path(asked)
        if disk.read(path) == data or not _is_content_of(asked, content):  # A key may be reused with other arguments.
            return None
        disk.replace(path, data, durable=False)
        return path

    def content(self, asked: Asked) -> dict[str, Any]:
        """The `args` and `key` exactly as they were asked for, or nothing if they were altered or lost since."""
        try:
            content = msgspec.json.decode(disk.read(self._content_path(asked)) or b"", type=dict[str, Any])
        except (ValueError, RecursionError):
            return {}
        return content if _is_content_of(asked, content) else {}

    def drop_content_except(self, approvals: Container[str]) -> None:
        for name in os.listdir(self.approvals):
            if re.fullmatch(r"[0-9a-f]{8}\.json", name) and name[:8] not in approvals:
                disk.remove(os.path.join(self.approvals, name))

    def _content_path(self, asked: Asked) -> str:
        return os.path.join(self.approvals, f"{asked.approval}.json")

    def result(self, key: str) -> KeyedResult | None:
        data = disk.read(os.path.join(self.keys, f"{key}.json"))
        try:
            return None if data is None else msgspec.json.decode(data, type=KeyedResult)
        except (ValueError, RecursionError):
            return KeyedResult(None, reason="It happened, but the file with its result is damaged.")

    def keep_result(self, key: str, result: KeyedResult) -> None:
        disk.replace(os.path.join(self.keys, f"{key}.json"), msgspec.json.encode(result))

    def spend(self, key: str, reason: str) -> None:
        """A person ruled that an action with an unknown outcome is not to be tried again."""
        if not self.result(key):
            ruling = f"A person ruled that this is not to be tried again{': ' + reason if reason else '.'}"
            self.keep_result(key, KeyedResult(None, reason=ruling))


def _is_content_of(asked: Asked, content: dict[str, Any]) -> bool:
    args, key = content.get("args"), content.get("key")
    found = "" if args is None else fingerprint(args)[0], digest(str(key).encode()) if key else ""
    return content.keys() == {"args", "key"} and found == (asked.args, asked.key)
