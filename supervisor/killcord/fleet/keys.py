"""Once-only keys across the group. An intent is claimed in the log; a result is kept beside it and on every host."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from killcord.engine.records import Adopted
from killcord.engine.verdicts import Breach, Unknown
from killcord.fleet import entries, store
from killcord.fleet.group import NOT_YET, SILENT_AFTER_S
from killcord.fleet.replica import Replica
from killcord.store.vault import KeyedResult

if TYPE_CHECKING:
    from killcord.daemon.supervisor import Supervisor

Found = KeyedResult | Unknown | Breach | None

_LOST = KeyedResult(None, reason="It happened on another host, but the store no longer has its result.")


class SharedKeys:
    def __init__(self, supervisor: Supervisor, replica: Replica) -> None:
        self.supervisor, self.ledger, self.replica = supervisor, supervisor.ledger, replica
        self.claiming: set[str] = set()
        self._adopted: dict[str, str] = {}  # Key to the intent of another host that the local engine was told of.
        self._told: dict[str, str] = {}  # Intent to the outcome last posted.
        self._mirrored: set[str] = set()

    def look_up(self, key: str, then: Callable[[Found], None]) -> None:
        """None means that the local engine knows all that the group does."""
        replica = self.replica
        was_finished = key in replica.group.state.finished

        def on_reply(data: Any) -> None:
            if data is NOT_YET:
                then(NOT_YET)
            elif data or was_finished:
                then(self._mirror(key, data))
            elif key in replica.group.state.finished:  # It finished just after the store was asked.
                self.look_up(key, then)
            else:
                then(self._unfinished(key))

        if found := self.supervisor.desk.once.look_up(key):
            then(found)
        elif replica.is_ready:
            replica.ask(("GET", store.result_name(replica.fleet, key)), on_reply)
        else:
            then(NOT_YET)

    def known_intent(self, key: str) -> str:
        """The group's intent for a key, if the local engine has judged with it in mind."""
        intent = self.replica.group.state.intents.get(key)
        is_known = intent and (intent.member == self.replica.member or intent.token == self._adopted.get(key))
        return intent.token if intent and is_known else ""

    def follow(self) -> None:
        """Tells the group what became of the intents that are in this host's hands, and copies others' results."""
        group = self.replica.group.state
        for key in group.intents.keys() - self.claiming:
            if not self.known_intent(key) and self._is_inherited(key):
                self._adopted[key] = group.intents[key].token
            if token := self.known_intent(key):
                self._tell(key, token)
        self._adopted = {key: token for key, token in self._adopted.items() if key in group.intents}
        self._told = {it.token: self._told[it.token] for it in group.intents.values() if it.token in self._told}
        unseen, self._mirrored = group.finished.keys() - self._mirrored, set(group.finished)
        for key in unseen:
            self.look_up(key, lambda _: None)

    def _is_inherited(self, key: str) -> bool:
        """From an earlier start here. A state folder that was copied or restored knows nothing of what came after."""
        is_ours = self.replica.group.state.intents[key].host == self.replica.memory.host
        return is_ours and bool(key in self.ledger.engine.state.intents or self.ledger.vault.result(key))

    def _tell(self, key: str, token: str) -> None:
        is_open = key in self.ledger.engine.state.intents
        if is_open and self._told.get(token) == "unknown":
            return  # These can pile up, and each look is a read of the disk.
        found = self.supervisor.desk.once.look_up(key)
        status: entries.Status = "done" if found else "unknown" if is_open else "not done"
        if not isinstance(found, Unknown) and self._told.get(token) != status:
            self._told[token] = status
            if found:
                self.replica.ask(store.keep_result(self.ledger.engine.config, key, found))
            self.replica.post(entries.Outcome(key=key, intent=token, status=status))

    def _unfinished(self, key: str) -> Found:
        group = self.replica.group.state
        if key in self.claiming:
            return Unknown(running=True)
        if (intent := group.intents.get(key)) and not self.known_intent(key):
            owner = group.members.get(intent.member)
            # A host that is cut off lets its agent run on until its `outage` is over.
            if intent.running and owner and not owner.left and group.at - owner.seen_at < owner.outage + SILENT_AFTER_S:
                return Unknown(running=True)
            act, self._adopted[key] = intent.act, intent.token
            adopted = Adopted(key=key, kind=act.kind, args=act.args, preview=act.preview)
            self.ledger.engine.emit(adopted, self.ledger.now())
        return self.supervisor.desk.once.look_up(key)

    def _mirror(self, key: str, data: bytes | None) -> KeyedResult:
        result = msgspec.json.decode(data, type=KeyedResult) if data else _LOST

        def settle() -> None:
            self.supervisor.desk.once.look_up(key)  # Closes any intent that was adopted.
            self.supervisor.commit()

        self.supervisor.worker.submit(lambda: self.ledger.vault.keep_result(key, result))
        self.supervisor.worker.then(settle)
        return result
