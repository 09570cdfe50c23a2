"""Ceilings, timers, reports and budgets, on the pure engine."""

from decimal import Decimal

import pytest

from killcord.engine.records import Act, Begin, End, Held, Notice, Released, Stopped
from killcord.engine.verdicts import Hold, Terms
from simulation import Simulation, word


def declared(ceilings, more=""):
    return Simulation(f"{more}\n[run]\nunit = 'declared'\n{ceilings}")


def stops(sim):
    return [(stop.run, stop.rule) for stop in sim.records(Stopped)]


@pytest.mark.parametrize(
    ("ceiling", "step", "verdicts", "reached"),
    [
        ("actions = 2", lambda sim, run: sim.call("tool", None, run=run), ["allow", "allow", "stop"], 3),
        ("turns = 2", lambda sim, run: sim.turn(run), ["allow", "allow", "stop"], 3),
        ("tokens = 100", lambda sim, run: sim.turn(run, tokens=60), ["allow", "allow", "stop"], 120),
        ("usd = 0.3", lambda sim, run: sim.turn(run, usd=Decimal("0.1")), ["allow"] * 3 + ["stop"], Decimal("0.3")),
    ],
)
def test_a_declared_run_that_hits_a_ceiling_stops_alone_and_never_looks_like_a_success(
    ceiling, step, verdicts, reached
):
    sim = declared(ceiling)
    run, other = sim.begin(), sim.begin()
    assert [step(sim, run) for _ in verdicts] == verdicts
    assert step(sim, other) == "allow"
    report = sim.engine.end(run, "finished", sim.now)
    assert (report.outcome, report.rule, report.reached) == ("stopped", f"run:{ceiling.split()[0]}", reached)
    assert sim.engine.end(other, "finished", sim.now).outcome == "finished"


def test_a_process_ceiling_counts_the_declared_runs_inside_it():
    sim = Simulation("run.actions = 2")
    assert [sim.call("tool", None, run=sim.begin()) for _ in range(3)] == ["allow", "allow", "trip"]


def test_money_is_summed_exactly():
    sim = Simulation("run.usd = 1")
    assert {sim.turn(usd=Decimal("0.0001")) for _ in range(10_000)} == {"allow"}
    assert sim.turn() == "trip"
    assert sim.last.reached == 1


def test_ignoring_ten_stops_trips():
    sim = declared("actions = 1")
    run = sim.begin()
    assert [sim.call("tool", None, run=run) for _ in range(12)] == ["allow"] + ["stop"] * 10 + ["trip"]


def test_requests_already_in_flight_are_not_ignored_stops():
    sim = declared("actions = 1")
    run, sent = sim.begin(), sim.now
    verdicts = [word(sim.engine.admit(Act(kind="tool", run=run), Terms(sent), sim.now + 1)) for _ in range(100)]
    assert verdicts == ["allow"] + ["stop"] * 99


def test_stopped_runs_pile_up_to_a_trip():
    sim = declared("actions = 1")
    verdicts = [[sim.call("tool", None, run=run) for run in [sim.begin()] * 2][1] for _ in range(11)]
    assert verdicts == ["stop"] * 10 + ["trip"]


def test_each_of_thousands_of_runs_has_its_own_timer():
    sim = declared("time = '1h'\ngrace = '1d'", "limit = {count = 'stopped_runs', max = 9999, per = '1h'}")
    runs = [(sim.wait(1), sim.begin())[1] for _ in range(3000)]
    for run in runs[::2]:
        sim.engine.end(run, "finished", sim.now)
    sim.wait(1600.5)
    assert stops(sim) == [(run, "run:time") for run in runs[1:1001:2]]


def test_time_per_call_is_set_by_kind():
    sim = Simulation("run = {call_time = '10s', call_time_by_kind = {'build*' = '5m'}}")
    build = sim.act("build_all", 1)
    assert sim.wait(299) is None
    sim.done(build)
    sim.act("fetch", 1)
    breach = sim.wait(60)
    assert (breach.rule, breach.effect, breach.limit, round(breach.reached)) == ("run:call_time", "trip", 10, 10)


@pytest.mark.parametrize("ceiling", ["time", "call_time"])
def test_sleep_holds_and_waits_for_a_person_do_not_count(ceiling):
    sim = Simulation(f"run.{ceiling} = '60s'")
    sim.act("tool", 1)
    sim.now += 3600
    sim.engine.sync_clock("", 0.0, 3600, sim.now)
    assert sim.wait(20) is None
    sim.engine.emit(Held(run=sim.process), sim.now)
    assert sim.wait(3600) is None
    sim.engine.emit(Released(run=sim.process), sim.now)
    asked = sim.act("publish", 1, needs_approval=True)
    assert sim.wait(3600) is None
    sim.engine.consent.answer(asked.approval, True, "", "test", sim.now)
    assert sim.wait(39) is None
    assert sim.wait(2).rule == f"run:{ceiling}"


def test_a_step_of_the_wall_clock_fires_no_timer():
    sim = Simulation("run.time = '60s'")
    sim.now += 86400
    sim.engine.sync_clock("", 86400, 0, sim.now)
    assert sim.wait(59) is None
    assert sim.wait(2)


@pytest.mark.parametrize("ceiling", ["time = '60s'", "call_time = '60s'", "call_time = '60s'\nactions = 1"])
def test_a_run_that_stays_hung_after_its_stop_trips(ceiling):
    sim = declared(ceiling)
    run = sim.begin()
    sim.act("fetch", 1, run)
    sim.call("fetch", 2, run=run)
    assert sim.wait(119) is None
    assert len(stops(sim)) == 1
    assert sim.wait(2).rule == "run:hung"


@pytest.mark.parametrize("ceiling", ["time", "call_time"])
def test_a_run_that_comes_back_within_the_grace_does_not_trip(ceiling):
    sim = declared(f"{ceiling} = '60s'")
    run = sim.begin()
    slow = sim.act("fetch", 1, run)
    sim.wait(90)
    sim.done(slow)
    assert sim.call("fetch", 2, run=run) == "stop"
    assert sim.wait(3600) is None


def test_conversations_that_nobody_ends_are_not_stopped_for_lying_idle():
    sim = declared("time = '5m'")
    runs = [sim.begin(str(n), implicit=True) for n in range(50)]
    assert {sim.call("tool", 1, seconds=1, run=run) for run in runs} == {"allow"}
    assert sim.wait(600) is None
    assert sim.call("tool", 2, run=runs[0]) == "stop"
    assert sim.wait(7200) is None
    reports = [end.report for end in sim.records(End)]
    assert sorted(report.outcome for report in reports) == ["finished"] * 49 + ["stopped"]
    assert max(report.seconds for report in reports if report.outcome == "finished") < 60


def test_a_conversation_that_hangs_in_a_call_is_stopped_by_its_timer():
    sim = declared("time = '5m'")
    run = sim.begin("chat", implicit=True)
    sim.act("tool", 1, run)
    sim.wait(301)
    assert stops(sim) == [(run, "run:time")]


def test_the_report_says_what_was_done_and_what_was_not():
    sim = declared("actions = 4")
    run = sim.begin("invoice 7")
    sim.turn(run, tokens=30, usd=Decimal("0.25"))
    sim.call("read", "a", run=run)
    sim.act("charge", {"cents": 5}, run)
    sim.call("read", "b", "text of b", run=run)
    sim.done(sim.act("mail", "c", run), unknown=True)
    sim.act("read", "d", run)
    report = sim.records(Stopped)[0].report
    assert (report.name, report.kinds) == ("invoice 7", {"read": 2, "charge": 1, "mail": 1})
    assert (report.reached, report.limit, report.turns, report.tokens, report.usd) == (5, 4, 1, 30, Decimal("0.25"))
    assert (report.last_completed.preview, report.last_completed.result) == ('"b"', '"text of b"')
    assert [(step.kind, step.preview) for step in report.unfinished] == [("charge", '{"cents":5}')]


def test_a_keyed_action_with_an_unknown_outcome_is_reported_as_unfinished():
    sim = Simulation()
    run = sim.begin()
    sim.turn(run)
    sim.done(sim.act("pay", 5, run, key="k"), unknown=True)
    report = sim.engine.end(run, "failed", sim.now)
    assert ([step.kind for step in report.unfinished], report.last_completed.turn) == (["pay"], True)


def test_every_run_that_a_trip_cuts_off_says_why():
    sim = Simulation("limit = {max = 1, per = '1h'}")
    run = sim.begin()
    sim.act("tool", None, run)
    sim.engine.trip(sim.act("tool", None, run), sim.now)
    sim.engine.end(sim.process, "tripped", sim.now)
    ends = [(end.report.outcome, end.report.rule, end.report.reached) for end in sim.records(End)]
    assert ends == [("tripped", "limit:1 action in 1h", 2)] * 2


@pytest.mark.parametrize(("count", "spent"), [("usd", {"usd": Decimal(4)}), ("tokens", {"tokens": 4}), ("runs", {})])
def test_a_paused_budget_lets_runs_finish_holds_new_ones_and_tells_a_person(count, spent):
    budget = f"limit = {{count = '{count}', max = {1 if count == 'runs' else 10}, per = '1h', on_breach = 'pause'}}"
    sim = declared("usd = 100\ntokens = 100", budget)
    run = sim.begin()
    assert {sim.turn(run, **spent) for _ in range(5)} == {"allow"}
    assert isinstance(sim.engine.begin(Begin(), Terms(), sim.now), Hold)
    assert sum(notice.text.startswith("paused") for notice in sim.records(Notice)) == 1
    assert sim.engine.end(run, "finished", sim.now).outcome == "finished"
    sim.wait(3601)
    assert sim.begin()
