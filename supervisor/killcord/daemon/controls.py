"""A person's requests to a running supervisor."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from killcord import protocol
from killcord.config.schema import Config
from killcord.daemon.connection import Connection
from killcord.engine.verdicts import Breach
from killcord.errors import KillcordError, RequestError
from killcord.proxy.wiring import is_wanted
from killcord.store.recovery import Backfill
from killcord.text import preview

if TYPE_CHECKING:
    from killcord.daemon.supervisor import Supervisor


class Controls:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.ledger = supervisor, supervisor.ledger
        self._is_reloading = False

    def trip(self, connection: Connection, request: protocol.Trip) -> None:
        was_locked = self.ledger.engine.state.locked
        self.supervisor.breaker.halt(Breach("manual", preview(request.reason, 500)))
        reply: dict[str, object] = {"ok": True, "was_locked": was_locked}
        if self.supervisor.fleet and (trouble := self.supervisor.fleet.lock.trouble()):
            reply["fleet_trouble"] = trouble
        self.supervisor.when_all_gone(lambda: connection.reply(reply))

    def resume(self, connection: Connection, request: protocol.Resume) -> None:
        self._require_person(connection, "resume")
        if self.ledger.engine.state.locked and self.supervisor.has_children():
            return self.supervisor.when_all_gone(lambda: self.supervisor.desk.dispatch(connection, request))

        def reply(was_locked: bool) -> None:
            self.supervisor.reply_when_synced(connection, {"ok": True, "was_locked": was_locked})

        if self.supervisor.fleet:
            return self.supervisor.fleet.lock.lift(request.reset, reply, lambda why: connection.reply({"error": why}))
        try:
            return reply(self.supervisor.breaker.unlock(reset=request.reset))
        except OSError as error:
            raise RequestError(f"cannot remove {error.filename}: {error.strerror}.") from None

    def answer(self, connection: Connection, request: protocol.Answer) -> None:
        self._require_person(connection, "approve" if request.approve else "reject")
        approval = self.ledger.answer(request)
        self.supervisor.reply_when_synced(connection, {"ok": True, "status": approval.status})

    def notify(self, connection: Connection, request: protocol.Notify) -> None:
        self._require_person(connection, "notify")
        self.supervisor.warn(request.topic, preview(request.text, 1000))
        connection.reply({"ok": True})

    def reload(self, connection: Connection, request: protocol.Reload) -> None:
        self._require_person(connection, "reload")
        if self._is_reloading:
            raise RequestError("another reload is under way. Try again in a moment.")
        old = self.ledger.engine.config
        try:
            new = self.ledger.enforced.reread()
        except KillcordError as error:
            raise RequestError(f"{error}\nThe old config stays in force.") from None
        if fixed := [name for name in ("name", "state_dir") if getattr(old, name) != getattr(new, name)]:
            raise RequestError(f"`{fixed[0]}` cannot change while the agent runs. Stop it, then reload.")
        if [lane.name for lane in old.lanes] != [lane.name for lane in new.lanes] or old.fleet != new.fleet:
            raise RequestError("lanes and the fleet cannot change while the agent runs. Stop it, then reload.")
        backfill = Backfill(self.ledger.folder, new, self.ledger.engine.state)

        def read_history() -> None:  # It may be long, and the breaker must keep working meanwhile.
            try:
                backfill.advance()
            finally:
                self.supervisor.loop.call_from_thread(apply)

        def apply() -> None:
            self._is_reloading = False
            changes = self.ledger.reload(new, backfill)
            self.supervisor.follow_config(old)
            reply = {"ok": True, "changes": changes, "needs_restart": self._not_yet_in_force(old, new)}
            self.supervisor.reply_when_synced(connection, reply)

        self._is_reloading = True
        threading.Thread(target=read_history, daemon=True).start()

    def _not_yet_in_force(self, old: Config, new: Config) -> list[str]:
        """What is fixed when killcord starts the agent."""
        names = [n for n in ("command", "isolation", "user", "proxy", "hooks") if getattr(old, n) != getattr(new, n)]
        names += ["the lanes' commands"] * ([it.command for it in old.lane] != [it.command for it in new.lane])
        names += ["metering by the proxy"] * (is_wanted(new) and not is_wanted(old) and new.proxy is None)
        names += ["prices"] * (old.price != new.price and is_wanted(old))
        unwatched = any(lane.streams and not lane.streams.relays for lane in self.supervisor.lanes)
        return names + ["watching the agent's output"] * (unwatched and any(not it.file for it in new.lockout))

    def _require_person(self, connection: Connection, what: str) -> None:
        """Asked again now: the process that connected may have handed its socket on and exited."""
        if not (connection.is_outsider and self.supervisor.whereabouts(connection.pid)[1]):
            self.supervisor.warn(f"tamper:{what}", f"the agent tried to run `{what}` itself, and was refused")
            raise RequestError(f"`{what}` is refused from inside the agent's tree. A person must run it.")
