"""A billing assistant on a made-up clock. It drives the real engine, and can leave a real state folder behind."""

import heapq
import itertools
import json
import math
import os
import random
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

from killcord import protocol
from killcord.config.load import load
from killcord.engine.engine import Engine
from killcord.engine.records import Act, Begin, Done, Turn
from killcord.engine.verdicts import Allow, Begun, Breach, Terms
from killcord.store import enforced, sentinel
from killcord.store.folder import StateFolder
from killcord.store.journal import CHECKPOINT_RECORDS, Journal
from killcord.store.reader import Cursor
from killcord.text import fingerprint

HOUR, DAY = 3600, 86400
MONDAY = 1_798_416_000  # Midnight, UTC.
TOOLS = ("get_invoice", "get_usage", "search_docs", "get_account", "send_reply")
MODELS = {"claude-sonnet-4-5": Decimal("0.000004"), "claude-haiku-4-5": Decimal("0.000001")}


def config_of(rig):
    return load(str(rig.work / "killcord.toml"))


@dataclass
class Shape:
    """Ordinary traffic. Each run alternates a model call and a tool call."""

    runs_an_hour: float = 30  # At the day's peak.
    night: float = 0.2  # The night's share of that.
    weekend: float = 1.0
    spread: float = 0.5  # Of the logarithm of a run's length.
    long_runs: float = 0.0  # The share that is eight times as long.
    office_hours: bool = False  # The day starts and ends abruptly.
    bursts: bool = False  # Some hours are three times as busy.
    declared: bool = True

    def rate(self, at):
        hour = at % DAY / HOUR
        day = 9 <= hour < 17 if self.office_hours else (1 - math.cos((hour - 3) * math.pi / 12)) / 2
        weekday = self.weekend if (at - MONDAY) // DAY % 7 >= 5 else 1
        burst = 3 if self.bursts and random.Random(at // HOUR).random() < 0.05 else 1
        return self.runs_an_hour / HOUR * (self.night + (1 - self.night) * day * weekday) * burst


class Traffic:
    def __init__(self, config, shape, seed, start=MONDAY):
        self.engine, self.shape, self.now = Engine(config), shape, start
        self.random = random.Random(seed)
        self.outage = (math.inf, math.inf)  # While it lasts, get_usage answers [] and runs ask again and again.
        self.lanes = [lane.name for lane in config.lanes]
        self.tripped = None
        self._order = itertools.count()
        self._due = [(start, next(self._order), self._arrivals())]
        for lane in self.lanes:
            self.engine.begin(Begin(process=True, lane=lane), Terms(), start)

    def until(self, end):
        """Yields the records of each event up to `end`, or up to a trip."""
        while self._due[0][0] < end and not self.tripped:
            self.now, _, task = heapq.heappop(self._due)
            if (pause := next(task, None)) is not None:
                heapq.heappush(self._due, (self.now + pause, next(self._order), task))
            if self.engine.outbox:
                written, self.engine.outbox = self.engine.outbox, []
                yield written

    def write(self, end, records=math.inf):
        """Lives until `end`, and leaves the config's state folder as a supervisor would have.

        Past `records`, it stops just short of the next checkpoint.
        """
        config = self.engine.config
        folder = StateFolder(config.state_dir)
        sentinel.make_folder(folder.path)
        enforced.accept(config).save(folder)
        journal = Journal(folder, Cursor(folder.journal), lambda job: job(), appendable=False)
        for written in self.until(end):
            journal.append(written)
            unsaved = self.engine.state.n - journal.checkpointed
            if self.engine.state.n > records and unsaved > 0.99 * CHECKPOINT_RECORDS:
                break
            if journal.is_full:
                os.utime(journal.path, (self.now, self.now))
                journal.rotate()
                journal.checkpoint(self.engine.state)
            elif unsaved >= CHECKPOINT_RECORDS:
                journal.checkpoint(self.engine.state)
        journal.append(self.engine.outbox)
        if self.tripped:
            report = json.loads(protocol.encode(self.tripped.report))
            at = datetime.fromtimestamp(self.now, UTC).isoformat(timespec="seconds")
            why = self.tripped.rule, self.tripped.reason
            sentinel.write(folder.path, *why, "killcord resume", report=report, detected_at=at)

    def _arrivals(self):
        most = 3 * self.shape.runs_an_hour / HOUR
        while True:
            yield self.random.expovariate(most)
            if self.random.random() * most < self.shape.rate(self.now):
                heapq.heappush(self._due, (self.now, next(self._order), self._conversation()))

    def _conversation(self):
        chance, lane, run = self.random, self.random.choice(self.lanes), ""
        if self.shape.declared:
            begun = self._check(self.engine.begin(Begin(name="conversation", lane=lane), Terms(), self.now))
            if not isinstance(begun, Begun):
                return
            run = begun.run
        rounds = math.ceil(chance.lognormvariate(1, self.shape.spread))
        rounds *= 8 if chance.random() < self.shape.long_runs else 1
        looping = self.outage[0] <= self.now < self.outage[1]
        customer = f"cus_{int(chance.paretovariate(0.7))}"
        for done in range(chance.randint(80, 200) if looping else rounds):
            model = chance.choices(list(MODELS), (3, 1))[0]
            tokens = int(chance.lognormvariate(7.5, 0.4)) + 60 * done
            spent = Done(tokens=tokens, usd=tokens * MODELS[model], input_tokens=tokens - 90, output_tokens=90)
            if not (yield from self._step(Turn(kind=model, run=run, lane=lane), spent, chance.uniform(0.8, 3))):
                break
            kind = "get_usage" if looping else chance.choice(TOOLS)
            args, shown = fingerprint({"customer": customer, "page": done})
            failed = kind == "get_account" and customer in ("cus_2", "cus_5")
            empty = looping or (kind == "search_docs" and chance.random() < 0.3)
            answer = "404 Not Found" if failed else "[]" if empty else f'{{"total":{chance.randrange(9999)}}}'
            result = Done(result=fingerprint(answer)[0], preview=answer, error=failed, empty=empty)
            yield from self._step(Act(kind=kind, run=run, lane=lane, args=args, preview=shown), result, chance.random())
        if run:
            self.engine.end(run, "finished", self.now)

    def _step(self, step, done, seconds):
        verdict = self._check(self.engine.admit(step, Terms(), self.now))
        yield seconds
        if isinstance(verdict, Allow):
            done.id = verdict.id
            self._check(self.engine.done(done, self.now))
        return isinstance(verdict, Allow)

    def _check(self, verdict):
        if isinstance(verdict, Breach):
            self.tripped = self.engine.trip(verdict, self.now)
        return verdict
