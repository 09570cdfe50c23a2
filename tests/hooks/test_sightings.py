"""Nothing is counted twice, nothing real goes uncounted, and a gateway that has gone silent is noticed."""

import pytest

from killcord.engine import sightings
from killcord.engine.records import Notice, Turn
from killcord.hooks import gate
from simulation import Simulation, word

TO_ANN = {"to": "ann"}


def actions(sim):
    return sim.engine.state.runs[sim.process].actions


def warnings(sim):
    return [record.rule for record in sim.engine.outbox if isinstance(record, Notice)]


def test_a_call_seen_by_all_four_counts_once_each_time_that_it_is_made():
    sim = Simulation()
    for number in range(1, 4):
        first = sim.act("mcp__mail__send_note", TO_ANN, source="hook", call=f"c{number}")
        assert sim.act("send.note", TO_ANN, source="mcp").id == 0
        assert sim.act("send.note", TO_ANN).id == first.id
        sim.done(first, f"result {'x' * number}")
        assert sim.act("mcp__mail__send_note", TO_ANN, source="proxy", call=f"c{number}").id == 0
        assert actions(sim) == number


@pytest.mark.parametrize("source", ["hook", ""])
def test_a_refused_call_is_not_counted_when_it_shows_in_model_traffic(source):
    sim = Simulation("[[limit]]\nmax = 0\nper = '1h'\nkind = 'send'\non_breach = 'deny'")
    assert word(sim.act("send", TO_ANN, source=source, call="c1")) == "deny"
    assert sim.act("send", TO_ANN, source="proxy", call="c1").id == 0
    assert word(sim.act("send", TO_ANN, source="mcp")) == "deny"
    assert actions(sim) == 0


def test_calls_without_ids_are_paired_off_one_for_one():
    sim = Simulation()
    for command in "ab":
        sim.act("run_shell_command", {"command": command}, source="hook", call=f"~run_shell_command {command}")
    for command in "abc":
        sim.act("run_shell_command", {"command": command, "description": "why"}, source="proxy")
    assert actions(sim) == 3


@pytest.mark.parametrize(
    "second",
    [
        {"kind": "send", "args": TO_ANN, "source": "proxy", "call": "c2"},
        {"kind": "send", "args": TO_ANN, "source": "hook", "call": "c1"},
        {"kind": "send", "args": {"to": "bob"}, "source": "mcp"},
        {"kind": "resend", "args": TO_ANN, "source": "mcp"},
        {"kind": "send", "args": TO_ANN, "key": "once"},
    ],
)
def test_a_different_call_is_never_taken_for_a_second_report(second):
    sim = Simulation()
    sim.act("send", TO_ANN, source="hook", call="c1")
    assert sim.act(**second).id and actions(sim) == 2


def test_a_finished_call_does_not_cover_a_later_one():
    sim = Simulation()
    sim.call("send", TO_ANN, source="hook", call="c1")
    sim.act("send", TO_ANN, source="mcp")
    assert actions(sim) == 2


def test_a_rule_that_knows_only_the_second_name_still_sees_the_call():
    sim = Simulation("[[limit]]\nmax = 0\nper = '1h'\nkind = 'send.note'\non_breach = 'deny'")
    assert word(sim.act("mcp__mail__send_note", TO_ANN, source="hook")) == "allow"
    assert word(sim.act("send.note", TO_ANN, source="mcp")) == "deny"


def test_a_busy_server_is_matched_long_after_the_call():
    sim = Simulation()
    for source in ("", "proxy"):
        for number in range(2000):
            sim.act("search", {"q": number}, source=source, call=f"c{number}")
    assert actions(sim) == 2000


def test_hooks_without_model_traffic_are_noticed_when_spend_is_bounded():
    unbounded, silent, metered = Simulation(), Simulation("[run]\nusd = 5"), Simulation("[run]\nusd = 5")
    metered.admit(Turn(source="proxy"))
    for sim in (unbounded, silent, metered):
        sim.act("Bash", {"command": "ls"}, source="hook")
    assert [warnings(sim) for sim in (unbounded, silent, metered)] == [[], ["silence:proxy"], []]


def test_hooks_that_never_fire_or_stop_firing_are_noticed():
    other, never, stopped = Simulation(), Simulation(), Simulation()
    for kind in ("search", "Edit"):
        other.act(kind, {}, source="proxy")
    never.act("Bash", {}, source="proxy")
    stopped.act("Bash", {}, source="hook", call="c")
    for number in range(3):
        assert not warnings(stopped)
        stopped.act("Bash", {"command": number}, source="proxy", call=f"c{number}")
    assert [warnings(sim) for sim in (other, never, stopped)] == [[], ["silence:hooks"], ["silence:hooks"]]


def test_the_hook_and_the_engine_agree_on_their_special_ids():
    assert (gate.ABANDONED, gate.UNNAMED) == (sightings.ABANDONED, sightings.UNNAMED)
