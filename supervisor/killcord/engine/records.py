"""The journal's records. All state is a fold of them; docs/state.md describes the format."""

from decimal import Decimal
from typing import Literal

from msgspec import Struct

FORMAT_VERSION = 1


class StepSummary(Struct, omit_defaults=True):
    id: int
    kind: str
    at: float
    preview: str = ""
    result: str = ""
    error: bool = False
    turn: bool = False


Outcome = Literal["finished", "failed", "interrupted", "stopped", "tripped"]


class Report(Struct, kw_only=True):
    """What a run did and how it ended. Only `finished` is a success."""

    run: str
    name: str
    lane: str
    outcome: Outcome
    rule: str | None
    reason: str | None
    reached: Decimal | None
    limit: Decimal | None
    seconds: float
    turns: int
    actions: int
    tokens: int
    usd: Decimal
    kinds: dict[str, int]
    last_completed: StepSummary | None
    unfinished: list[StepSummary]
    unfinished_count: int


class Record(Struct, tag_field="type", tag=str.lower, omit_defaults=True, gc=False):
    """`n` counts records from 1 with no gaps. `at` is Unix time."""

    n: int = 0
    at: float = 0.0


class Header(Record, tag="journal"):
    """The first line of each journal file. It has no number."""

    version: int = 0


class Clock(Record):
    """Since the last record, the wall clock jumped by `step` seconds and `slept` seconds passed asleep."""

    boot: str = ""
    anchor: float = 0.0  # Unix time minus time since boot.
    step: float = 0.0
    slept: float = 0.0


class Begin(Record):
    run: str = ""
    name: str = ""
    lane: str = ""
    process: bool = False  # A start of the agent, as opposed to a declared run.
    implicit: bool = False


class End(Record):
    run: str = ""
    lane: str = ""
    process: bool = False
    status: int | None = None
    report: Report | None = None


class Step(Record):
    """Something that was allowed. Its `n` is the id that `done` refers to."""

    kind: str = ""  # For a turn, the model.
    run: str = ""
    lane: str = ""
    args: str = ""  # A digest; empty if there were none.
    preview: str = ""
    paced: bool = False
    key: str = ""  # A digest.
    approval: str = ""
    source: str = ""
    call: str = ""
    reserve_tokens: int = 0
    reserve_usd: Decimal | None = None
    reports: bool = False  # A `done` will follow.


class Act(Step):
    pass


class Turn(Step):
    pass


class Reserve(Record):
    """The proxy has taken over the turn `id`, which the agent reported itself."""

    id: int = 0
    kind: str = ""
    run: str = ""
    lane: str = ""
    tokens: int = 0
    usd: Decimal | None = None


class Done(Record):
    id: int = 0
    kind: str = ""
    run: str = ""
    lane: str = ""
    turn: bool = False
    seconds: float = 0.0
    result: str = ""  # A digest; empty if none was given.
    preview: str = ""
    empty: bool = False
    error: bool = False
    unknown: bool = False
    tokens: int = 0
    usd: Decimal | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    model: str = ""
    estimated: bool = False


class Refused(Record):
    op: str = "act"
    kind: str = ""
    run: str = ""
    lane: str = ""
    args: str = ""
    preview: str = ""
    verdict: str = ""  # deny, stop or trip
    rule: str = ""
    reason: str = ""
    counted: bool = False  # It was sent after the last refusal had reached the agent.


class Held(Record):
    """A request began to wait. Its run's timers stand still until the matching `released`."""

    kind: str = ""
    run: str = ""
    lane: str = ""
    rule: str = ""
    until: float | None = None


class Released(Record):
    run: str = ""


class Stopped(Record):
    run: str = ""
    lane: str = ""
    rule: str = ""
    reason: str = ""
    report: Report | None = None


class Crash(Record):
    """The service restarted an agent that had exited."""

    lane: str = ""
    status: int = 0


class Trip(Record):
    id: str = ""  # The same on every host of a fleet that it locked.
    rule: str = ""
    reason: str = ""
    run: str = ""
    lane: str = ""
    window: str = ""  # The limit's window, which holds rather than trips until it has drained.
    report: Report | None = None


class Resume(Record):
    reset: bool = False


class Notice(Record):
    """Something to tell a person. The same `rule` is not told again for `mute` seconds."""

    level: Literal["info", "warning"] = "warning"
    rule: str = ""
    text: str = ""
    run: str = ""
    mute: float = 0.0


class Reload(Record):
    changes: list[str] = []


class Asked(Record):
    """A person is asked to approve an action or, with `retry`, whether one with an unknown outcome may go again."""

    approval: str = ""
    kind: str = ""
    args: str = ""
    preview: str = ""
    key: str = ""
    run: str = ""
    lane: str = ""
    retry: bool = False
    expires_in: float = 0.0


class Answered(Record):
    approval: str = ""
    status: Literal["approved", "rejected", "expired", "closed"] = "closed"
    reason: str = ""
    by: str = ""


class Adopted(Record):
    """Another host of the fleet began a keyed action and recorded no result."""

    key: str = ""
    kind: str = ""
    args: str = ""
    preview: str = ""


class Resolved(Record):
    """An unknown outcome became known."""

    key: str = ""
    kind: str = ""
    happened: bool = False


AnyRecord = (
    Header | Clock | Begin | End | Act | Turn | Done | Refused | Held | Released | Stopped | Crash | Trip | Resume
    | Notice | Reload | Asked | Answered | Adopted | Resolved | Reserve
)  # fmt: skip
