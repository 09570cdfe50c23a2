"""What waits on a person: approvals, and keyed actions whose outcome nobody recorded."""

from collections.abc import Callable, Iterator

from killcord.config.schema import Approvals, Config, matches
from killcord.engine.records import Act, Adopted, Answered, Asked, Done, Record, Resolved, Step
from killcord.engine.rules import Rule
from killcord.engine.state import Approval, Run, State
from killcord.engine.verdicts import Breach, Pending, Terms, Unknown
from killcord.errors import RequestError
from killcord.patterns import first_match
from killcord.text import digest, strings_in


def needs_approval(approvals: Approvals, kind: str, args: object) -> bool:
    for rule in approvals.rules:
        if rule.kind and not matches(rule.kind, kind):
            continue
        if not rule.match or first_match(rule.match, rule.unless, map(str.encode, strings_in(args))) is not None:
            return True
    return False


def _subject(step: Step | Asked, retry: bool) -> tuple[str, ...]:
    """What makes two requests the same one."""
    return (step.key,) if retry else (step.kind, step.args, step.key)


class Consent(Rule):
    def __init__(self, config: Config, state: State, emit: Callable[[Record, float], None]) -> None:
        super().__init__(config, state)
        self.emit = emit
        self._by_subject = {_subject(it.asked, it.asked.retry): it for it in state.approvals.values()}

    def find(self, step: Step, *, retry: bool = False) -> Approval | None:
        return self._by_subject.get(_subject(step, retry))

    def admit(self, step: Step, run: Run, terms: Terms, now: float) -> Pending | Unknown | Breach | None:
        """None lets the step go on to the other rules, marked with the approval that it will use up."""
        step.approval = ""
        self.expire(now)
        if intent := self.state.intents.get(step.key):
            question = self.find(step, retry=True)
            if not question and terms.will_check:
                return Unknown()
            if not question or question.status != "approved":
                question_id = self.ask_about(intent, now)
                self.park(run, question_id, now)
                return Unknown(question_id)
            if intent.args == step.args and intent.kind == step.kind:
                step.approval = question.asked.approval
                return None
        if not terms.needs_approval:
            return None
        approval = self.find(step)
        if not approval:
            if self._is_full():
                advice = "Too many requests already wait for approval. Ask for no more until they are answered."
                return Breach("approval:full", "too many requests wait for approval", "deny", advice)
            approval = self._ask(step, now, retry=False)
        step.approval = approval.asked.approval
        if approval.status == "pending":
            self.park(run, step.approval, now)
            return Pending(step.approval)
        if approval.status == "approved":
            return None
        if approval.status == "expired":
            self.emit(Answered(approval=step.approval, status="closed"), now)
            advice = "The request for approval expired. It was not approved; asking again makes a new request."
        else:
            why = f": {approval.reason.rstrip('. ')}" * bool(approval.reason)
            advice = f"A person rejected this{why}. Do not ask again."
        return Breach(f"approval:{approval.status}", f"{step.kind} was {approval.status}", "deny", advice)

    def ask_about(self, intent: Act, now: float) -> str:
        """Asks a person whether an action with an unknown outcome may go again. Returns the question's id."""
        question = self.find(intent, retry=True)
        if not question and self._is_full():
            raise RequestError("its outcome is unknown, and too many requests wait for a person to ask about one more.")
        return (question or self._ask(intent, now, retry=True)).asked.approval

    def answer(self, approval_id: str, approve: bool, reason: str, by: str, now: float) -> Approval:
        """Giving the same answer twice is harmless, and an approval can be taken back until it is used."""
        self.expire(now)
        approval = self.state.approvals.get(approval_id)
        if not approval:
            raise RequestError(f"no open request is called {approval_id!r}. `killcord approvals` lists them.")
        answer = Answered(approval=approval_id, status="approved" if approve else "rejected", reason=reason, by=by)
        if approval.status != answer.status:
            if approval.status in ("rejected", "expired"):
                how = "again" if approval.status == "expired" else "with other content or another key"
                raise RequestError(
                    f"{approval_id} is already {approval.status}, and that stands. The agent may ask {how}."
                )
            self.emit(answer, now)
        return approval

    def expire(self, now: float) -> None:
        """Silence never approves. An unknown outcome is never given up on."""
        for approval in list(self._overdue(now)):
            is_open = approval.status in ("pending", "approved")
            self.emit(Answered(approval=approval.asked.approval, status="expired" if is_open else "closed"), now)

    def _overdue(self, now: float) -> Iterator[Approval]:
        steady = self.state.steady(now)
        return (it for it in self.state.approvals.values() if it.expires <= steady and not it.asked.retry)

    def _is_full(self) -> bool:
        return sum(it.status == "pending" for it in self.state.approvals.values()) >= self.config.approval.max_pending

    def _ask(self, step: Step, now: float, *, retry: bool) -> Approval:
        approval_id = digest(f"{self.config.name} {self.state.n} {now} {step.args}".encode())[:8]
        asked = Asked(approval=approval_id, kind=step.kind, args=step.args, preview=step.preview, key=step.key)
        asked.run, asked.lane, asked.retry, asked.expires_in = step.run, step.lane, retry, self.config.approval.expires
        self.emit(asked, now)
        return self.state.approvals[approval_id]

    def park(self, run: Run, approval_id: str, now: float) -> None:
        """A run that polls for an answer is waiting for a person, until it does something else."""
        for each in self.state.with_process(run):
            each.parked = approval_id
            each.sync_pause(self.state.awake(now))

    def _unpark(self, approval_id: str, now: float) -> None:
        for run in self.state.runs.values():
            if run.parked == approval_id:
                run.parked = ""
                run.sync_pause(self.state.awake(now))

    def note_step(self, step: Step, run: Run) -> None:
        if step.key and isinstance(step, Act):
            self._close(self.find(step, retry=True))
            self._close(self.find(step))
            self.state.intents[step.key] = step
        if step.approval:
            self._close(self.state.approvals.get(step.approval))

    def note_done(self, done: Done, run: Run | None) -> None:
        if self.state.intents and not done.unknown and (step := self.state.open.get(done.id)) and step.key:
            self._spend(step.key)

    def note_other(self, record: Record) -> None:
        if isinstance(record, Asked):
            self._open(Approval(record, self.state.steady(record.at) + record.expires_in))
        elif isinstance(record, Answered) and (approval := self.state.approvals.get(record.approval)):
            if record.status == "closed":
                self._close(approval)
            else:
                approval.status, approval.reason = record.status, record.reason
                approval.expires = self.state.steady(record.at) + approval.asked.expires_in
                self._unpark(record.approval, record.at)
        elif isinstance(record, Adopted):
            self._close(self._by_subject.get((record.key,)))  # An earlier answer was about an earlier attempt.
            begun = Act(record.n, record.at, record.kind, args=record.args, preview=record.preview, key=record.key)
            self.state.intents[record.key] = begun
        elif isinstance(record, Resolved) and record.happened:
            self._spend(record.key)
        elif isinstance(record, Resolved):
            self._close(self._by_subject.get((record.key,)))
            if (intent := self.state.intents.pop(record.key, None)) and intent.approval:
                # The approval was for one action, and that action has not happened yet.
                asked = Asked(
                    intent.n, intent.at, intent.approval, intent.kind, intent.args, intent.preview, intent.key
                )
                asked.expires_in = self.config.approval.expires
                self._open(Approval(asked, self.state.steady(record.at) + asked.expires_in, "approved"))

    def _spend(self, key: str) -> None:
        """No answer about this key can matter any more, even one about other arguments."""
        self.state.intents.pop(key, None)
        for approval in [it for it in self.state.approvals.values() if it.asked.key == key]:
            self._close(approval)

    def _open(self, approval: Approval) -> None:
        self.state.approvals[approval.asked.approval] = approval
        self._by_subject[_subject(approval.asked, approval.asked.retry)] = approval

    def _close(self, approval: Approval | None) -> None:
        if approval:
            self.state.approvals.pop(approval.asked.approval, None)
            self._by_subject.pop(_subject(approval.asked, approval.asked.retry), None)
            self._unpark(approval.asked.approval, self.state.at)
