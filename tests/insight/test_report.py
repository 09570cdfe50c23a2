"""Every figure in `killcord report` equals a plain recount of the journal."""

import math
import time
from collections import Counter
from datetime import datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

import agent_shim
from killcord.insight.distribution import Distribution
from killcord.store import journal
from rig import Rig
from traffic import DAY, HOUR, MONDAY, Shape, Traffic, config_of

ZONE = "Asia/Kolkata"  # Its hours begin on the half hour.
CONFIG = f"""
limit = [{{max = 5000, per = "24h"}}, {{max = 50, per = "6h", count = "usd"}}]
quiet_hours = {{from = "02:00", to = "04:00", timezone = "{ZONE}", on_breach = "warn"}}
run = {{unit = "declared"}}
lane = [
    {{name = "chat", command = ["true"], limit = {{max = 12, per = "1h", kind = "send_*", on_breach = "deny"}}}},
    {{name = "email", command = ["true"]}},
]
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """Two days in many small files, ending in an outage and a trip."""
    with Rig(tmp_path_factory.mktemp("report")) as rig, pytest.MonkeyPatch.context() as patch:
        patch.setattr(journal, "SEGMENT_BYTES", 100_000)
        rig.config(CONFIG)
        rig.env["TZ"] = ZONE
        traffic = Traffic(config_of(rig), Shape(), seed=1)
        traffic.outage = MONDAY + 2 * DAY + 12 * HOUR, math.inf
        traffic.write(MONDAY + 3 * DAY)
        rig.all = rig.records()
        yield rig


def of(found, *types):
    return [record for record in found if record["type"] in types]


def total(found, field):
    return pytest.approx(sum(record.get(field, 0) for record in found))


def rank(values, percent):
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


@pytest.mark.parametrize("since", [None, MONDAY + DAY + 1234])
@pytest.mark.parametrize("lane", [None, "email"])
def test_the_figures_equal_a_recount(ran, lane, since):
    flags = ["--lane", lane] if lane else []
    flags += ["--since", datetime.fromtimestamp(since, ZoneInfo(ZONE)).isoformat()] if since else []
    report = ran.json("report", *flags)
    found = [it for it in ran.all if it.get("at", 0) >= (since or 0) and lane in (None, it.get("lane"))]
    acts, dones, runs = of(found, "act"), of(found, "done"), [end["report"] for end in of(found, "end")]

    assert report["totals"] == {
        "actions": len(acts),
        "turns": len(of(found, "turn")),
        "refused": len(of(found, "refused")),
        "tokens": total(dones, "tokens"),
        "usd": total(dones, "usd"),
        "runs": len(runs),
        "stopped_runs": len(of(found, "stopped")),
        "trips": 1,  # It stopped every lane.
    }
    assert {name: it["actions"] for name, it in report["lanes"].items()} == Counter(act["lane"] for act in acts)
    assert report["refusals"] == Counter(it["rule"] for it in of(found, "refused"))
    for model in report["models"]:
        own = [done for done in dones if done["kind"] == model["model"]]
        assert (model["calls"], model["tokens"], model["usd"]) == (len(own), total(own, "tokens"), total(own, "usd"))
    assert len(report["models"]) == 2

    gaps = [later["at"] - earlier["at"] for earlier, later in pairwise(acts)]
    steps, costs = [run["actions"] + run["turns"] for run in runs], [run["usd"] for run in runs]
    for percent in (50, 99):
        assert report["gaps"]["seconds"][f"p{percent}"] == pytest.approx(rank(gaps, percent), abs=0.001)
        assert report["runs"]["steps"][f"p{percent}"] == rank(steps, percent)
        assert report["runs"]["usd"][f"p{percent}"] == rank(costs, percent)
    assert sum(report["gaps"]["counts"]) == len(gaps)

    local = (datetime.fromtimestamp(step["at"], ZoneInfo(ZONE)) for step in of(found, "act", "turn"))
    mapped = {(day["date"], hour): n for day in report["activity"] for hour, n in enumerate(day["steps"]) if n}
    assert mapped == Counter((str(at.date()), at.hour) for at in local)
    assert {hour for day in report["activity"] for hour in range(24) if day["quiet"][hour]} == {2, 3}

    wasted = [it for it in dones if it.get("error") or it.get("empty")]
    wasted += [it for it in of(found, "refused") if "op" not in it]
    assert {it["kind"]: it["wasted"] for it in report["waste"]["tools"]} == Counter(it["kind"] for it in wasted)


def test_the_peak_of_each_limit_equals_a_recount(ran):
    def peak(found, per, amount=lambda record: 1):
        inside, most = [], 0
        for record in found:
            inside = [it for it in inside if it[0] > record["at"] - per] + [(record["at"], amount(record))]
            most = max(most, sum(each for _, each in inside))
        return most

    acts, bills = of(ran.all, "act"), [it for it in ran.all if "usd" in it]
    replies = [act for act in acts if (act["kind"], act["lane"]) == ("send_reply", "chat")]
    expected = [peak(acts, DAY), pytest.approx(peak(bills, 6 * HOUR, lambda bill: bill["usd"])), peak(replies, HOUR)]
    assert [use["peak"] for use in ran.json("report")["limits"] if not use["built_in"]] == expected
    assert expected[2] == 12


def test_a_trip_comes_with_its_steps_and_the_last_line_says_what_to_type(ran):
    (trip,) = ran.json("report")["trips"]
    assert [step["id"] for step in trip["steps"]] == [it["n"] for it in of(ran.all, "act", "turn", "refused")[-12:]]
    text = ran.cli("report").stdout
    assert trip["reason"] in text
    assert "killcord resume" in text.splitlines()[-1]


def test_a_tool_that_often_answers_with_nothing_is_named_with_the_shims_helper(ran):
    assert [tool["kind"] for tool in ran.json("report")["waste"]["often_empty"]] == ["search_docs"]
    assert f"agent_shim.{agent_shim.explain_empty.__name__}(" in ran.cli("report").stdout


def test_one_run_step_by_step(ran):
    for run in (of(ran.all, "end")[0]["run"], of(ran.all, "end")[400]["run"], of(ran.all, "trip")[0]["run"]):
        view, own = ran.json("report", "--run", run), [it for it in ran.all if it.get("run") == run]
        assert [step["id"] for step in view["steps"]] == [it["n"] for it in of(own, "act", "turn", "refused")]
        shown = {step["id"]: (step["tokens"], step["usd"], step["seconds"]) for step in view["steps"]}
        for done in of(own, "done"):
            assert shown[done["id"]] == (done.get("tokens", 0), done.get("usd"), done["seconds"])
    assert "cut off by limit" in ran.cli("report", "--run", run).stdout
    assert "killcord log" in ran.cli("report", "--run", "r999999").stderr


def test_dead_targets_are_named_though_the_other_arguments_vary(rig):
    rig.config("loops = {enabled = false}")
    rig.run("""
        ask = connect()
        for number in range(100):
            args = {"user": f"dead{number % 4}" if number < 88 else f"alive{number}", "text": f"Hello {number}"}
            ask(op="done", id=ask(op="act", kind="reply", args=args)["id"], error=number < 88)
    """)
    text = rig.cli("report").stdout
    assert "4 targets took 100% of those, or 88% of all attempts" in text
    assert 'user="dead3"' in text


def test_a_reset_empties_the_window_and_a_damaged_line_is_pointed_out(rig):
    rig.config('limit = {max = 3, per = "1h"}')
    rig.run("ask = connect(); [ask(op='act', kind='post') for _ in range(4)]")
    rig.cli("resume", "--reset")
    rig.run("connect()(op='act', kind='post')")
    with open(max(rig.state.glob("journal/*")), "a") as file:
        file.write("not a record\n")
    report = rig.json("report")
    assert (report["totals"]["actions"], report["limits"][0]["peak"]) == (4, 3)
    assert report["until"] == pytest.approx(time.time(), abs=60)
    assert "unreadable record" in rig.cli("report").stdout


def test_with_nothing_to_report_it_says_so(rig):
    assert "nothing to report" in rig.cli("report").stdout
    assert rig.json("report", "--since", "1h")["totals"]["actions"] == 0


def test_percentiles_of_very_many_values_are_within_one_percent():
    distribution = Distribution()
    for start in range(0, 200_000, 20_000):
        distribution.add([value / 7 for value in range(start, start + 20_000)])
    spread = distribution.spread()
    assert (spread.p50, spread.p99) == pytest.approx((100_000 / 7, 198_000 / 7), rel=0.01)
