"""Reads the journal, and puts what a person should hear into the outbox."""

import os
import time

from msgspec.structs import replace

from killcord.alerts.outbox import MAX_QUEUED, Alert, Outbox
from killcord.alerts.questions import Question, open_questions
from killcord.config.schema import Config
from killcord.engine import records
from killcord.messages import lock_lines, report_lines
from killcord.store import sentinel
from killcord.store.folder import StateFolder
from killcord.store.reader import Cursor, segment_path, segments
from killcord.text import plain, preview

TELEGRAM = "Telegram"
FAILURE = "undelivered:"  # With a channel's name, the topic of the warning that it is failing.

_CHECK_GRACE_S = 60.0  # A restarted agent's own check may settle an unknown outcome first.


class Follower:
    def __init__(self, folder: StateFolder, config: Config, outbox: Outbox) -> None:
        self.folder, self.config, self.outbox = folder, config, outbox
        # The whole file is read again: after a power cut, no saved offset could be trusted.
        self.cursor = Cursor(folder.journal, self._first_segment())
        self._has_place = False
        self._is_changed = self._is_stale = True
        self._unjournalled: float | None = None

    def _first_segment(self) -> int:
        found = segments(self.folder.journal)
        if self.outbox.segment in found:
            return self.outbox.segment
        older = [n for n in found if os.path.getmtime(segment_path(self.folder.journal, n)) < self.outbox.at]
        return older[-1] if older else 0

    def advance(self, *, last: bool = False) -> None:
        """With `last`, nothing is left for a later call."""
        self._read()
        if self._is_stale:
            self._compare_questions()
        self._look_at_sentinel(patient=not last)
        if self._is_changed or last or self.outbox.segment != self.cursor.segment:
            self._is_changed, self.outbox.segment = False, self.cursor.segment
            self.outbox.save(self.folder)

    def tell(self, alert: Alert, *, but: str = "") -> None:
        for name, queue in self.outbox.queues.items():
            if name != but:
                queue.add(alert)
        self._is_changed = True

    def _read(self) -> None:
        for batch in self.cursor.batches():
            for record in batch if self._has_place else self._unread(batch):
                self._has_place, self.outbox.n, self.outbox.at = True, record.n, record.at
                self._note(record)

    def _unread(self, batch: list[records.Record]) -> list[records.Record]:
        """By number, which no clock step upsets; by time if that record is gone, as after a power cut."""
        for index, record in enumerate(batch):
            if (record.n, record.at) == (self.outbox.n, self.outbox.at):
                self._has_place = True
                return batch[index + 1 :]
        return [record for record in batch if record.n > self.outbox.n or record.at > self.outbox.at]

    def _note(self, record: records.Record) -> None:
        outbox = self.outbox
        match record:
            case records.Act():
                if record.key:
                    outbox.intents[record.n] = record
                self._is_stale |= bool(outbox.questions and (record.approval or record.key))
            case records.Done():
                if intent := outbox.intents.pop(record.id, None):
                    self._is_stale |= bool(outbox.questions)
                    if record.unknown:
                        self._tell_unknown(intent, record.at)
            case records.Begin(process=True):
                outbox.locked, outbox.told_lock = False, ""
            case records.End(process=True):
                for intent in [it for it in outbox.intents.values() if it.lane == record.lane]:
                    self._tell_unknown(outbox.intents.pop(intent.n), record.at)
            case records.Trip():
                if outbox.told_lock != preview(record.rule):
                    self._tell_lock(record.at, record.rule, record.reason, record.report)
                outbox.locked, outbox.told_lock = True, ""
            case records.Resume():
                outbox.locked, outbox.told_lock, outbox.resumed_at = False, "", record.at
                budget = "Every limit has a fresh budget." if record.reset else "The counters stand."
                self.tell(Alert(record.at, "resumed", [], budget, urgent=True))
            case records.Stopped():
                report = report_lines(record.report) if record.report else []
                advice = "Its work is unfinished. To see it: " + self.folder.command(f"report --run {record.run}")
                self.tell(Alert(record.at, "a run was stopped", [plain(record.reason), *report], advice))
            case records.Notice(level="warning"):
                self.tell(Alert(record.at, "warning", [plain(record.text)]), but=record.rule.removeprefix(FAILURE))
            case records.Asked():
                self._ask(Question(record, expires_at=None if record.retry else record.at + record.expires_in))
                self._is_stale = True
            case records.Answered():
                self._note_answer(record)
            case records.Resolved():
                self._forget_intent(record.key)
                self._is_stale |= bool(outbox.questions)

    def _tell_lock(self, at: float, rule: str, reason: str, report: records.Report | None) -> None:
        *lines, advice = lock_lines(rule, reason, report, self.folder.command("resume"))
        self.tell(Alert(at, "LOCKED", lines, advice, urgent=True))

    def _look_at_sentinel(self, *, patient: bool) -> None:
        """The journal knows nothing of a guardian's lock, or of one for a full disk."""
        path = None if self.outbox.locked or self.outbox.told_lock else sentinel.find(self.folder.path)
        self._unjournalled = (self._unjournalled or time.monotonic()) if path else None
        if path and self._unjournalled and not (patient and time.monotonic() < self._unjournalled + 1):
            content = sentinel.read(path)
            self._tell_lock(time.time(), preview(str(content["rule"])), preview(str(content["reason"]), 500), None)
            self.outbox.told_lock = preview(str(content["rule"]))

    def _tell_unknown(self, intent: records.Act, at: float) -> None:
        advice = (
            "It was begun, and nobody recorded whether it happened. It will not be tried again on its own. Go and "
            "look: if the agent asks for it again and cannot tell, you will be asked."
        )
        lines = [plain(f"{intent.kind} {intent.preview}")]
        self.tell(Alert(at, "an action has an UNKNOWN OUTCOME", lines, advice, False, intent.key, at + _CHECK_GRACE_S))

    def _forget_intent(self, key: str) -> None:
        self._withdraw(key)
        self.outbox.intents = {n: it for n, it in self.outbox.intents.items() if it.key != key}

    def _withdraw(self, subject: str) -> None:
        for queue in self.outbox.queues.values():
            queue.alerts[:] = [it for it in queue.alerts if it.subject != subject]

    def _ask(self, question: Question) -> None:
        """Telegram gets a card instead. Other channels cannot take an answer, so they are not given all the content."""
        if question.id in self.outbox.questions:
            return
        asked = question.asked
        self.outbox.questions[question.id] = question
        if asked.retry:
            self._forget_intent(asked.key)
        if question.status == "pending":
            lines, advice = [question.summary], f"See it with: killcord approvals {question.id}"
            self.tell(Alert(asked.at, f"an action {question.state}", lines, advice, subject=question.id), but=TELEGRAM)

    def _note_answer(self, answer: records.Answered) -> None:
        self._withdraw(answer.approval)
        self._is_changed = self._is_stale = True
        if answer.status != "closed" and (question := self.outbox.questions.get(answer.approval)):
            question.status, question.reason = answer.status, answer.reason
            if self.config.approval.on_answer:
                self.outbox.bells[:] = [*self.outbox.bells, replace(question)][-MAX_QUEUED:]

    def _compare_questions(self) -> None:
        """Only the engine knows every way in which a question can close."""
        still_open = open_questions(self.folder, self.config)
        self._is_stale = False
        self._read()  # A question that has gone may have been answered first.
        if self._is_stale:
            return
        for question in still_open.values():
            self._ask(question)
        for name, question in list(self.outbox.questions.items()):
            if name not in still_open:
                self._withdraw(name)
                question.status = "closed" if question.status == "pending" else question.status
                question.is_over = self._is_changed = True
                if name not in self.outbox.cards:
                    del self.outbox.questions[name]
