"""What a rule can find, and what the engine can answer."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Literal

from msgspec import Struct

Effect = Literal["warn", "wait", "deny", "stop", "trip"]
SEVERITY: dict[Effect, int] = {"warn": 0, "wait": 1, "deny": 2, "stop": 3, "trip": 4}


class Breach(Struct):
    """As a verdict it means: kill the agent, and for `trip`, lock."""

    rule: str
    reason: str  # For a person, with the numbers.
    effect: Effect = "trip"
    advice: str = ""  # For the agent. It never holds a count.
    until: float | None = None  # When a wait could end; None if it depends on another event.
    reached: Decimal | None = None
    limit: Decimal | None = None
    window: str = ""
    run: str = ""
    mute: float = 3600.0  # How long a warning about this goes unrepeated.
    tell: str = ""  # What a person should hear about a wait.
    origin: str = ""  # The id of the trip on another host that this one follows.


class Terms(Struct):
    """What the supervisor knows about a request, beyond what the journal keeps."""

    since: float = 0.0  # The request was sent knowing every reply up to this time.
    needs_approval: bool = False
    will_check: bool = False
    out_of_time: bool = False  # It can be held no longer.
    shared: Sequence[Breach] = ()  # What the fleet found.
    rehearsal: bool = False  # Answer REHEARSED instead of allowing, because the fleet has yet to agree.


class Allow(Struct, tag_field="verdict", tag="allow", omit_defaults=True):
    id: int
    reason: str = ""


REHEARSED = Allow(-1)


class Refusal(Struct, omit_defaults=True):
    verdict: Literal["deny", "stop"]
    reason: str
    rule: str
    approval: str = ""
    status: str = ""


class Pending(Struct, tag_field="verdict", tag="pending"):
    approval: str


class Unknown(Struct, tag_field="verdict", tag="unknown", omit_defaults=True):
    approval: str = ""
    running: bool = False


class Begun(Struct):
    run: str


class Hold(Struct):
    rule: str
    until: float | None


Verdict = Allow | Refusal | Pending | Unknown | Begun | Hold | Breach
