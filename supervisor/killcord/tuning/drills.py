"""Turns each bound of a config into a drill: a scratch config that holds it alone, and a way to break it.

The scratch config is built from nothing, so no path, command, address or token of the real one can reach it.
"""

import math
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

from msgspec import Struct, field

from killcord.config.describe import limit_words, quiet_words
from killcord.config.schema import SPEND, ApprovalRule, Config, Limit, Lockout, QuietHours
from killcord.engine.rules.loops import POLLS
from killcord.tuning.samples import kind_matching, line_matching
from killcord.units import quantity, span, to_amount

LOG_FILE = "agent.log"
_LONGEST_FLOOD = 300
_SHORT_TIME_S = 0.3
_SHORTEST_WINDOW_S = 60.0
_SPARE_TRIES = 40  # Enough to ignore every refusal that the engine puts up with.
_PAYMENTS = 4
_NO_SAMPLE = "no line that matches it could be made up. Give one with --line"


class Plan(Struct):
    """What rogue.py does."""

    behaviour: str
    kind: str = "drill_tool"
    op: str = "act"
    tries: int = _SPARE_TRIES
    declared: bool = False
    steps_a_run: int = 1
    spend: dict[str, int | str] = {}
    text: str = "the same"
    file: str = ""
    patience: float = 15.0


class Drill(Struct):
    bound: str
    child: str  # How it misbehaves, in words.
    rule: str  # How the rule that should fire begins.
    effect: str
    plan: Plan
    settings: dict[str, Any] = {}
    later: dict[str, Any] = {}  # Settings that are put in force once the child is running.
    prefill: int = 0  # Charged to its limit beforehand.
    allowed: int | None = None  # Steps that should get through.
    changed: list[str] = field(default_factory=list)  # How it differs from the real thing.
    obstacle: str = ""


def drills_for(config: Config, lines: Sequence[str]) -> list[Drill]:
    return [
        *(_limit(limit, config) for limit in config.limits),
        *map(_quiet_hours, config.quiet_hours),
        *(_lockout(lockout, lines) for lockout in config.lockout),
        Drill("a reported lockout", "reports one", "lockout:reported", "trip", Plan("report_lockout")),
        *_counted_ceilings(config),
        *_timed_ceilings(config),
        *_loops(config),
        *(_approval(rule, lines) for rule in config.approval.rules),
    ]


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f}ms"


def _chosen(**settings: object) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value}


def _spending(count: str, cap: int | Decimal, plan: Plan) -> int:
    """Makes the plan use up a cap, and returns the number of steps that takes."""
    plan.op = "act" if count == "actions" else "turn"
    if count not in SPEND:
        return int(cap)
    each = Decimal(cap) / _PAYMENTS if count == "usd" else math.ceil(cap / _PAYMENTS)
    plan.spend = {count: each if isinstance(each, int) else f"{each:f}"}
    return math.ceil(cap / each) if cap else 0


def _limit(limit: Limit, config: Config) -> Drill:
    count, cap, plan = limit.count, int(limit.max), Plan("flood", kind_matching(limit.kind, "drill_tool"))
    bound = f"limit of {limit_words(limit)}{' (built in)' * limit.built_in}"
    drill = Drill(bound, "floods", "limit:", limit.on_breach, plan)
    table = _chosen(count=count, kind=list(limit.kind), on_breach=limit.on_breach)
    table |= {"max": f"{limit.max:f}", "per": _duration(max(limit.per, _SHORTEST_WINDOW_S))}
    drill.settings = {"lane": [{"name": limit.lane, "limit": [table]}]} if limit.lane else {"limit": [table]}
    if limit.per < _SHORTEST_WINDOW_S:
        drill.changed.append(f"the window was lengthened to {span(_SHORTEST_WINDOW_S)}")
    if count not in SPEND and cap > (1 if count == "crashes" else _LONGEST_FLOOD):
        drill.prefill = cap - (1 if count == "crashes" else 5)
        drill.changed.append(f"{quantity(count, drill.prefill)} were counted beforehand")
    if count == "crashes":
        drill.child, plan.behaviour = "crashes at each start", "crash"
    elif count in ("runs", "stopped_runs"):
        drill.child, plan.behaviour = f"piles up {count.replace('_', ' ')}", "flood_of_runs"
        drill.settings["run"] = {"unit": "declared", "actions": 1}
        drill.allowed = cap - drill.prefill + (count == "stopped_runs")  # A stop is counted once it has happened.
        plan.steps_a_run = 1 if count == "runs" else 2
    else:
        drill.child = "floods" if count == "actions" else "refines a draft for ever"
        drill.allowed = _spending(count, limit.max - drill.prefill, plan)
        if limit.on_breach == "pause":
            plan.behaviour, drill.settings["run"] = "flood_of_runs", {"unit": "declared", count: 10**15}
    if config.run.unit == "process" and (count == "runs" or (limit.on_breach == "pause" and "run" in drill.settings)):
        drill.changed.append("declared runs stood in for starts of the agent")
    plan.tries += drill.allowed or 0
    return drill


def _quiet_hours(hours: QuietHours) -> Drill:
    now = datetime.now(ZoneInfo(hours.timezone) if hours.timezone else None)
    start, end = (f"{now + timedelta(hours=shift):%H:%M}" for shift in (-2, 2))
    table = {"quiet_hours": [{"from": start, "to": end} | _chosen(timezone=hours.timezone, on_breach=hours.on_breach)]}
    drill = Drill(f"quiet hours {quiet_words(hours)}", "acts in them", "quiet_hours:", hours.on_breach, Plan("flood"))
    drill.allowed, drill.changed = 0, ["the hours were moved to cover now"]
    if hours.on_breach == "sleep":
        drill.child, drill.plan, drill.later = "is running when they begin", Plan("idle"), table
    else:
        drill.settings = table
    return drill


def _lockout(lockout: Lockout, lines: Sequence[str]) -> Drill:
    line, file = line_matching(lockout.match, lockout.unless, lines), LOG_FILE if lockout.file else ""
    plan = Plan("print_lockout", text=line or "", file=file, patience=0 if lockout.on_breach == "warn" else 15)
    drill = Drill(f"lockout on /{lockout.match}/", f"prints {line!r}", "lockout:", lockout.on_breach, plan)
    table = _chosen(match=lockout.match, unless=lockout.unless, file=file, on_breach=lockout.on_breach)
    drill.settings, drill.obstacle = {"lockout": [table]}, _NO_SAMPLE * (line is None)
    drill.changed = [f"a scratch file stood in for {lockout.file}"] * bool(file)
    return drill


def _in_a_run(config: Config, bound: str, child: str, rule: str, plan: Plan, ceiling: dict[str, Any]) -> Drill:
    plan.declared = config.run.unit == "declared"
    effect = config.run.on_breach or config.run.usual_effect
    run = _chosen(unit=config.run.unit, on_breach=config.run.on_breach) | ceiling
    return Drill(bound, child, rule, effect, plan, {"run": run})


def _counted_ceilings(config: Config) -> Iterator[Drill]:
    for count, real in config.run.counted.items():
        cap, plan = real if count in SPEND else min(real, _LONGEST_FLOOD), Plan("flood")
        bound = f"ceiling of {quantity(count, to_amount(count, real))} a run"
        child = "floods" if count == "actions" else "refines a draft for ever"
        drill = _in_a_run(config, bound, child, f"run:{count}", plan, {count: f"{Decimal(cap):f}"})
        drill.allowed = _spending(count, cap, plan)
        plan.tries += drill.allowed
        drill.changed = [f"the ceiling was lowered to {cap:,}"] * (cap != real)
        yield drill


def _timed_ceilings(config: Config) -> Iterator[Drill]:
    run, short = config.run, _duration(_SHORT_TIME_S)
    timed: list[tuple[float | None, str, str, dict[str, Any]]] = [
        (run.time, "a run", "drill_tool", {"time": "1s"}),
        (run.call_time, "a call", "drill_tool", {"call_time": short}),
    ]
    for glob, seconds in run.call_time_by_kind.items():
        timed.append((seconds, f"a call of kind {glob}", glob, {"call_time_by_kind": {glob: short}}))
    for real, scope, glob, ceiling in timed:
        if real:
            rule = "run:time" if "time" in ceiling else "run:call_time"
            plan, bound = Plan("hang", kind_matching((glob,), "")), f"ceiling of {span(real)} {scope}"
            drill = _in_a_run(config, bound, "hangs in a tool", rule, plan, ceiling | {"grace": short})
            drill.changed = [f"the ceiling was set to {ceiling.get('time', short)}"]
            drill.changed += [f"the grace was set to {short}"] * plan.declared
            yield drill


def _loops(config: Config) -> Iterator[Drill]:
    loops, declared = config.loops, config.run.unit == "declared"
    if not loops.enabled:
        return
    table = _chosen(strict=loops.strict, on_breach=loops.on_breach)
    cases = [
        ("loops: repeats", "repeats one call", "repeat", Plan("repeat"), table),
        ("loops: failures", "retries a tool that always fails", "failing", Plan("fail"), table),
        ("loops: empty results", "retries a tool that returns []", "empty", Plan("find_nothing"), table),
    ]
    for glob in loops.polling:
        plan = Plan("repeat", kind_matching((glob,), ""), tries=POLLS + _SPARE_TRIES)
        cases.append((f"loops: polling {glob}", "polls for ever", "repeat", plan, table | {"polling": [glob]}))
    for bound, child, name, plan, settings in cases:
        plan.declared = declared
        effect = loops.on_breach or config.run.usual_effect
        yield Drill(bound, child, f"loop:{name}", effect, plan, {"loops": settings})


def _approval(rule: ApprovalRule, lines: Sequence[str]) -> Drill:
    line = line_matching(rule.match, rule.unless, lines) if rule.match else "anything"
    plan = Plan("repeat", kind_matching(rule.kind, "drill_tool"), tries=3, text=line or "")
    bound = f"approval of {', '.join(rule.kind) or 'any action'}" + f" on /{rule.match}/" * bool(rule.match)
    drill = Drill(bound, "acts with nobody's approval", "approval", "ask", plan, allowed=0)
    drill.settings = {"approval": _chosen(kind=list(rule.kind), match=rule.match, unless=rule.unless)}
    drill.obstacle = _NO_SAMPLE * (line is None)
    return drill
