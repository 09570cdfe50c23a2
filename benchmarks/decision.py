"""One decision, journalled, against four limits, beside `limits` on Redis.

Each client makes its calls one after another on core 0, with its server on core 1, and times each call. Ours is a real
agent under `killcord run`. The peer hits four moving windows on a redis-server with a Unix socket, hiredis and
`appendfsync everysec`. The two take turns in short rounds, so that a busy moment falls on both. Figures are medians.
The raw socket's request is encoded beforehand; every other form encodes its own. The floor is a Python server that
appends each line to a file and answers, with no rule.
"""

import json
import subprocess
import sys

from harness import duration, peer, percentile, pin, row, scratch
from rig import KILLCORD, wait_for

ROUNDS = 5
LIMITS = "".join(f'[[limit]]\nmax = 100_000_000\nper = "{per}"\n' for per in ("1m", "1h", "1d", "7d"))

# Reads a form's name and a count from standard input, and prints the seconds that each call took.
SERVE = """
numbers = __import__("itertools").count()
def timed(call):
    began = time.perf_counter()
    call(next(numbers))
    return time.perf_counter() - began
for name, count in map(json.loads, sys.stdin):
    samples = FORMS[name](count) if name.startswith("async") else [timed(FORMS[name]) for _ in range(count)]
    print(json.dumps(samples), flush=True)
"""

OURS = """
import asyncio, agent_shim
signal.alarm(0)  # It ends with its standard input.
raw = connect().sock
words = " ".join(f"w{n}ord" for n in range(120_000))[: 1 << 20]
rows = [{"id": n, "name": f"row {n}", "tags": ["a", "b"]} for n in range(200)]
ARGS = {
    "none": lambda n: None,
    "small": lambda n: {"to": n, "text": "Thanks, that helps."},
    "rows": lambda n: {"batch": n, "rows": rows},
    "text": lambda n: {"file": n, "text": words},
}
def on_socket(args):
    head, _, tail = json.dumps({"op": "act", "kind": "save", "args": args("?")}).encode().partition(b'"?"')
    def ask(n):
        raw.sendall(b"%b%d%b\\n" % (head, n, tail) if tail else head + b"\\n")
        assert b"allow" in raw.recv(4096)
    return ask
def in_task(args):
    async def timings(count):
        samples = []
        for _, n in zip(range(count), numbers):
            began = time.perf_counter()
            await agent_shim.act_async("save", args(n))
            samples.append(time.perf_counter() - began)
        return samples
    return lambda count: asyncio.run(timings(count))
def command(args):
    def ask(n):
        text = json.dumps(args(n)) if args(n) else ""
        words = ["-"] if len(text) > 100_000 else [text] * bool(text)
        argv, given = [sys.argv[1], "act", "save", *words], text * (words == ["-"])
        subprocess.run(argv, input=given, text=True, check=True, stdout=subprocess.DEVNULL)
    return ask
def step(n):
    with agent_shim.step("read", {"page": n}) as step:
        step.result = f"page {n}"
WAYS = {"act": lambda args: lambda n: agent_shim.act("save", args(n)), "async": in_task}
WAYS |= {"socket": on_socket, "command": command}
FORMS = {f"{way} {size}": make(args) for way, make in WAYS.items() for size, args in ARGS.items()}
floor = socket.socket(socket.AF_UNIX)
def on_floor(n):
    floor.sendall(b'{"op":"act","kind":"save"}\\n')
    floor.recv(4096)
if os.path.exists("floor.sock"):
    floor.connect("floor.sock")
FORMS["floor"], FORMS["step"] = on_floor, step
FORMS["once"] = lambda n: agent_shim.once("post", n, key=str(n), do=lambda: n)
FORMS["python"] = lambda n: subprocess.run([sys.executable, "-c", "pass"], check=True)
"""

FLOOR = """
import socket
client, log = socket.create_server("floor.sock", family=socket.AF_UNIX).accept()[0], open("floor.log", "ab", 0)
while line := client.recv(4096):
    log.write(line)
    client.send(b"ok")
"""

PEER = """
import json, sys, time, limits
windows = limits.parse_many("100000/minute;100000/hour;100000/day;100000/7 days")
limiter = limits.strategies.MovingWindowRateLimiter(limits.storage.storage_from_string(sys.argv[1]))
def hit(n):
    assert all(limiter.hit(window, "bot") for window in windows)
FORMS = {"peer": hit}
"""

WAYS = {
    "act": "`agent_shim.act`",
    "async": "`await agent_shim.act_async`",
    "socket": "`act` on the raw socket",
    "command": "`killcord act`",
}
SIZES = {
    "none": ("journalled, 4 limits", 1500),
    "small": ("small arguments, so with loop rules", 1000),
    "rows": ("200 records (9 KB)", 100),
    "text": ("1 MiB of text", 10),
}
# Each form's row, and its calls in a round.
FORMS = {
    f"{way} {size}": (f"{how}, {what}", 4 if way == "command" else count)
    for way, how in WAYS.items()
    for size, (what, count) in SIZES.items()
} | {
    "step": ("`with step`: an `act` and a `done`", 500),
    "once": ("`once`: a synced intent and a synced result", 40),
    "floor": ("", 1000),
    "python": ("", 6),
    "peer": ("", 1000),
}


def ask(client, name, count):
    print(json.dumps([name, count]), file=client.stdin, flush=True)
    return json.loads(client.stdout.readline())


def start(rig, *argv, **options):
    process = subprocess.Popen(argv, cwd=rig.work, env=rig.env, text=True, **options)
    rig.processes.append(process)
    return process


def main():
    with scratch() as rig:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        address = rig.root / "redis.sock"
        durable = ["--appendonly", "yes", "--appendfsync", "everysec", "--save", ""]
        redis = start(rig, "redis-server", "--port", "0", "--unixsocket", address, *durable, stdout=subprocess.DEVNULL)
        wait_for(address.exists, "Redis")
        theirs = start(rig, peer("limits"), "-c", PEER + SERVE, f"redis+unix://{address}", **pipes)
        floor = start(rig, sys.executable, "-c", FLOOR)
        wait_for((rig.work / "floor.sock").exists, "the floor's server")
        rig.config(LIMITS)
        ours = rig.spawn("run", *rig.agent(OURS + "ready()" + SERVE), KILLCORD, text=True, **pipes)
        agent = rig.pid()
        supervisor = json.loads((rig.state / "supervisor.json").read_text())["pid"]
        for pid, core in ((agent, 0), (theirs.pid, 0), (supervisor, 1), (redis.pid, 1), (floor.pid, 1)):
            pin(pid, core)
        samples = {name: [] for name in FORMS}
        for _ in range(ROUNDS):
            for name, (_, count) in FORMS.items():
                samples[name] += ask(theirs if name == "peer" else ours, name, count)
        ours.stdin.close()
        assert ours.wait(30) == 0, rig.output()
        asked = sum(len(samples[name]) for name, (title, _) in FORMS.items() if title)
        assert len(rig.records("act")) == asked

    median = {name: percentile(times) for name, times in samples.items()}
    for name, (title, _) in FORMS.items():
        figure, times = duration(median[name]), median["peer"] / median[name]
        if name == "act none":
            figure += f" (p99 {duration(percentile(samples[name], 99))})"
            beside = f"`limits` on Redis, {duration(median['peer'])}: {times:.1f}x; floor {duration(median['floor'])}"
            row(title, figure, beside=beside, target="4x faster", met=times >= 4)
        elif name.startswith("command"):
            row(title, figure, beside=f"`python -c pass`, {duration(median['python'])}")
        elif title:
            row(title, figure, beside=f"{times:.1f}x faster than `limits`" * name.endswith(("none", "small")))


if __name__ == "__main__":
    main()
