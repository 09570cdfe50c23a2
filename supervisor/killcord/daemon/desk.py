"""An agent's requests: each becomes an engine call, a journal write and then a reply, in that order."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from killcord import protocol
from killcord.daemon.connection import Connection
from killcord.daemon.controls import Controls
from killcord.daemon.once import Once
from killcord.engine import records, runs
from killcord.engine.consent import needs_approval
from killcord.engine.verdicts import REHEARSED, Allow, Breach, Hold, Pending, Refusal, Terms, Unknown
from killcord.errors import RequestError
from killcord.loop import Timer
from killcord.text import digest, fingerprint, preview

if TYPE_CHECKING:
    from killcord.daemon.supervisor import Supervisor

OK = {"ok": True}
_EMPTY: tuple[object, ...] = (None, "", [], {}, "[]", "{}", "null", "None")


class Ticket(msgspec.Struct, eq=False):
    """A request for admission, from its arrival to its reply."""

    connection: Connection
    request: protocol.Act | protocol.Turn | protocol.Begin
    record: records.Act | records.Turn | records.Begin
    terms: Terms
    arrived: float = 0.0
    held_run: str = ""
    timer: Timer | None = None
    awaits_event: bool = False
    is_away: bool = False  # The fleet is being asked.


def _is_empty(result: object) -> bool:
    """The shim's `explain_empty` puts an empty result into words, and it is no less empty for that."""
    if isinstance(result, str):
        return result.strip() in _EMPTY or result.startswith("No results.")
    return result in _EMPTY


class Desk:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.ledger, self.loop = supervisor, supervisor.ledger, supervisor.loop
        self.once = Once(supervisor)
        self.held: dict[Connection, Ticket] = {}
        self.metering: dict[Connection, int] = {}  # The proxy's turns in flight, one to a connection.
        controls = Controls(supervisor)
        self._routes: dict[type, Callable[[Connection, Any], None]] = {
            protocol.Act: self.act,
            protocol.Turn: self.turn,
            protocol.Done: self.done,
            protocol.Begin: self.begin,
            protocol.End: self.end,
            protocol.Observe: self.observe,
            protocol.Resolve: self.once.resolve,
            protocol.Parked: self.parked,
            protocol.Trip: controls.trip,
            protocol.Resume: controls.resume,
            protocol.Reload: controls.reload,
            protocol.Answer: controls.answer,
            protocol.Notify: controls.notify,
        }

    def dispatch(self, connection: Connection, request: protocol.AnyRequest) -> None:
        """A process that has been sent SIGKILL is allowed nothing, and told nothing."""
        if connection.lane in self.supervisor.doomed and isinstance(request, protocol.Admission):
            return
        try:
            self._routes[type(request)](connection, request)
        except RequestError as error:
            connection.reply({"error": str(error)})
        except OSError as error:
            self.supervisor.breaker.on_disk_error(error)

    def act(self, connection: Connection, request: protocol.Act) -> None:
        step = records.Act(0, 0.0, request.kind, request.run or "", self.lane_of(connection, request.lane))
        step.paced, step.source, step.call = request.pace, request.source, request.call or ""
        step.reports = request.reports
        if request.args is not None:
            step.args, step.preview = fingerprint(request.args)
        if request.key:
            step.key = digest(request.key.encode())
        terms = Terms(connection.since, will_check=request.check)
        approval = self.ledger.engine.config.approval
        is_past = request.source == "proxy" and connection.is_outsider
        if (approval.kind or approval.match or approval.rule) and not is_past:
            terms.needs_approval = needs_approval(approval, request.kind, request.args)
        self.judge(Ticket(connection, request, step, terms))

    def turn(self, connection: Connection, request: protocol.Turn) -> None:
        step = records.Turn(0, 0.0, request.model or "", request.run or "", self.lane_of(connection, request.lane))
        step.source, step.call = request.source, request.call or ""
        step.reserve_tokens, step.reserve_usd = request.reserve_tokens, request.reserve_usd
        self.judge(Ticket(connection, request, step, Terms(connection.since)))

    def begin(self, connection: Connection, request: protocol.Begin) -> None:
        lane = self.lane_of(connection, request.lane)
        begin = records.Begin(name=request.name or "", lane=lane, implicit=request.implicit)
        self.judge(Ticket(connection, request, begin, Terms(connection.since)))

    def judge(self, ticket: Ticket) -> None:
        if self.ledger.engine.config.lockout:
            self.supervisor.lookout.catch_up()
        if not (fleet := self.supervisor.fleet):
            key = getattr(ticket.record, "key", "")
            self.conclude(ticket, self.once.look_up(key) if key else None)
        elif not ticket.is_away:
            fleet.judge(ticket)

    def conclude(
        self, ticket: Ticket, verdict: object = None, *, shared: Sequence[Breach] = (), rehearsal: bool = False
    ) -> bool:
        """Asks the engine, unless a key has settled it, and answers. True if a rehearsal found nothing in the way."""
        engine, record, connection, terms = self.ledger.engine, ticket.record, ticket.connection, ticket.terms
        if not connection.is_open or connection.lane in self.supervisor.doomed:
            return False
        now, terms.shared, terms.rehearsal = self.ledger.now(), shared, rehearsal
        try:
            if isinstance(record, records.Begin):
                verdict = engine.begin(record, terms, now)
            else:
                verdict = verdict or engine.admit(record, terms, now)
        except RequestError as error:
            verdict = {"error": str(error)}
        if verdict is not REHEARSED:
            self._answer(ticket, verdict, now)
        return verdict is REHEARSED

    def _answer(self, ticket: Ticket, verdict: object, now: float) -> None:
        record, connection = ticket.record, ticket.connection
        if type(verdict) is not Allow:
            if isinstance(verdict, Breach):  # No reply: the caller is dead before it could catch anything.
                self._release(ticket, now)
                self.supervisor.breaker.halt(verdict)
                if connection.is_outsider:  # It outlives the kill, and would wait for ever.
                    self.supervisor.when_all_gone(connection.close)
                return
            if isinstance(verdict, Pending | Unknown) and not self._keep_content(ticket, verdict):
                return
            if self._hold(ticket, verdict, now):
                return
        elif type(record) is records.Turn and record.source == "proxy" and connection.is_outsider:
            self.metering[connection] = verdict.id
        if ticket.held_run:
            self._release(ticket, now)
        connection.told_at, connection.was_refused = now, type(verdict) is Refusal
        if connection.was_refused:
            self.supervisor.server.last_refused = connection
        if isinstance(record, records.Act) and (record.key or record.approval):
            if record.key and (isinstance(verdict, Allow) or verdict == Unknown()):
                assert isinstance(ticket.request, protocol.Act)
                self.once.own(record.key, connection, ticket.request)
            self.supervisor.reply_when_synced(connection, verdict)
        elif self.supervisor.commit():
            connection.reply(verdict)
        return

    def done(self, connection: Connection, request: protocol.Done) -> None:
        engine = self.ledger.engine
        lane = self.lane_of(connection, None)
        named = engine.sightings.open_step(request.call, lane, engine.state) if request.call else None
        step_id = named.n if named else request.id or 0
        if request.call and not step_id:
            raise RequestError(f"no open step has the call id {request.call!r}.")
        if engine.twins.is_taken_over(step_id) and self.metering.get(connection) != step_id:
            return connection.reply(OK)
        done = records.Done(0, 0.0, step_id, lane=lane, error=request.error, unknown=request.unknown, usd=request.usd)
        done.input_tokens, done.output_tokens = request.input_tokens, request.output_tokens
        done.tokens = request.input_tokens + request.output_tokens if request.tokens is None else request.tokens
        done.model, done.estimated = request.model or "", request.estimated
        if (result := request.result) is not msgspec.UNSET:
            done.result, done.preview = fingerprint(result)
            done.empty = _is_empty(result)
        step = engine.state.open.get(step_id)
        if step and step.key:
            return self.once.record(connection, step.key, request, lambda: self._settle(connection, done))
        return self._settle(connection, done)

    def _settle(self, connection: Connection, done: records.Done) -> None:
        if breach := self.ledger.engine.done(done, self.ledger.now()):
            self.supervisor.breaker.halt(breach)
            if not connection.is_outsider:
                return
        if self.supervisor.commit() or connection.is_outsider:
            connection.reply(OK)
        self.wake(only_events=True)

    def end(self, connection: Connection, request: protocol.End) -> None:
        engine = self.ledger.engine
        if request.run in engine.state.processes.values():
            raise RequestError(f"{request.run} is the agent's own process, which ends when it exits.")
        report = engine.end(request.run, "failed" if request.error else "finished", self.ledger.now())
        if self.supervisor.commit():
            connection.reply({"ok": True, "report": report})

    def observe(self, connection: Connection, request: protocol.Observe) -> None:
        detail = request.detail if isinstance(request.detail, str | None) else fingerprint(request.detail)[1]
        reason = f"a lockout was reported: {preview(detail, 500)}" if detail else "a lockout was reported"
        run = self.ledger.engine.state.processes.get(self.lane_of(connection, None), "")
        self.supervisor.breaker.halt(Breach("lockout:reported", reason, run=run))
        if connection.is_outsider:
            connection.close()

    def parked(self, connection: Connection, request: protocol.Parked) -> None:
        engine = self.ledger.engine
        engine.consent.expire(self.ledger.now())
        listed = [
            {"approval": name, "status": it.status, "kind": it.asked.kind, "reason": it.reason, "retry": it.asked.retry}
            | self.ledger.vault.content(it.asked)
            for name, it in engine.state.approvals.items()
        ]
        if self.supervisor.commit():
            connection.reply({"parked": listed})

    def lane_of(self, connection: Connection, claimed: str | None) -> str:
        if connection.lane is not None:
            return connection.lane
        return claimed if claimed is not None and connection.is_outsider else self.ledger.engine.config.lanes[0].name

    def wake(self, *, only_events: bool = False) -> None:
        """Judges held requests again, oldest first, because something that they wait on may have changed."""
        for ticket in self.held.values():
            if ticket.awaits_event or not only_events:
                self._retry_in(ticket, 0)

    def on_close(self, connection: Connection) -> None:
        """Closing cancels a hold, uncharged. A proxy that died will send no bill."""
        if turn := self.ledger.engine.state.reserved.get(self.metering.pop(connection, 0)):
            self._settle(connection, runs.lost_bill(turn))
        if ticket := self.held.get(connection):
            self._release(ticket, self.ledger.now())
            self.supervisor.commit()
        if self.once.owners and self.once.disown(connection):
            self.wake(only_events=True)

    def _keep_content(self, ticket: Ticket, verdict: Pending | Unknown) -> bool:
        """Stores what a person is asked about, before the record that tells them of it."""
        assert isinstance(ticket.request, protocol.Act)
        return not verdict.approval or self.once.keep_content(verdict.approval, ticket.request)

    def _hold(self, ticket: Ticket, verdict: object, now: float) -> bool:
        """Keeps the request waiting, if the verdict calls for that and the caller is willing."""
        request = ticket.request
        ticket.arrived = ticket.arrived or time.monotonic()
        patience = float("inf") if request.hold is None else request.hold
        if isinstance(verdict, Pending | Unknown) and isinstance(request, protocol.Act):
            if verdict == Unknown():  # The caller checks the outside world next.
                return False
            patience, rule, until = min(patience, request.wait), "approval", None
        elif isinstance(verdict, Hold):
            rule, until = verdict.rule, verdict.until
        else:
            return False
        left = ticket.arrived + patience - time.monotonic()
        if left <= 0:
            if not isinstance(verdict, Hold):
                return False
            ticket.terms.out_of_time = True
            self.judge(ticket)
            return True
        if not ticket.held_run:
            state, record = self.ledger.engine.state, ticket.record
            ticket.held_run = record.run or state.processes.get(record.lane, "-")
            kind = record.name if isinstance(record, records.Begin) else record.kind
            held = records.Held(kind=kind, run=ticket.held_run, lane=record.lane, rule=rule, until=until)
            self.ledger.engine.emit(held, now)
            self.held[ticket.connection] = ticket
        ticket.awaits_event = until is None
        self._retry_in(ticket, min(left, 3600.0 if until is None else max(until - now, 0.001)))
        self.supervisor.commit()
        return True

    def _retry_in(self, ticket: Ticket, seconds: float) -> None:
        if ticket.timer:
            ticket.timer.cancel()
        ticket.timer = self.loop.call_later(seconds, lambda: self._retry(ticket))

    def _retry(self, ticket: Ticket) -> None:
        if ticket.connection.has_hung_up():
            ticket.connection.close()
        else:
            self.judge(ticket)

    def _release(self, ticket: Ticket, now: float) -> None:
        if self.held.pop(ticket.connection, None):
            if ticket.timer:
                ticket.timer.cancel()
            self.ledger.engine.emit(records.Released(run=ticket.held_run), now)
