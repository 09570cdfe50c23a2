"""What a result means depends on the tool: silence from a write is success, and a new id from a send is no news."""

import re
from functools import lru_cache
from typing import Literal

from killcord.engine.records import Done, Step

Role = Literal["read", "write", "send", "other"]

# The first row with a word of the kind's name decides, and within a row the first such word: `send_keys` may do
# anything, `post_status` sends, and `email_search` reads. A linter's empty list is success, as a write's is.
_ROWS: tuple[dict[Role, str], ...] = (
    {"other": "keys input stdin request http rpc"},
    {
        "read": "get read list search find query fetch lookup poll check watch receive grep glob pop dequeue claim",
        "write": "write edit patch save store put set update insert append add delete remove move rename copy mkdir"
        " upload mark click type press scroll sleep wait lint validate verify",
        "send": "send post reply publish notify create like follow charge pay",
    },
    {"read": "status next", "send": "tweet email mail sms dm message comment"},
)
_POLL_WORDS = frozenset((
    "poll", "check", "wait", "watch", "status", "state", "progress", "ready", "job", "task", "queue", "dequeue",
    "receive", "next", "inbox", "mention", "notification", "event", "ping", "health", "heartbeat",
))  # fmt: skip
_NAMED_ID = r"""(?:(?<![A-Za-z])(?i:id|sid|uuid)|(?<=[a-z])I[dD])\\?["']?[:= ]+\\?["']?[\w.@<>+/=-]+"""
_UUID = r"[0-9a-fA-F]{8}(?:-?[0-9a-fA-F]{4}){4}[0-9a-fA-F]{8}"
_WRAPPED_NOTHING = re.compile(r"""["{]+(?:\\?"\w+\\?": ?(?:\[]|0|null|true|false),? ?)+}"?""")
_SQL_WRITE = re.compile(r"(?i)\b(?:insert\b.*into|update\b.*\bset|delete from|(?:create|alter|drop) \w+) ")
# How coding clients watch a job in the background.
_WATCHING_TOOLS = frozenset((
    "BashOutput", "TaskOutput", "TaskList", "TaskGet", "write_stdin", "wait", "wait_agent", "sleep",
    "read_background_output", "list_background_processes",
))  # fmt: skip
_WATCHING_ARGS = re.compile(r'\bsleep \d|/tasks/[^"]*\.output')
_GIST_CHARS = 80  # Ids differ in length, and so does what the preview has room for.


def _words(kind: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", kind.rpartition("__")[2])]


@lru_cache(maxsize=1024)
def role(kind: str) -> Role:
    found = (name for row in _ROWS for word in _words(kind) for name, known in row.items() if word in known.split())
    return next(found, "other")


@lru_cache(maxsize=1024)
def is_named_as_poll(kind: str) -> bool:
    return any(word.removesuffix("s") in _POLL_WORDS or word in _POLL_WORDS for word in _words(kind))


def is_watching(step: Step) -> bool:
    return step.kind in _WATCHING_TOOLS or bool(_WATCHING_ARGS.search(step.preview))


def is_long_poll(done: Done) -> bool:
    """Whether a slow failure may be a wait that ran out, or that its caller gave up."""
    return is_named_as_poll(done.kind) or done.preview.startswith('"CancelledError')


def is_dry(step: Step, done: Done) -> bool:
    """Whether it failed or found nothing.

    Of a tool that is not known to read, less is assumed: a shell is often silent, and an API may answer `{}`.
    """
    if done.error or not (done.empty or "[]" in done.preview):
        return done.error
    if role(done.kind) == "read":
        is_nothing = done.empty or bool(_WRAPPED_NOTHING.fullmatch(done.preview))
    else:
        is_nothing = role(done.kind) == "other" and done.empty and ("[]" in done.preview or "No res" in done.preview)
    return is_nothing and not _SQL_WRITE.search(step.preview)


def gist(done: Done) -> str:
    """The result without its ids, or "" if any change in it has to count."""
    if role(done.kind) == "send":
        return re.sub(rf"{_NAMED_ID}|(?<![\w-])(?=[\w-]*\d)[\w-]+", "#", done.preview)[:_GIST_CHARS]
    if role(done.kind) == "read" or done.preview.endswith("…"):
        return ""
    rest, ids = re.subn(f"{_NAMED_ID}|{_UUID}", "#", done.preview)
    return rest if ids else ""
