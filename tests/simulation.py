"""The pure engine on a clock that the test moves."""

import textwrap
import tomllib

from killcord import protocol
from killcord.config.schema import Config
from killcord.config.tables import read_table
from killcord.engine.engine import Engine
from killcord.engine.records import FORMAT_VERSION, Act, Begin, Done, Header, Turn
from killcord.engine.verdicts import Allow, Breach, Hold, Terms
from killcord.text import fingerprint

NO_RESULT = object()


def word(verdict):
    if isinstance(verdict, Allow | Hold):
        return type(verdict).__name__.lower()
    return verdict.effect if isinstance(verdict, Breach) else verdict.verdict


class Simulation:
    def __init__(self, config="", now=1_800_000_000.0):
        self.config = read_table(Config, tomllib.loads(textwrap.dedent(config)), source="test", folder="/")
        self.engine, self.now = Engine(self.config), now
        self.start()

    def start(self):
        self.process = self.engine.begin(Begin(process=True), Terms(), self.now).run

    def begin(self, name="", **fields):
        return self.engine.begin(Begin(name=name, **fields), Terms(self.now), self.now).run

    def admit(self, step, **terms):
        self.now += 0.001
        self.last = self.engine.admit(step, Terms(self.now, **terms), self.now)
        return self.last

    def act(self, kind, args=None, run="", needs_approval=False, **fields):
        step = Act(kind=kind, run=run, **fields)
        if args is not None:
            step.args, step.preview = fingerprint(args)
        return self.admit(step, needs_approval=needs_approval)

    def done(self, allowed, result=NO_RESULT, **fields):
        done = Done(id=allowed.id, **fields)
        if result is not NO_RESULT:
            done.result, done.preview = fingerprint(result)
            done.empty = result in (None, "", [], {})
        return self.engine.done(done, self.now)

    def call(self, kind, args, result="ok", *, error=False, seconds=0, **fields):
        """An action and, if it is allowed, its result. Returns the verdict's word."""
        verdict = self.act(kind, args, **fields)
        if isinstance(verdict, Allow):
            self.now += seconds
            self.done(verdict, result, error=error)
        return word(verdict)

    def turn(self, run="", seconds=0, **spent):
        verdict = self.admit(Turn(kind="model", run=run))
        if isinstance(verdict, Allow):
            self.now += seconds
            verdict = self.done(verdict, **spent) or verdict
        return word(verdict)

    def wait(self, seconds):
        """Lets time pass, firing timers as they fall due. Returns the breach that would kill the agent, if any."""
        end = self.now + seconds
        while (due := self.engine.timers.next_due()) is not None and due <= end:
            self.now = max(self.now, due)
            if breach := self.engine.tick(self.now):
                return breach
        self.now = end
        return None

    def save(self, state):
        """Writes what has happened as the journal of a state folder."""
        (state / "journal").mkdir(parents=True, exist_ok=True)
        lines = map(protocol.encode, [Header(version=FORMAT_VERSION), *self.engine.outbox])
        (state / "journal" / "00000001.jsonl").write_bytes(b"\n".join(lines) + b"\n")

    def records(self, kind):
        return [record for record in self.engine.outbox if type(record) is kind]
