"""What the benchmarks share: scratch rigs, peers, timing, and the row that each figure is printed as."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from rig import Rig  # noqa: E402

FULL = "--full" in sys.argv  # The sizes that take minutes.


@contextlib.contextmanager
def scratch():
    """The tests' rig: a scratch folder and home, and a scrubbed environment."""
    with tempfile.TemporaryDirectory(prefix="kc-") as folder, Rig(folder) as rig:
        yield rig


def peer(name, program="python"):
    """A program from the environment that peers/NAME.txt pins, installed on first use."""
    target = ROOT / ".peers" / name
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, target], check=True)
    pins = ROOT / "benchmarks" / "peers" / f"{name}.txt"
    subprocess.run([*uv, "pip", "install", "--compile-bytecode", "--python", target, "-r", pins], check=True)
    return str(target / "bin" / program)


def pin(pid, core):
    """Unpinned round trips are bimodal, so clients run on core 0 and servers on core 1."""
    cores = sorted(os.sched_getaffinity(1))
    os.sched_setaffinity(pid, {cores[core % len(cores)]})


def timings(call, count):
    """Seconds for each of `count` calls."""
    samples = []
    for _ in range(count):
        began = time.perf_counter()
        call()
        samples.append(time.perf_counter() - began)
    return samples


def percentile(samples, rank=50):
    return sorted(samples)[min(len(samples) - 1, len(samples) * rank // 100)]


def duration(seconds):
    if seconds < 0.001:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def row(measure, ours, *, beside="", target="", met=None):
    """One line of the tables in docs/benchmarks.md."""
    verdict = "" if met is None else ": met" if met else ": **missed**"
    print(f"| {measure} | {ours} | {beside} | {target}{verdict} |", flush=True)
