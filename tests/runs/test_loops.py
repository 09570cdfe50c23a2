"""Loops that must be caught, and near misses that must not."""

import random
import uuid

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from killcord.engine.engine import Engine
from killcord.engine.records import Notice, Stopped
from killcord.engine.state import State
from simulation import Simulation, word

ALLOWED = {"allow"}


@pytest.fixture(params=["process", "declared"])
def either(request):
    """A simulation, and the run to work in."""
    sim = Simulation()
    return sim, sim.begin() if request.param == "declared" else ""


def test_the_third_identical_call_is_refused_with_advice_and_persisting_stops_the_run():
    sim = Simulation()
    run, other = sim.begin(), sim.begin()
    assert [sim.call("read", {"a": 1, "b": 2}, run=run), sim.turn(run)] == ["allow", "allow"]
    assert [sim.call("read", {"b": 2, "a": 1}, run=run), sim.turn(run)] == ["allow", "allow"]
    assert sim.call("read", {"a": 1, "b": 2}, run=run) == "deny"
    assert "different approach" in sim.last.reason
    assert not any(map(str.isdigit, sim.last.reason))
    assert [sim.turn(run), sim.call("read", {"a": 1, "b": 2}, run=run)] == ["allow", "stop"]
    assert [stop.rule for stop in sim.records(Stopped)] == ["loop:repeat"]
    assert sim.call("read", {"a": 1, "b": 2}, run=other) == "allow"


def test_a_process_that_persists_trips():
    sim = Simulation()
    assert [sim.call("read", "a") for _ in range(8)] == ["allow"] * 2 + ["deny"] * 5 + ["trip"]


def test_an_agent_that_takes_the_advice_is_forgiven(either):
    sim, run = either
    for page in range(30):
        assert [sim.call("read", page, page, run=run) for _ in range(3)] == ["allow", "allow", "deny"]


def test_refusals_in_one_turn_do_not_stop_a_model_that_has_yet_to_read_them():
    sim = Simulation()
    run = sim.begin()
    sim.turn(run)
    assert [sim.call("read", "a", run=run) for _ in range(6)] == ["allow"] * 2 + ["deny"] * 4


@pytest.mark.parametrize("length", [2, 3, 5, 10])
def test_a_cycle_is_refused_in_its_third_round(either, length):
    sim, run = either
    verdicts = [sim.call(f"tool{n % length}", "x", n % length, run=run) for n in range(3 * length)]
    assert 2 * length <= verdicts.index("deny") < 3 * length


@pytest.mark.parametrize("nothing", [[], {}, "", None])
def test_the_usage_service_that_returns_nothing_is_caught_by_the_tenth_call(either, nothing):
    sim, run = either
    verdicts = []
    while not {"stop", "trip"} & set(verdicts):
        sim.turn(run, seconds=20)
        verdicts.append(sim.call("get_usage", {"date": f"format {len(verdicts)}"}, nothing, run=run))
    assert verdicts[:10] == ["allow"] * 9 + ["deny"]
    assert verdicts.count("allow") == 9


def test_a_dry_spell_leaves_other_tools_open(either):
    sim, run = either
    assert [sim.call("search", n, [], run=run) for n in range(10)][-1] == "deny"
    assert sim.call("escalate", "help", run=run) == "allow"


@pytest.mark.parametrize(("error", "refused_at"), [("timed out", 4), ("error {}", 9)])
def test_failures_are_refused_then_given_one_more_try_then_stopped(error, refused_at):
    sim = Simulation()
    run = sim.begin()
    verdicts = [sim.call("bash", n, error.format(n), error=True, seconds=60, run=run) for n in range(refused_at + 3)]
    assert verdicts == ["allow"] * refused_at + ["deny", "allow", "stop"]


@pytest.mark.parametrize(
    ("kind", "result"),
    [
        ("send_message", lambda n: {"ok": True, "message_id": 98 + n}),
        ("mcp__slack__postMessage", lambda n: {"ts": f"17000{n}.00{n}", "text": "x" * 500}),
        ("reply", lambda n: f"sent msg-{n}"),
        ("page_oncall", lambda n: {"incidentId": "abcdefghij"[n]}),
        ("ticket", lambda n: str(uuid.UUID(int=n))),
    ],
)
def test_a_fresh_id_does_not_hide_a_repeated_send(either, kind, result):
    sim, run = either
    assert [sim.call(kind, "hello", result(n), run=run) for n in range(4)] == ["allow"] * 3 + ["deny"]
    assert "went through" in sim.last.reason


HEALTHY = {
    "paging": lambda n: [("list", {"page": n}, [n])],
    "reading many files": lambda n: [("read", f"{n}.py", "the same licence header")],
    "writes that answer ok": lambda n: [("write", n, "ok")],
    "writes that answer nothing": lambda n: [("archive", n, None)],
    "inserts that return no rows": lambda n: [("insert_row", n, [])],
    "writes that answer an empty object": lambda n: [("trash", n, {}), ("close_issue", n, "")],
    "writes in SQL": lambda n: [("run_query", {"sql": f"INSERT INTO t VALUES ({n})"}, [])],
    "clean files": lambda n: [("lint", f"{n}.py", [])],
    "waiting for each element": lambda n: [("wait_for_selector", n, None)],
    "claiming jobs": lambda n: [("claim_task", "mail", {"task_id": n})],
    "posts that answer nothing": lambda n: [("post_status", n, None)],
    "a poll over HTTP": lambda n: [("http_post", "/job", f"{n}% done")],
    "a mailbox that fills": lambda n: [("email_search", "unread", {"id": n})],
    "moving files in silence": lambda n: [("Bash", f"mv {n} old/", "")],
    "edit and retest": lambda n: [("edit", n, "ok"), ("test", "all", "1 failed", True)],
    "silent edit and retest": lambda n: [("bash", f"sed {n}", ""), ("bash", "pytest", "1 failed", True)],
    "a poll that changes": lambda n: [("job", "7", {"id": 7, "progress": n})],
    "a poll in a shell": lambda n: [("bash", "wc -l log", f"{n} log")],
    "a queue": lambda n: [("next_job", {}, {"id": n})],
    "keys on a changing screen": lambda n: [("send_keys", "down", f"line {n}")],
    "the next like": lambda n: [("like", None, None)],
    "likes between looks at the feed": lambda n: [("feed", "home", "ok"), ("like", None, None)],
    "a look before and after each change": lambda n: [("ls", ".", "a"), ("touch", n, "ok"), ("ls", ".", "a")],
}


@pytest.mark.parametrize("work", HEALTHY)
def test_healthy_work_is_left_alone(either, work):
    sim, run = either
    steps = [step for n in range(300) for step in HEALTHY[work](n)]
    assert {sim.call(*step[:3], error=len(step) > 3, run=run) for step in steps} == ALLOWED


@pytest.mark.parametrize("result", ["running", []])
@pytest.mark.parametrize("pause", [1, 2, 5, 10])
def test_a_service_may_poll_for_ever_if_it_waits(result, pause):
    sim, chance = Simulation(), random.Random(4)
    for _ in range(1000):
        assert sim.call("inbox", "me", result, seconds=chance.uniform(0.05, 0.6)) == "allow"
        sim.wait(pause + chance.uniform(0, 0.02))


def test_a_retry_that_backs_off_is_left_alone(either):
    sim, run = either
    for pause in (1, 2, 4, 8, 16, 32):
        assert sim.call("fetch", "/rates", "503", error=True, seconds=0.2, run=run) == "allow"
        sim.wait(pause)


def test_the_pauses_of_a_model_that_nobody_reports_are_no_waits(either):
    sim, run = either
    assert [(sim.wait(pause), sim.call("get_job", "a", run=run))[1] for pause in (2, 3.1, 2.4)][-1] == "deny"
    assert [(sim.wait(2), sim.call("read", "a", run=run))[1] for _ in range(3)][-1] == "deny"
    assert [(sim.wait(2), sim.call("get_usage", n, [], run=run))[1] for n in range(10)][-1] == "deny"


def test_a_program_may_wait_an_hour_for_a_job_in_a_declared_run_but_not_for_ever():
    sim = Simulation()
    run = sim.begin()
    verdicts = [(sim.call("get_job", 7, [], run=run), sim.wait(10))[0] for _ in range(602)]
    assert verdicts == ["allow"] * 601 + ["deny"]
    assert sim.call("escalate", "help", run=run) == "allow"


@pytest.mark.parametrize(("config", "pause"), [("", 300), ("loops.polling = ['job_*']", 0.5)])
def test_a_model_that_polls_in_a_declared_run_has_a_larger_allowance_and_no_exemption(config, pause):
    sim = Simulation(config)
    run = sim.begin()
    verdicts = []
    for _ in range(70):
        sim.turn(run)
        verdicts += [sim.call("job_status", 7, "running", run=run), sim.call("sleep", pause, seconds=pause, run=run)]
    assert 100 < verdicts.index("deny") < verdicts.index("stop")


def test_a_refused_poll_may_go_again_after_a_wait(either):
    sim, run = either
    assert [sim.call("job", 7, run=run) for _ in range(3)][-1] == "deny"
    sim.wait(15)
    assert sim.call("job", 7, run=run) == "allow"


def test_actions_with_no_done_are_judged_on_their_arguments(either):
    sim, run = either
    assert {word(sim.act("like", n, run)) for n in range(2000)} == ALLOWED
    assert [word(sim.act("like", "same", run)) for _ in range(3)] == ["allow", "allow", "deny"]
    assert "deny" in [word(sim.act("like", "ab"[n % 2], run)) for n in range(6)]


def test_calls_side_by_side_count_as_one_whatever_order_they_finish_in(either):
    sim, run = either
    sim.call("search", "first", ["hit"], run=run)
    for arguments in (range(30), ["same"] * 30):
        batch = [sim.act("search", each, run) for each in arguments]
        random.Random(1).shuffle(batch)
        for allowed in batch:
            sim.done(allowed, [])
    assert sim.call("search", "last", ["hit"], run=run) == "allow"


def test_a_loop_of_parallel_batches_is_still_caught(either):
    sim, run = either
    for _ in range(2):
        for allowed in reversed([sim.act("read", name, run) for name in "abc"]):
            sim.done(allowed, "same")
    assert "deny" in [word(sim.act("read", name, run)) for name in "abc"]


def test_a_server_that_declares_no_runs_is_left_alone():
    sim, chance = Simulation("limit = {max = 100_000, per = '1d'}"), random.Random(2)

    def conversation(user):
        for kind, args, result in (
            ("get_policy", {}, "be kind"),
            ("get_account", user, {"user": user}),
            ("search_orders", user, [] if chance.random() < 0.6 else [user]),
            ("get_faq", chance.randrange(3), "see the manual"),
            ("reply", user, {"id": user}),
        ):
            allowed = sim.act(kind, args)
            assert word(allowed) == "allow"
            yield True
            sim.done(allowed, result)
            yield True

    list(conversation(-1))
    live = [conversation(user) for user in range(50)]
    for user in range(50, 30_000):
        if not next(live[at := chance.randrange(50)], False):
            live[at] = conversation(user)


def test_a_bot_whose_searches_are_often_empty_is_left_alone():
    sim, chance = Simulation(), random.Random(3)
    for hour in range(200):
        for word_number in range(40):
            found = [f"{hour} {word_number}"] if chance.random() < (0.3 if hour % 24 < 16 else 0) else []
            assert sim.call("search", word_number, found) == "allow"
            assert all(sim.call("like", post) == "allow" for post in found)
        sim.wait(3600)


def test_keyed_and_approved_steps_are_no_loop(either):
    sim, run = either
    assert {sim.call("post", "same", run=run, key=str(n)) for n in range(10)} == ALLOWED
    for _ in range(5):
        asked = [sim.act("publish", "same", run, needs_approval=True) for _ in range(30)]
        sim.engine.consent.answer(asked[-1].approval, True, "", "test", sim.now)
        assert sim.call("publish", "same", run=run, needs_approval=True) == "allow"


def test_calls_seen_by_the_proxy_are_counted_then_stopped():
    sim = Simulation()
    verdicts = [(sim.turn(), sim.call("get_usage", n, [], source="proxy"))[1] for n in range(15)]
    assert verdicts == ["allow"] * 14 + ["trip"]


def test_a_call_seen_by_the_proxy_may_yet_show_progress():
    sim = Simulation()
    assert {sim.call("job", 7, n // 3, source="proxy") for n in range(90)} == ALLOWED


def test_strict_third_repeat_stops_at_once():
    sim = Simulation("loops.strict = 'third_repeat'")
    run = sim.begin()
    assert [sim.call("read", "a", run=run) for _ in range(3)] == ["allow", "allow", "stop"]


def test_strict_any_repeat_remembers_the_whole_run():
    sim = Simulation("loops = {strict = 'any_repeat', polling = ['job']}")
    run = sim.begin()
    assert {sim.call(*call, n, run=run) for n in range(500) for call in (("read", n), ("job", 7))} == ALLOWED
    assert sim.call("read", 0, run=sim.begin()) == "allow"
    assert sim.call("read", 0, run=run) == "stop"


@pytest.mark.parametrize(("setting", "notices"), [("on_breach = 'warn'", 1), ("enabled = false", 0)])
def test_it_can_be_tried_out_or_turned_off(setting, notices):
    sim = Simulation(f"loops.{setting}")
    assert {sim.call("read", "a") for _ in range(50)} == ALLOWED
    assert len(sim.records(Notice)) == notices


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 2), st.sampled_from([[], "x", "y"]), st.booleans())))
def test_the_journal_and_a_checkpoint_both_rebuild_the_memory(calls):
    sim = Simulation()
    run = sim.begin()
    for kind, args, result, error in calls:
        sim.call(kind, args, result, error=error, run=run, seconds=4 * args)
    rebuilt = Engine(sim.config)
    for record in sim.engine.outbox:
        rebuilt.apply(record)
    assert rebuilt.state == sim.engine.state == msgspec.json.decode(msgspec.json.encode(rebuilt.state), type=State)


@pytest.mark.parametrize(("kind", "args"), [("BashOutput", "job"), ("Bash", {"command": "sleep 5; tail build.log"})])
def test_a_coding_client_may_watch_a_background_job_but_not_for_ever(kind, args):
    sim = Simulation()
    assert [sim.call(kind, args, "building", source="hook") for _ in range(61)] == ["allow"] * 60 + ["deny"]


@pytest.mark.parametrize(
    ("kind", "result", "verdict"),
    [
        ("get_usage", {"data": [], "total": 0, "next": None}, "deny"),
        ("get_usage", '{"results": [], "ok": true}', "deny"),
        ("get_job", {"errors": [], "progress": 7}, "allow"),
        ("save", {"errors": [], "ok": True}, "allow"),
    ],
)
def test_an_empty_list_in_a_wrapper_is_nothing_found(kind, result, verdict):
    sim = Simulation()
    assert [sim.call(kind, n, result) for n in range(10)][-1] == verdict


def test_a_bot_that_starts_on_a_quiet_night_is_refused_once_and_never_stopped():
    sim = Simulation()
    rounds = [({sim.call("search", topic, []) for topic in range(20)}, sim.wait(300))[0] for _ in range(50)]
    assert rounds == [{"allow", "deny"}] + [ALLOWED] * 49


def test_work_that_reports_no_result_ends_a_dry_spell(either):
    sim, run = either
    for n in range(50):
        assert [sim.call("search", n, [], run=run), word(sim.act("like", n, run))] == ["allow", "allow"]


def test_many_conversations_that_are_each_refused_once_do_not_trip_the_server():
    sim = Simulation()
    runs = [sim.begin() for _ in range(100)]
    assert [{sim.call("read", "a", run=run) for run in runs} for _ in range(3)] == [ALLOWED, ALLOWED, {"deny"}]


def test_a_shell_that_prints_an_empty_list_has_found_nothing():
    sim = Simulation()
    assert [sim.call("Bash", f"curl usage?day={n}", []) for n in range(10)][-1] == "deny"


@pytest.mark.parametrize(
    ("kind", "error", "verdicts"),
    [
        ("listen", "CancelledError: ", {"allow"}),
        ("receive", "TimeoutError: timed out", {"allow"}),
        ("fetch", "TimeoutError: timed out", {"allow", "deny"}),
    ],
)
def test_a_long_poll_that_runs_out_is_a_wait_and_a_call_that_hangs_is_not(kind, error, verdicts):
    sim = Simulation()
    assert {sim.call(kind, "inbox", error, error=True, seconds=30) for _ in range(5)} == verdicts
