"""On a simulated week, the baseline warning comes within five minutes of the 3am loop's onset, and not otherwise."""

import random

import pytest

from killcord.engine.records import Done, Notice, Stopped, Trip
from simulation import Simulation
from traffic import DAY, HOUR, MONDAY, Shape, Traffic

ONSET = MONDAY + 5 * DAY + 3 * HOUR + 600
CONFIG = """
    limit = {max = 1_000_000, per = "24h"}
    run = {unit = "declared", actions = 250}
    loops = {enabled = false}
"""
SHAPES = {
    "daily": Shape(),
    "office": Shape(runs_an_hour=60, night=0.05, weekend=0.1, office_hours=True),
    "sparse": Shape(runs_an_hour=4, night=0.5),
    "uniform": Shape(spread=0.1, bursts=True),
    "no declared runs": Shape(night=0.6, declared=False),
}


def live_a_week(shape, seed):
    """When a run first met the outage, and what a person was told."""
    config = Simulation(CONFIG if shape.declared else CONFIG.replace('"declared", actions = 250', '"process"')).config
    traffic = Traffic(config, shape, seed)
    traffic.outage = ONSET, ONSET + 2.5 * HOUR
    onset, told = None, []
    for written in traffic.until(MONDAY + 7 * DAY):
        for record in written:
            assert type(record) not in (Stopped, Trip)
            if type(record) is Done and record.empty and record.kind == "get_usage":
                onset = onset or record.at
            elif type(record) is Notice and record.rule.startswith("baseline"):
                told.append(record)
    return onset, told


@pytest.mark.parametrize(("seed", "shape"), list(enumerate(SHAPES)))
def test_it_warns_within_five_minutes_and_not_otherwise(seed, shape):
    onset, told = live_a_week(SHAPES[shape], seed)
    assert onset < told[0].at < onset + 300
    assert told[-1].at < ONSET + 3 * HOUR
    assert len(told) == len({notice.rule for notice in told})
    assert "killcord report" in told[0].text


def test_it_warns_too_when_the_loop_rule_cuts_every_run_short():
    config = Simulation('limit = {max = 1_000_000, per = "24h"}\nrun = {unit = "declared"}').config
    traffic, onset = Traffic(config, Shape(runs_an_hour=120, night=1), seed=1), MONDAY + 12 * HOUR
    traffic.outage = onset, onset + HOUR
    found = (record for written in traffic.until(onset + HOUR) for record in written)
    (told,) = [record for record in found if type(record) is Notice and record.rule.startswith("baseline")]
    assert onset < told.at < onset + 300


def test_batches_whose_longest_runs_end_last_are_ordinary():
    sim, chance = Simulation(CONFIG), random.Random(1)
    for _ in range(4):
        runs = [sim.begin() for _ in range(300)]
        for run, length in zip(runs, sorted(1 + int(chance.expovariate(0.2)) for _ in runs), strict=True):
            for _ in range(length):
                sim.act("read", run=run)
            sim.engine.end(run, "finished", sim.now)
    assert [notice.text for notice in sim.records(Notice) if "in a row" in notice.text] == []


def test_a_lasting_change_becomes_the_baseline():
    sim = Simulation(CONFIG)
    for length in [4] * 100 + [40] * 400:
        run = sim.begin()
        for _ in range(length):
            sim.act("read", run=run)
        sim.engine.end(run, "finished", sim.now)
        sim.now += 600
    told = [notice.at for notice in sim.records(Notice)]
    assert told
    assert told[-1] < sim.now - DAY
