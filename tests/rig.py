"""Runs the real `killcord` command in a scratch folder, with a scratch home and a scrubbed environment."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

KILLCORD = str(Path(sys.executable).with_name("killcord"))
ROOT = Path(__file__).parents[1]
PATIENCE_S = 25

# Every test agent starts with this. The alarm ends one that a failing test leaves behind.
PRELUDE = """\
import json, os, signal, socket, subprocess, sys, threading, time
signal.alarm(29)
def connect():
    sock = socket.socket(socket.AF_UNIX)
    sock.connect(os.environ["KILLCORD_SOCKET"])
    lines = sock.makefile("rb")
    def ask(**request):
        sock.sendall(json.dumps(request).encode() + b"\\n")
        return json.loads(lines.readline())
    ask.sock = sock
    return ask
def ready(name="ready"):
    with open(name + ".new", "w") as file:
        file.write(str(os.getpid()))
    os.rename(name + ".new", name)
"""


def wait_for(condition, what="the condition", timeout=PATIENCE_S):
    """Polls until `condition()` is truthy, and returns that value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.01)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def need(available, why):
    """Skips a test that this machine cannot run. CI has everything, so there it fails instead."""
    if not available:
        (pytest.fail if os.environ.get("KILLCORD_NO_SKIPS") else pytest.skip)(why)


def installed_client(group, program="python"):
    """The path of a program that `tests/clients/install GROUP` set up."""
    path = ROOT / ".clients" / group / ("node_modules/.bin" if group == "node" else "bin") / program
    need(path.exists(), f"the clients called {group} are not installed; run tests/clients/install {group}")
    return str(path)


class Client:
    """A raw connection to the socket."""

    def __init__(self, path):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(path)
        self.sock.settimeout(PATIENCE_S)
        self.lines = self.sock.makefile("rb")

    def send(self, **request):
        self.sock.sendall(json.dumps(request).encode() + b"\n")

    def read(self):
        """The next reply, or None if the supervisor hung up."""
        with contextlib.suppress(ConnectionError):
            return json.loads(self.lines.readline() or "null")
        return None

    def ask(self, **request):
        self.send(**request)
        return self.read()

    def act(self, kind="post", **fields):
        return self.ask(op="act", kind=kind, **fields)

    def close(self):
        self.lines.close()
        self.sock.close()


class Rig:
    def __init__(self, root):
        self.root = Path(root)
        self.work, self.home, self.state = (self.root / name for name in ("work", "home", "state"))
        self.work.mkdir()
        self.home.mkdir()
        path = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin"
        self.env = {"HOME": str(self.home), "PATH": path, "LANG": "C.UTF-8", "TZ": "UTC"}
        self.processes, self.clients = [], []
        self.config("")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for client in self.clients:
            client.close()
        for process in self.processes:
            if process.poll() is None:
                process.send_signal(signal.SIGCONT)
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(15)
                process.kill()
                process.wait()

    def config(self, text):
        """Writes ./killcord.toml for an agent called "bot" whose state is in `self.state`."""
        head = f'name = "bot"\nstate_dir = {json.dumps(str(self.state))}\n'
        (self.work / "killcord.toml").write_text(head + textwrap.dedent(text))

    def agent(self, source, name="agent.py"):
        """Writes a Python agent, which may call `connect()` and `ready()`. Returns the end of a `run` command."""
        (self.work / name).write_text(PRELUDE + textwrap.dedent(source))
        return ["--", sys.executable, name]

    def cli(self, *args, **options):
        defaults = {"cwd": self.work, "env": self.env, "capture_output": True, "text": True, "timeout": 60}
        if "input" not in options:
            defaults["stdin"] = subprocess.DEVNULL
        return subprocess.run([KILLCORD, *map(str, args)], start_new_session=True, **defaults | options)

    def json(self, *args):
        done = self.cli(*args, "--json")
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    def run(self, source, *flags, **options):
        """Runs an agent to its end."""
        return self.cli("run", *flags, *self.agent(source), **options)

    def spawn(self, *args, prefix=(), **options):
        """Starts a command in the background. Its output gathers in `self.output()`."""
        with open(self.root / "output", "ab") as output:
            defaults = {"cwd": self.work, "env": self.env, "stdin": subprocess.DEVNULL, "stdout": output}
            defaults |= {"stderr": output, "start_new_session": True}
            process = subprocess.Popen([*prefix, KILLCORD, *map(str, args)], **defaults | options)
        self.processes.append(process)
        return process

    def start(self, source="ready(); time.sleep(29)", *flags, **options):
        """Starts an agent in the background, and waits for it to call `ready()`."""
        (self.work / "ready").unlink(missing_ok=True)
        process = self.spawn("run", *flags, *self.agent(source), **options)
        wait_for(lambda: (self.work / "ready").exists() or process.poll() is not None, "the agent to be ready")
        assert (self.work / "ready").exists(), self.output()
        return process

    def pid(self, name="ready"):
        """Waits for a process to call `ready(name)`."""
        wait_for((self.work / name).exists, f"the file {name}")
        return int((self.work / name).read_text())

    def connect(self):
        """A connection from outside the agent's tree, as the owner."""
        self.clients.append(Client(json.loads((self.state / "supervisor.json").read_text())["socket"]))
        return self.clients[-1]

    def output(self):
        return (self.root / "output").read_text(errors="replace")

    def sentinel(self):
        path = self.state / "ACCOUNT_LOCKED.json"
        return json.loads(path.read_text()) if path.exists() else None

    def records(self, *types):
        """The journal's records, or those of the given types."""
        lines = [
            line for path in sorted(self.state.glob("journal/*.jsonl")) for line in path.read_text().split("\n")[:-1]
        ]
        return [record for record in map(json.loads, lines) if record["type"] in types or not types]
