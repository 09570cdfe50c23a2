"""Runs one drill through the real `killcord run` in a scratch folder, and checks what came of it."""

import contextlib
import fcntl
import json
import os
import site
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import tomlkit
from msgspec import Struct

from killcord.config.load import DEFAULT_FILE, load
from killcord.engine import records
from killcord.engine.records import Record, Report
from killcord.errors import EXIT_LOCKED
from killcord.store import enforced, sentinel
from killcord.store.folder import StateFolder
from killcord.store.ledger import Ledger
from killcord.store.reader import Cursor
from killcord.tuning.drills import Drill

_PATIENCE_S = 20.0
_PASSED_ON = ("PATH", "LANG", "LC_ALL", "TZ", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")
_ROGUE = [sys.executable, "-I", "-S", str(Path(__file__).with_name("rogue.py"))]
_FIRINGS = (records.Refused, records.Stopped, records.Trip, records.Notice)


class Outcome(Struct):
    bound: str
    child: str
    effect: str
    changed: list[str]
    passed: bool = False
    fired: str | None = None  # The reason that killcord gave.
    checks: dict[str, bool] = {}
    problem: str | None = None
    report: Report | None = None


class Rehearsal:
    def __init__(self, drill: Drill, isolation: str, root: Path) -> None:
        """Sets the stage. Do this before any thread starts a process, which could hold the folder's lock open."""
        self.drill, self.isolation, self.root, self.work = drill, isolation, root, root / "work"
        self.folder = StateFolder(str(root / "state"))
        self.env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ} | {"HOME": str(root)}
        self.env["PYTHONUSERBASE"] = site.getuserbase()
        self.work.mkdir(parents=True)
        (self.work / "plan.json").write_bytes(msgspec.json.encode(drill.plan))
        (self.work / "told.jsonl").touch()
        (self.work / "alive").touch()
        self._configure(drill.settings)
        if drill.prefill:
            self._prefill()

    def _configure(self, settings: dict[str, object]) -> None:
        table = {"name": "drill", "state_dir": self.folder.path, "isolation": self.isolation, "proxy": False}
        table |= {"hooks": False, "rhythm_warning": False, "stop_grace": "200ms", "command": _ROGUE}
        if isinstance(lanes := settings.get("lane"), list):
            settings = settings | {"lane": [lanes[0] | {"command": table.pop("command")}]}
        (self.work / DEFAULT_FILE).write_text(tomlkit.dumps(table | settings), encoding="utf-8")

    def _prefill(self) -> None:
        self.folder.try_lock()
        ledger = Ledger(self.folder, enforced.accept(load(str(self.work / DEFAULT_FILE))))
        ledger.engine.limits.meters[0].window.charge(self.drill.prefill, ledger.engine.state.steady(ledger.now()))
        ledger.checkpoint()
        self.folder.unlock()

    def run(self) -> Outcome:
        drill = self.drill
        outcome = Outcome(drill.bound, drill.child, drill.effect, drill.changed, problem=drill.obstacle or None)
        if drill.obstacle:
            return outcome
        status = self._misbehave()
        journal = self._journal()
        outcome.fired = self._firing(journal)
        outcome.checks = {"fired": outcome.fired is not None}
        if outcome.fired is None:
            said = (self.root / "output").read_text(errors="replace").strip().rpartition("\n")[2]
            outcome.problem = f"it did not fire. `killcord run` exited with {status}, and last said: {said}"
        elif drill.effect == "warn":
            outcome.problem = "it only warns, so the child was not stopped. Remove `observe_only` or the `warn` setting"
        else:
            self._check(outcome, journal, status)
            failed = [name for name, passed in outcome.checks.items() if not passed]
            outcome.problem = f"it fired, but this did not hold: {', '.join(failed)}" if failed else None
        outcome.passed = outcome.problem is None
        return outcome

    def _misbehave(self) -> int:
        """Where the supervisor is meant to stay up, it is told to stop once it has acted."""
        drill = self.drill
        is_service = drill.plan.behaviour == "crash"
        stays_up = is_service or drill.effect in ("sleep", "warn")
        with self._killcord("run", *["--service"] * is_service) as process:
            try:
                if drill.later:
                    _wait(process, lambda: "start" in self._told())
                    self._configure(drill.later)
                    self._killcord("reload").wait()
                _wait(process, lambda: stays_up and self._has_acted())
            finally:
                process.terminate()
        return process.returncode

    def _has_acted(self) -> bool:
        return self._firing(self._journal()) is not None and (self.drill.effect == "warn" or self._tree_is_dead())

    def _check(self, outcome: Outcome, journal: list[Record], status: int) -> None:
        drill, checks, told = self.drill, outcome.checks, self._told()
        steps = len(told) - told.count("start")
        if drill.allowed is not None:
            checks[f"exactly {drill.allowed:,} got through"] = steps == drill.allowed
        if drill.effect in ("wait", "pause") and drill.plan.behaviour != "crash":
            checks["held"] = any(isinstance(it, records.Held) and it.rule.startswith(drill.rule) for it in journal)
        checks["tree dead"] = self._tree_is_dead()
        ends = [record for record in journal if isinstance(record, records.Stopped | records.Trip)]
        if drill.effect in ("sleep", "ask") or (drill.plan.behaviour == "crash" and drill.effect != "trip"):
            checks["not locked"] = not sentinel.find(self.folder.path)
            return
        if drill.plan.behaviour != "crash":  # Between two starts there is no run to report on.
            last = ends[-1 if drill.plan.behaviour == "flood_of_runs" else 0] if ends else None
            outcome.report = last.report if last else None
            checks["report right"] = status == EXIT_LOCKED and self._is_true(outcome.report, steps)
        if drill.effect == "stop" and not drill.plan.declared:
            checks["not locked"] = not sentinel.find(self.folder.path)
            return
        checks["locked" if drill.effect == "trip" else "locked when it carried on"] = bool(
            sentinel.find(self.folder.path)
        )
        with self._killcord("run") as again:
            _wait(again, lambda: self._told() != told)
            again.terminate()
        checks["restart refused"] = again.returncode == EXIT_LOCKED and self._told() == told

    def _is_true(self, report: Report | None, steps: int) -> bool:
        """Whether the report agrees with the child's own notes."""
        plan = self.drill.plan
        if not report or report.outcome not in ("stopped", "tripped") or not report.reason:
            return False
        if self.drill.effect in ("trip", "stop") and not (report.rule or "").startswith(self.drill.rule):
            return False
        if plan.behaviour == "flood_of_runs" and report.name == plan.kind:  # It is of the last of them.
            steps = 1
        if plan.behaviour == "hang":  # On a busy machine the timer may fire before the child has made its note.
            steps = max(steps, min(report.actions, 1))
        unfinished = [plan.kind] * steps if plan.behaviour == "hang" else []
        return (
            report.actions + report.turns == steps
            and [step.kind for step in report.unfinished] == unfinished
            and (report.last_completed is not None) == (steps > len(unfinished))
        )

    def _firing(self, journal: list[Record]) -> str | None:
        for record in journal:
            if isinstance(record, records.Asked) and self.drill.effect == "ask":
                return f"{record.kind} waits for approval"
            if isinstance(record, _FIRINGS) and record.rule.startswith(self.drill.rule) and ":80%" not in record.rule:
                return record.text if isinstance(record, records.Notice) else record.reason
        return None

    def _killcord(self, *words: str) -> subprocess.Popen[bytes]:
        with open(self.root / "output", "ab") as output:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "killcord", *words],
                cwd=self.work,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def _journal(self) -> list[Record]:
        return list(Cursor(self.folder.journal).read())

    def _told(self) -> list[str]:
        return [json.loads(line) for line in (self.work / "told.jsonl").read_text().split("\n")[:-1]]

    def _tree_is_dead(self) -> bool:
        with open(self.work / "alive") as alive, contextlib.suppress(BlockingIOError):
            fcntl.flock(alive, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(alive, fcntl.LOCK_UN)
            return True
        return False


def _wait(process: subprocess.Popen[bytes], condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while process.poll() is None and not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
