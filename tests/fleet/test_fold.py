"""The real fold and mending, with model hosts and a store that loses replies, rolls back and is flushed."""

import collections
import itertools
import random
from decimal import Decimal

import msgspec

from killcord.config.schema import Limit
from killcord.engine.records import Act
from killcord.fleet import entries, mending
from killcord.fleet.entries import KEPT_KEYS, Beat, Bounds, Claim, Join, Lift, Lock, Outcome, Snapshot, Void
from killcord.fleet.group import Group, is_granted, replay

DAY_S = 86400.0


class World:
    def __init__(self, hosts, cap, per=DAY_S):
        self.log, self.ids, self.now = [], itertools.count(1), 1e9
        self.bounds = Bounds((Limit(max=Decimal(cap), per=per),), "process")
        self.allowed, self.keys, self.locks = 0, collections.Counter(), set()
        self.hosts = [Host(self, f"h{number}") for number in range(hosts)]
        self.settle()

    def read(self):
        return [(entry_id, entries.decode(data)) for entry_id, data in self.log]

    def lose(self, keep):
        del self.log[keep:]
        for host in self.hosts:
            host.drop()

    def settle(self, hosts=None):
        """Runs with no faults, for long enough that a founding is over."""
        for _ in range(4):
            self.now += 1.1
            for host in hosts or self.hosts:
                host.send(Beat(roll=host.group.state.roll))
                host.hear()


class Host:
    """What replica.py does, without the sockets."""

    def __init__(self, world, name):
        self.world, self.name, self.group, self.is_ready = world, name, Group(), False
        self.member, self.n, self.sent = f"{name}/{next(world.ids)}", 0, {}

    def drop(self):
        self.is_ready = False

    def restart(self):
        self.member, self.n, self.sent, self.is_ready = f"{self.name}/{next(self.world.ids)}", 0, {}, False

    def join(self):
        if not (group := replay(self.world.read())):
            self.world.log.clear()
            group = Group()
        join = Join(host=self.name, bounds=self.world.bounds, outage=20)
        mending.testify(join, self.member, self.group.state, group.state)
        again, self.sent = [it for it in self.sent.values() if isinstance(it, Void | Lock)], {}
        self.append(join)
        self.group, self.is_ready = group, True
        self.hear()
        for entry in again:
            self.send(entry)

    def append(self, entry):
        self.n += 1
        entry.member, entry.n, entry.at = self.member, self.n, self.world.now
        self.sent[self.n] = entry
        if self.world.log or getattr(entry, "founding", False):
            self.world.log.append((str(next(self.world.ids)), entries.encode(entry)))

    def send(self, entry):
        if not self.is_ready:
            self.join()
        self.append(entry)

    def hear(self, wastes=lambda: False):
        state, ids = self.group.state, [entry_id for entry_id, _ in self.world.log]
        if not self.is_ready or (state.last and state.last not in ids):
            return self.drop()
        for entry_id, data in self.world.log[ids.index(state.last) + 1 if state.last else 0 :]:
            entry = entries.decode(data)
            found = self.group.apply(entry_id, entry)
            if entry.member == self.member and self.member in state.members and self.sent.pop(entry.n, None):
                self.take(entry, found, wastes)
        return None if self.member in state.members else self.drop()

    def take(self, entry, found, wastes):
        if isinstance(entry, Lock):
            self.world.locks.add(entry.id)
        elif isinstance(entry, Claim) and is_granted(found):
            if wastes():
                self.append(Void(claim=entry))
            else:
                self.world.allowed += 1
                self.world.keys[entry.step.key] += 1

    def claim(self, key=""):
        self.send(Claim(step=Act(kind="post", key=key), finishes=self.group.state.finishes))

    def act(self, count=1):
        """How many of `count` actions pass."""
        before = self.world.allowed
        for _ in range(count):
            self.claim()
            self.hear()
        return self.world.allowed - before

    def trim(self):
        state, log = self.group.state, self.world.log
        if self.is_ready:
            self.append(Snapshot(last=state.last, state=msgspec.Raw(entries.encode(state))))
            log[:] = [item for item in log if int(item[0]) >= int(state.snapshot or 0)]


def storm(world, chance, *, restarts, locks):
    for step in range(500):
        world.now += 0.004
        host, roll = chance.choice(world.hosts), chance.random()
        if roll < 0.35:
            host.claim(chance.choice(["", "", f"k{step // 40}"]))
        elif roll < 0.7:
            host.hear(lambda: chance.random() < 0.1)
        elif roll < 0.93:
            host.send(Beat(roll=host.group.state.roll))
        elif roll < 0.95:
            host.trim()
        elif roll < 0.965:
            host.drop()
        elif roll < 0.975:
            world.lose(chance.choice([0, chance.randint(0, len(world.log)), max(0, len(world.log) - 5)]))
        elif roll < 0.98:
            world.log.clear()  # FLUSHALL leaves the connections open.
        elif roll < 0.985:
            world.settle()
        elif roll < 0.993 and restarts:
            host.restart()
        elif roll > 0.996 and locks:
            host.send(Lock(id=f"l{step}"))


def test_no_order_of_faults_passes_the_cap_repeats_a_key_or_lifts_a_lock():
    for seed in range(100):
        world, restarts = World(3, cap=60), seed % 2 == 0
        storm(world, random.Random(seed), restarts=restarts, locks=seed % 3 == 0)
        world.settle()
        world.settle()
        for host in world.hosts:
            assert world.locks <= host.group.state.locks.keys(), seed
        world.hosts[0].send(Lift(ids=list(world.hosts[0].group.state.locks)))
        world.hosts[0].act(61)
        # A host that restarts cannot say which of its last claims it never heard of, so those stay charged.
        assert world.allowed == 60 or (restarts and 40 <= world.allowed < 60), seed
        assert all(count == 1 for key, count in world.keys.items() if key), seed


def test_a_claim_made_after_many_other_keys_finished_must_look_again():
    world = World(2, cap=10_000)
    slow, quick = world.hosts
    for key in ["k", *map(str, range(KEPT_KEYS))]:
        quick.send(Outcome(key=key, status="done"))
    slow.claim("k")
    slow.hear()
    assert not world.allowed


def test_a_host_that_was_forgotten_while_asleep_is_not_charged_again():
    world = World(2, cap=5)
    sleeper, other = world.hosts
    assert sleeper.act(5) == 5
    world.now += 2 * DAY_S
    world.settle([other])
    other.restart()
    world.settle([other])
    assert sleeper.member not in other.group.state.members
    world.settle()
    assert sleeper.act(6) == 5


def test_a_reset_outlives_the_store_and_so_does_what_was_used_in_the_same_instant():
    world = World(2, cap=5)
    one, two = world.hosts
    assert one.act(5) == 5
    kept = len(world.log)
    one.send(Lift(reset=True))
    assert two.act(2) == 2
    world.lose(kept)
    world.settle()
    assert one.act(5) == 3
