"""The shim, for shell agents. This runs once for each action, so it imports little."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import agent_shim
from agent_shim import _link, _steps
from killcord.errors import KillcordError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STATUS = {
    agent_shim.Denied: 1,
    agent_shim.Stopped: 2,
    agent_shim.Pending: 3,
    agent_shim.AlreadyDone: 4,
    agent_shim.OutcomeUnknown: 5,
}
_COMMAND_FAILED = 6
_OUTPUT_KEPT = 1 << 20


def parse(text: str | None) -> Any:
    """What starts like a JSON object or list must be one, so that a slip of quoting is not taken for text."""
    if text == "-":
        text = _standard_input()
    if text is None or not text.lstrip().startswith(("{", "[")):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise KillcordError(f"ARGS is not JSON: {error}. For any text, use -a NAME=TEXT.") from None


def _print(value: object) -> None:
    if value is not None:
        print(value.removesuffix("\n") if isinstance(value, str) else json.dumps(value), flush=True)


@contextmanager
def supervised() -> Iterator[None]:
    try:
        yield
    except (agent_shim.NoSupervisor, agent_shim.BadRequest) as error:
        raise KillcordError(str(error).partition(", or in a unit test")[0]) from None


def act(
    kind: str, args: object, command: list[str], *, check: str | None = None, as_json: bool = False, **how: Any
) -> int:
    if command:
        import shutil

        if not shutil.which(command[0]):  # Found out later, this would use up an approval and leave a key unknown.
            raise KillcordError(f"{command[0]!r} is not a program that can be run, so nothing was asked.")
        args = {"command": command} if args is None else {"command": command, "args": args}
    step = agent_shim.step(kind, args, check=(lambda: _run_check(check)) if check else None, **how)
    with supervised():
        try:
            (step.__enter__ if command else step._ask)()
        except (agent_shim.Refused, agent_shim.Stopped) as refusal:
            return _tell(refusal, as_json, has_command=bool(command))
        if as_json or not command:
            said = json.dumps({"verdict": "allow", "id": step.id} if as_json else step.id)
            _relay(f"{said}\n".encode(), must_finish=bool(command))
        return _run(command, step) if command else 0


def done(step: int, result: str | None = None, **fields: Any) -> int:
    if result is not None:
        fields["result"] = _standard_input() if result == "-" else result
    with supervised():
        reply = _link.ask(_steps.sendable({"op": "done", "id": step, **fields}))
    if "error" in reply:
        raise KillcordError(reply["error"])
    return 0


def observe(detail: str) -> int:
    with supervised():
        try:
            agent_shim.lockout(detail or None)
        except agent_shim.Stopped:
            return 0


def run_plain(words: list[str]) -> int | None:
    """Carries out a command line that has no options. None leaves it to click, which takes longer to load."""
    cut = words.index("--") if "--" in words else len(words)
    (name, *given), command = words[:cut], words[cut + 1 :]
    if not given or any(word.startswith("-") for word in given) or (words[cut:] and not (command and name == "act")):
        return None
    first, second = given[0], given[1] if given[1:] else None
    if name == "observe":
        return observe(" ".join(given[1:])) if first == "lockout" else None
    if given[2:]:
        return None
    if name == "done":
        return done(int(first), second) if first.isdecimal() else None
    return act(first, parse(second), command)


def _standard_input() -> str:
    return sys.stdin.buffer.read().decode("utf-8-sig", errors="backslashreplace")


def _tell(refusal: BaseException, as_json: bool, *, has_command: bool) -> int:
    reply = refusal.__dict__
    if as_json:
        _print(reply | {"reason": str(refusal)})
    else:
        from killcord.text import plain

        print(f"killcord: {plain(str(refusal))}", file=sys.stderr)
        _print(reply.get("result"))
    if has_command and isinstance(refusal, agent_shim.AlreadyDone):
        return _COMMAND_FAILED if refusal.error else 0
    return _STATUS[type(refusal)]


def _run(command: list[str], step: agent_shim.Step) -> int:
    import subprocess
    import zlib

    kept, size, checksum = bytearray(), 0, 0
    if step._link:  # The key stays taken while the command lives, even if this process is killed.
        step._link.sock.set_inheritable(True)
    try:
        with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0, close_fds=False) as process:
            while process.stdout and (chunk := process.stdout.read(65536)):
                _relay(chunk, must_finish=bool(step._link))
                kept += chunk[: _OUTPUT_KEPT - len(kept)]
                size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
    except BaseException as error:
        step.__exit__(None, error, None)
        raise
    output = kept.decode(errors="backslashreplace") + f"… ({size:,} bytes, CRC {checksum:x})" * (size > len(kept))
    if not process.returncode:
        step.done(output or None)
        return 0
    step.__exit__(None, ChildProcessError(f"status {process.returncode}: {output}"), None)
    print(f"killcord: the command failed with status {process.returncode}.", file=sys.stderr)
    return _COMMAND_FAILED


def _relay(data: bytes, *, must_finish: bool) -> None:
    """An approval may come days after whatever read our output has gone."""
    try:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
    except OSError:
        if not must_finish:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _run_check(check: str) -> bool | None:
    """Words, not a status: a broken check also exits 1, and that must not read as "it did not happen"."""
    import subprocess

    answer = subprocess.run(check, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    return None if answer.returncode else {b"yes": True, b"no": False}.get(answer.stdout.strip().lower())
