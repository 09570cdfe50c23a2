"""Every setting. `Annotated` names the reader that cleans its value; fields in `DERIVED` are killcord's own."""

import re
from collections.abc import Mapping
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from msgspec import Struct, field

from killcord.config import values

Duration = Annotated[float, values.duration]
Flag = Annotated[bool, values.flag]
Text = Annotated[str, values.text]
Path = Annotated[str, values.path]
Pattern = Annotated[str, values.pattern]
Url = Annotated[str, values.url]
Money = Annotated[Decimal, values.amount]
Positive = Annotated[int, values.positive]
Kinds = Annotated[tuple[str, ...], values.kinds]
Command = Annotated[tuple[str, ...], values.command]

Count = Literal["actions", "turns", "tokens", "usd", "runs", "stopped_runs", "crashes"]
SPEND = ("tokens", "usd")
METERED = ("turns", *SPEND)  # What model calls count.
MISHAPS = ("stopped_runs", "crashes")  # These have no kind, concern one host, and start afresh at any resume.
COUNTED_CEILINGS = ("turns", "actions", *SPEND)

DERIVED = object()


def matches(globs: tuple[str, ...], kind: str) -> bool:
    """Case is ignored, so that `bash` in a config cannot miss a tool called `Bash`.

    So is the prefix that clients give an MCP tool: `send` matches `mcp__mail__send`.
    """
    names = {kind.lower(), re.sub(r"^mcp__.+?__|^mcp_[^_]+_", "", kind.lower())}
    return any(kind == glob or any(fnmatchcase(name, glob.lower()) for name in names) for glob in globs)


class Table(Struct, frozen=True, omit_defaults=True):
    """A ValueError from `__post_init__` or `compare` is reported as a mistake in that table."""

    def compare(self, written: Mapping[str, object]) -> None:
        """Checks that cleaning the values lost nothing that the writer meant."""


class Limit(Table, frozen=True):
    max: Annotated[Decimal, values.amount]
    per: Duration
    count: Count = "actions"
    kind: Kinds = ()
    on_breach: Literal["trip", "wait", "deny", "pause", "warn"] = "trip"
    lane: Annotated[str, DERIVED] = ""
    built_in: Annotated[bool, DERIVED] = False

    def __post_init__(self) -> None:
        # 1.000 is how much of the world writes a thousand.
        if self.count != "usd" and (self.max != int(self.max) or self.max.as_tuple().exponent == -3):
            fix = 'Write thousands as 1_000; for money, add count = "usd".'
            raise ValueError(f"max = {self.max} is not a whole number of {self.count}. {fix}")
        if self.max == 0 and self.on_breach in ("wait", "pause"):
            raise ValueError('max = 0 never has room, so waiting would not end. Use on_breach = "deny".')
        if self.kind and self.count in MISHAPS:
            raise ValueError(f"{self.count} have no kind. Remove `kind`.")

    def compare(self, written: Mapping[str, object]) -> None:
        if self.count != "usd" and "$" in str(written["max"]):
            raise ValueError(f'`max` is in dollars, but the limit counts {self.count}. Set count = "usd".')


BUILT_IN_LIMITS = (
    Limit(Decimal(10_000), 86400.0, "actions", built_in=True),
    Limit(Decimal(10), 3600.0, "stopped_runs", built_in=True),
    Limit(Decimal(10), 300.0, "crashes", built_in=True),
)


class QuietHours(Table, frozen=True):
    start: Annotated[int, values.time_of_day] = field(name="from")
    end: Annotated[int, values.time_of_day] = field(name="to")
    timezone: Annotated[str, values.timezone] = ""
    days: Annotated[tuple[int, ...], values.weekdays] = ()
    on_breach: Literal["trip", "wait", "deny", "sleep", "warn"] = "trip"

    def __post_init__(self) -> None:
        if self.start == self.end and len(self.days) in (0, 7):
            raise ValueError("`from` and `to` are equal, so it is always quiet. Change one, or choose some `days`.")


class Lockout(Table, frozen=True):
    match: Pattern
    unless: Pattern = ""
    file: Path = ""
    on_breach: Literal["trip", "warn"] = "trip"


class Ceilings(Table, frozen=True):
    unit: Literal["process", "declared"] = "process"
    turns: Positive | None = None
    actions: Positive | None = None
    tokens: Positive | None = None
    usd: Money | None = None
    time: Duration | None = None
    call_time: Duration | None = None
    call_time_by_kind: dict[str, Duration] = {}
    grace: Duration | None = None
    on_breach: Literal["trip", "stop", "warn"] | None = None

    @property
    def counted(self) -> dict[str, int | Decimal]:
        """Those that are set, leaving out the ones on time."""
        return {count: cap for count in COUNTED_CEILINGS if (cap := getattr(self, count)) is not None}

    @property
    def usual_effect(self) -> str:
        """Of a ceiling or a loop with no `on_breach`."""
        return "stop" if self.unit == "declared" else "trip"


class Loops(Table, frozen=True):
    enabled: Flag = True
    polling: Kinds = ()
    strict: Literal["off", "third_repeat", "any_repeat"] = "off"
    on_breach: Literal["trip", "stop", "warn"] | None = None


class ApprovalRule(Table, frozen=True):
    kind: Kinds = ()
    match: Pattern = ""
    unless: Pattern = ""

    def __post_init__(self) -> None:
        if not self.kind and not self.match:
            raise ValueError('does not say what needs approval. Add kind = ["publish"], or a `match`.')


class Approvals(Table, frozen=True):
    kind: Kinds = ()
    match: Pattern = ""
    unless: Pattern = ""
    rule: tuple[ApprovalRule, ...] = ()
    expires: Duration = 7 * 86400.0
    max_pending: Positive = 20
    on_answer: Command = ()

    @property
    def rules(self) -> tuple[ApprovalRule, ...]:
        own = (ApprovalRule(self.kind, self.match, self.unless),) if self.kind or self.match else ()
        return own + self.rule


class Telegram(Table, frozen=True):
    chat_id: Annotated[int, values.chat_number]
    token_file: Path = "~/.config/killcord/telegram.token"
    api_url: Url = "https://api.telegram.org"
    users: tuple[Annotated[int, values.chat_number], ...] = ()
    commands: Flag = False


class Alerts(Table, frozen=True):
    urls_file: Path = ""
    heartbeat_url: Url = ""
    heartbeat_every: Duration = 60.0
    baseline: Flag = True


class Price(Table, frozen=True):
    """Dollars per million tokens."""

    model: Kinds
    input: Money
    output: Money
    cache_read: Money | None = None
    cache_write: Money | None = None


class Fleet(Table, frozen=True):
    url: Text
    group: Annotated[str, values.name]
    password_file: Path = ""
    ca_file: Path = ""
    outage: Duration = 60.0

    def __post_init__(self) -> None:
        scheme = self.url.partition("://")[0]
        if scheme not in ("redis", "rediss", "unix"):
            raise ValueError("`url` must start with redis://, rediss:// (TLS) or unix://, also for Valkey.")
        if self.ca_file and scheme != "rediss":
            raise ValueError("`ca_file` is for TLS, but `url` does not start with rediss://. Change one of them.")

    @property
    def url_has_password(self) -> bool:
        return bool(re.search(r"://[^/]*:[^/]*@|[?&]password=", self.url))


class Lane(Table, frozen=True):
    name: Annotated[str, values.name]
    command: Command
    limit: tuple[Limit, ...] = ()


class Config(Table, frozen=True):
    name: Annotated[str, values.name] = ""
    command: Command = ()
    state_dir: Path = ""
    isolation: Literal["auto", "strict", "none"] = "auto"
    user: Text = ""
    restart: Literal["on-failure", "always", "never"] = "on-failure"
    stop_grace: Duration = 10.0
    retention: Duration = 90 * 86400.0
    journal_max_mb: Positive = 2048
    observe_only: Flag = False
    rhythm_warning: Flag = True
    proxy: Flag | None = None
    hooks: Flag = True
    limit: tuple[Limit, ...] = ()
    quiet_hours: tuple[QuietHours, ...] = ()
    lockout: tuple[Lockout, ...] = ()
    run: Ceilings = Ceilings()
    loops: Loops = Loops()
    approval: Approvals = Approvals()
    telegram: Telegram | None = None
    alerts: Alerts = Alerts()
    price: tuple[Price, ...] = ()
    fleet: Fleet | None = None
    lane: tuple[Lane, ...] = ()
    file: Annotated[str, DERIVED] = ""
    file_digest: Annotated[str, DERIVED] = ""
    workdir: Annotated[str, DERIVED] = ""
    flags: Annotated[dict[str, object], DERIVED] = {}

    def __post_init__(self) -> None:
        names = [lane.name for lane in self.lane]
        if len(set(names)) < len(names):
            raise ValueError("two [[lane]] tables have the same name. Give each its own.")
        if self.lane and self.command:
            raise ValueError("has both a command and [[lane]] tables. Make the command a lane, or remove it.")
        for limit in self.limits:
            if limit.on_breach == "pause" and limit.count != "runs" and not getattr(self.run, limit.count, None):
                raise ValueError(
                    f'on_breach = "pause" lets runs in progress finish, so nothing would bound their {limit.count}. '
                    'Set the same count under [run] (turns, actions, tokens or usd), or use "wait" or "trip".'
                )

    @property
    def lanes(self) -> tuple[Lane, ...]:
        return self.lane or (Lane("", self.command),)

    @property
    def limits(self) -> tuple[Limit, ...]:
        """Every limit in force. One that only warns is a trial, and so does not replace a built-in one."""
        replaced = {limit.count for limit in self.limit if not limit.kind and limit.on_breach != "warn"}
        in_lanes = (limit for lane in self.lane for limit in lane.limit)
        return (*self.limit, *in_lanes, *(limit for limit in BUILT_IN_LIMITS if limit.count not in replaced))

    @property
    def bounds_model_calls(self) -> bool:
        return any(limit.count in METERED for limit in self.limits) or any(it in METERED for it in self.run.counted)

    @property
    def secret_files(self) -> tuple[str, ...]:
        """What killcord may read and the agent should not."""
        files = (
            self.telegram.token_file if self.telegram else "",
            self.fleet.password_file if self.fleet else "",
            self.file if self.fleet and self.fleet.url_has_password else "",
            self.alerts.urls_file,
        )
        return tuple(filter(None, files))
