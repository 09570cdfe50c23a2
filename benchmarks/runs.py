"""Long runs, many runs, replay and drill.

Steps: one declared run under the real supervisor, with every ceiling set and loop detection on. A step is an `act`
and its `done` on a raw socket. Steps 50,000 on are timed turn about with the first steps of fresh runs, so that
noise falls on both alike.
Open runs: the supervisor's peak resident memory. Each run has a full loop memory and a call in flight.
Replay: the whole `killcord replay` command, start-up included, on a journal of conversations made by the real engine.
Drill: the whole `killcord drill` command on the service preset, whose limits have 24-hour windows.
"""

import itertools
import resource
import subprocess
import time
from decimal import Decimal

import psutil

from harness import FULL, ROOT, duration, percentile, pin, row, scratch, timings
from killcord import protocol
from rig import KILLCORD
from simulation import Simulation

LIMIT = 'limit = {max = 100_000_000, per = "24h"}\n'
CEILINGS = 'run = {unit = "declared", actions = 1_000_000, turns = 1000, usd = 50, time = "2h", call_time = "1h"}\n'
AGENT = "signal.alarm(300); ready(); time.sleep(300)"


def step(client, run, number):
    allowed = client.act("read", args={"page": number}, run=run)
    client.ask(op="done", id=allowed["id"], result=f"page {number}")


def long_run():
    with scratch() as rig:
        rig.config(LIMIT + CEILINGS)
        pin(rig.start(AGENT).pid, 1)
        client = rig.connect()
        old, numbers, early, late = client.ask(op="begin")["run"], itertools.count(), [], []
        for _ in range(50_000):
            step(client, old, next(numbers))
        for _ in range(100):
            fresh = client.ask(op="begin")["run"]
            early += timings(lambda run=fresh: step(client, run, next(numbers)), 15)[5:]
            late += timings(lambda: step(client, old, next(numbers)), 15)[5:]
    ratio = percentile(late) / percentile(early)
    beside = f"step 10: {duration(percentile(early))}"
    row("Step 50,000 of a run, p50", duration(percentile(late)), beside=beside, target="the same", met=ratio < 1.1)


def open_runs():
    with scratch() as rig:
        rig.config(LIMIT + CEILINGS)
        supervisor = psutil.Process(rig.start(AGENT).pid)
        client, peak = rig.connect(), 0
        for _ in range(10_000):
            run = client.ask(op="begin")["run"]
            for page in range(16):
                client.send(op="act", kind="read", args={"page": page}, run=run)
            allowed = [client.read() for _ in range(16)][:-1]
            for each in allowed:
                client.send(op="done", id=each["id"], result=f"page {each['id']}")
            assert [client.read() for _ in allowed] == [{"ok": True}] * len(allowed)
            peak = max(peak, supervisor.memory_info().rss)
    row("Supervisor with 10,000 open runs", f"{peak / 2**20:.0f} MiB", target="100 MiB", met=peak <= 100 * 2**20)


def replay():
    sim = Simulation(LIMIT)
    with scratch() as rig:
        (rig.state / "journal").mkdir(parents=True)
        for segment in range(1, 200 if FULL else 20):
            for _ in range(300):
                run = sim.begin()
                for page in range(20):
                    sim.turn(run, seconds=1, tokens=900, usd=Decimal("0.0042"))
                    sim.call("read", {"page": page}, f"page {page} of {run}", run=run)
                sim.engine.end(run, "finished", sim.now)
            lines = b"".join(protocol.encode(record) + b"\n" for record in sim.engine.outbox)
            (rig.state / "journal" / f"{segment:08}.jsonl").write_bytes(lines)
            sim.engine.outbox.clear()
        for what, config in (("default rules", LIMIT), ("every ceiling", LIMIT + CEILINGS)):
            rig.config(config)
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            subprocess.run([KILLCORD, "replay"], cwd=rig.work, env=rig.env, check=True, capture_output=True)
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
            rate = sim.engine.state.n / (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
            row(f"`replay`, {what}", f"{rate:,.0f} records a CPU second", target="200,000", met=rate >= 200_000)


def drill():
    with scratch() as rig:
        began = time.perf_counter()
        outcome = rig.json("drill", "-c", ROOT / "config" / "service.toml")
        took = time.perf_counter() - began
    measure = f"`drill` of {len(outcome['drills'])} bounds"
    row(measure, duration(took), target="seconds", met=outcome["passed"] and took < 30)


if __name__ == "__main__":
    replay()
    drill()
    long_run()
    open_runs()
