"""A pretend supervisor for an agent's own unit tests.

    with agent_shim.testing.pretend() as supervisor:
        supervisor.deny("publish")
        run_the_agent()
    assert [action.kind for action in supervisor.actions] == ["search"]

No setting or variable turns it on, it ends with its block, and it refuses to stand in for a real supervisor.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from agent_shim import _link


@dataclass
class Action:
    """An action that was allowed. `result` and `error` are filled in when it ends."""

    kind: str
    args: Any = None
    key: str | None = None
    run: str | None = None
    result: Any = None
    error: bool = False


class Pretend:
    """Allows everything until told otherwise, and lets each key through once. It applies no limit or loop rule.

    Each `kind` is a glob, and the latest instruction that matches wins.
    """

    def __init__(self) -> None:
        self.actions: list[Action] = []
        self.turns = 0
        self.lockouts: list[str | None] = []
        self._verdicts: list[tuple[str, dict[str, Any]]] = []
        self._open: dict[int, Action] = {}
        self._keys: dict[str, dict[str, Any]] = {}
        self._parked: list[dict[str, Any]] = []
        self._stopped: set[str | None] = set()
        self._count = 0
        self._lock = threading.Lock()

    def allow(self, kind: str = "*") -> None:
        self._verdicts.append((kind, {}))

    def deny(self, kind: str = "*", reason: str = "This is not allowed now.") -> None:
        self._verdicts.append((kind, {"verdict": "deny", "reason": reason, "rule": "limit"}))

    def stop(self, kind: str = "*", reason: str = "This run is over.") -> None:
        self._verdicts.append((kind, {"verdict": "stop", "reason": reason, "rule": "run"}))

    def park(self, kind: str = "*") -> None:
        """Makes these wait for approval. `allow` approves them and `deny` rejects them."""
        self._verdicts.append((kind, {"verdict": "pending", "approval": "pretend"}))

    def _answer(self, line: bytes) -> dict[str, Any]:
        request = json.loads(line)
        with self._lock:
            self._count += 1
            reply: dict[str, Any] = getattr(self, f"_on_{request['op']}")(request)
        return reply

    def _on_act(self, request: dict[str, Any]) -> dict[str, Any]:
        action = Action(request["kind"], request.get("args"), request.get("key"), request.get("run"))
        if known := self._keys.get(action.key or ""):
            return {"verdict": "unknown"} if "approval" in known and request["check"] else known
        asked = {"approval": "pretend", "status": "pending", "reason": "", "retry": False}
        entry = {**asked, "kind": action.kind, "args": action.args, "key": action.key}
        self._parked = [other for other in self._parked if other != entry]
        matching = (verdict for glob, verdict in reversed(self._verdicts) if fnmatchcase(action.kind, glob))
        verdict: dict[str, Any] = next(matching, {})
        if verdict.get("verdict") == "pending":
            self._parked.append(entry)
        elif verdict.get("verdict") == "stop":
            self._stopped.add(action.run)
        elif not verdict:
            self.actions.append(action)
            self._open[self._count] = action
            if action.key:
                self._keys[action.key] = {"verdict": "unknown", "running": True}
        return verdict or {"verdict": "allow", "id": self._count}

    def _on_turn(self, request: dict[str, Any]) -> dict[str, Any]:
        self.turns += 1
        return {"verdict": "allow", "id": self._count}

    def _on_done(self, request: dict[str, Any]) -> dict[str, Any]:
        if action := self._open.pop(request["id"], None):
            action.result, action.error = request.get("result"), request.get("error", False)
            if action.key and request.get("unknown"):
                self._keys[action.key] = {"verdict": "unknown", "approval": "pretend"}
            elif action.key:
                self._keys[action.key] = {"verdict": "done", "result": action.result, "error": action.error}
        return {"ok": True}

    def _on_resolve(self, request: dict[str, Any]) -> dict[str, Any]:
        if request["happened"] is None:
            return self._keys[request["key"]]
        del self._keys[request["key"]]
        if request["happened"]:
            self._keys[request["key"]] = {"verdict": "done", "result": request["result"]}
        return {"ok": True}

    def _on_begin(self, request: dict[str, Any]) -> dict[str, Any]:
        return {"run": f"r{self._count}"}

    def _on_end(self, request: dict[str, Any]) -> dict[str, Any]:
        outcome = "stopped" if request["run"] in self._stopped else "failed" if request["error"] else "finished"
        rule = "run" if outcome == "stopped" else None
        return {"ok": True, "report": {"run": request["run"], "outcome": outcome, "rule": rule}}

    def _on_observe(self, request: dict[str, Any]) -> dict[str, Any]:
        self.lockouts.append(request["detail"])
        return {}

    def _on_parked(self, request: dict[str, Any]) -> dict[str, Any]:
        return {"parked": self._parked}


@contextlib.contextmanager
def pretend() -> Iterator[Pretend]:
    if os.environ.get("KILLCORD_SOCKET"):
        raise RuntimeError(
            "a real supervisor is watching this process, and pretending would leave the agent unguarded. "
            "If these are tests, run them with `env -u KILLCORD_SOCKET`."
        )
    supervisor, outer = Pretend(), _link.stand_in
    _link.stand_in = supervisor._answer
    try:
        yield supervisor
    finally:
        _link.stand_in = outer
