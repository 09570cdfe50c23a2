"""The engine joined to its state folder. Whoever holds the folder's lock opens one: the supervisor, or a command."""

import contextlib
import os
from decimal import Decimal

import msgspec

from killcord.config.describe import changes
from killcord.config.schema import Config
from killcord.engine import records
from killcord.engine.engine import Engine
from killcord.engine.state import Approval
from killcord.engine.verdicts import Breach
from killcord.errors import KillcordError, RequestError
from killcord.protocol import Answer
from killcord.store import disk, sentinel
from killcord.store.clock import Clock, boot_id
from killcord.store.enforced import Enforced
from killcord.store.folder import StateFolder
from killcord.store.journal import CHECKPOINT_RECORDS, Defer, Journal, TamperedError
from killcord.store.recovery import Backfill, recover
from killcord.store.vault import Vault
from killcord.text import preview


class Ledger:
    def __init__(self, folder: StateFolder, enforced: Enforced, defer: Defer = lambda job: job()) -> None:
        self.folder, self.enforced, self.defer = folder, enforced, defer
        self.vault, self.clock = Vault(folder), Clock()
        self._sealed: dict[str, disk.Identity | None] = {}
        try:
            found = recover(folder, enforced.config, boot_id())
            self.engine: Engine = found.engine
            if found.damage and not sentinel.find(folder.path):  # Before the checkpoint that makes it old news.
                reason = f"{found.damage}. The file is kept, and whatever could be read still counts"
                sentinel.write(folder.path, "journal:damaged", reason, folder.command("resume"))
            self.journal = Journal(folder, found.cursor, defer, appendable=found.appendable)
            self.vault.make_folders()
            self.engine.abandon(self.now())
            self.abandoned = [record for record in self.commit() if isinstance(record, records.Done)]
            self.checkpoint()
        except OSError as error:
            raise KillcordError(
                f"cannot use the journal in {folder.path}: {error.strerror}. No agent runs without one. "
                "Free some space or fix the permissions, then try again."
            ) from None
        self._vault_inodes = self._find_vault()

    def now(self) -> float:
        return self.clock.now(self.engine)

    def commit(self) -> list[records.Record]:
        """Writes what the engine emitted, and returns it. Raises OSError or TamperedError."""
        written, self.engine.outbox = self.engine.outbox, []
        if written:
            state = self.engine.state
            self.journal.append(written)
            if self.journal.is_full:
                self.journal.inspect()
                self.journal.audit()
                self.journal.rotate()
                self.checkpoint()
            elif state.n - self.journal.checkpointed >= CHECKPOINT_RECORDS + 8 * len(state.runs):
                self.checkpoint()  # Less often for a larger state, which takes longer to write.
        return written

    def checkpoint(self) -> None:
        config, state = self.engine.config, self.engine.state
        self.journal.checkpoint(state)
        keep_s = max(config.retention, *(limit.per for limit in config.limits))
        self.journal.retire(keep_s, config.journal_max_mb << 20)
        self.vault.drop_content_except({*state.approvals, *(intent.approval for intent in state.intents.values())})

    def save_enforced(self) -> None:
        self.enforced.save(self.folder, durable=False)
        self.seal(self.folder.enforced)
        self._sync_later(self.folder.enforced)

    def seal(self, path: str) -> None:
        """From now on, a change to this file is tampering."""
        self._sealed[path] = disk.identity(path)

    def inspect(self) -> None:
        if not self.folder.is_intact():
            raise TamperedError(f"the state folder {self.folder.path} was deleted or replaced")
        self.journal.inspect()
        for path, identity in self._sealed.items():
            if disk.identity(path) != identity:
                raise TamperedError(f"{path} was changed or deleted")
        if self._find_vault() != self._vault_inodes:
            raise TamperedError(f"{self.vault.keys} or {self.vault.approvals} was deleted or replaced")

    def repair(self) -> None:
        """Writes what is in memory back to a folder that was tampered with, so that the counters survive."""
        if not self.folder.try_lock():
            raise KillcordError(f"another process has taken {self.folder.path}. Stop it, then start this agent again.")
        for path in (self.folder.journal, self.vault.keys, self.vault.approvals):
            sentinel.make_folder(path)
        self._vault_inodes, self._sealed = self._find_vault(), {}
        self.journal.rotate()
        self.commit()
        self.checkpoint()
        self.save_enforced()

    def lock(self, breach: Breach) -> None:
        """For when nothing is running. It keeps a sentinel that someone else wrote."""
        trip = self.engine.trip(breach, self.now())
        if not sentinel.find(self.folder.path):
            self.write_sentinel(trip, [])

    def write_sentinel(self, trip: records.Trip, survivors: list[str]) -> None:
        report = msgspec.to_builtins(trip.report, builtin_types=[Decimal])
        config, command = self.engine.config, self.folder.command("resume")
        details = {"name": config.name, "report": report, "survivors": survivors}
        if config.fleet:
            details["resume"] = f"Find out why it happened. Then run `{command}`, which lifts it for the whole fleet."
        self._sync_later(sentinel.write(self.folder.path, trip.rule, trip.reason, command, **details))

    def is_locked(self) -> bool:
        """Also records a sentinel that was deleted by hand while nothing was running."""
        if self.engine.state.locked and not sentinel.find(self.folder.path):
            self.resume(reset=False)
        return self.engine.state.locked

    def foreign_lock(self) -> Breach | None:
        """A sentinel that the journal does not know of: a person's, or a guardian's."""
        if self.engine.state.locked or not (path := sentinel.find(self.folder.path)):
            return None
        content = sentinel.read(path)
        return Breach(preview(str(content["rule"])), preview(str(content["reason"]), 500))

    def resume(self, *, reset: bool) -> bool:
        """Returns whether it was locked."""
        if breach := self.foreign_lock():
            self.lock(breach)
        was_locked = self.engine.state.locked
        if was_locked or reset:
            while path := sentinel.find(self.folder.path):
                if os.path.isdir(path) and not os.path.islink(path):
                    os.rmdir(path)
                else:
                    os.unlink(path)
            self.engine.emit(records.Resume(reset=reset), self.now())
        return was_locked

    def reload(self, config: Config, backfill: Backfill) -> list[str]:
        """Puts a config in force, keeping the counters. Returns what changed."""
        old = self.engine
        changed = changes(old.config, config)
        if backfill.advance():
            backfill.finish(old.state)
        self.engine = Engine(config, old.state)
        self.engine.outbox, self.engine.sightings, self.engine.twins = old.outbox, old.sightings, old.twins
        self.engine.emit(records.Reload(changes=changed), self.now())
        self.enforced.config = self.enforced.accepted = config
        self.save_enforced()
        return changed

    def answer(self, answer: Answer) -> Approval:
        known = self.engine.state.approvals.get(answer.approval)
        if known and answer.approve and not known.asked.retry and not self.vault.content(known.asked):
            raise RequestError(f"the content of {answer.approval} was altered or lost. Let the agent ask again.")
        consent, now = self.engine.consent, self.now()
        approval = consent.answer(answer.approval, answer.approve, answer.reason[:2000], answer.by[:100], now)
        if (asked := approval.asked).retry and not answer.approve:  # It happened, or must not: the key is spent.
            self.vault.spend(asked.key, approval.reason)
            self.engine.emit(records.Resolved(key=asked.key, kind=asked.kind, happened=True), now)
        return approval

    def _sync_later(self, path: str) -> None:
        def sync() -> None:
            with contextlib.suppress(FileNotFoundError):
                disk.sync_paths(path, self.folder.path)

        self.defer(sync)

    def _find_vault(self) -> tuple[int | None, int | None]:
        return disk.inode(self.vault.keys), disk.inode(self.vault.approvals)
