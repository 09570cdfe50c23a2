"""Keeps a copy of the group in step with the store: appends entries, folds what is new, and reconnects."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from killcord.config.schema import MISHAPS, Config
from killcord.engine.verdicts import Breach
from killcord.fleet import entries, memory, mending, store
from killcord.fleet.entries import Bounds, Entry
from killcord.fleet.group import NOT_YET, Group
from killcord.fleet.wire import Command, Wire
from killcord.loop import Loop
from killcord.store import disk
from killcord.store.clock import uptime
from killcord.store.ledger import Ledger

SNAPSHOT_EVERY = 5000
_READ_AT_ONCE = 1000
_RETRY_S = 0.2
_SILENT = store.StoreError("it does not answer")
_BELL_EVERY_S = 0.01  # Others' entries are heard within this, without a wake-up for each of them.
_WORTH_RESENDING = (entries.Spend, entries.Void, entries.Outcome, entries.Lock, entries.Leave)

Then = Callable[[Sequence[Breach]], None]
Asked = list[tuple[Command, Callable[[Any], None] | None]]


def shared_bounds(config: Config) -> Bounds:
    """A lane's own limits, crashes and stopped runs concern one host."""
    limits = (limit for limit in config.limits if not limit.lane and limit.count not in MISHAPS)
    return Bounds(tuple(limits), config.run.unit)


class Replica:
    def __init__(self, loop: Loop, ledger: Ledger, on_news: Callable[[], None]) -> None:
        """`on_news` is called when anything but a claim was heard, and when the store comes or goes."""
        assert ledger.engine.config.fleet
        self.loop, self.ledger, self.on_news, self.fleet = loop, ledger, on_news, ledger.engine.config.fleet
        self.memory = memory.recall(ledger.folder, ledger.engine.config)
        self.group = Group(self.memory.state)
        self.member = os.urandom(6).hex()
        self.is_ready = self.has_joined = False
        self.problem: store.StoreError | None = None
        self.heard_at = self._asked_at = self._opened_at = time.monotonic()
        self._log = store.log_name(self.fleet)
        self._n = 0
        self._ahead_s: float | None = None  # The group's clock less our time since boot.
        self._wires: list[Wire] = []
        unsent = self.memory.unsent + [entries.Spend.of(done) for done in ledger.abandoned]
        self._outbox: list[tuple[Entry, Then | None]] = [(spend, None) for spend in unsent]
        self._sent: dict[int, tuple[Entry, Then | None]] = {}
        self._commands: Asked = []
        self._asked: Asked = []
        self._is_unsaved = bool(unsent)
        self._is_behind = self._is_folding = self.has_left = False
        self._answered_roll = ""
        self._connect()

    @property
    def is_settled(self) -> bool:
        return self.is_ready and not (self._outbox or self._sent or self._commands or self._asked)

    def trouble(self, outcome: str = "") -> str:
        """What is wrong, what comes of it and what to do, without the last full stop."""
        problem = self.problem or _SILENT
        cause = f"the fleet's store at {store.address(self.fleet)} cannot be used: {problem}"
        return ". ".join(filter(None, (cause, outcome, problem.fix)))

    def now(self) -> float:
        return uptime() + (self._ahead_s or 0.0)

    def post(self, entry: Entry, then: Then | None = None) -> None:
        """`then` gets what the fold found. What happened waits for the store; a request that is lost gets NOT_YET."""
        if self.is_ready or isinstance(entry, _WORTH_RESENDING):
            self._outbox.append((entry, then))
            self._is_unsaved |= not self.is_ready
            self._exchange()
        elif then:
            then((NOT_YET,))

    def ask(self, command: Command, then: Callable[[Any], None] | None = None) -> None:
        """Runs a command ahead of the entries posted after it. `then` gets NOT_YET if the store is lost first."""
        self._commands.append((command, then))
        self._exchange()

    def leave(self) -> None:
        self.has_left = True
        self.post(entries.Leave())

    def when_settled(self, then: Callable[[], object], deadline: float) -> None:
        """Calls back once the store has taken everything, or cannot be expected to."""
        if self.is_settled or (self.problem and not self.has_joined) or time.monotonic() > deadline:
            self.save()
            then()
        else:
            self.loop.call_later(0.002, lambda: self.when_settled(then, deadline))

    def tick(self) -> None:
        if self._wires and self._wires[0].is_busy and time.monotonic() - self._asked_at > store.TIMEOUT_S:
            self.reconnect(_SILENT)
        elif self.is_settled:
            self._beat()
        self.save()

    def save(self) -> None:
        if self._is_unsaved:
            self._is_unsaved = False
            self.memory.state, self.memory.ahead_s = self.group.state, self.now() - time.time()
            waiting = (entry for entry, _ in (*self._sent.values(), *self._outbox))
            self.memory.unsent = [entry for entry in waiting if isinstance(entry, entries.Spend)]
            data, path = entries.encode(self.memory), self.ledger.folder.file(memory.FILE)
            self.ledger.defer(lambda: disk.replace(path, data))

    def reconnect(self, why: str | store.StoreError) -> None:
        if not self._wires:
            return
        if self.is_ready:  # We may have been suspended, which is no outage.
            self.heard_at = max(self.heard_at, time.monotonic() - store.TIMEOUT_S)
        for wire in self._wires:
            wire.close()
        self._wires, self.is_ready = [], False
        self.problem = store.StoreError(why) if isinstance(why, str) else why
        waiting, asked = [*self._sent.values(), *self._outbox], self._asked + self._commands
        self._sent, self._asked, self._commands = {}, [], []
        self._outbox = [(entry, then) for entry, then in waiting if isinstance(entry, _WORTH_RESENDING)]
        self._commands = [(command, None) for command, _ in asked if command[0] == "SET"]
        for entry, then in waiting:
            if then and not isinstance(entry, _WORTH_RESENDING):
                then((NOT_YET,))
        for _, answer in asked:
            if answer:
                answer(NOT_YET)
        self.loop.call_later(0 if time.monotonic() - self._opened_at > _RETRY_S else _RETRY_S, self._connect)
        self.on_news()

    def _connect(self) -> None:
        config, state = self.ledger.engine.config, self.group.state

        def connect() -> None:
            try:
                self.loop.call_from_thread(partial(self._join, store.open_store(config, state, self.ledger.vault)))
            except store.StoreError as error:
                self.loop.call_from_thread(partial(self._on_failure, error))

        threading.Thread(target=connect, daemon=True).start()

    def _on_failure(self, problem: store.StoreError) -> None:
        self.problem = problem
        self.loop.call_later(_RETRY_S * (10 if problem.needs_person else 1), self._connect)
        self.on_news()

    def _join(self, opened: store.Opened) -> None:
        remembered, found = self.group.state, opened.group.state
        if self._ahead_s is None:  # Only the store can say how long the group has been idle.
            latest = max(found, remembered, key=lambda state: state.at)
            stored_at = int(latest.last.partition("-")[0] or 0) / 1000
            self._ahead_s = latest.at + max(0.0, opened.time - stored_at) - uptime()
        self._ahead_s = max(self._ahead_s, found.at - uptime())
        bounds = shared_bounds(self.ledger.engine.config)
        join = entries.Join(host=self.memory.host, bounds=bounds, outage=self.fleet.outage)
        mending.testify(join, self.member, remembered, found)
        self._wires = [Wire(self.loop, sock, self.reconnect) for sock in opened.sockets]
        self._opened_at = time.monotonic()
        self._send([(join, None)], opened.group)

    def _beat(self) -> None:
        self._answered_roll = self.group.state.roll
        if not self.has_left:
            self.post(entries.Beat(roll=self._answered_roll))

    def _exchange(self) -> None:
        is_wanted = self._outbox or self._commands or self._is_behind
        if is_wanted and self.is_ready and not self._is_folding and not self._wires[0].is_busy:
            batch, self._outbox, self._asked, self._commands = self._outbox, [], self._commands, []
            self._send(batch, self.group)

    def _send(self, batch: list[tuple[Entry, Then | None]], group: Group) -> None:
        """Appends, then reads from the last entry folded: finding that one again shows that it is the same log."""
        commands, now = [command for command, _ in self._asked], self.now()
        for item in batch:
            entry = item[0]
            self._n += 1
            entry.member, entry.n, entry.at = self.member, self._n, now
            self._sent[entry.n] = item
            mode = () if type(entry) is entries.Join and entry.founding else ("NOMKSTREAM",)
            commands.append(("XADD", self._log, *mode, "*", "e", entries.encode(entry)))
        commands.append(("XRANGE", self._log, group.state.last or "-", "+", "COUNT", _READ_AT_ONCE))
        self._is_behind, self._asked_at = False, time.monotonic()
        self._wires[0].send(commands, lambda replies: self._on_replies(replies, group))

    def _on_replies(self, replies: list[Any], group: Group) -> None:
        log, last = replies[-1], group.state.last
        if not log or (last and log[0][0].decode() != last):
            return self.reconnect("its log was emptied or trimmed")
        try:
            new = store.decode_log(log[bool(last) :])
        except store.StoreError as error:
            return self.reconnect(error)
        asked, self._asked, self._is_folding = self._asked, [], True
        self._is_behind |= len(log) == _READ_AT_ONCE
        answers, is_news = self._fold(new, group)
        if self.is_ready:
            self.heard_at = time.monotonic()
            if is_news:
                self.on_news()  # First: a lock in this batch kills before anything in it is allowed.
        for (_, answer), reply in zip(asked, replies, strict=False):
            if answer:
                answer(reply)
        for then, found in answers:
            then(found)
        self._is_folding = False
        if not self.is_ready:  # Our join is further on.
            return self._send([], group)
        if self.member not in group.state.members:
            return self.reconnect("the group forgot this host while it was silent")
        return self._exchange()

    def _fold(self, new: list[tuple[str, Entry]], group: Group) -> tuple[list[tuple[Then, Sequence[Breach]]], bool]:
        answers, is_news, state = [], False, group.state
        for entry_id, entry in new:
            is_news |= type(entry) is not entries.Claim or bool(entry.paced or state.awaited)
            self._is_unsaved |= type(entry) is not entries.Beat
            found = group.apply(entry_id, entry)
            if entry.member != self.member or self.member not in state.members or entry.n not in self._sent:
                continue
            if then := self._sent.pop(entry.n)[1]:
                answers.append((then, found))
            elif type(entry) is entries.Join:
                self.group, self.problem = group, None
                self.is_ready = self.has_joined = True
                self._listen(self._wires[1])
            if state.folded % SNAPSHOT_EVERY == 0:
                self._trim()
        if state.at > self.now():
            self._ahead_s = state.at - uptime()
        if state.awaited and state.roll != self._answered_roll and self.is_ready:
            self._beat()
            self.loop.call_later(min(state.awaited.values()) - self.now(), self._beat)
        return answers, is_news

    def _trim(self) -> None:
        """Back to the snapshot before this one, so that a member a little behind can still catch up."""
        state = self.group.state
        self.post(entries.Snapshot(last=state.last, state=msgspec.Raw(entries.encode(state))))
        if state.snapshot:
            self.ask(("XTRIM", self._log, "MINID", state.snapshot))

    def _listen(self, bell: Wire) -> None:
        def on_ring(replies: list[Any]) -> None:
            self._is_behind = True
            self._exchange()
            self.loop.call_later(_BELL_EVERY_S, lambda: self._listen(bell))

        if bell in self._wires:
            bell.send([("XREAD", "COUNT", 1, "BLOCK", 60_000, "STREAMS", self._log, self.group.state.last)], on_ring)
