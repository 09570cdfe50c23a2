"""A tool that goes dry for every conversation, though none of them loops."""

import pytest

from killcord.engine.records import Notice
from simulation import Simulation


def warnings_after(results):
    sim = Simulation()
    for customer, result in enumerate(results):
        run = sim.begin()
        assert sim.call("get_usage", customer, result, run=run) == "allow"
        sim.engine.end(run, "finished", sim.now)
    return [it.text for it in sim.records(Notice)]


def test_a_person_is_told_once():
    (text,) = warnings_after([[1], [2], [], [3]] * 5 + [[]] * 500)
    assert "get_usage usually answers, but has now failed or returned nothing 50 times" in text


@pytest.mark.parametrize("results", [[[]] * 500, ([[]] * 40 + [["hit"]]) * 3 + [[]] * 500, ([[1]] + [[]] * 49) * 9])
def test_a_lookup_that_is_mostly_empty_is_no_outage(results):
    assert not warnings_after(results)
