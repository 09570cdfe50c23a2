"""`killcord status` as a person reads it."""

import math
from collections.abc import Sequence
from datetime import datetime

import click
import msgspec

from killcord.engine.records import Report
from killcord.insight.status import Gauge, QuietWindow, Status, Waiting
from killcord.insight.terminal import amount, bar, items, money, percent, sections, table, when
from killcord.messages import lock_lines
from killcord.text import plain
from killcord.units import span

_COLOURS = {"locked": "red", "running": "green", "waiting": "yellow"}
_GAUGE_HEADER = ("", "", "used", "", "on breach", "")


def overview_lines(agents: Sequence[Status]) -> list[str]:
    if not agents:
        return ["No agent has run as this user. Start one with: killcord run -- COMMAND"]
    rows = []
    for agent in agents:
        fullest = max(agent.limits, key=lambda gauge: gauge.share)
        notes = [str(agent.lock["reason"])] if agent.lock else []
        notes += [f"{len(agent.approvals)} waiting for a person"] if agent.approvals else []
        notes += ["quiet hours"] if agent.quiet and agent.quiet.active else []
        notes += [f"{len(agent.unfed)} unfed"] if agent.unfed and agent.running else []
        notes += ["see its warnings"] if agent.warnings else []
        last = f"{span(agent.at - agent.last_record_at)} ago" if agent.last_record_at else "never"
        use = f"{bar(fullest.share)} {amount(fullest.count, fullest.used)} of {plain(fullest.limit)}"
        rows.append([plain(agent.name), _state(agent), last, use, plain("; ".join(notes))])
    header = ("agent", "state", "last record", "fullest limit", "")
    return [*table(rows, header=header), "", "For one agent: killcord status --name AGENT"]


def status_lines(status: Status) -> list[str]:
    lines = [f"{click.style(plain(status.name), bold=True)}: {_state(status)}{_since(status)}"]
    if status.lock:
        lines += ["", *items(lock_words(status), "red"), *items([f"See the steps that led to it: {status.report}"])]
    titled = {
        "Warnings": items(status.warnings, "yellow"),
        "Waiting for a person": _approvals(status),
        "Limits": table([_gauge(gauge, status.at) for gauge in status.limits], header=_GAUGE_HEADER, right=(1, 2)),
        "Quiet hours": items([quiet_window_words(status.quiet, status.at)]) if status.quiet else [],
        "Lanes" if status.lanes[0].name else "This start": _lanes(status),
        "Bounds that nothing is feeding": items(status.unfed, "yellow"),
        "Other bounds in force": items(status.bounds[len(status.limits) :]),
        "Containment": items(containment_words(status)),
    }
    return lines + sections(titled)


def lock_words(status: Status) -> list[str]:
    """Anyone may have written the lock file, so its report is shown only if it is one."""
    lock = status.lock or {}
    try:
        report = msgspec.convert(lock.get("report"), Report)
    except msgspec.ValidationError:
        report = None
    lines = lock_lines(str(lock.get("rule")), str(lock.get("reason")), report, status.resume)
    if survivors := lock.get("survivors"):
        lines.insert(1, plain(f"These processes survived the kill: {survivors}"))
    return lines


def containment_words(status: Status) -> list[str]:
    """It is not known until the agent has started."""
    info = status.supervisor
    return [info.containment, *info.notes] if info and info.containment else []


def _state(status: Status) -> str:
    word = "LOCKED" if status.locked else status.state
    return click.style(word, fg=_COLOURS.get(status.state), bold=status.locked)


def _since(status: Status) -> str:
    if status.lock:
        try:
            return f" since {when(datetime.fromisoformat(str(status.lock['detected_at'])).timestamp(), status.at)}"
        except (KeyError, ValueError, OverflowError):  # It was written by hand.
            return ""
    if info := status.supervisor:
        kind = "service" if info.service else "supervisor"
        to_start = " to start the agent" if status.state == "waiting" else ""
        return f"{to_start} ({kind} pid {info.pid}, up {span(max(0, status.at - info.started_at))})"
    return f"; last record {when(status.last_record_at, status.at)}" if status.last_record_at else ""


def _gauge(gauge: Gauge, now: float) -> list[str]:
    words = f"of {plain(gauge.limit)}{' (built in)' * gauge.built_in}{' across the fleet' * gauge.fleet}"
    used = amount(gauge.count, gauge.used)
    return [bar(gauge.share), percent(gauge.share), used, words, gauge.on_breach, frees_words(gauge, now)]


def frees_words(gauge: Gauge, now: float) -> str:
    if gauge.share >= 1:
        return f"full until {when(gauge.frees_at, now)}" if gauge.frees_at else "never has room"
    if gauge.frees_at and gauge.empty_at:
        first, last = (span(math.ceil(at - now)) for at in (gauge.frees_at, gauge.empty_at))
        return f"frees up in {last}" if first == last else f"frees up in {first}, fully in {last}"
    return ""


def quiet_window_words(quiet: QuietWindow, now: float) -> str:
    if quiet.start:
        return f"next from {when(quiet.start, now)}" + (f", for {span(quiet.end - quiet.start)}" if quiet.end else "")
    return "in force now" + (f", until {when(quiet.end, now)}" if quiet.end else "")


def _approvals(status: Status) -> list[str]:
    def row(waiting: Waiting) -> list[str]:
        question = "outcome unknown; may it go again? " if waiting.retry else ""
        lane = f"[{waiting.lane}] " if waiting.lane else ""
        what = plain(f"{lane}{question}{waiting.kind} {waiting.preview}")
        return [plain(waiting.approval), f"{span(status.at - waiting.asked_at)} ago", what]

    rows = table([row(waiting) for waiting in status.approvals])
    return [*rows, "  Answer with `killcord approve ID` or `killcord reject ID`."] if rows else []


def _lanes(status: Status) -> list[str]:
    named = bool(status.lanes[0].name)
    rows = []
    for lane in status.lanes:
        if lane.run:
            counts = [f"{count:,}" for count in (lane.actions, lane.turns, lane.tokens, lane.open_runs)]
            rows.append([lane.name, lane.state, lane.run, span(lane.seconds), *counts, money(lane.usd)][not named :])
        elif named:
            rows.append([lane.name, lane.state, *[""] * 7])
    header = ["lane", "state", "run", "time", "actions", "turns", "tokens", "open runs", "cost"][not named :]
    return table(rows, header=header, right=range(2 + named, 9)) if rows else []
