"""Carries a person's request to the supervisor or, if none is running, does it under the state folder's lock."""

import os
import signal
import socket
import time
from typing import Any

import msgspec

from killcord import fleet, protocol
from killcord.config.schema import Config
from killcord.errors import KillcordError
from killcord.process.peer import is_suspended, peer
from killcord.store.folder import StateFolder, SupervisorInfo

_HANDOVER_WAIT_S = 15.0  # A supervisor may hold the lock without a socket while it starts or ends.
_REPLY_WAIT_S = 120.0


def lock_or_find(folder: StateFolder) -> SupervisorInfo | None:
    """Returns the running supervisor, or None with the folder's lock taken."""
    deadline = time.monotonic() + _HANDOVER_WAIT_S
    while not folder.try_lock():
        if info := folder.supervisor():
            return info
        if time.monotonic() > deadline:
            raise KillcordError(f"a process holds {folder.path} but does not answer. Find it with `lsof`, and stop it.")
        time.sleep(0.02)
    return None


def send(folder: StateFolder, request: protocol.Control, config: Config | None = None) -> dict[str, Any]:
    """Returns the reply. `config` serves for an agent that has never run. Raises KillcordError on a refusal."""
    for _ in range(3):
        if not (info := lock_or_find(folder)):
            try:
                return _perform(folder, request, config)
            finally:
                folder.unlock()
        if reply := _ask(info, request):  # None if it exited just then. Each request is safe to repeat.
            if "error" in reply:
                raise KillcordError(reply["error"])
            return reply | {"running": True}
    raise KillcordError("the supervisor hung up without an answer. Try again.")


def follow_fleet(folder: StateFolder, config: Config) -> None:
    """Brings the lock into step with the fleet's. The caller holds the folder's lock."""
    _perform(folder, None, config)


def _ask(info: SupervisorInfo, request: protocol.Control) -> dict[str, Any] | None:
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(_REPLY_WAIT_S)
        try:
            sock.connect(info.socket)
            pid = peer(sock)[0]
            if (suspended := is_suspended(pid)) and not isinstance(request, protocol.Trip):
                raise KillcordError(f"killcord (pid {pid}) is suspended. Run `fg` in its terminal, then try again.")
            sock.sendall(protocol.encode(request) + b"\n")
            if suspended:  # It reads the trip before it thaws the agent.
                os.kill(pid, signal.SIGCONT)
            line = sock.makefile("rb").readline()
        except (TimeoutError, BlockingIOError):
            raise KillcordError(
                f"killcord (pid {info.pid}) does not answer. To kill its agent and lock it, run: kill -9 {info.pid}"
            ) from None
        except OSError:
            return None
    return msgspec.json.decode(line, type=dict[str, Any]) if line else None


def _perform(folder: StateFolder, request: protocol.Control | None, config: Config | None) -> dict[str, Any]:
    from killcord.engine.verdicts import Breach
    from killcord.process import leftovers
    from killcord.store import disk, enforced, registry
    from killcord.store.ledger import Ledger
    from killcord.store.recovery import Backfill
    from killcord.text import preview

    known = enforced.read(folder)
    in_force = known or enforced.accept(config or Config(name=os.path.basename(folder.path), state_dir=folder.path))
    if not isinstance(request, protocol.Trip | None):
        leftovers.require_person(folder)
    orphaned = leftovers.clear_up(folder)
    ledger = Ledger(folder, in_force)
    if not known:
        in_force.save(folder)
        registry.register(folder)
    if found := ledger.foreign_lock() or orphaned:
        ledger.lock(found)
    disk.remove(folder.running)
    reply: dict[str, Any] = {"ok": True, "running": False}
    try:
        ledger.commit()
        if isinstance(request, protocol.Trip):
            reply["was_locked"] = ledger.is_locked()
            if not reply["was_locked"]:
                ledger.lock(Breach("manual", preview(request.reason, 500)))
        elif isinstance(request, protocol.Resume) and not in_force.config.fleet:
            reply["was_locked"] = ledger.resume(reset=request.reset)
        elif isinstance(request, protocol.Answer):
            reply["status"] = ledger.answer(request).status
        elif isinstance(request, protocol.Reload):
            new = in_force.reread()
            in_force.suspect = False
            reply |= {"changes": ledger.reload(new, Backfill(folder, new, ledger.engine.state)), "needs_restart": []}
        if in_force.config.fleet and isinstance(request, protocol.Trip | protocol.Resume | None):
            fleet.require_extra()
            from killcord.fleet.lock import run_errand

            reply |= run_errand(ledger, request if isinstance(request, protocol.Resume) else None)
    finally:
        ledger.commit()
        ledger.checkpoint()
    return reply


def deliver_alerts(folder: StateFolder) -> None:
    """With no supervisor running, this gets out whatever a command just journalled."""
    import subprocess

    from killcord.alerts.wiring import alerts_sidecar
    from killcord.daemon.launch import sidecar_argv
    from killcord.store import enforced

    if (found := enforced.read(folder)) and (sidecar := alerts_sidecar(found.config)):
        try:
            subprocess.run(sidecar_argv(sidecar, folder), stdin=subprocess.DEVNULL, timeout=sidecar.linger_s)
        except subprocess.TimeoutExpired:  # They stay in the outbox for the next start.
            return
