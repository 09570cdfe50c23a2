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
_STANDS = "The lock is the whole fleet's, so it stands"
_UNCONFIRMED = "The resume was not confirmed"


class SharedLock:
    def __init__(self, replica: Replica, lock: Callable[[Breach], None], unlock: Callable[[bool], object]) -> None:
        self.replica, self.ledger, self.lock, self.unlock = replica, replica.ledger, lock, unlock
        self._posted = ""

    def is_shared(self) -> bool:
        """Whether the group has heard of this host's trip, if there is one."""
        own, group = self.ledger.engine.state.trip, self.replica.group.state
        return not own or own.id in group.locks or own.id in group.lifted

    def trouble(self) -> str:
        """Why this host's trip has stopped no other, if that is so."""
        replica = self.replica
        is_stuck = not self.is_shared() and (replica.problem or replica.has_left)
        return replica.trouble("Run `killcord trip` on another host to stop the rest") if is_stuck else ""

    def follow(self) -> None:
        replica, group, memory = self.replica, self.replica.group.state, self.replica.memory
        own = self.ledger.engine.state.trip
        if own and not self.is_shared():
            if own.id != self._posted:
                self._posted = own.id
                replica.post(
                    entries.Lock(id=own.id, host=memory.host, rule=own.rule, reason=own.reason, window=own.window)
                )
        elif replica.is_ready and group.locks:
            if not own:
                first = next(iter(group.locks.values()))
                reason = preview(f"{entries.host_label(first.host)} locked the fleet: {first.reason}", 700)
                self.lock(Breach(preview(first.rule), reason, window=first.window, origin=first.id))
        elif replica.is_ready:
            reset = memory.reset_at is not None and memory.reset_at < group.reset_at
            if (own or reset) and self.unlock(reset) is None:
                return  # Not yet: the agent is still dying.
            memory.reset_at = group.reset_at

    def lift(self, reset: bool, then: Callable[[bool], None], refuse: Callable[[str], None]) -> None:
        """`then` is told whether anything was locked. A lift is never sent again: each reset is a fresh budget."""
        replica, own = self.replica, self.ledger.engine.state.trip
        if not replica.is_ready:
            raise RequestError(f"{replica.trouble(_STANDS)}, then resume again.")
        ids = [*replica.group.state.locks, *([own.id] if own else [])]
        replica.post(
            entries.Lift(ids=ids, reset=reset),
            lambda found: refuse(f"{replica.trouble(_UNCONFIRMED)}, then resume again.") if found else then(bool(ids)),
        )


def run_errand(ledger: Ledger, resume: Resume | None) -> dict[str, object]:
    """With no supervisor running, brings the lock into step. Returns what to add to the command's reply."""
    loop, deadline = Loop(), time.monotonic() + _ERRAND_S
    replica = Replica(loop, ledger, lambda: None)
    shared = SharedLock(replica, ledger.lock, lambda reset: ledger.resume(reset=reset))
    reply: dict[str, object] = {}

    def settle() -> bool:
        loop.call_later(0, lambda: replica.when_settled(loop.stop, deadline))
        loop.run()
        return replica.is_settled

    settle()
    if resume:
        shared.lift(resume.reset, lambda was_locked: reply.update(was_locked=was_locked), lambda _: None)
    if settle():
        shared.follow()
    replica.leave()
    settle()
    if resume and not reply:
        raise RequestError(f"{replica.trouble(_UNCONFIRMED)}, then resume again.")
    return reply if resume else {"fleet_trouble": shared.trouble()}
