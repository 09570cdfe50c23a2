"""`killcord status` tells the truth about a live agent, a locked one, and one that never ran."""

import json
import re
import subprocess
import time

import pytest

from rig import wait_for

HOSTILE = "\x1b]0;owned\x07\x1b[2J<b>\u202e"


def test_a_gauge_shows_what_is_used_and_when_it_frees_up(rig):
    rig.config("""
        [[limit]]
        max = 3
        per = "1h"
        on_breach = "deny"
        [[limit]]
        max = 2.5
        per = "24h"
        count = "usd"
    """)
    supervisor = rig.start()
    client = rig.connect()
    for _ in range(4):
        client.act()
    client.ask(op="done", id=rig.records("act")[0]["n"], usd=0.5)
    status = rig.json("status")
    actions, usd = status["limits"][:2]
    assert (status["state"], status["supervisor"]["pid"]) == ("running", supervisor.pid)
    assert (actions["used"], actions["share"], usd["used"], usd["share"]) == (3, 1, 0.5, 0.2)
    assert actions["frees_at"] == pytest.approx(rig.records("act")[0]["at"] + 3600, abs=0.001)
    text = rig.cli("status").stdout
    assert "full until" in text
    assert re.search(r"3 +of 3 actions in 1h +deny", text)
    assert status["supervisor"]["containment"] in text


def test_a_lock_is_explained_and_the_agents_text_stays_text(rig):
    rig.run(
        f"ask = connect(); ask(op='act', kind={HOSTILE!r}); ask(op='observe', signal='lockout', detail={HOSTILE!r})"
    )
    assert rig.json("status")["lock"]["rule"].startswith("lockout")
    for command in (["status"], ["status", "--all"], ["log"]):
        text = rig.cli(*command).stdout
        assert r"\x1b]0;owned\x07\x1b[2J<b>\u202e" in text
        assert text.replace("\n", "").isprintable()
    assert "killcord resume" in rig.cli("status").stdout


@pytest.mark.parametrize("content", ["", "back on Monday", '{"report": 3, "survivors": 1, "detected_at": []}', "[1]"])
def test_a_sentinel_made_by_hand_shows_as_a_lock(rig, content):
    rig.run("pass")
    (rig.state / "ACCOUNT_LOCKED").write_text(content)
    assert "LOCKED (manual)" in rig.cli("status").stdout


def test_an_agent_that_never_ran_shows_its_bounds_and_nothing_is_created(rig):
    status = rig.json("status")
    assert (status["state"], status["unfed"]) == ("never run", [])
    assert "10,000 actions" in status["bounds"][0]
    assert not rig.state.exists()


def test_outside_an_agents_folder_every_agent_is_listed(rig):
    rig.run("pass")
    rig.run("connect()(op='observe', signal='lockout')", "--name", "other", "--state-dir", rig.root / "other")
    listed = json.loads(rig.cli("status", "--json", cwd=rig.home).stdout)
    assert [(agent["name"], agent["state"]) for agent in listed] == [("bot", "not running"), ("other", "locked")]
    mistyped = rig.cli("status", "--name", "bto", cwd=rig.home)
    assert mistyped.returncode == 125
    assert "bot, other" in mistyped.stderr


def test_bounds_that_nothing_feeds_are_named_until_something_does(rig):
    rig.config("""
        [[limit]]
        max = 5
        per = "1h"
        kind = "replies"
        [run]
        usd = 2
    """)
    rig.start()
    client = rig.connect()
    step = client.act("reply")["id"]
    assert rig.json("status")["unfed"] == [
        "limit of 5 actions of kind replies in 1h: no action has matched. Kinds seen: reply",
        "ceiling on usd: no cost has been reported",
    ]
    client.act("replies")
    client.ask(op="done", id=step, usd=0.01)
    assert rig.json("status")["unfed"] == []


def test_an_action_that_waits_for_a_person_feeds_its_bounds(rig):
    rig.config('approval = {kind = "publish"}\nlimit = {max = 5, per = "1h", kind = "publish"}')
    rig.run("connect()(op='act', kind='publish', args=1)")
    assert rig.json("status")["unfed"] == []


def test_lanes_are_shown_apart(rig):
    _, *command = rig.agent("[connect()(op='act', kind='post') for _ in sys.argv[1]]; time.sleep(29)")
    lanes = (f'[[lane]]\nname = "{name}"\ncommand = {json.dumps([*command, name])}\n' for name in ("ab", "abc"))
    rig.config("".join(lanes))
    rig.spawn("run")
    wait_for(lambda: len(rig.records("act")) == 5)
    assert [(it["name"], it["actions"]) for it in rig.json("status")["lanes"]] == [("ab", 2), ("abc", 3)]
    assert re.search(r"abc +running", rig.cli("status").stdout)


def test_what_waits_for_a_person_and_the_next_quiet_window(rig):
    hour = (time.gmtime().tm_hour + 3) % 24
    rig.config(f"""
        [approval]
        kind = "publish"
        [[quiet_hours]]
        from = "{hour}:00"
        to = "{(hour + 2) % 24}:00"
    """)
    rig.start()
    approval = rig.connect().act("publish", args={"title": "Hello"})["approval"]
    status = rig.json("status")
    assert [(it["approval"], it["preview"]) for it in status["approvals"]] == [(approval, '{"title":"Hello"}')]
    quiet = status["quiet"]
    assert (time.gmtime(quiet["start"]).tm_hour, quiet["end"] - quiet["start"]) == (hour, 7200)
    assert approval in rig.cli("status").stdout


def test_an_agent_asleep_for_quiet_hours_says_until_when(rig):
    hour = time.gmtime().tm_hour
    rig.config(f'quiet_hours = {{from = "{hour}:00", to = "{(hour + 2) % 24}:00", on_breach = "sleep"}}')
    rig.spawn("run", *rig.agent("pass"))
    wait_for(lambda: (rig.state / "supervisor.json").exists() and rig.records("notice"))
    text = rig.cli("status").stdout
    assert "waiting to start the agent" in text
    assert rig.records("notice")[0]["text"] in text
    assert "feeding" not in text


def test_a_config_edited_under_a_running_agent_is_pointed_out(rig):
    rig.run("open('killcord.toml', 'a').write('[[limit]]\\nmax = 99999\\nper = \"24h\"')")
    assert "killcord reload" in rig.json("status")["warnings"][0]
    rig.run("pass")
    assert "disputed" in rig.json("status")["warnings"][0]


def test_watch_keeps_up(rig):
    rig.start()
    watcher = rig.spawn("status", "--watch", "--json", stdout=subprocess.PIPE)
    assert json.loads(watcher.stdout.readline())["state"] == "running"
    rig.cli("trip")
    wait_for(lambda: json.loads(watcher.stdout.readline())["state"] == "locked")
