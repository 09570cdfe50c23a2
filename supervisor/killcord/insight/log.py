"""Picks records out of the journal, and puts each in a line of words."""

import math
import os
import time
from collections.abc import Iterable, Iterator
from datetime import date, datetime, timedelta

import click
from msgspec import Struct

from killcord.config import values
from killcord.config.schema import matches
from killcord.engine import records
from killcord.engine.records import Record
from killcord.insight.steps import outcome_of
from killcord.insight.terminal import money
from killcord.store.reader import Cursor, segment_path, segments
from killcord.text import plain
from killcord.units import moment, quantity, span

VERDICTS = ("allow", "deny", "stop", "trip", "wait", "pending")

_VERDICT_OF: dict[type[Record], str] = {
    records.Act: "allow",
    records.Turn: "allow",
    records.Stopped: "stop",
    records.Trip: "trip",
    records.Held: "wait",
    records.Asked: "pending",
}
_COLOURS = {"deny": "yellow", "stop": "red", "trip": "red", "wait": "cyan", "pending": "cyan", "notice": "yellow"}
_MTIME_SLACK_S = 60
_FOLLOW_EVERY_S = 0.1


def verdict_of(record: Record) -> str:
    return record.verdict if isinstance(record, records.Refused) else _VERDICT_OF.get(type(record), "")


class Filter(Struct, frozen=True):
    run: str | None = None
    lane: str | None = None
    kinds: tuple[str, ...] = ()
    verdicts: tuple[str, ...] = ()
    since: float = -math.inf
    until: float = math.inf

    def pick(self, batch: list[Record]) -> list[Record]:
        picked = [record for record in batch if self.since <= record.at <= self.until]
        for name, wanted in (("run", self.run), ("lane", self.lane)):
            if wanted is not None:
                picked = [record for record in picked if getattr(record, name, None) == wanted]
        if self.verdicts:
            picked = [record for record in picked if verdict_of(record) in self.verdicts]
        if self.kinds:
            seen = {getattr(record, "kind", "") for record in picked}
            kinds = {kind for kind in seen if kind and matches(self.kinds, kind)}
            picked = [record for record in picked if getattr(record, "kind", "") in kinds]
        return picked


def parse_time(text: str, now: float) -> float:
    """`2h` (ago), `03:10` (the last one), `today` or `2027-01-02 03:10`: local unless it has an offset."""
    text = text.strip()
    if (days := {"today": 0, "yesterday": 1}.get(text.lower())) is not None:
        text = str(date.fromtimestamp(now) - timedelta(days))
    try:
        return now - values.duration(text.lower().removesuffix("ago"))
    except ValueError:
        pass
    try:
        second = values.time_of_day(text)
    except ValueError:
        return datetime.fromisoformat(text).timestamp()
    today = datetime.combine(date.fromtimestamp(now), datetime.min.time()) + timedelta(seconds=second)
    return (today if today.timestamp() <= now else today - timedelta(1)).timestamp()


def cursor_since(journal: str, since: float) -> Cursor:
    """Skips the files that were last written before `since`."""
    cursor = Cursor(journal)
    for segment in segments(journal):
        cursor.segment = segment
        try:
            if os.path.getmtime(segment_path(journal, segment)) >= since - _MTIME_SLACK_S:
                break
        except FileNotFoundError:  # Retention took it.
            continue
    return cursor


def last_records(journal: str, chosen: Filter, count: int) -> tuple[list[Record], Cursor]:
    """Reads backwards, a file at a time. The cursor is where the newest file ended."""
    found: list[Record] = []
    end = None
    oldest = cursor_since(journal, chosen.since).segment
    for segment in reversed(segments(journal)):
        if segment < oldest or (end and len(found) >= count):
            break
        cursor = Cursor(journal, segment)
        batch = next(cursor.batches(), [])
        if cursor.segment == segment:
            found, end = chosen.pick(batch) + found, end or cursor
    return found[max(0, len(found) - count) :], end or Cursor(journal)


def follow(cursor: Cursor) -> Iterator[list[Record]]:
    while True:
        yield from cursor.batches()
        time.sleep(_FOLLOW_EVERY_S)


def lines(found: Iterable[Record]) -> list[str]:
    """A clock record that tells of no jump and no sleep is only bookkeeping."""
    return [_line(it) for it in found if type(it) is not records.Clock or it.step or it.slept]


def _line(record: Record) -> str:
    word = verdict_of(record) or type(record).__name__.lower()
    place = "/".join(filter(None, (getattr(record, "lane", ""), getattr(record, "run", ""))))
    stamp = datetime.fromtimestamp(record.at).isoformat(" ", "milliseconds")
    label = click.style(f"{plain(word):8}", fg=_COLOURS[word]) if word in _COLOURS else f"{plain(word):8}"
    return f"{stamp}  {label} {plain(f'{place:7} {words(record)}')}".rstrip()


def words(record: Record) -> str:
    """What happened. It holds the agent's text as it came."""
    match record:
        case records.Act():
            return f"{record.kind} {record.preview}"
        case records.Turn():
            return f"model call {record.kind}"
        case records.Done():
            return f"{record.kind or 'model call'} {result_words(record)}"
        case records.Refused():
            return f"{record.kind or record.op} {record.preview}".rstrip() + f": {record.reason}"
        case records.Held():
            return f"{record.kind} is held by {record.rule}" + (
                f" until {moment(record.until)}" if record.until else ""
            )
        case records.Begin():
            return "the agent started" if record.process else record.name
        case records.End():
            report = record.report
            took = f"{report.outcome} after {span(report.seconds)}" if report else ""
            return took + ("" if record.status is None else f", exit status {record.status}")
        case records.Stopped() | records.Trip():
            return f"{record.rule.partition(':')[0]}: {record.reason}"
        case records.Crash():
            return f"the agent exited with status {record.status}"
        case records.Resume():
            return "unlocked, with a fresh budget" if record.reset else "unlocked"
        case records.Notice():
            return record.text
        case records.Reload():
            return "; ".join(record.changes) or "nothing changed"
        case records.Asked():
            return f"{record.approval}: {'may it go again? ' * record.retry}{record.kind} {record.preview}"
        case records.Answered():
            by = f" by {record.by}" if record.by else ""
            return f"{record.approval} {record.status}{by}" + (f": {record.reason}" if record.reason else "")
        case records.Adopted():
            return f"another host began {record.kind} {record.preview} and recorded no result"
        case records.Resolved():
            return f"{record.kind} {'happened' if record.happened else 'did not happen'}"
        case records.Clock():
            jump = f"the clock jumped {'back ' * (record.step < 0)}{span(abs(record.step))}" if record.step else ""
            sleep = f"asleep for {span(record.slept)}" if record.slept else ""
            return ", ".join(filter(None, (jump, sleep)))
    return ""


def result_words(done: records.Done) -> str:
    parts = [f"{outcome_of(done)} in {span(done.seconds)}"]
    parts += [quantity("tokens", done.tokens)] if done.tokens else []
    parts += [money(done.usd) + " (estimated)" * done.estimated] if done.usd else []
    return ", ".join(parts) + (f" -> {done.preview}" if done.preview else "")
