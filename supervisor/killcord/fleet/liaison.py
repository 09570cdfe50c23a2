"""Joins a supervisor to its group. What the local engine would allow is claimed in the log, then judged for good."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from killcord.engine import records
from killcord.engine.verdicts import SEVERITY, Breach
from killcord.fleet import entries
from killcord.fleet.entries import Admission
from killcord.fleet.group import NOT_YET, is_granted
from killcord.fleet.keys import Found, SharedKeys
from killcord.fleet.lock import SharedLock
from killcord.fleet.replica import Replica
from killcord.text import preview
from killcord.units import span

if TYPE_CHECKING:
    from killcord.daemon.desk import Ticket
    from killcord.daemon.lane import Lane
    from killcord.daemon.supervisor import Supervisor

_LEAVING_S = 4.0
_WORTH_TELLING_S = 5.0  # A shorter wait is not worth an alert.


class Liaison:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.ledger, self.desk = supervisor, supervisor.ledger, supervisor.desk
        self.replica = Replica(supervisor.loop, self.ledger, self._on_news)
        self.lock = SharedLock(self.replica, supervisor.breaker.halt, self._unlock)
        self.keys = SharedKeys(supervisor, self.replica)
        self._reserving: dict[int, str] = {}  # Step to its claim.
        self._starts: dict[str, str | None] = {}  # Lane to the run after which it may start; None while asking.
        self._is_leaving = self._was_open = self._told_of_outage = False

    def judge(self, ticket: Ticket) -> None:
        finishes = self.replica.group.state.finishes

        def on_key(found: Found) -> None:
            ticket.is_away = False
            if isinstance(found, Breach):
                self.desk.conclude(ticket, shared=(found,))
            elif self.desk.conclude(ticket, found, rehearsal=True):
                self._claim(ticket, key, finishes)

        if key := getattr(ticket.record, "key", ""):
            ticket.is_away = True
            self.keys.look_up(key, on_key)
        else:
            on_key(None)

    def _claim(self, ticket: Ticket, key: str, finishes: int) -> None:
        record, claim = ticket.record, entries.Claim(step=_shared_part(ticket.record))
        if isinstance(record, records.Step):
            claim.outside_runs = self.ledger.engine.state.runs[record.run].process
            if record.paced and (too_soon := self._pace(claim)):
                self.desk.conclude(ticket, shared=too_soon)
                return
        if key:
            claim.retry, claim.finishes = self.keys.known_intent(key), finishes
            self.keys.claiming.add(key)

        def on_answer(found: Sequence[Breach]) -> None:
            ticket.is_away = False
            self.keys.claiming.discard(key)
            if (key or claim.paced) and NOT_YET in found and self._is_open():
                self.judge(ticket)  # Another claim came first.
                return
            self.desk.conclude(ticket, shared=self._on_our_clock(found) if found else ())
            step = record.n or self.desk.metering.get(ticket.connection, 0)
            is_reserving = step in self.ledger.engine.state.reserved and step not in self._reserving
            if is_reserving:
                self._reserving[step] = claim.token
            if not record.n and is_granted(found):
                self.replica.post(entries.Void(claim=claim, still_reserved=is_reserving))

        ticket.is_away = True
        self.replica.post(claim, on_answer)

    def _on_our_clock(self, found: Sequence[Breach]) -> list[Breach]:
        behind = self.ledger.now() - self.replica.now()
        return [it if it.until is None else replace(it, until=it.until + behind) for it in found]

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
            elif (worst := max(found, key=lambda it: SEVERITY[it.effect])).effect == "trip":
                self.supervisor.breaker.halt(worst)
            elif worst is not NOT_YET:
                self.supervisor.warn(f"{worst.rule}:start", f"{lane.label} waits to start: {worst.reason}")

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
                self._explain_lone_lock()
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

        def finish() -> None:
            self._explain_lone_lock()
            then()

        if not self._is_leaving:
            self.lock.follow()
            self._is_leaving = True
            self.keys.follow()
            self.replica.leave()
            self.replica.when_settled(finish, self.replica.heard_at + _LEAVING_S)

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
            return
        self.lock.follow()
        if not self.replica.is_ready:
            self._was_open = False
            self._explain_lone_lock()
            self._bear_outage()
            return
        if self._told_of_outage:
            self._notice("fleet:back", "the fleet's store is back.")
        self._told_of_outage = False
        self.keys.follow()
        self._explain_roll_call()
        if self._is_open():
            self.desk.wake(only_events=True)
            if not self._was_open:
                self.supervisor.loop.call_later(0, self.supervisor.advance)
        self._was_open = self._is_open()

    def _explain_lone_lock(self) -> None:
        if trouble := self.lock.trouble():
            self.supervisor.warn("fleet:lone lock", f"only this host is locked for now, because {trouble}.")

    def _explain_roll_call(self) -> None:
        group = self.replica.group.state
        absent = [group.members[name] for name in group.awaited.keys() & group.members.keys()]
        if absent and group.at - group.roll_at > _WORTH_TELLING_S:
            hosts = ", ".join(sorted({entries.host_label(member.host) for member in absent}))
            left = span(math.ceil(max(group.awaited.values()) - group.at))
            text = f"the fleet is waiting to hear what was used by {preview(hosts)}. It goes on by itself in {left}."
            self.supervisor.warn("fleet:roll call", text)

    def _bear_outage(self) -> None:
        """An agent that is cut off cannot hear of a lockout elsewhere, so even an idle one is stopped."""
        supervisor, replica = self.supervisor, self.replica
        lasted, allowed = time.monotonic() - replica.heard_at, replica.fleet.outage
        is_hopeless = bool(replica.problem and replica.problem.needs_person) and not replica.has_joined
        if (lasted >= allowed or is_hopeless) and not (supervisor.has_children() or supervisor.service):
            supervisor.give_up(f"{replica.trouble('No agent starts without it')}.")
        elif (lasted >= min(_WORTH_TELLING_S, allowed / 2) or is_hopeless) and not self._told_of_outage:
            self._told_of_outage = True
            waiting = f"Actions wait, and after {span(allowed)} the agent is stopped"
            outcome = waiting if supervisor.has_children() else "No agent starts until it is back"
            self._notice("fleet:outage", f"{replica.trouble(outcome)}.")
        for lane in supervisor.lanes:
            if lasted >= allowed and lane.child and lane.name not in supervisor.doomed:
                self._stop(lane, f"for {span(allowed)}, ")

    def _stop(self, lane: Lane, since: str) -> None:
        if self.supervisor.service:  # It is no crash and no stopped run: enough of those would lock the whole fleet.
            outcome = f"So {lane.label} was stopped, and it starts again when the store is back"
            self._notice("fleet:stopped", f"{since}{self.replica.trouble(outcome)}.")
            lane.rest(0)
            lane.kill()
        else:
            stop = Breach("fleet:outage", since + self.replica.trouble(), "stop", run=lane.run)
            self.supervisor.breaker.halt(self.ledger.engine.enforce([stop], self.ledger.now()) or stop)

    def _notice(self, rule: str, text: str) -> None:
        """Never muted, or the last word that a person had could be the wrong one."""
        self.ledger.engine.notice(rule, text, self.ledger.now(), mute=0.0)
        self.supervisor.loop.call_later(0, self.supervisor.commit)


def _shared_part(record: Admission) -> Admission:
    """All that the group needs to judge a step. Only a keyed action shows its arguments, for whoever rules on it."""
    if isinstance(record, records.Begin):
        return records.Begin(name=record.name)
    if isinstance(record, records.Turn):
        return records.Turn(kind=record.kind, reserve_tokens=record.reserve_tokens, reserve_usd=record.reserve_usd)
    if record.key:
        return records.Act(kind=record.kind, key=record.key, args=record.args, preview=record.preview)
    return records.Act(kind=record.kind)
