"""What may be asked over the socket: one JSON object a line. docs/protocol.md gives the replies."""

from decimal import Decimal
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import UNSET, Meta, Struct

from killcord.errors import RequestError

MAX_LINE_BYTES = 16 << 20
MAX_NESTING = 100
MAX_USD = 10**9

Name = Annotated[str, Meta(min_length=1, max_length=256)]
Key = Annotated[str, Meta(min_length=1, max_length=1024)]
Seconds = Annotated[float, Meta(ge=0, le=10**9)]
Tokens = Annotated[int, Meta(ge=0, le=10**12)]
Source = Literal["", "hook", "mcp", "proxy"]


class Request(Struct, tag_field="op", tag=str.lower, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """Unknown fields are errors, so that a misspelt `key` cannot switch its protection off."""


class Admission(Request, kw_only=True):
    """A request that may be held. `hold` bounds the hold, after which it is refused."""

    hold: Seconds | None = None
    lane: str | None = None  # Believed only from outside every agent's tree.


class Act(Admission):
    kind: Name
    args: Any = None
    run: Name | None = None
    pace: bool = False
    key: Key | None = None
    wait: Seconds = 0
    check: bool = False  # The caller will look into an unknown outcome before a person is asked.
    source: Source = ""
    call: Name | None = None  # The model's id for this tool call.
    reports: bool = False  # A `done` will follow.


class Turn(Admission):
    run: Name | None = None
    model: Name | None = None
    reserve_tokens: Tokens = 0
    reserve_usd: Decimal | None = None
    source: Source = ""
    call: Name | None = None  # From the proxy: the id of the agent's own turn, if the request names one.

    def __post_init__(self) -> None:
        _check_usd(self.reserve_usd)


class Begin(Admission):
    name: Name | None = None
    implicit: bool = False  # Nobody will end it; the same name gives the same run.


class Done(Request):
    """Names its step by `id`, or, for a gateway that keeps no state between calls, by `call`."""

    id: int | None = None
    call: Name | None = None
    result: Any = UNSET
    error: bool = False
    unknown: bool = False  # A keyed action ended without the caller learning whether it happened.
    tokens: Tokens | None = None
    usd: Decimal | None = None
    input_tokens: Tokens = 0
    output_tokens: Tokens = 0
    model: Name | None = None
    estimated: bool = False

    def __post_init__(self) -> None:
        if self.id is None and self.call is None:
            raise ValueError("`id` is missing")
        _check_usd(self.usd)


class End(Request):
    run: Name
    error: bool = False


class Observe(Request, forbid_unknown_fields=False):
    """Lenient, because a lockout with a stray field is still a lockout."""

    signal: Literal["lockout"]
    detail: Any = None


class Resolve(Request):
    """What the caller's check found out about an unknown outcome. Null asks a person."""

    key: Key
    happened: bool | None
    result: Any = None


class Parked(Request):
    """Lists requests for approval that have not been used yet."""


class Control(Request):
    """A person's request. All but `trip` are refused from inside an agent's tree."""


class Trip(Control):
    reason: str = "tripped by hand"


class Resume(Control):
    reset: bool = False


class Reload(Control):
    pass


class Answer(Control):
    approval: Name
    approve: bool
    reason: str = ""
    by: str = "terminal"


class Notify(Control):
    """A sidecar's warning, for the journal, the terminal and alerts. A `topic` is told at most once an hour."""

    topic: Name
    text: str


AnyRequest = Act | Turn | Begin | Done | End | Observe | Resolve | Parked | Trip | Resume | Reload | Answer | Notify

_decode = msgspec.json.Decoder(AnyRequest).decode
encode = msgspec.json.Encoder(decimal_format="number").encode
_TOO_DEEP = f"the request nests more than {MAX_NESTING} levels deep. Send flatter arguments."


def decode(line: bytes) -> AnyRequest:
    try:
        request: AnyRequest = _decode(line)
    except RecursionError:
        raise RequestError(_TOO_DEEP) from None
    except msgspec.ValidationError as error:
        ops = ", ".join(kind.__name__.lower() for kind in get_args(AnyRequest))
        raise RequestError(
            f"bad request: {error!s:.300}" + (f". `op` is one of {ops}." * ("op`" in str(error)))
        ) from None
    except ValueError as error:
        raise RequestError(f"not JSON: {error}. Send one UTF-8 JSON object a line.") from None
    # Counting brackets spares short requests the walk, but costs more than it on long text.
    if len(line) > 4096 or (len(line) > 2 * MAX_NESTING and line.count(b"[") + line.count(b"{") > MAX_NESTING):
        _check_nesting([getattr(request, "args", None), getattr(request, "result", None)])
    return request


def _check_nesting(level: list[Any]) -> None:
    for _ in range(MAX_NESTING + 1):
        containers = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not containers:
            return
        level = [item for container in containers for item in container]
    raise RequestError(_TOO_DEEP)


def _check_usd(usd: Decimal | None) -> None:
    if usd is not None and not (usd.is_finite() and 0 <= usd <= MAX_USD):
        raise ValueError(f"dollars must be a number from 0 to {MAX_USD:,}")
