"""A fleet on one redis-server: a shared decision, how it scales, how fast a trip spreads, and an exact cap.

The store has a Unix socket and `appendfsync everysec`. A decision is `agent_shim.act` under four shared limits, beside
four moving windows of `limits` on the same store, in alternating rounds; clients run on core 0, and the supervisor and
the store on core 1. For scale, each host is a supervisor with one busy client. They all share this machine's cores, so
the CPU time of a decision says more than the rate. A trip is timed from `observe` on one of eight hosts to the last
death in eight trees of three processes, watched by pidfd. The race for a cap is the tests' own.
"""

import contextlib
import functools
import os
import select
import subprocess
import time

import psutil

from decision import LIMITS, OURS, PEER, SERVE, ask, start
from fleet_race import CAP, FAULTS, race
from harness import duration, peer, percentile, pin, row, scratch
from redis_server import RedisServer
from rig import KILLCORD, wait_for

ACT = b'{"op":"act","kind":"reply"}\n'
TREE = "for _ in range(2): subprocess.Popen(['sleep', '29'], start_new_session=True)\nready(); time.sleep(29)"


def member(stack, store, group, config=LIMITS, url=None):
    url = url or f"unix://{store.path}"
    rig = stack.enter_context(scratch())
    rig.config(f'{config}[fleet]\nurl = "{url}"\ngroup = "{group}"')
    return rig


def one_decision(stack, store):
    rig, pipes = member(stack, store, "one"), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    theirs = start(rig, peer("limits"), "-c", PEER + SERVE, f"redis+unix://{store.path}", **pipes)
    ours = rig.spawn("run", *rig.agent(OURS + "ready()" + SERVE), KILLCORD, text=True, **pipes)
    for pid, core in ((rig.pid(), 0), (theirs.pid, 0), (ours.pid, 1), (store.process.pid, 1)):
        pin(pid, core)
    samples = {"act none": [], "peer": [], "once": []}
    for _ in range(8):
        for name, times in samples.items():
            times += ask(theirs if name == "peer" else ours, name, 30 if name == "once" else 1000)
    ours.communicate()
    os.sched_setaffinity(store.process.pid, os.sched_getaffinity(0))
    act, limits, once = map(percentile, samples.values())
    beside = f"`limits` on the same Redis, {duration(limits)}: {limits / act:.1f}x"
    row("A shared decision, 4 limits", duration(act), beside=beside, target="2x faster", met=limits >= 2 * act)
    row("A shared `once`", duration(once))


def hosts(stack, store, count):
    rigs = [member(stack, store, f"of{count}") for _ in range(count)]
    for rig in rigs:
        rig.spawn("run", "--service", *rig.agent(TREE))
    return rigs


def cpu(pid):
    return sum(psutil.Process(pid).cpu_times()[:2])


def scale(rigs, store, total=20_000):
    for rig in rigs:
        rig.pid()
    sockets = {(sock := rig.connect().sock).fileno(): sock for rig in rigs}
    pids = [store.process.pid, *(rig.processes[0].pid for rig in rigs)]
    before, ready, began = list(map(cpu, pids)), select.epoll(), time.perf_counter()
    for sock in sockets.values():
        ready.register(sock, select.EPOLLIN)
        sock.send(ACT)
    allowed = 0
    while allowed < total:
        for fd, _ in ready.poll():
            assert b"allow" in sockets[fd].recv(4096)
            allowed += 1
            sockets[fd].send(ACT)
    rate = allowed / (time.perf_counter() - began)
    in_store, *in_hosts = ((cpu(pid) - was) / allowed for pid, was in zip(pids, before, strict=True))
    costs = f"CPU per decision of the group: {duration(in_store)} in the store, {duration(max(in_hosts))} on each host"
    row(f"{len(rigs)} busy host{'s' * (len(rigs) > 1)}", f"{rate:,.0f} decisions/s; {costs}")
    return in_store, max(in_hosts)


def spread(rigs):
    roots = [psutil.Process(rig.pid()) for rig in rigs]
    agents = [os.pidfd_open(process.pid) for root in roots for process in (root, *root.children())]
    client = rigs[0].connect()
    client.act()
    for rig in rigs:
        (rig.work / "ready").unlink()
    began = time.perf_counter()
    client.send(op="observe", signal="lockout")
    for agent in agents:
        assert select.select([agent], [], [], 10)[0]
    seconds = time.perf_counter() - began
    for agent in agents:
        os.close(agent)
    wait_for(lambda: all(rig.sentinel() for rig in rigs))
    assert rigs[-1].connect().ask(op="resume")["was_locked"]
    return seconds


def main():
    with scratch() as home, RedisServer(home.root / "redis", "appendonly yes") as store:
        with contextlib.ExitStack() as stack:
            one_decision(stack, store)
        for count in (1, 2, 4, 8, 16):
            with contextlib.ExitStack() as stack:
                rigs = hosts(stack, store, count)
                if count == 8:
                    times = [spread(rigs) for _ in range(10)]
                    figure = f"{duration(percentile(times))} (worst of 10: {duration(max(times))})"
                    row("A trip on one of 8 hosts to every tree dead", figure, target="100 ms", met=max(times) <= 0.1)
                in_store, in_host = scale(rigs, store)
        ends = f"{1 / in_store:,.0f} decisions/s fill the store's core, and {1 / in_host:,.0f} fill each host's"
        row("Where one store ends, at 16 hosts' costs", ends)
        size = store.client.memory_usage("killcord:of16:log", samples=0) / 2**20
        row("The log after 20,000 decisions", f"{size:.1f} MiB", target="bounded", met=size < 5)
    for fault in FAULTS:
        with scratch() as home, RedisServer(home.root / "redis") as store, contextlib.ExitStack() as stack:
            allowed, journalled = race(functools.partial(member, stack, store, "race"), store, fault)
        measure = f"8 hosts racing for {CAP:,}" + f", and the store {fault}" * (fault != "none")
        row(measure, f"{allowed:,} allowed", target="exact", met=allowed == journalled == CAP)


if __name__ == "__main__":
    main()
