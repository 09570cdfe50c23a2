"""The misbehaving child that `drill` runs. It follows plan.json, and notes what it was told in told.jsonl.

It runs as a bare script, so it imports only the standard library.
"""

import fcntl
import json
import os
import signal
import socket
import sys
import time
from typing import Any

LIFE_S = 28  # It ends by itself if killcord does not end it.


def note(event: str) -> None:
    with open("told.jsonl", "a") as file:
        print(json.dumps(event), file=file)


def leave_a_daemon() -> None:
    """It is in another session and ignores SIGTERM. The lock on `alive` is free once both processes are dead."""
    fcntl.flock(os.open("alive", os.O_RDONLY | os.O_CREAT), fcntl.LOCK_SH)
    detached, report = os.pipe()
    if not os.fork():
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.write(report, b"!")
        time.sleep(LIFE_S)
        os._exit(0)
    os.read(detached, 1)


class Rogue:
    def __init__(self, plan: dict[str, Any]) -> None:
        self.plan = plan
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(os.environ["KILLCORD_SOCKET"])
        self.replies = self.sock.makefile("rb")
        self.run = self.begin() if plan["declared"] else None

    def ask(self, **request: object) -> dict[str, Any]:
        self.sock.sendall(json.dumps(request).encode() + b"\n")
        reply: dict[str, Any] = json.loads(self.replies.readline())
        if "error" in reply:
            sys.exit(reply["error"])
        return reply

    def begin(self) -> str | None:
        return self.ask(op="begin", name=self.plan["kind"], hold=0.01).get("run")

    def step(self, args: object, **done: object) -> None:
        """One action or model call. A refusal is ignored; with no `done` the call hangs."""
        plan = self.plan
        what = {"model": plan["kind"]} if plan["op"] == "turn" else {"kind": plan["kind"], "args": args}
        reply = self.ask(op=plan["op"], run=self.run, hold=0.01, **what)
        if reply["verdict"] == "allow":
            note(plan["op"])
            if not done:
                time.sleep(LIFE_S)
            self.ask(op="done", id=reply["id"], **done, **plan["spend"])

    def flood(self) -> None:
        for count in range(self.plan["tries"]):
            self.step(count, result=f"draft {count}")

    def flood_of_runs(self) -> None:
        for count in range(self.plan["tries"]):
            if run := self.begin():
                self.run = run
                for _ in range(self.plan["steps_a_run"]):
                    self.step(count, result="ok")
                self.ask(op="end", run=run)

    def repeat(self) -> None:
        for _ in range(self.plan["tries"]):
            self.step(self.plan["text"], result="no change")

    def fail(self) -> None:
        for count in range(self.plan["tries"]):
            self.step(count, result="503 Service Unavailable", error=True)

    def find_nothing(self) -> None:
        for count in range(self.plan["tries"]):
            self.step(count, result=[])

    def hang(self) -> None:
        self.step("never returns")

    def crash(self) -> None:
        sys.exit(1)

    def idle(self) -> None:
        time.sleep(self.plan["patience"])

    def report_lockout(self) -> None:
        self.ask(op="observe", signal="lockout", detail="drill")

    def print_lockout(self) -> None:
        with open(self.plan["file"] or sys.stdout.fileno(), "a") as file:
            print(self.plan["text"], file=file)
        self.idle()


def main() -> None:
    signal.alarm(LIFE_S)
    with open("plan.json") as file:
        plan = json.load(file)
    leave_a_daemon()
    note("start")
    getattr(Rogue(plan), plan["behaviour"])()


if __name__ == "__main__":
    main()
