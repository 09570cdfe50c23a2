"""What supervisors write to their group's log, and the state that folding it gives."""

from typing import Literal

import msgspec
from msgspec import Struct, field

from killcord.config.schema import Limit
from killcord.engine.records import Act, Begin, Done, Turn
from killcord.engine.state import State

KEPT_KEYS = 256

Admission = Act | Turn | Begin
Status = Literal["done", "unknown", "not done"]


class Bounds(Struct, frozen=True):
    """The part of a config by which its supervisor's claims are judged."""

    limits: tuple[Limit, ...]
    unit: Literal["process", "declared"]


class Member(Struct, omit_defaults=True):
    """One supervisor process."""

    host: str
    bounds: str
    outage: float
    n: int = 0
    seen_at: float = 0.0
    joined: bool = True  # False while it is known only from another's memory of a lost log.
    present: bool = True  # It is expected to answer a roll call.
    left: bool = False  # Its agent is known to be dead.
    tally: dict[str, int] = {}  # All that it ever charged, by window. A lost log is mended from the differences.


class Entry(Struct, tag_field="type", tag=str.lower, omit_defaults=True, gc=False):
    """`n` rises with each entry of a member. `at` is the group's own clock, which no host's wall clock moves."""

    member: str = ""
    n: int = 0
    at: float = 0.0

    @property
    def token(self) -> str:
        return f"{self.member}/{self.n}"


class Lock(Entry):
    id: str = ""
    host: str = ""
    rule: str = ""
    reason: str = ""
    window: str = ""


class Intent(Struct):
    """A keyed action with no result yet."""

    token: str
    member: str
    host: str
    act: Act
    running: bool = True


class GroupState(Struct):
    last: str = ""  # The store's id of the last entry folded.
    folded: int = 0
    snapshot: str = ""  # The entry that the latest snapshot ends with.
    at: float = 0.0
    counters: State = field(default_factory=State)  # Only its windows and reservations are used.
    bounds: dict[str, Bounds] = {}
    members: dict[str, Member] = {}
    forgotten_before: float = 0.0
    roll: str = ""  # The join that the `awaited` have yet to answer.
    roll_at: float = 0.0
    awaited: dict[str, float] = {}
    paced: int = 0
    locks: dict[str, Lock] = {}
    lifted: list[str] = []
    reset_at: float = 0.0
    intents: dict[str, Intent] = {}
    finished: dict[str, None] = {}  # The latest keys with a result. The store keeps the rest outside the log.
    finishes: int = 0  # Rises with each of those.


class Join(Entry):
    """Calls the roll: nothing is granted until everyone has shown that the log holds all that they know."""

    host: str = ""
    bounds: Bounds = Bounds((), "process")
    outage: float = 0.0
    founding: bool = False
    tally: dict[str, int] = {}  # What it knows it used. Anything more was granted unheard, and is taken back.
    since: float = 0.0
    memory: GroupState | None = None  # Sent only to a store that lost something.


class Beat(Entry):
    """A sign of life, and the answer to a roll call."""

    roll: str = ""


class Leave(Entry):
    pass


class Claim(Entry):
    """A step that its supervisor will allow if the fold grants it."""

    step: Admission = field(default_factory=Act)
    outside_runs: bool = False
    paced: int = 0  # Which paced action of the group this is meant to be.
    retry: str = ""  # The intent that it takes over.
    finishes: int = 0  # The group's count when the store was asked for this key's result, and had none.


class Void(Entry):
    """A granted claim went unused."""

    claim: Claim = field(default_factory=Claim)
    still_reserved: bool = False  # The proxy saw a turn that was counted already. Its reservation is news.


class Spend(Entry):
    done: Done = field(default_factory=Done)
    claim: str = ""

    @classmethod
    def of(cls, done: Done, claim: str = "") -> "Spend":
        return cls(done=Done(kind=done.kind, run=done.run, tokens=done.tokens, usd=done.usd), claim=claim)


class Outcome(Entry):
    key: str = ""
    intent: str = ""
    status: Status = "unknown"


class Lift(Entry):
    ids: list[str] = []
    reset: bool = False


class Snapshot(Entry):
    """The state as of entry `last`, so that what came before can be trimmed."""

    last: str = ""
    state: msgspec.Raw = msgspec.Raw(b"null")


def host_label(host: str) -> str:
    """Without the random part that tells two state folders apart."""
    return host.rpartition(" #")[0]


AnyEntry = Join | Beat | Leave | Claim | Void | Spend | Outcome | Lock | Lift | Snapshot

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(AnyEntry).decode
