"""One run, step by step: each request joined to its result."""

from bisect import bisect_right
from collections.abc import Iterable
from decimal import Decimal

from msgspec import Struct

from killcord.engine import records
from killcord.engine.records import Record, Report
from killcord.errors import KillcordError
from killcord.store.reader import Cursor, segments

_MOST_STEPS = 10_000


class StepView(Struct):
    id: int
    at: float
    op: str  # act, turn or begin.
    kind: str
    run: str
    lane: str
    preview: str
    verdict: str = "allow"
    outcome: str = ""  # ok, empty, failed or unknown; "" if no result was reported.
    result: str = ""  # For a refusal, the reason.
    seconds: float | None = None
    tokens: int = 0
    usd: Decimal | None = None


class RunView(Struct):
    run: str
    name: str
    lane: str
    began_at: float
    report: Report | None  # None while it is open.
    steps: list[StepView]
    omitted: int  # Earlier steps, past what is listed.


def outcome_of(done: records.Done) -> str:
    return "unknown" if done.unknown else "failed" if done.error else "empty" if done.empty else "ok"


def join_steps(found: Iterable[Record], steps: dict[int, StepView]) -> dict[int, StepView]:
    for it in found:
        if isinstance(it, records.Step):
            op = "turn" if isinstance(it, records.Turn) else "act"
            steps[it.n] = StepView(it.n, it.at, op, it.kind, it.run, it.lane, it.preview)
        elif isinstance(it, records.Refused):
            steps[it.n] = StepView(it.n, it.at, it.op, it.kind, it.run, it.lane, it.preview, it.verdict, "", it.reason)
        elif isinstance(it, records.Done) and (step := steps.get(it.id)):
            step.outcome, step.result, step.seconds = outcome_of(it), it.preview, it.seconds
            step.kind, step.tokens, step.usd = step.kind or it.model, it.tokens, it.usd
    return steps


def read_run(journal: str, run: str) -> RunView:
    """A start of the agent includes the steps of the runs that it declared."""
    run = "r" + run.strip().lower().removeprefix("r")
    view: RunView | None = None
    steps: dict[int, StepView] = {}
    whole_lane = ended = False
    number = int(run[1:]) if run[1:].isdecimal() and len(run) < 20 else 0  # A run is named for its `begin` record.
    for batch in Cursor(journal, _segment_of(journal, number)).batches():
        own = []
        for record in batch:
            if isinstance(record, records.Begin) and record.run == run:
                view, whole_lane = RunView(run, record.name, record.lane, record.at, None, [], 0), record.process
            elif view and isinstance(record, records.End | records.Stopped | records.Trip) and record.run == run:
                if not view.report or view.report.rule is None or (record.report and record.report.rule):
                    view.report = record.report
                ended |= isinstance(record, records.End)
            elif not view or (ended and not isinstance(record, records.Done)):  # A model call's bill may come late.
                continue
            elif getattr(record, "run", "") == run or (whole_lane and getattr(record, "lane", "") == view.lane):
                own.append(record)
        if view:
            for old in list(join_steps(own, steps))[:-_MOST_STEPS]:
                del steps[old]
                view.omitted += 1
        if ended or (not view and batch and batch[-1].n >= number):
            break
    if not view:
        raise KillcordError(f"the journal has no run called {run!r}. `killcord log` shows each record's run.")
    view.steps = list(steps.values())
    return view


def _segment_of(journal: str, number: int) -> int:
    def first_number(segment: int) -> int:
        return next((record.n for record in Cursor(journal, segment).read()), number + 1)

    found = segments(journal)
    return found[max(0, bisect_right(found, number, key=first_number) - 1)] if found else 0
