"""Everything the engine remembers. A checkpoint is this, as JSON."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct, field

from killcord.engine.baseline_memory import BaselineMemory
from killcord.engine.loop_memory import LoopMemory
from killcord.engine.records import Act, Asked, Done, Stopped, Trip, Turn
from killcord.engine.window import Window


class Run(Struct, omit_defaults=True):
    id: str
    name: str
    lane: str
    process: bool
    implicit: bool
    origin: float  # The awake time at which its clock read zero. Pauses move it forward.
    heard_at: float
    paused_at: float | None = None
    holds: int = 0
    parked: str = ""  # The approval that it is polling for.
    turns: int = 0
    actions: int = 0
    tokens: int = 0
    usd: int = 0
    kinds: dict[str, int] = {}
    last_done: Done | None = None
    last_args: str = ""  # The preview of that step's arguments.
    open: dict[int, None] = {}  # Steps for which a `done` may come, oldest first.
    awaited: dict[int, float | None] = {}  # Steps for which one must, with any deadline on this run's clock.
    stopped: Stopped | None = None
    stopped_at: float = 0.0
    refusals: dict[str, int] = {}
    refused_at: float = 0.0
    loops: LoopMemory = field(default_factory=LoopMemory)

    def elapsed(self, awake: float) -> float:
        return (awake if self.paused_at is None else self.paused_at) - self.origin

    def sync_pause(self, awake: float) -> None:
        """Call after changing `holds` or `parked`."""
        if self.holds or self.parked:
            if self.paused_at is None:
                self.paused_at = awake
        elif self.paused_at is not None:
            self.origin += awake - self.paused_at
            self.paused_at = None


class Approval(Struct):
    asked: Asked
    expires: float  # Steady time.
    status: Literal["pending", "approved", "rejected", "expired"] = "pending"
    reason: str = ""


class Rhythm(Struct):
    last: float = 0.0
    awake_since: float = 0.0
    gaps: int = 0
    gap_sum: float = 0.0
    gap_squares: float = 0.0


class State(Struct):
    """Three clocks: wall time; steady time, which leaves out clock steps; awake time, which also leaves out sleep."""

    n: int = 0
    at: float = 0.0
    boot: str = ""
    anchor: float = 0.0
    stepped: float = 0.0
    slept: float = 0.0
    locked: bool = False
    trip: Trip | None = None  # What locked it.
    windows: dict[str, Window] = {}
    runs: dict[str, Run] = {}
    processes: dict[str, str] = {}  # Lane to the run that is its current start.
    named: dict[str, str] = {}  # Lane and name to implicit run.
    open: dict[int, Act | Turn] = {}
    reserved: dict[int, Turn] = {}
    forgotten: int = 0  # The newest step dropped from `open` without a `done`.
    kinds: dict[str, int] = {}  # Actions by kind, since the agent last started.
    fed: dict[str, int] = {}  # Reports by count and by source, since the agent last started.
    muted: dict[str, float] = {}
    approvals: dict[str, Approval] = {}
    intents: dict[str, Act] = {}  # Keyed actions with no result.
    rhythm: Rhythm = field(default_factory=Rhythm)
    baseline: BaselineMemory = field(default_factory=BaselineMemory)

    def steady(self, now: float) -> float:
        return now - self.stepped

    def awake(self, now: float) -> float:
        return now - self.stepped - self.slept

    def is_muted(self, rule: str, now: float) -> bool:
        return self.muted.get(rule, 0.0) > now - self.stepped

    def expires_at(self, approval: Approval) -> float | None:
        """In wall time. An unknown outcome is never given up on."""
        return None if approval.asked.retry else approval.expires + self.stepped

    def declared_runs(self, lane: str) -> list[Run]:
        return [run for run in self.runs.values() if run.lane == lane and not run.process]

    def with_process(self, run: Run) -> Iterator[Run]:
        """The run, then the start of the agent that it is part of."""
        yield run
        if not run.process:
            yield self.runs[self.processes[run.lane]]
