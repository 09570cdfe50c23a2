"""The stories of examples/README.md go as it tells them."""

import datetime
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rig import ROOT, installed_client, need, wait_for
from systemd_rig import UserManager


def enter(rig, example, hour=12):
    """Copies an example to the working folder, in a time zone where it is now this hour."""
    shutil.copytree(ROOT / "examples" / example, rig.work, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.txt"))
    rig.env["TZ"] = f"<ANY>{(datetime.datetime.now(datetime.UTC).hour - hour) % 24}"
    rig.env["XDG_STATE_HOME"] = str(rig.root)
    rig.state = rig.root / f"killcord/example-{example}"


@pytest.mark.parametrize("example", ["social-bot", "support-service", "publisher"])
def test_an_example_checks_clean(rig, example):
    enter(rig, example)
    assert rig.json("check")["warnings"] == []


def test_the_social_bot_dies_at_its_lockout_and_stays_down(rig):
    enter(rig, "social-bot")
    first, second = rig.cli("run"), rig.cli("run")
    assert [first.stdout.count(words) for words in ("sent a", "skipped a post", "LOCKOUT")] == [5, 1, 1]
    assert (first.returncode, second.returncode, second.stdout) == (124, 124, "")
    assert "LOCKOUT DETECTED" in rig.cli("status").stdout
    assert (rig.cli("resume").returncode, rig.sentinel()) == (0, None)


def test_the_social_bot_is_not_started_at_night(rig):
    enter(rig, "social-bot", hour=3)
    process = rig.spawn("run")
    wait_for(lambda: "quiet hours: the agent sleeps" in rig.output(), "quiet hours")
    assert (process.poll(), rig.records("begin")) == (None, [])


def test_under_systemd_the_social_bot_starts_again_only_for_a_person_and_keeps_its_quota(rig):
    enter(rig, "social-bot")
    with UserManager(rig) as systemd:
        assert systemd.killcord("install").returncode == 0
        wait_for(rig.sentinel, "the lock")
        assert systemd.systemctl("restart", "killcord-example-social-bot").returncode == 0
        assert "LOCKED" in systemd.killcord("status").stdout
        assert len(rig.records("begin")) == 1
        assert systemd.killcord("resume").returncode == 0
        wait_for(lambda: len(rig.records("trip")) == 2, "the second lockout")
        assert systemd.killcord("uninstall").returncode == 0
    kinds = [action["kind"] for action in rig.records("act")]
    assert (len(kinds), kinds.count("post"), list(systemd.units.glob("killcord*"))) == (10, 2, [])


@pytest.mark.clients
def test_the_coding_agent_pushes_once_approved_and_dies_at_five_dollars(rig):
    need(shutil.which("git"), "git is not installed")
    (claude,) = Path(installed_client("claude")).parents[1].glob("lib/*/*/claude_agent_sdk/_bundled/claude")
    enter(rig, "coding-agent")
    command = [sys.executable, ROOT / "examples/coding-agent/rehearse.py", claude]
    process = subprocess.Popen(command, env=rig.env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    rig.processes.append(process)
    (asked,) = wait_for(lambda: rig.records("asked"), "the push to be held", 60)
    assert "git push" in rig.cli("approvals").stdout
    assert len(rig.records("act")) == 1
    assert rig.cli("approve", asked["approval"]).returncode == 0
    assert process.communicate(timeout=60)[0].endswith("The remote has:\n  Fix the bug\n")
    assert (process.returncode, rig.sentinel()["rule"]) == (124, "run:usd")
    assert 5 <= rig.sentinel()["report"]["usd"] < 6


def test_the_service_stops_only_the_conversation_that_loops(rig):
    enter(rig, "support-service")
    done = rig.cli("run")
    assert (done.returncode, done.stdout.count("You used"), rig.sentinel()) == (0, 19, None)
    assert "to customer 13: Sorry" in done.stdout
    (stopped,) = rig.records("stopped")
    assert (stopped["report"]["rule"], stopped["report"]["usd"]) == ("loop:repeat", 0.16)
    assert "19 finished, 1 stopped" in rig.cli("report").stdout


def test_the_publisher_posts_once_although_it_crashes(rig):
    enter(rig, "publisher")
    blog = rig.work / "blog.txt"
    approval = rig.cli("run").stdout.split()[-1]
    assert "Version 2.0 is out." in rig.cli("approvals").stdout
    assert not blog.exists()
    assert rig.cli("approve", approval).returncode == 0
    assert rig.cli("run", "--", "python3", "publisher.py", "--crash").returncode == 137
    assert [rig.cli("run").stdout for _ in range(2)] == ["published: blog.txt, line 1\n"] * 2
    assert blog.read_text() == "Version 2.0 is out.\n"
