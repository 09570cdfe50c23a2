"""How an agent stands now. `killcord status --json`, the dashboard and the metrics all show this."""

import os
from decimal import Decimal
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from killcord.config.describe import bounds, limit_words, quiet_words
from killcord.config.schema import Config
from killcord.config.values import DAY_S
from killcord.engine.engine import Engine
from killcord.engine.records import Notice
from killcord.engine.rules.limits import Meter
from killcord.engine.rules.quiet_hours import Schedule
from killcord.engine.state import State
from killcord.engine.window import Window
from killcord.insight.log import Filter, last_records
from killcord.insight.unfed import unfed_bounds
from killcord.store import enforced, sentinel
from killcord.store.clock import Clock, boot_id
from killcord.store.folder import StateFolder, SupervisorInfo
from killcord.store.recovery import Recovered, recover
from killcord.tuning.reviews import overdue
from killcord.units import from_amount, moment, to_usd


class Gauge(Struct):
    limit: str
    count: str
    kind: tuple[str, ...]
    lane: str
    per: float
    max: Decimal
    used: Decimal
    share: float
    on_breach: str
    built_in: bool
    fleet: bool  # It counts for the whole fleet, as this host last saw it.
    frees_at: float | None  # When a full limit has room again, or else when its oldest charge leaves the window.
    empty_at: float | None


class QuietWindow(Struct):
    hours: list[str]
    active: bool
    start: float | None  # None while it is active.
    end: float | None


class Waiting(Struct):
    """A question for a person. With `retry`, it is whether an action with an unknown outcome may go again."""

    approval: str
    kind: str
    preview: str
    lane: str
    retry: bool
    asked_at: float
    expires_at: float | None


class LaneStatus(Struct):
    """The totals are those of its current start."""

    name: str
    state: Literal["running", "held", "not running"] = "not running"
    run: str = ""
    seconds: float = 0.0
    actions: int = 0
    turns: int = 0
    tokens: int = 0
    usd: Decimal = Decimal(0)
    open_runs: int = 0


class Status(Struct, kw_only=True):
    name: str
    state: Literal["locked", "running", "waiting", "not running", "never run"]
    locked: bool
    running: bool  # A supervisor answers. While locked or waiting, it has no agent.
    at: float
    last_record_at: float | None
    state_dir: str
    lock: dict[str, object] | None  # The lock file's content.
    resume: str  # These two are commands that work from any folder.
    report: str
    supervisor: SupervisorInfo | None
    limits: list[Gauge]
    quiet: QuietWindow | None
    approvals: list[Waiting]
    lanes: list[LaneStatus]
    bounds: list[str]
    unfed: list[str]
    warnings: list[str]


def read_status(folder: StateFolder, config: Config) -> Status:
    found = recover(folder, _without_detectors(config), boot_id())
    state = found.engine.state
    last_record_at = state.at or None
    now = Clock().now(found.engine)  # Allows for a clock step that the supervisor has yet to notice.
    supervisor, lock = folder.supervisor(), sentinel.find(folder.path)
    lanes = [_lane(lane.name, state, now) if supervisor else LaneStatus(lane.name) for lane in config.lanes]
    is_waiting = bool(supervisor) and not any(lane.run for lane in lanes)
    active: Literal["running", "waiting"] = "waiting" if is_waiting else "running"
    return Status(
        name=config.name,
        state="locked" if lock else active if supervisor else "not running" if last_record_at else "never run",
        locked=bool(lock),
        running=bool(supervisor),
        at=now,
        last_record_at=last_record_at,
        state_dir=folder.path,
        lock=sentinel.read(lock) if lock else None,
        resume=folder.command("resume"),
        report=folder.command("report"),
        supervisor=supervisor,
        limits=_gauges(folder, found.engine, now),
        quiet=_next_quiet(config, now),
        approvals=_waiting(state, now),
        lanes=lanes,
        bounds=bounds(config),
        unfed=unfed_bounds(found.engine, now) if last_record_at and not is_waiting else [],
        warnings=(_why_waiting(folder) if is_waiting and not lock else []) + _warnings(folder, found, supervisor, now),
    )


def _without_detectors(config: Config) -> Config:
    """What they remember is not shown, and folding it would take a third of the time."""
    loops, alerts = replace(config.loops, enabled=False), replace(config.alerts, baseline=False)
    return replace(config, loops=loops, alerts=alerts, rhythm_warning=False)


def _gauges(folder: StateFolder, engine: Engine, now: float) -> list[Gauge]:
    stepped, shared = engine.state.stepped, {}
    if engine.config.fleet:
        from killcord.fleet.memory import shared_windows

        shared = shared_windows(folder, engine.config, stepped)
    return [_gauge(meter, shared.get(meter.key), stepped, now) for meter in engine.limits.meters]


def _gauge(meter: Meter, shared: Window | None, stepped: float, now: float) -> Gauge:
    limit = meter.limit
    # The fleet's count is saved only now and then, and cannot be less than this host's.
    window = max((shared or meter.window, meter.window), key=lambda each: each.used(now - stepped))
    used = window.used(now - stepped)
    frees = window.falls_to(min(used, meter.cap) - 1)
    return Gauge(
        limit=limit_words(limit),
        count=limit.count,
        kind=limit.kind,
        lane=limit.lane,
        per=limit.per,
        max=limit.max,
        used=from_amount(limit.count, used),
        share=used / meter.cap if meter.cap else 1.0,
        on_breach=limit.on_breach,
        built_in=limit.built_in,
        fleet=bool(shared),
        frees_at=None if frees is None else frees + stepped,
        empty_at=window.times[-1] + limit.per + stepped if used else None,
    )


def _next_quiet(config: Config, now: float) -> QuietWindow | None:
    horizon = now + 15 * DAY_S
    for start, end, quiet in Schedule(config.quiet_hours).stretches(now, horizon):
        if quiet:
            hours = [quiet_words(hours) for hours in config.quiet_hours]
            return QuietWindow(hours, start == now, None if start == now else start, None if end == horizon else end)
    return None


def _waiting(state: State, now: float) -> list[Waiting]:
    waiting = []
    for approval in state.approvals.values():
        asked, expires_at = approval.asked, state.expires_at(approval)
        if approval.status == "pending" and (expires_at is None or expires_at > now):
            waiting.append(
                Waiting(asked.approval, asked.kind, asked.preview, asked.lane, asked.retry, asked.at, expires_at)
            )
    return waiting


def _lane(name: str, state: State, now: float) -> LaneStatus:
    if not (run := state.runs.get(state.processes.get(name, ""))):
        return LaneStatus(name)
    return LaneStatus(
        name=name,
        state="held" if run.holds or run.parked else "running",
        run=run.id,
        seconds=round(max(0.0, run.elapsed(state.awake(now))), 3),
        actions=run.actions,
        turns=run.turns,
        tokens=run.tokens,
        usd=to_usd(run.usd),
        open_runs=len(state.declared_runs(name)),
    )


def _why_waiting(folder: StateFolder) -> list[str]:
    """Whatever holds a start back says so in a notice."""
    recent, _ = last_records(folder.journal, Filter(), 20)
    return [f"At {moment(it.at)}: {it.text}" for it in recent if isinstance(it, Notice)][-1:]


def _warnings(folder: StateFolder, found: Recovered, supervisor: SupervisorInfo | None, now: float) -> list[str]:
    warnings = []
    if found.damage:
        warnings.append(f"The journal is damaged, so these counts may be low: {found.damage}.")
    if not supervisor and os.path.exists(folder.running) and not sentinel.find(folder.path):
        warnings.append("The last supervisor did not exit cleanly. The next start clears up after it.")
    if in_force := enforced.read(folder):
        reload = f"If the edit is yours, run: {folder.command('reload')}"
        if in_force.is_disputed:
            warnings.append(
                f"The config is disputed: {in_force.watched} changed while the agent could have edited it, "
                f"so the old bounds and the new both apply. {reload}"
            )
        elif in_force.file_changed():
            warnings.append(f"{in_force.watched} has changed, and the bounds shown are from before that. {reload}")
    if found.engine.config.observe_only:
        warnings.append("observe_only is set: bounds only warn.")
    if review := overdue(folder, found.engine.config, now):
        warnings.append(review)
    return warnings
