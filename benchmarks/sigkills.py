"""SIGKILLs the supervisor at random moments under load, and checks what must hold whenever it dies.

Three processes of the agent, one of them a daemon, act as fast as they can and write down each action that they were
allowed. A quarter of the kills land during start-up. After each, a second `run` starts at once, as a service manager
would start it. Ten kills share a state folder and a cap, which is reached part of the way through. It all runs in a
private PID namespace, half as an ordinary user, who has no cgroup.
"""

import itertools
import random
import re
import time
from collections import Counter

import psutil

from harness import FULL, row
from rig import is_alive, wait_for
from sandbox import inside, open_rig

KILLS_A_FOLDER, CAP = 10, 25
FAULTS = ("missing from the journal", "over the cap", "survivors", "second agents", "left unlocked")
CONFIG = f"""
rhythm_warning = false
[loops]
enabled = false
[[limit]]
max = 100_000_000
per = "1h"
[[limit]]
max = {CAP}
per = "1h"
kind = "capped"
on_breach = "deny"
"""
# The whole tree shares the lock, so an agent that cannot take it has found part of another.
ALONE = """
import fcntl, itertools
alone = open("alone", "a")
try:
    fcntl.flock(alone, fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    os.write(alone.fileno(), b".")
"""
LOAD = """
ready()
if not os.fork() or not os.fork():
    os.setsid()
    if os.getpid() % 2 and os.fork():
        os._exit(0)
signal.alarm(29)
ask, allowed, name = connect(), open("allowed", "ab", buffering=0), os.urandom(6).hex()
try:
    for n in itertools.count():
        kind = "plain" if n % 100 else "capped"
        if ask(op="act", kind=kind, args=f"<{name}-{n}>")["verdict"] == "allow":
            allowed.write(f"{kind} <{name}-{n}>\\n".encode())
finally:
    time.sleep(29)
"""


def kill_often(_, seed, folders):
    rng, found = random.Random(seed), Counter()
    for _ in range(folders):
        with open_rig() as rig:
            rig.config(CONFIG)
            (rig.work / "allowed").touch()
            began = time.monotonic()
            assert rig.run(ALONE).returncode == 0
            start_up_s = time.monotonic() - began
            for _ in range(KILLS_A_FOLDER):
                found += _kill_once(rig, rng, start_up_s)
            found += _audit(rig)
    return found


def _kill_once(rig, rng, start_up_s):
    (rig.work / "ready").unlink(missing_ok=True)
    if rng.random() < 0.25:
        supervisor = rig.spawn("run", *rig.agent(ALONE + LOAD))
        time.sleep(rng.uniform(0.4, 1) * start_up_s)
    else:
        supervisor = rig.start(ALONE + LOAD)
        time.sleep(rng.uniform(0, 0.15))
    had_started = (rig.work / "ready").exists()
    assert supervisor.poll() is None, rig.output()[-2000:]
    supervisor.kill()
    supervisor.wait()
    second = rig.cli("run", *rig.agent(ALONE, "second.py"))
    assert second.returncode in (0, 124), second.stderr
    survivors = [it for it in _named("agent.py") if is_alive(it.pid)]
    for survivor in survivors:
        survivor.kill()
    wait_for(lambda: not any(it.info["name"] == "killcord-guard" for it in psutil.process_iter(["name"])))
    if rig.sentinel():
        assert rig.cli("resume").returncode == 0
    return Counter({"kills": 1, "survivors": len(survivors), "left unlocked": had_started and not second.returncode})


def _named(script):
    return [it for it in psutil.process_iter(["cmdline"]) if (it.info["cmdline"] or [])[1:] == [script]]


def _audit(rig):
    allowed = [line.split() for line in (rig.work / "allowed").read_text().splitlines()]
    acts = rig.records("act")
    journalled = set(itertools.chain.from_iterable(re.findall(r"<\w+-\d+>", str(act)) for act in acts))
    capped = max(sum(kind == "capped" for kind, _ in allowed), sum(act["kind"] == "capped" for act in acts))
    return Counter(
        {
            "allowed": len(allowed),
            "caps reached": capped >= CAP,
            "missing from the journal": sum(name not in journalled for _, name in allowed),
            "over the cap": max(0, capped - CAP),
            "second agents": (rig.work / "alone").stat().st_size,
        }
    )


def measure(kills):
    folders = kills // KILLS_A_FOLDER
    halves = ((True, (folders + 1) // 2), (False, folders // 2))
    runs = (inside(kill_often, seed, n, ordinary=user, timeout=None) for seed, (user, n) in enumerate(halves) if n)
    return sum(map(Counter, runs), Counter())


if __name__ == "__main__":
    found = measure(1000 if FULL else 60)
    row(
        f"{found['kills']:,} SIGKILLs at random ({found['allowed']:,} actions, {found['caps reached']} caps hit)",
        ", ".join(f"{found[fault]} {fault}" for fault in FAULTS),
        target="none",
        met=not any(found[fault] for fault in FAULTS),
    )
