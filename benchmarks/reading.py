"""Looking at a long journal: how long each command takes, its peak memory, and what it costs a running agent.

The journal is a busy assistant's, made by the real engine. Times are the whole command's, start-up included, and the
median of several runs. `status` is timed at its worst: with as many records after the checkpoint as there can be.
Decisions are round trips on a raw socket, in spells that take turns: alone, beside readers, and beside as many
processes that only compute, which shows what is owed to sharing the cores.
"""

import subprocess
import sys
import time

from harness import FULL, duration, percentile, pin, row, scratch, timings
from rig import KILLCORD
from traffic import HOUR, Shape, Traffic, config_of

CONFIG = """
limit = [{max = 100_000_000, per = "24h"}, {max = 1_000_000, per = "24h", count = "usd"},
         {max = 1_000_000, per = "1h", kind = "send_reply"}]
run = {unit = "declared"}
journal_max_mb = 10_000
"""
RUNS_AN_HOUR, RECORDS_A_RUN = 1000, 15.7
BUSY = "import time\nend = time.monotonic() + 2\nwhile time.monotonic() < end: pass"
# A child's peak memory starts at its parent's, so a small parent does the measuring.
MEASURE = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def fill(rig, records):
    rig.config(CONFIG)
    start = time.time() - 1.05 * records / RECORDS_A_RUN / RUNS_AN_HOUR * HOUR
    traffic = Traffic(config_of(rig), Shape(runs_an_hour=RUNS_AN_HOUR, night=1), seed=1, start=start)
    traffic.write(time.time(), records)
    return traffic.engine.state.n


def measure(rig, command, times):
    """Seconds and MiB."""
    line = [sys.executable, "-c", MEASURE, KILLCORD, *command.split()]
    found = [subprocess.check_output(line, cwd=rig.work, env=rig.env).split() for _ in range(times)]
    return percentile([float(seconds) for seconds, _ in found]), max(float(memory) for _, memory in found)


def commands(rig, records):
    millions = round(records / 1e6)
    for command, times, most in (("status", 9, 0.2), ("report", 3, 5 * millions), ("report --html -", 3, 5 * millions)):
        seconds, memory = measure(rig, command, times)
        what = f"`{command.removesuffix(' -')}` on {records:,} records"
        row(what, f"{duration(seconds)}, {memory:.0f} MiB", target=duration(most), met=seconds <= most)


def decisions(rig):
    pin(rig.start("signal.alarm(300); ready(); time.sleep(300)").pid, 1)
    client, alone, beside, crowded = rig.connect(), [], [], []

    def spell():
        samples, end = [], time.monotonic() + 2
        while time.monotonic() < end:
            samples += timings(client.act, 1)
            time.sleep(0.001)
        return samples

    for _ in range(5):
        alone += spell()
        looks = ("report", "export prometheus", "status --watch", "log --follow")
        readers = [rig.spawn(*command.split(), stdout=subprocess.DEVNULL) for command in looks]
        beside += spell()
        for reader in readers:
            reader.terminate()
            reader.wait()
        busy = [subprocess.Popen([sys.executable, "-c", BUSY], env=rig.env, start_new_session=True) for _ in looks]
        crowded += spell()
        for process in busy:
            process.wait()
    for rank in (50, 99):
        ours, usual = percentile(beside, rank), percentile(alone, rank)
        what = f"A decision beside four readers, p{rank}"
        others = f"alone: {duration(usual)}; beside four busy loops: {duration(percentile(crowded, rank))}"
        row(what, duration(ours), beside=others, target="within 25%", met=ours < 1.25 * usual)


if __name__ == "__main__":
    with scratch() as rig:
        commands(rig, fill(rig, 1_000_000))
        decisions(rig)
    if FULL:
        with scratch() as rig:
            commands(rig, fill(rig, 10_000_000))
