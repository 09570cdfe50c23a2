"""The supervisor itself: start, idle cost, 64 clients at once, and a long history.

Start is from spawning `killcord run` to the first output of `/bin/echo`. Idle is every process and thread of ours, with
a sleeping agent, over five seconds: PSS, and context switches as wake-ups. The 64 clients are 64 connections of one
process on core 0, each with one request in flight, racing for a cap. The history is written through the socket, as
1 million actions (10 million with --full, the soak), and decisions on it take turns with those on a fresh journal.
"""

import json
import select
import subprocess
import sys
import time

import psutil

from harness import FULL, duration, peer, percentile, pin, row, scratch, timings
from rig import wait_for

ACT = b'{"op":"act","kind":"reply"}\n'
IDLE_S = 5
IDLE = ["--", "sh", "-c", "touch ready; exec cat"]  # It ends with its standard input.


def limits(most):
    return "".join(f'[[limit]]\nmax = {most}\nper = "{per}"\non_breach = "deny"\n' for per in ("1h", "1d", "7d", "30d"))


def start(rig):
    (rig.work / "ready").unlink(missing_ok=True)
    process = rig.spawn("run", *IDLE, stdin=subprocess.PIPE)
    wait_for((rig.work / "ready").exists, "the agent")
    pin(process.pid, 1)
    return process


def time_to_start(rig):
    began = time.perf_counter()
    process = rig.spawn("run", "--", "/bin/echo", stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"\n"
    seconds = time.perf_counter() - began
    process.wait()
    return seconds


def idle_cost(process):
    """MiB and wake-ups a second of a process and its descendants, less the agent."""
    time.sleep(2)
    root = psutil.Process(process.pid)
    family = [it for it in (root, *root.children(recursive=True)) if it.name() != "cat"]

    def switches():
        return sum(psutil.Process(thread.id).num_ctx_switches().voluntary for it in family for thread in it.threads())

    before = switches()
    time.sleep(IDLE_S)
    return sum(it.memory_full_info().pss for it in family) / 2**20, (switches() - before) / IDLE_S


def supervisord(rig):
    config = f"[supervisord]\nnodaemon=true\nchildlogdir={rig.work}\n[program:agent]\ncommand=cat\n"
    (rig.work / "supervisord.conf").write_text(config)
    argv = [peer("supervisor", "supervisord"), "-c", "supervisord.conf"]
    rig.processes.append(subprocess.Popen(argv, cwd=rig.work, env=rig.env, stdout=subprocess.DEVNULL))
    return rig.processes[-1]


def race(rig):
    """Returns how many were allowed, and how many a second."""
    sockets = {(sock := rig.connect().sock).fileno(): sock for _ in range(64)}
    allowed, ready, began = 0, select.epoll(), time.perf_counter()
    for sock in sockets.values():
        sock.settimeout(None)
        ready.register(sock, select.EPOLLIN)
        sock.send(ACT)
    while sockets:
        for fd, _ in ready.poll():
            if b"allow" in sockets[fd].recv(4096):
                allowed += 1
                sockets[fd].send(ACT)
            else:
                ready.unregister(sockets.pop(fd))
    return allowed, allowed / (time.perf_counter() - began)


def pour(client, count):
    for _ in range(count // 1000):
        client.sock.sendall(ACT * 1000)
        assert all(b"allow" in client.lines.readline() for _ in range(1000))


def decide(client):
    client.sock.send(ACT)
    assert b"allow" in client.sock.recv(4096)


def long_history():
    total = 10_000_000 if FULL else 1_000_000
    with scratch() as old, scratch() as fresh:
        for rig in (old, fresh):
            rig.config(limits(100_000_000))
        process = psutil.Process(start(old).pid)
        client, readings = old.connect(), []
        for _ in range(10):
            pour(client, total // 10)
            readings.append((process.memory_info().rss / 2**20, process.num_fds()))
        (first_mib, first_fds), (last_mib, last_fds) = readings[0], readings[-1]
        row(
            f"Memory and descriptors from {total // 10:,} to {total:,} actions",
            f"{first_mib:.1f} to {last_mib:.1f} MiB RSS; {first_fds} to {last_fds}",
            target="flat",
            met=last_mib <= 1.1 * first_mib and last_fds <= first_fds + 2,
        )
        start(fresh)
        clients, samples = (client, fresh.connect()), ([], [])
        for _ in range(10):
            for each, times in zip(clients, samples, strict=True):
                times += timings(lambda each=each: decide(each), 1000)
        late, early = map(percentile, samples)
        beside = f"a fresh journal, {duration(early)}: {late / early:.2f}x"
        row(f"A decision after {total:,} records", duration(late), beside=beside, target="1.2x", met=late < 1.2 * early)
        old.processes[0].communicate()
        seconds = percentile([time_to_start(old) for _ in range(5)])
        row(f"Restart after {total:,} records", duration(seconds), target="0.5 s", met=seconds < 0.5)
        assert json.loads((old.state / "checkpoint.json").read_text())["state"]["n"] > total


def main():
    with scratch() as rig:
        seconds = percentile([time_to_start(rig) for _ in range(15)])
        bare = percentile(timings(lambda: subprocess.run([sys.executable, "-c", "pass"], env=rig.env), 15))
        beside = f"`python -c pass`, {duration(bare)}"
        row("`run` to agent started", duration(seconds), beside=beside, target="250 ms", met=seconds <= 0.25)
        their_mib, their_wakes = idle_cost(theirs := supervisord(rig))
        theirs.terminate()
        rig.config(limits(100_000))
        mib, wakes = idle_cost(start(rig))
        beside = f"supervisord, {their_mib:.1f} MiB"
        row("Idle memory, all our processes (PSS)", f"{mib:.1f} MiB", beside=beside, target="25 MiB", met=mib <= 25)
        row("Idle wake-ups", f"{wakes:.1f}/s", beside=f"supervisord, {their_wakes:.1f}/s", target="2/s", met=wakes <= 2)
        pin(0, 0)
        allowed, rate = race(rig)
        figure = f"{rate:,.0f} decisions/s; {allowed:,} of a cap of 100,000"
        row("64 clients at once", figure, target="15,000/s, cap exact", met=rate >= 15_000 and allowed == 100_000)
    long_history()


if __name__ == "__main__":
    main()
