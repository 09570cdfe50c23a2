"""What a result means depends on the tool: silence from a write is success, and a new id from a send is no news."""

import re
from functools import lru_cache
from typing import Literal

from killcord.engine.records import Done, Step

Role = Literal["read", "write", "send", "conduit", "unknown"]

# A conduit, such as a shell, carries anything. The first row with a word of the kind's name decides, and within a row
# the first such word: `send_keys` is a conduit, `post_status` sends, and `email_search` reads.
_ROWS: tuple[dict[Role, str], ...] = (
    {"conduit": "keys input stdin request http rpc"},
    {
        "read": "get read list search find query fetch lookup poll check wait watch receive grep glob",
        "write": "write edit patch save store put set update insert append add delete remove move rename copy mkdir"
        " upload mark click type press scroll sleep",
        "send": "send post reply publish notify create like follow charge pay",
    },
    {
        "read": "status next",
        "send": "tweet email mail sms dm message comment",
        "conduit": "bash sh shell exec execute run command cmd terminal python",
    },
)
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
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", kind.rpartition("__")[2])]
    found = (name for row in _ROWS for word in words for name, known in row.items() if word in known.split())
    return next(found, "unknown")


def is_watching(step: Step) -> bool:
    return step.kind in _WATCHING_TOOLS or bool(_WATCHING_ARGS.search(step.preview))


def found_nothing(done: Done) -> bool:
    """Of a tool that is not known to read, less is assumed: a shell is often silent, and a function returns None."""
    if role(done.kind) == "read":
        return done.empty or bool(_WRAPPED_NOTHING.fullmatch(done.preview))
    if role(done.kind) == "unknown":
        return done.empty and done.preview.strip('"') not in ("null", "None")
    return role(done.kind) == "conduit" and done.empty and "[]" in done.preview


def gist(done: Done) -> str:
    """The result without its ids, or "" if any change in it has to count."""
    if role(done.kind) == "send":
        return re.sub(rf"{_NAMED_ID}|(?<![\w-])(?=[\w-]*\d)[\w-]+", "#", done.preview)[:_GIST_CHARS]
    if role(done.kind) == "read" or done.preview.endswith("…"):
        return ""
    rest, ids = re.subn(f"{_NAMED_ID}|{_UUID}", "#", done.preview)
    return rest if ids else ""
