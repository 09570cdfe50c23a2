"""Joins a supervisor to its group. What the local engine would allow is claimed in the log, then judged for good."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from killcord.engine import records
from killcord.engine.verdicts import Breach
from killcord.fleet import entries
from killcord.fleet.group import NOT_YET, is_granted
from killcord.fleet.keys import Found, SharedKeys
from killcord.fleet.lock import SharedLock
from killcord.fleet.replica import Replica
from killcord.units import span

if TYPE_CHECKING:
    from killcord.daemon.desk import Ticket
    from killcord.daemon.lane import Lane
    from killcord.daemon.supervisor import Supervisor

_LEAVING_S = 3.0
_QUIET_OUTAGE_S = 2.0  # A shorter one is not worth an alert.


class Liaison:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.ledger, self.desk = supervisor, supervisor.ledger, supervisor.desk
        self.replica = Replica(supervisor.loop, self.ledger, self._on_news)
        self.lock = SharedLock(self.replica, supervisor.breaker.halt, self._unlock)
        self.keys = SharedKeys(supervisor, self.replica)
        self._reserving: dict[int, str] = {}  # Step to its claim.
        self._starts: dict[str, str | None] = {}  # Lane to the run after which it may start; None while asking.
        self._has_joined = self._is_leaving = self._was_open = False

    def judge(self, ticket: Ticket) -> None:
        def on_key(found: Found) -> None:
            ticket.is_away = False
            if isinstance(found, Breach):
                self.desk.conclude(ticket, shared=(found,))
            elif self.desk.conclude(ticket, found, rehearsal=True):
                self._claim(ticket)

        if isinstance(ticket.record, records.Act) and ticket.record.key:
            ticket.is_away = True
            self.keys.look_up(ticket.record.key, on_key)
        else:
            on_key(None)

    def _claim(self, ticket: Ticket) -> None:
        replica, record = self.replica, ticket.record
        claim, key = entries.Claim(), ""
        if isinstance(record, records.Begin):
            claim.step = records.Begin(name=record.name)
        elif isinstance(record, records.Turn):
            claim.step = records.Turn(kind=record.kind, reserve_tokens=record.reserve_tokens)
            claim.step.reserve_usd = record.reserve_usd
        elif key := record.key:
            claim.step = records.Act(kind=record.kind, key=key, args=record.args, preview=record.preview)
            claim.retry = self.keys.known_intent(key)
            self.keys.claiming.add(key)
        else:
            claim.step = records.Act(kind=record.kind)
        if isinstance(record, records.Step):
            claim.outside_runs = self.ledger.engine.state.runs[record.run].process
            if record.paced and (too_soon := self._pace(claim)):
                self.keys.claiming.discard(key)
                self.desk.conclude(ticket, shared=too_soon)
                return

        def on_answer(found: Sequence[Breach]) -> None:
            ticket.is_away = False
            self.keys.claiming.discard(key)
            if NOT_YET in found and self._is_open() and (key or claim.paced):
                return self.judge(ticket)  # Another claim came first.
            self.desk.conclude(ticket, shared=found)
            if not record.n and is_granted(found):
                replica.post(entries.Void(claim=claim))
            elif record.n in self.ledger.engine.state.reserved:
                self._reserving[record.n] = claim.token
            return None

        ticket.is_away = True
        replica.post(claim, on_answer)

    def _pace(self, claim: entries.Claim) -> list[Breach]:
        """A cadence depends on the host's quiet hours, so it is judged here, and the log only settles who is next."""
        assert isinstance(claim.step, records.Step)
        group, now = self.replica.group, self.ledger.now()
        claim.paced = group.state.paced + 1
        windows, behind = group.state.counters.windows, round(now - self.replica.now(), 2)
        return self.ledger.engine.limits.judge_pace(claim.step, windows, behind, now)

    def may_start(self, lane: Lane) -> bool:
        """Asks the group, and calls `advance` when it has answered."""

        def on_answer(found: Sequence[Breach]) -> None:
            del self._starts[lane.name]
            if is_granted(found):
                self._starts[lane.name] = lane.run
                self.supervisor.advance()
            elif NOT_YET not in found:
                worst = next((it for it in found if it.effect == "trip"), None)
                if worst:
                    return self.supervisor.breaker.halt(worst)
                self.supervisor.warn(f"{found[0].rule}:start", f"{lane.label} waits to start: {found[0].reason}")
            return None

        if not self._is_open() or self._starts.get(lane.name, "") is None:
            return False
        if self._starts.get(lane.name) == lane.run:
            return True
        self._starts[lane.name] = None
        self.replica.post(entries.Claim(step=records.Begin(name=lane.name, process=True)), on_answer)
        return False

    def on_records(self, written: list[records.Record]) -> None:
        for record in written:
            if type(record) is records.Done:
                claim = self._reserving.pop(record.id, "")
                if record.tokens or record.usd or claim:
                    self.replica.post(entries.Spend.of(record, claim), self._on_spent(record))
            if type(record) is records.Trip:
                self.lock.follow()
            elif type(record) in (records.Done, records.Resolved) and self.replica.group.state.intents:
                self.keys.follow()

    def _on_spent(self, done: records.Done) -> Callable[[Sequence[Breach]], None]:
        def enforce(found: Sequence[Breach]) -> None:
            engine = self.ledger.engine
            if found and (breach := engine.enforce(found, self.ledger.now())):
                breach.run = done.run if done.run in engine.state.runs else ""
                self.supervisor.breaker.halt(breach)
            self.supervisor.commit()

        return enforce

    def tick(self) -> None:
        if not self._is_leaving:
            self.replica.tick()
            self._on_news()

    def leave(self, then: Callable[[], None]) -> None:
        """Gives the last trip and the last bill a moment to reach the store."""
        if self._is_leaving:
            return
        replica, deadline = self.replica, time.monotonic() + _LEAVING_S * self._has_joined
        self._is_leaving = True
        self.keys.follow()
        replica.post(entries.Leave())

        def check() -> None:
            if not replica.is_settled and time.monotonic() < deadline:
                self.supervisor.loop.call_later(0.002, check)
                return
            if not replica.is_settled and self.supervisor.breaker.trip:
                self.supervisor.console.say(f"the fleet will hear of this trip at the next start: {replica.trouble()}")
            replica.save()
            then()

        check()

    def _is_open(self) -> bool:
        group = self.replica.group.state
        return self.replica.is_ready and not (group.awaited or group.locks)

    def _unlock(self, reset: bool) -> bool | None:
        supervisor = self.supervisor
        if self.ledger.engine.state.locked and supervisor.has_children():
            return None
        was_locked = supervisor.breaker.unlock(reset=reset)
        supervisor.commit()
        return was_locked

    def _on_news(self) -> None:
        if self._is_leaving:
            return None
        self.lock.follow()
        if not self.replica.is_ready:
            return self._bear_outage()
        self._has_joined = True
        self.keys.follow()
        if self._is_open():
            self.desk.wake(only_events=True)
            if not self._was_open:
                self.supervisor.loop.call_later(0, self.supervisor.advance)
        self._was_open = self._is_open()
        return None

    def _bear_outage(self) -> None:
        """An agent that is cut off cannot hear of a lockout elsewhere, so even an idle one is stopped."""
        supervisor, replica, engine = self.supervisor, self.replica, self.ledger.engine
        assert engine.config.fleet
        lasted, allowed = time.monotonic() - replica.heard_at, engine.config.fleet.outage
        is_hopeless = bool(replica.problem and replica.problem.needs_person) and not self._has_joined
        if lasted < allowed and not is_hopeless:
            if lasted >= _QUIET_OUTAGE_S:
                text = f"{replica.trouble()}. Actions wait, and after {span(allowed)} the agent is stopped."
                supervisor.warn("fleet:outage", text)
        elif not supervisor.has_children() and not supervisor.service:
            supervisor.give_up(f"{replica.trouble()}. No agent starts without it.")
        elif not supervisor.has_children():
            supervisor.warn("fleet:waiting", f"{replica.trouble()}. The agent starts when it is back.")
        for lane in supervisor.lanes:
            if lasted >= allowed and lane.child and lane.name not in supervisor.doomed:
                stop = Breach("fleet:outage", f"for {span(lasted)}, {replica.trouble()}", "stop", run=lane.run)
                supervisor.breaker.halt(engine.enforce([stop], self.ledger.now()) or stop)
