"""Months of virtual time: the real engine, restarted and with its clock stepped, against a brute-force model."""

import random
from decimal import Decimal
from fnmatch import fnmatch

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from killcord.engine import records, window
from killcord.engine.engine import Engine
from killcord.engine.state import State
from killcord.engine.verdicts import Allow, Breach
from killcord.engine.window import Window
from simulation import Simulation, word

KINDS = ["like", "reply", "repost"]


class Model:
    """Keeps every charge for ever, on a clock that nothing steps."""

    def __init__(self, limits):
        self.limits, self.charges, self.tripped_until = limits, [], {}

    def used(self, limit, now):
        return sum(
            usd if limit["count"] == "usd" else 1
            for at, kind, usd in self.charges
            if now - at < limit["per"] and fnmatch(kind, limit["kind"])
        )

    def effect(self, limit, now):
        is_draining = limit["on_breach"] == "trip" and now < self.tripped_until.get(id(limit), 0)
        return "hold" if is_draining or limit["on_breach"] == "wait" else limit["on_breach"]

    def covering(self, kind):
        return [limit for limit in self.limits if fnmatch(kind, limit["kind"])]

    def verdict(self, kind, now):
        full = [it for it in self.covering(kind) if self.used(it, now) + (it["count"] != "usd") > it["max"]]
        return max((self.effect(it, now) for it in full), key=["hold", "deny", "trip"].index, default="allow")

    def overspent(self, kind, now):
        spend = [limit for limit in self.covering(kind) if limit["count"] == "usd"]
        return any(self.used(it, now) > it["max"] and self.effect(it, now) == "trip" for it in spend)

    def trip(self, now):
        self.tripped_until |= {id(it): now + it["per"] for it in self.limits if self.used(it, now) >= it["max"]}


def restarted(engine, checkpoint, journal):
    """From a checkpoint and the records after it, each through its stored form."""
    fresh = Engine(engine.config, msgspec.json.decode(checkpoint, type=State))
    for record in msgspec.json.decode(msgspec.json.encode(journal), type=list[records.AnyRecord]):
        fresh.apply(record)
    return fresh


@pytest.mark.parametrize("seed", range(12))
def test_every_verdict_matches_the_model(seed):
    dice = random.Random(seed)
    limits = [
        {
            "max": dice.randint(1, 4) * scale,
            "per": per + 0.5,  # Off the whole seconds on which events fall, so that rounding decides nothing.
            "count": dice.choice(["actions", "actions", "usd"]),
            "kind": dice.choice(["*", "re*", "like"]),
            "on_breach": dice.choice(["trip", "wait", "deny"]),
        }
        for per, scale in [(60, 1), (3600, 3), (86400, 10), (7 * 86400, 40)]
    ]
    tables = (
        f'[[limit]]\nmax = {it["max"]}\nper = "{it["per"]}s"\ncount = "{it["count"]}"\nkind = "{it["kind"]}"\n'
        f'on_breach = "{it["on_breach"]}"\n'
        for it in limits
    )
    simulation, model = Simulation("".join(tables)), Model(limits)
    true_time, anchor, boot, seen = 0, 0.0, "boot", set()
    simulation.engine.sync_clock(boot, anchor, 0.0, simulation.now)
    checkpoint, simulation.engine.outbox = msgspec.json.encode(simulation.engine.state), []
    while true_time < 90 * 86400:
        engine, gap = simulation.engine, dice.choice([0, 0, 1, 7, 45, 400, 3000, 30_000])
        true_time += gap
        simulation.now = round(simulation.now) + gap
        if (luck := dice.random()) < 0.03:
            step = dice.choice([-1, 1]) * dice.choice([5, 3600, 40 * 86400])
            anchor, simulation.now = anchor + step, simulation.now + step
            engine.sync_clock(boot, anchor, 0.0, simulation.now)
        elif luck < 0.05:
            checkpoint, engine.outbox = msgspec.json.encode(engine.state), []
        elif luck < 0.1:
            simulation.engine = restarted(engine, checkpoint, engine.outbox)
            simulation.engine.outbox = engine.outbox
            if luck < 0.06:
                boot, anchor = f"boot {true_time}", dice.random()
                simulation.engine.sync_clock(boot, anchor, 0.0, simulation.now)
            simulation.engine.abandon(simulation.now)
            simulation.start()
        engine, kind = simulation.engine, dice.choice(KINDS)
        for run in engine.state.runs.values():
            run.refusals.clear()  # Ignoring refusals is another rule's business.
        verdict, expected = simulation.act(kind), model.verdict(kind, true_time)
        assert word(verdict) == expected, f"seed {seed} at {true_time}"
        seen.add(expected)
        if isinstance(verdict, Allow):
            usd = Decimal(dice.choice(["0", "0.1", "0.7", "2"]))
            model.charges.append((true_time, kind, usd))
            verdict = simulation.done(verdict, usd=usd)
            assert bool(verdict) == bool(usd and model.overspent(kind, true_time)), f"seed {seed} at {true_time}"
        if isinstance(verdict, Breach):
            engine.trip(verdict, simulation.now)
            model.trip(true_time)
            assert word(simulation.act(kind)) == "stop"
            engine.emit(records.Resume(reset=(reset := dice.random() < 0.2)), simulation.now)
            if reset:
                model.charges, model.tripped_until = [], {}
    assert "allow" in seen and len(seen) > 1


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 5)), max_size=200))
def test_a_crowded_window_opens_at_most_one_slice_late_and_never_early(events):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(window, "EXACT_CHARGES", 4)
        patch.setattr(window, "SLICES", 10)
        merged, charges, now = Window(100.0), [], 0
        for gap, amount in events:
            now += gap
            merged.charge(amount, now)
            charges.append((now, amount))
            exact, with_a_slice = (sum(n for at, n in charges if now - at < per) for per in (100, 110))
            assert exact <= merged.used(now) <= with_a_slice
            assert len(merged.times) <= 4 + 11
