"""One post goes through ask, approve, intend, do and record, and a SIGKILL lands somewhere on the way.

The agent uses the real shim, and stops before each step until it is told to go on. The kill comes either then, or up
to 3 ms into the step. Then a person does only what killcord asks of them, until the agent finishes.
"""

import collections
import contextlib
import itertools
import json
import random
import subprocess
import time

import psutil

STEPS = ("ask", "approve", "intend", "do", "record")
CASES = list(itertools.product(("agent", "supervisor", "all"), ("before", "during"), STEPS))
FAULTS = ("double posts", "unapproved posts", "lost answers", "repeated requests", "missing posts")

AGENT = """
import agent_shim
key, stepping, checks = sys.argv[1], "step" in sys.argv, "check" in sys.argv

def before(step):
    if stepping:
        print(step, flush=True)
        sys.stdin.readline()

def post():
    before("do")
    with open(f"{key}.posts", "a") as world:
        world.write("approved\\n" if os.path.exists(f"{key}.approved") else "unapproved\\n")
    before("record")
    return key

def publish(wait):
    check = (lambda: os.path.exists(f"{key}.posts") and os.path.getsize(f"{key}.posts") > 0) if checks else None
    agent_shim.once("publish", {"text": key}, key=key, do=post, check=check, wait=wait)

try:
    before("ask")
    try:
        publish(0)
    except agent_shim.Pending:
        if not stepping:
            raise
        before("approve")
        before("intend")
        publish(20)
    print("done", flush=True)
except agent_shim.Refused as refusal:
    print(type(refusal).__name__, flush=True)
if stepping:
    time.sleep(29)
"""


class Trial:
    def __init__(self, rig, number, case):
        self.rig, self.key, self.random = rig, f"post-{number}", random.Random(number)
        self.victim, self.moment, self.step = case
        self.approves = self.step in ("do", "record") or self.random.random() < 0.75
        self.command = [*rig.agent(AGENT), self.key, *["check"] * (self.random.random() < 0.5)]
        self.is_acknowledged = False
        self.tally = collections.Counter()

    def run(self):
        earlier = len(self.requests())
        self.crash()
        self.recover()
        posts = self.posts()
        self.tally["double posts"] += len(posts) > 1
        self.tally["unapproved posts"] += posts.count("unapproved")
        self.tally["missing posts"] += self.approves and not posts
        self.tally["repeated requests"] += len(self.requests()) - earlier > 1
        return self.tally

    def crash(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with self.rig.spawn("run", *self.command, "step", **pipes) as process:
            person = None
            for step in STEPS:
                assert process.stdout.readline() == f"{step}\n".encode(), self.rig.output()[-2000:]
                if step == "ask":
                    victims, person = self.find_victims(process), self.rig.connect()
                if (step, "before") == (self.step, self.moment):
                    break
                if step == "approve":
                    answer = {"op": "answer", "approval": self.requests()[-1]["approval"], "approve": self.decide()}
                    if step == self.step:  # The agent is waiting, so the answer sets the rest going.
                        process.stdin.write(b"\n" * len(STEPS))
                        assert process.stdout.readline() == b"intend\n"
                        person.send(**answer)
                        break
                    self.is_acknowledged = person.ask(**answer)["ok"]
                process.stdin.write(b"\n")
                if step == self.step:
                    break
            until = time.perf_counter() + 0.003 * self.random.random() ** 2
            while time.perf_counter() < until:
                pass
            for victim in victims:
                with contextlib.suppress(psutil.NoSuchProcess):
                    victim.kill()
            if (self.step, self.moment) == ("approve", "during"):
                self.is_acknowledged = "ok" in (person.read() or {})
            person.close()

    def find_victims(self, process):
        supervisor = psutil.Process(process.pid)
        family = supervisor.children(recursive=True)
        (agent,) = [it for it in family if it.cmdline()[1:2] == ["agent.py"]]
        return {"agent": [agent], "supervisor": [supervisor], "all": [supervisor, *family]}[self.victim]

    def recover(self):
        if (self.step, self.moment) == ("approve", "before"):  # Nobody is listening.
            self.answer(self.requests()[-1]["approval"], self.decide())
        for _ in range(8):
            done = self.rig.cli("run", *self.command)
            if done.returncode == 124:
                self.rig.cli("resume")
            elif done.stdout == "Pending\n":
                self.tally["lost answers"] += self.is_acknowledged
                self.answer(self.requests()[-1]["approval"], self.decide())
            elif done.stdout == "OutcomeUnknown\n":
                self.tally["put to a person"] += 1
                (question,) = [it for it in self.rig.json("approvals") if it["retry"]]
                self.answer(question["approval"], not self.posts())
            else:
                assert done.stdout == ("done\n" if self.approves else "Denied\n"), done
                return
        raise AssertionError(f"{self.key} never finished: {done}")

    def decide(self):
        if self.approves:
            (self.rig.work / f"{self.key}.approved").touch()
        return self.approves

    def answer(self, approval, approve):
        done = self.rig.cli("approve" if approve else "reject", approval, "--json")
        self.is_acknowledged = json.loads(done.stdout or "{}").get("ok")
        assert self.is_acknowledged, done

    def requests(self):
        return [it for it in self.rig.records("asked") if not it.get("retry")]

    def posts(self):
        world = self.rig.work / f"{self.key}.posts"
        return world.read_text().split() if world.exists() else []


def run_trials(rig, cases):
    """Counts each fault, and how often an outcome was put to a person. All the trials share one state folder."""
    rig.config('[approval]\nkind = "publish"')
    tally = collections.Counter()
    for number, case in enumerate(cases):
        tally.update(Trial(rig, number, case).run())
    return tally
