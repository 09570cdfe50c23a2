"""What a person is asked, in the words that the terminal and every channel share."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from killcord.config.schema import Config
from killcord.engine.records import Asked
from killcord.store.clock import Clock
from killcord.store.folder import StateFolder
from killcord.store.recovery import recover
from killcord.store.vault import Vault
from killcord.text import plain

ID = r"[0-9a-f]{8}"

_MAX_INDENTED_BYTES = 64 << 10  # Indenting can make deeply nested JSON a hundred times as long.

# These count as printable yet show nothing, so they could carry a message past the person. An emoji needs two at most.
_UNSEEN = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\uffa0\U000e0100-\U000e01ef]+"
    "|(?!\ufe0f\u200d[^\u200d\ufe00-\ufe0f])[\u200d\ufe00-\ufe0f]{2,}|(?<![^\0-\x7f])[\u200d\ufe00-\ufe0f](?!\u20e3)"
)


class Question(Struct):
    """A request for approval or, if `asked.retry`, a keyed action whose outcome is unknown."""

    asked: Asked
    status: str = "pending"  # Or approved, rejected, expired, or closed without an answer.
    reason: str = ""
    expires_at: float | None = None
    is_over: bool = False  # Its status can change no more.

    @property
    def id(self) -> str:
        return self.asked.approval

    @property
    def state(self) -> str:
        return "has an UNKNOWN OUTCOME" if self.asked.retry else "needs approval"

    @property
    def summary(self) -> str:
        return plain(f"{self.asked.kind} {self.asked.preview}".strip())

    @property
    def advice(self) -> str:
        if not self.asked.retry:
            return "An approval covers exactly this, once."
        return "It was begun, and nobody recorded whether it happened. Go and look before you answer."

    def choice(self, *, approve: bool) -> str:
        if not self.asked.retry:
            return "Approve" if approve else "Reject"
        return "It did NOT happen: do it again" if approve else "It happened, or must not: never again"

    @property
    def outcome(self) -> str:
        """Where it stands, once it is no longer pending."""
        if self.status == "expired":
            return "Expired. It was not done."
        if self.status == "closed":
            return "Closed. No answer is needed."
        if self.status == "approved":
            return "Approved: it will be done AGAIN, once." if self.asked.retry else "Approved. It may be done once."
        verdict = "Rejected: it counts as done, and will never be tried again" if self.asked.retry else "Rejected"
        return f"{verdict}. Reason: {plain(self.reason)}" if self.reason else f"{verdict}."


def as_facts(folder: StateFolder, agent: str, question: Question) -> dict[str, Any]:
    """A question as JSON. `args` and `key` are left out if they are no longer on record."""
    asked = question.asked
    facts = {"approval": question.id, "agent": agent, "status": question.status, "kind": asked.kind}
    details = {"retry": asked.retry, "reason": question.reason, "asked_at": asked.at, "expires_at": question.expires_at}
    return facts | details | {"preview": asked.preview} | Vault(folder).content(asked)


def open_questions(folder: StateFolder, config: Config) -> dict[str, Question]:
    """Whatever is pending, or answered and not yet used, oldest first. It needs no supervisor and takes no lock."""
    engine = recover(folder, config).engine
    engine.consent.expire(Clock().now(engine))
    return {
        name: Question(it.asked, it.status, it.reason, engine.state.expires_at(it))
        for name, it in engine.state.approvals.items()
    }


def content_lines(folder: StateFolder, asked: Asked) -> list[str]:
    """All that the agent asked for, with nothing in it that a terminal or a chat would act on or hide."""
    content = Vault(folder).content(asked)
    if not content:
        lines = ["(only the start of its arguments is on record)", asked.preview]
    else:
        lines = ["(no arguments)"] if content["args"] is None else list(_spell_out(content["args"]))
        lines += [f"(once-only key: {_json(content['key'])})"] if content["key"] else []
    return [line if line.isascii() else _UNSEEN.sub(_escape, line) for line in map(plain, lines)]


def _spell_out(args: Any) -> Iterator[str]:
    """JSON, except that text is shown as it would be read: unquoted, with its own line breaks."""
    indent = 2 if len(msgspec.json.encode(args)) <= _MAX_INDENTED_BYTES else 0
    if isinstance(args, str) and args.strip():
        yield from args.split("\n")
    elif isinstance(args, dict) and args:
        for name, value in args.items():
            label = name if name.isidentifier() else _json(name)
            if isinstance(value, str) and ("\n" in value or '"' in value or "\\" in value):
                yield f"{label}:"
                yield from (f"    {line}" for line in value.split("\n"))
            else:
                yield from f"{label}: {_json(value, indent)}".split("\n")
    else:
        yield from _json(args, indent).split("\n")


def _json(value: object, indent: int = 0) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=indent).decode()


def _escape(found: re.Match[str]) -> str:
    return found[0].encode("unicode_escape").decode()
