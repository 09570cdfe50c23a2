"""One lock for the group: a local trip goes out to it, and its trips and resumes come in."""

import time
from collections.abc import Callable

from killcord.engine.verdicts import Breach
from killcord.errors import RequestError
from killcord.fleet import entries
from killcord.fleet.replica import Replica
from killcord.loop import Loop
from killcord.protocol import Resume
from killcord.store.ledger import Ledger
from killcord.text import preview

_ERRAND_S = 5.0


class SharedLock:
    def __init__(self, replica: Replica, lock: Callable[[Breach], None], unlock: Callable[[bool], object]) -> None:
        self.replica, self.ledger, self.lock, self.unlock = replica, replica.ledger, lock, unlock
        self._posted = ""

    def follow(self) -> None:
        replica, group, memory = self.replica, self.replica.group.state, self.replica.memory
        own = self.ledger.engine.state.trip
        if own and own.id not in group.lifted and own.id not in group.locks:
            if own.id != self._posted:
                self._posted = own.id
                replica.post(
                    entries.Lock(id=own.id, host=memory.host, rule=own.rule, reason=own.reason, window=own.window)
                )
        elif replica.is_ready and group.locks:
            if not own:
                first = next(iter(group.locks.values()))
                reason = preview(f"{first.host.rpartition(' #')[0]} locked the fleet: {first.reason}", 700)
                self.lock(Breach(preview(first.rule), reason, window=first.window, origin=first.id))
        elif replica.is_ready:
            reset = memory.reset_at is not None and memory.reset_at < group.reset_at
            if (own or reset) and self.unlock(reset) is None:
                return  # Not yet: the agent is still dying.
            memory.reset_at = group.reset_at

    def lift(self, reset: bool, then: Callable[[bool], None]) -> None:
        """`then` is told whether anything was locked."""
        replica, own = self.replica, self.ledger.engine.state.trip
        if not replica.is_ready:
            raise RequestError(f"{replica.trouble()}. The lock is the whole fleet's, so it stands until then.")
        ids = [*replica.group.state.locks, *([own.id] if own else [])]
        replica.post(entries.Lift(ids=ids, reset=reset), lambda _: then(bool(ids)))


def run_errand(ledger: Ledger, resume: Resume | None) -> dict[str, object]:
    """With no supervisor running, brings the lock into step. Returns what to add to the command's reply."""
    loop, deadline = Loop(), time.monotonic() + _ERRAND_S
    replica = Replica(loop, ledger, lambda: None)
    shared = SharedLock(replica, ledger.lock, lambda reset: ledger.resume(reset=reset))
    reply: dict[str, object] = {}

    def settle() -> bool:
        def check() -> None:
            if replica.is_settled or replica.problem or time.monotonic() > deadline:
                loop.stop()
            else:
                loop.call_later(0.002, check)

        loop.call_later(0, check)
        loop.run()
        return replica.is_settled

    settle()
    if resume:
        shared.lift(resume.reset, lambda was_locked: reply.update(was_locked=was_locked))
    if settle():
        shared.follow()
        replica.post(entries.Leave())
    if not settle():
        if resume:
            raise RequestError(f"{replica.trouble()}. Try again.")
        reply["fleet_trouble"] = replica.trouble()
    replica.save()
    return reply
