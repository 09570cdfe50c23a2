"""`killcord log` shows the records that were asked for, and follows a live journal."""

import json
import subprocess
from datetime import datetime

import pytest

from killcord.insight.log import parse_time
from rig import Rig

AGENT = """
    ask = connect()
    run = ask(op="begin", name="first")["run"]
    ask(op="done", id=ask(op="act", kind="Read", args={"path": "a"}, run=run)["id"], result=[], tokens=7, usd=0.25)
    ask(op="end", run=run)
    for _ in range(3):
        ask(op="act", kind="post")
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("log")) as rig:
        rig.config('[[limit]]\nmax = 2\nper = "1h"\nkind = "post"\non_breach = "deny"')
        rig.run(AGENT)
        yield rig


def logged(rig, *flags):
    return [json.loads(line) for line in rig.cli("log", "--json", *flags).stdout.splitlines()]


def test_with_no_filter_it_is_the_journal(ran):
    assert logged(ran) == [record for record in ran.records() if record["type"] != "journal"]
    assert "Read empty in" in ran.cli("log").stdout


def test_filters(ran):
    def types(*flags):
        return [record["type"] for record in logged(ran, *flags)]

    assert types("--run", ran.records("act")[0]["run"]) == ["begin", "act", "done", "end"]
    assert types("--kind", "rea*") == ["act", "done"]
    assert types("--kind", "post", "--verdict", "deny") == ["refused"]
    assert types("--verdict", "allow", "-n", "2") == ["act", "act"]
    assert types("-n", "1") == ["end"]
    assert types("--until", "1h") == []
    assert types("--since", "1h") == types()


@pytest.mark.parametrize(
    ("flags", "fix"),
    [
        (["--since", "soon"], "03:10"),
        (["--lane", "x"], "no [[lane]]"),
        (["--since", "1h", "--until", "2h"], "is after"),
    ],
)
def test_a_bad_filter_says_what_to_write(ran, flags, fix):
    done = ran.cli("log", *flags)
    assert done.returncode == 125
    assert fix in done.stderr


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("2h", "2027-01-02 10:00"),
        ("2 Hours ago", "2027-01-02 10:00"),
        ("03:10", "2027-01-02 03:10"),
        ("Yesterday", "2027-01-01 00:00"),
        ("6pm", "2027-01-01 18:00"),
        ("2026-12-24", "2026-12-24 00:00"),
        ("2026-12-24T05:00:00Z", "2026-12-24 05:00+00:00"),
    ],
)
def test_times_as_people_type_them(typed, meant):
    assert parse_time(typed, datetime(2027, 1, 2, 12).timestamp()) == datetime.fromisoformat(meant).timestamp()


def test_follow_prints_each_new_record_once_across_restarts(rig):
    rig.run("connect()(op='act', kind='one')")
    follower = rig.spawn("log", "-f", "--json", "--verdict", "allow", stdout=subprocess.PIPE)
    assert json.loads(follower.stdout.readline())["kind"] == "one"
    rig.run("connect()(op='act', kind='two')")
    assert json.loads(follower.stdout.readline())["kind"] == "two"
