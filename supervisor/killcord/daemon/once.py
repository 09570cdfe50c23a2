"""Keyed actions happen at most once. The intent is in the journal; the result is in the vault, which outlives it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from killcord import protocol
from killcord.daemon.connection import Connection
from killcord.engine.records import Resolved
from killcord.engine.verdicts import Unknown
from killcord.errors import RequestError
from killcord.store import disk
from killcord.store.vault import KeyedResult
from killcord.text import digest

if TYPE_CHECKING:
    from killcord.daemon.supervisor import Supervisor


class Once:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.ledger = supervisor, supervisor.ledger
        # While the connection that was allowed stays open, its action may be under way, and no check can be trusted.
        self.owners: dict[str, Connection] = {}
        self._requests: dict[str, protocol.Act] = {}
        self._recording: set[str] = set()

    def look_up(self, key: str) -> KeyedResult | Unknown | None:
        if key in self._recording or key in self.owners:
            return Unknown(running=True)
        result, engine = self.ledger.vault.result(key), self.ledger.engine
        if result and (intent := engine.state.intents.get(key)):  # A crash came between the vault and the journal.
            engine.emit(Resolved(key=key, kind=intent.kind, happened=True), self.ledger.now())
        return result

    def own(self, key: str, connection: Connection, request: protocol.Act) -> None:
        """The connection was allowed the action, or is to check on it."""
        self.owners[key], self._requests[key] = connection, request

    def disown(self, connection: Connection) -> bool:
        keys = [key for key, owner in self.owners.items() if owner is connection]
        for key in keys:
            self._release(key)
        return bool(keys)

    def _release(self, key: str) -> protocol.Act | None:
        self.owners.pop(key, None)
        return self._requests.pop(key, None)

    def keep_content(self, approval: str, request: protocol.Act) -> bool:
        vault = self.ledger.vault
        try:
            path = vault.keep_content(self.ledger.engine.state.approvals[approval].asked, request.args, request.key)
        except OSError as error:
            self.supervisor.breaker.on_disk_error(error)
            return False
        if path:
            self.supervisor.worker.submit(lambda: disk.sync_paths(path, vault.approvals))
        return True

    def record(self, connection: Connection, key: str, request: protocol.Done, settle: Callable[[], None]) -> None:
        if request.unknown:
            self._release(key)
            settle()
        else:
            result = None if request.result is msgspec.UNSET else request.result
            self._store(connection, key, KeyedResult(result, request.error), settle)

    def resolve(self, connection: Connection, request: protocol.Resolve) -> None:
        """Takes the finding of the caller's check. The reply says only that it was heard: ask again for the verdict."""
        key, engine = digest(request.key.encode()), self.ledger.engine
        intent = engine.state.intents.get(key)
        # Only the caller that was told `unknown` last may answer, or two checks could each clear the way for a retry.
        if not intent or self.owners.get(key) is not connection:
            raise RequestError("this connection was not asked to check that key. Send `act` with `check` first.")

        def resolved() -> None:
            act = self._release(key)
            if request.happened is None:
                question = engine.consent.ask_about(intent, self.ledger.now())
                if act and not self.keep_content(question, act):
                    return
            else:
                resolution = Resolved(key=key, kind=intent.kind, happened=request.happened)
                self.ledger.engine.emit(resolution, self.ledger.now())
            self.supervisor.reply_when_synced(connection, {"ok": True})
            self.supervisor.desk.wake(only_events=True)

        if request.happened:
            self._store(connection, key, KeyedResult(request.result), resolved)
        else:
            resolved()

    def _store(self, connection: Connection, key: str, result: KeyedResult, then: Callable[[], None]) -> None:
        """The result is on disk before the journal forgets the intent."""
        if key in self._recording:
            raise RequestError("a result for that key is being recorded already.")
        self._recording.add(key)
        stored: list[bool] = []

        def store() -> None:
            self.ledger.vault.keep_result(key, result)
            stored.append(True)

        def finish() -> None:
            self._recording.discard(key)
            self._release(key)
            try:
                if stored:
                    then()
            except RequestError as error:
                connection.reply({"error": str(error)})

        self.supervisor.worker.submit(store)
        self.supervisor.worker.then(finish)
