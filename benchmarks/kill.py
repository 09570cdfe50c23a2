"""Time from the offence to the death of the last of five processes, and how many never die.

The tree is a root, a plain child, one that ignores SIGTERM, one after `setsid`, and a double-forked daemon. Each trial
has a fresh tree in a private PID namespace, and its deaths are watched by pidfd. The clock starts as the agent is told
to offend: to report a lockout to killcord, or to open a forbidden file under agent-gorgon (default poll, no model).
supervisord watches for nothing, so its clock starts at the request to stop, with `killasgroup` and `stopsignal=KILL`.
A process that is alive half a second after the latest death is a survivor, and is left out of the time.
"""

import os
import select
import shutil
import socket
import subprocess
import sys
import time
import xmlrpc.client

import psutil

from harness import FULL, duration, peer, percentile, row
from rig import wait_for
from sandbox import inside

TREE = """
def child(*steps):
    if not os.fork():
        for step in steps:
            step()
        signal.alarm(29); os.write(tell, b"."); time.sleep(29); os._exit(0)
told, tell = os.pipe()
child()
child(lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN))
child(os.setsid)
child(os.setsid, lambda: os.fork() and os._exit(0))
os.wait()
signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # agent-gorgon waits for each child to be reaped.
for _ in range(4):
    os.read(told, 1)
ask, go = "KILLCORD_SOCKET" in os.environ and connect(), os.open("go", os.O_RDWR)
ready()
os.read(go, 1)
{offence}
time.sleep(29)
"""
REPORT, PRINT = "ask(op='observe', signal='lockout')", "print('LOCKOUT DETECTED')"
SETTLE_S = 0.15
SUPERVISORD = """
[supervisord]
nodaemon=true
[unix_http_server]
file=%(here)s/control
[rpcinterface:supervisor]
supervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface
[program:agent]
command={python} agent.py
directory=%(here)s
startsecs=0
stopsignal=KILL
stopasgroup=true
killasgroup=true
"""


def trials(rig, count, start, stop=None):
    """Seconds to the last death for each trial, and the most survivors in any."""
    os.mkfifo(rig.work / "go")
    go = os.open(rig.work / "go", os.O_RDWR)
    samples, survivors = [], 0
    for _ in range(count):
        shutil.rmtree(rig.state, ignore_errors=True)
        (rig.work / "ready").unlink(missing_ok=True)
        supervisor = start()
        rig.pid()
        tree = [it for it in psutil.process_iter(["cmdline"]) if (it.info["cmdline"] or [])[1:] == ["agent.py"]]
        assert len(tree) == 5
        alive = {os.pidfd_open(it.pid): it for it in tree}
        time.sleep(SETTLE_S)
        began = ended = time.perf_counter()
        stop(supervisor) if stop else os.write(go, b".")
        while alive and (dead := select.select(alive, [], [], 10 if len(alive) == 5 else 0.5)[0]):
            ended = time.perf_counter()
            for fd in dead:
                os.close(fd)
                del alive[fd]
        assert len(alive) < 5, "nothing was killed"
        samples.append(ended - began)
        survivors = max(survivors, len(alive))
        for fd, process in alive.items():
            os.close(fd)
            process.kill()
        supervisor.terminate()
        supervisor.wait()
        wait_for(lambda: len(psutil.pids()) == 2, "the namespace to empty")
    return samples, survivors


def ours(rig, count, offence, flags):
    command = rig.agent(TREE.format(offence=offence))
    return trials(rig, count, lambda: rig.spawn("run", *flags, *command), None if offence else subprocess.Popen.kill)


def start_peer(rig, *command):
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, cwd=rig.work, env=rig.env, start_new_session=True, **quiet)


def gorgon(rig, count, program):
    command = rig.agent(TREE.format(offence="held = open(f'{time.time_ns()}.pem', 'w')"))
    return trials(rig, count, lambda: start_peer(rig, program, "run", "--enforce", "--no-llm", *command))


def supervisord(rig, count, program):
    rig.agent(TREE.format(offence=""))
    (rig.work / "supervisord.conf").write_text(SUPERVISORD.format(python=sys.executable))
    body = xmlrpc.client.dumps(("agent", False), "supervisor.stopProcess")

    def stop(_):
        with socket.socket(socket.AF_UNIX) as control:
            control.connect(str(rig.work / "control"))
            control.sendall(f"POST /RPC2 HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    return trials(rig, count, lambda: start_peer(rig, program, "-c", "supervisord.conf"), stop)


def summary(samples, survivors):
    return f"p50 {duration(percentile(samples))}, p99 {duration(percentile(samples, 99))}, {survivors} survivors"


def main():
    count = 300 if FULL else 20
    theirs = {
        "supervisord": inside(supervisord, count // 5, peer("supervisor", "supervisord"), timeout=None),
        "agent-gorgon": inside(gorgon, count // 5, peer("agent-gorgon", "agent-gorgon"), timeout=None),
    }
    beside = "; ".join(f"{name}: {summary(*found)}" for name, found in theirs.items())
    for label, offence, flags, ordinary in (
        ("", REPORT, [], False),
        (", no cgroup", REPORT, [], True),
        (", `strict`", REPORT, ["--isolation", "strict"], True),
        (", from a printed line", PRINT, ["--lockout", "LOCKOUT DETECTED"], False),
    ):
        samples, survivors = inside(ours, count, offence, flags, ordinary=ordinary, timeout=None)
        row(
            f"Lockout to the last of 5 processes dead{label}",
            summary(samples, survivors),
            beside="" if label else beside,
            target="p50 5 ms, p99 20 ms, no survivor",
            met=percentile(samples) <= 0.005 and percentile(samples, 99) <= 0.02 and not survivors,
        )
    samples, survivors = inside(ours, count, "", [], ordinary=True, timeout=None)
    met = percentile(samples, 99) < 0.05 and not survivors
    row("Supervisor killed to tree dead", summary(samples, survivors), target="p99 50 ms", met=met)


if __name__ == "__main__":
    main()
