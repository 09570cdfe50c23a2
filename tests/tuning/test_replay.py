import os
import subprocess
from decimal import Decimal

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from killcord.engine.records import Act, AnyRecord, Held, Released, Stopped, Turn
from killcord.tuning.replayer import Replayer
from simulation import Simulation


def replayed(sim, config, start=0):
    replayer = Replayer(Simulation(config).config)
    replayer.feed(msgspec.json.decode(msgspec.json.encode(sim.engine.outbox[start:]), type=list[AnyRecord]))
    return replayer.result


def night(conversations=3):
    """Each conversation has 50 rounds of 10 s, at a cent each."""
    sim = Simulation("loops.enabled = false")
    for _ in range(conversations):
        run = sim.begin()
        for n in range(50):
            sim.turn(run, seconds=10, tokens=100, usd=Decimal("0.01"))
            sim.call("get_usage", n, [], run=run)
        sim.engine.end(run, "finished", sim.now)
    return sim


@pytest.mark.parametrize(
    ("config", "fired", "saved_turns"),
    [
        ("loops.enabled = true", [("loop:empty", "deny", 3), ("loop:empty", "stop", 3)], 3 * 39),
        ("run = {unit = 'declared', turns = 20}", [("run:turns", "stop", 3)], 3 * 30),
        ("run = {unit = 'declared', time = '95s'}", [("run:time", "stop", 3)], 3 * 40),
        ("run.call_time = '5s'", [("run:call_time", "trip", 1)], 149),
        ("run = {usd = 0.7, on_breach = 'stop'}", [("run:usd", "stop", 1)], 80),
        ("limit = {max = 1, per = '1d', count = 'usd'}", [("limit:$1.00 in 24h", "trip", 1)], 50),
        ("limit = {max = 1, per = '1d', count = 'runs', kind = 'no'}", [], 0),
        ("run = {turns = 20, on_breach = 'warn'}", [("run:turns", "warn", 1)], 0),
    ],
)
def test_it_says_what_would_have_fired_and_what_that_would_have_saved(config, fired, saved_turns):
    result = replayed(night(), config if "loops" in config else f"loops.enabled = false\n{config}")
    assert [(firing.rule, firing.effect, firing.times) for firing in result.fired] == fired
    assert (result.saved.turns, result.saved.usd) == (saved_turns, saved_turns * Decimal("0.01"))
    assert result.recorded.usd == Decimal("1.50")


def test_a_timer_fires_at_its_own_time_and_holds_do_not_count():
    sim = Simulation()
    began = sim.now
    sim.engine.emit(Held(run=sim.process), sim.now)
    sim.wait(1000)
    sim.engine.emit(Released(run=sim.process), sim.now)
    sim.wait(500)
    sim.engine.end(sim.process, "finished", sim.now)
    assert replayed(sim, "run.time = '1m'").fired[0].at == pytest.approx(began + 1060, abs=0.5)


def test_a_held_request_is_no_saving():
    result = replayed(night(), "loops.enabled = false\nlimit = {max = 100, per = '1d', on_breach = 'wait'}")
    assert (result.held, result.saved.actions) == (50, 0)


def test_after_a_trip_it_goes_on_from_the_next_start():
    sim = Simulation()
    for _ in range(3):
        assert {sim.call("post", n) for n in range(10)} == {"allow"}
        sim.engine.end(sim.process, "finished", sim.now)
        sim.start()
    result = replayed(sim, "run.actions = 4")
    assert (result.fired[0].times, result.saved.actions) == (3, 18)


def test_a_journal_whose_start_was_retired_still_counts():
    result = replayed(night(), "loops.enabled = false\nlimit = {max = 100, per = '1d'}", start=43)
    assert (result.recorded.actions, result.saved.actions) == (140, 40)


@given(st.lists(st.lists(st.tuples(st.integers(0, 2), st.sampled_from([[], "x"]), st.booleans())), max_size=5))
def test_the_same_config_makes_the_same_stops(runs):
    config = "run = {unit = 'declared', actions = 12, time = '30s'}"
    sim = Simulation(config)
    for calls in runs:
        run = sim.begin()
        for args, result, error in calls:
            sim.wait(args * 1.7)
            if sim.call("search", args, result, error=error, run=run) == "stop":
                break
        sim.engine.end(run, "finished", sim.now)
    result = replayed(sim, config)
    assert [(it.run, it.rule) for it in result.stops] == [(it.run, it.rule) for it in sim.records(Stopped)]
    assert (result.saved.actions, result.newly_allowed) == (0, 0)


def test_the_command_replays_a_real_journal_and_changes_nothing(rig):
    rig.config('limit = {max = 8, per = "1h"}')
    rig.run("ask = connect()\nwhile True: ask(op='act', kind='post')")
    before = rig.records()
    (rig.work / "tight.toml").write_text('limit = {max = 5, per = "1h"}')
    (rig.work / "loose.toml").write_text("# No bounds.")
    assert rig.json("replay")["fired"][0]["reason"] == rig.sentinel()["reason"]
    assert "saved 3 of 8 actions" in rig.cli("replay", "--against", "tight.toml").stdout
    loose = rig.json("replay", "-c", "loose.toml", rig.state / "journal" / "00000001.jsonl")
    assert (loose["fired"], loose["newly_allowed"]) == ([], 1)
    assert "no journal at nowhere" in rig.cli("replay", "nowhere").stderr
    assert rig.records() == before


def test_a_terminal_is_shown_a_progress_bar(rig):
    Simulation().save(rig.state)
    screen, terminal = os.openpty()
    done = rig.cli("replay", rig.state, capture_output=False, stdout=subprocess.DEVNULL, stderr=terminal)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert (done.returncode, b"100%" in shown.read(4096)) == (0, True)


def test_steps_that_were_counted_apart_are_not_merged():
    sim = Simulation()
    for source in ("", "proxy"):
        sim.engine.emit(Turn(kind="model", run=sim.process, source=source), sim.now)
        sim.engine.emit(Act(kind="read", run=sim.process, source=source, args="same"), sim.now)
    assert [replayed(sim, f"run.{count} = 1").fired[0].rule for count in ("turns", "actions")] == [
        "run:turns",
        "run:actions",
    ]
