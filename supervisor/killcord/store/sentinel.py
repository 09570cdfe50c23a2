"""The lock file. Its existence is the lock, whoever wrote it and whatever is in it.

The guardian uses this too, so it imports only the standard library, and as little as it can.
"""

import os
import time

NAME = "ACCOUNT_LOCKED.json"
NAMES = (NAME, "ACCOUNT_LOCKED")
RUNNING = "running.json"  # Present while an agent may be alive. Found at a start, it means a supervisor died.
_RESERVE = ".sentinel-reserve"
_RESERVE_BYTES = 64 << 10


def find(folder: str) -> str | None:
    """The path of the lock, if there is one."""
    return next((path for name in NAMES if os.path.lexists(path := os.path.join(folder, name))), None)


def reserve(folder: str, resume: str) -> None:
    """Claims disk space now, so that a full disk cannot prevent a lock later. It can also serve as it is."""
    reason = "killcord stopped the agent, but could not write why: it was out of disk space or file descriptors"
    with open(os.path.join(folder, _RESERVE), "wb", opener=_open_plain) as file:
        file.write(_encode("supervisor:unwritable", reason, resume, {"detected_at": None}).ljust(_RESERVE_BYTES))


def write(folder: str, rule: str, reason: str, resume: str, /, **details: object) -> str:
    """Writes atomically and returns the path. It does not sync: stopping waits on no disk."""
    path, spare = os.path.join(folder, NAME), os.path.join(folder, _RESERVE)
    make_folder(folder)
    try:
        with open(spare, "wb", opener=_open_plain) as file:
            file.write(_encode(rule, reason, resume, details))
            file.truncate()
        os.rename(spare, path)
    except OSError:
        try:
            with open(path, "xb") as file:
                file.write(_encode(rule, reason, resume, details))
        except OSError:
            if not os.path.lexists(path):  # Even an empty file locks.
                os.rename(spare, path)  # This needs no descriptor.
    return path


def _encode(rule: str, reason: str, resume: str, details: dict[str, object]) -> bytes:
    import json

    content = {
        "version": 1,
        "detected_at": time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime()),
        "rule": rule,
        "reason": reason,
        "resume": f"Find out why it happened. Then run `{resume}`, or delete this file.",
        **details,
    }
    text = json.dumps(content, indent=2, default=lambda number: float(number) if number % 1 else int(number))
    return text.encode() + b"\n"


def read(path: str) -> dict[str, object]:
    """Always has `rule` and `reason` as text, however the file came to be."""
    import json

    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            text = (file.read(4 << 20) or b"").decode("utf-8-sig", "replace")
    except OSError:
        text = ""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        content = {"reason": text.strip()[:500]}
    rule, reason = content.get("rule") or "manual", content.get("reason") or f"{os.path.basename(path)} was created"
    return content | {"rule": str(rule), "reason": str(reason)}


def make_folder(folder: str) -> None:
    """Makes the state folder exist, as a folder, with mode 0700, whatever was done to it."""
    if os.path.lexists(folder) and not os.path.isdir(folder):
        os.rename(folder, f"{folder}.not-a-folder-{time.time_ns()}")
    os.makedirs(folder, 0o700, exist_ok=True)
    found = os.stat(folder)
    if found.st_mode & 0o777 != 0o700 and os.geteuid() in (0, found.st_uid):
        os.chmod(folder, 0o700)


def _open_plain(path: str, flags: int) -> int:
    """Keeps the file's blocks, and cannot be led astray by a link or a pipe left in its place."""
    return os.open(path, flags & ~os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
