"""What a result means depends on the tool: silence from a write is success, and a new id from a send is no news."""

import re
from functools import lru_cache
from typing import Literal

from killcord.engine.records import Done, Step

Role = Literal["read", "send", "write", "unknown"]

# The first role with a word in the kind's name wins, so `get_message` reads and `send_keys` is no message.
_WORDS: dict[Role, str] = {
    "read": "get read list search find query fetch lookup look poll check status wait watch receive next grep glob",
    "write": "write edit patch save store put set update insert append add delete remove move rename copy mkdir upload"
    " click type key keys input scroll bash sh shell exec execute run command cmd terminal request log sleep",
    "send": "send post reply publish notify tweet email mail sms dm message comment like follow charge pay create",
}
_NAMED_ID = r"""(?:(?<![A-Za-z])(?i:id|sid|uuid)|(?<=[a-z])I[dD])\\?["']?[:= ]+\\?["']?[\w.@<>+/=-]+"""
_UUID = r"[0-9a-fA-F]{8}(?:-?[0-9a-fA-F]{4}){4}[0-9a-fA-F]{8}"
_WRAPPED_NOTHING = re.compile(r"""["{]+(?:\\?"\w+\\?": ?(?:\[]|0|null|true|false),? ?)+}"?""")
# How coding clients watch a job in the background.
_WATCHING_TOOLS = frozenset((
    "BashOutput", "TaskOutput", "TaskList", "TaskGet", "write_stdin", "wait", "wait_agent", "sleep",
    "read_background_output", "list_background_processes",
))  # fmt: skip
_WATCHING_ARGS = re.compile(r'\bsleep \d|/tasks/[^"]*\.output')
_GIST_CHARS = 80  # Ids differ in length, and so does what the preview has room for.


@lru_cache(maxsize=1024)
def role(kind: str) -> Role:
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", kind.rpartition("__")[2])}
    return next((name for name, known in _WORDS.items() if not words.isdisjoint(known.split())), "unknown")


def is_watching(step: Step) -> bool:
    return step.kind in _WATCHING_TOOLS or bool(_WATCHING_ARGS.search(step.preview))


def found_nothing(done: Done) -> bool:
    """An empty list always means that; a function that returns None has seldom looked for anything."""
    if not done.empty:
        return role(done.kind) == "read" and bool(_WRAPPED_NOTHING.fullmatch(done.preview))
    if "[]" in done.preview or role(done.kind) == "read":
        return True
    return role(done.kind) == "unknown" and done.preview.strip('"') not in ("null", "None")


def gist(done: Done) -> str:
    """The result without its ids, or "" if any change in it has to count."""
    if role(done.kind) == "send":
        return re.sub(rf"{_NAMED_ID}|(?<![\w-])(?=[\w-]*\d)[\w-]+", "#", done.preview)[:_GIST_CHARS]
    if role(done.kind) == "read" or done.preview.endswith("…"):
        return ""
    rest, ids = re.subn(f"{_NAMED_ID}|{_UUID}", "#", done.preview)
    return rest if ids else ""
