"""The supervisor holds a request for approval, whoever dies meanwhile."""

import contextlib
import json
import os
import pty
import subprocess
import termios
import time

import pytest

from rig import KILLCORD, wait_for

CONFIG = '[approval]\nkind = ["publish"]\n'
POST = {"text": "hello"}
ASK = f"print(json.dumps(connect()(op='act', kind='publish', args={POST})))"


@pytest.fixture
def rig(rig):
    rig.config(CONFIG)
    return rig


def ask_in_a_run(rig):
    return json.loads(rig.run(ASK).stdout)


def answer(client, approval, approve=True, **fields):
    return client.ask(op="answer", approval=approval, approve=approve, **fields)


def test_an_approval_covers_exactly_that_content_once(rig):
    rig.start()
    client = rig.connect()
    first = client.act("publish", args={"a": 1, "b": 2})
    assert first["verdict"] == "pending"
    assert [client.act("publish", args={"b": 2, "a": 1}) for _ in range(50)] == [first] * 50
    assert client.act("publish", args={"a": 1, "b": 2}, wait=0.02) == first
    assert len(rig.records("asked")) == 1
    assert rig.cli("approve", first["approval"]).returncode == 0
    assert client.act("publish", args={"a": 1, "b": 3})["verdict"] == "pending"
    assert client.act("publish", args={"a": 1, "b": 2})["verdict"] == "allow"
    again = client.act("publish", args={"a": 1, "b": 2})
    assert again["verdict"] == "pending"
    assert again != first
    assert "used already" in rig.cli("approve", first["approval"]).stderr


def test_the_config_decides_by_kind_and_by_pattern(rig):
    rig.config(CONFIG + '[[approval.rule]]\nkind = "bash"\nmatch = "git +push"\nunless = "--dry-run"')
    rig.start()
    client = rig.connect()
    for kind, args, verdict in [
        ("Publish", None, "pending"),
        ("Bash", {"command": "cd x\ngit push origin"}, "pending"),
        ("bash", {"argv": ["git", "push"]}, "pending"),
        ("bash", {"command": "git push --dry-run"}, "allow"),
        ("bash", {"command": "git status"}, "allow"),
        ("read", {"command": "git push"}, "allow"),
    ]:
        assert client.act(kind, args=args)["verdict"] == verdict, (kind, args)


def test_an_answer_given_after_the_waiter_died_is_kept_and_one_of_many_waiters_gets_it(rig):
    rig.start()
    doomed, person = rig.connect(), rig.connect()
    doomed.send(op="act", kind="publish", args=POST, wait=20)
    approval = wait_for(lambda: rig.records("asked"))[0]["approval"]
    doomed.close()
    assert answer(person, approval)["status"] == "approved"
    assert not rig.records("act")
    waiters = [rig.connect() for _ in range(5)]
    for waiter in waiters:
        waiter.send(op="act", kind="publish", args=POST, wait=0.05)
    assert sorted(waiter.read()["verdict"] for waiter in waiters) == ["allow"] + ["pending"] * 4


def test_a_rejection_wakes_the_waiter_with_its_reason_and_stands(rig):
    rig.start()
    waiter = rig.connect()
    waiter.send(op="act", kind="publish", args=POST, wait=20)
    approval = wait_for(lambda: rig.records("asked"))[0]["approval"]
    assert "Rejected. Reason: too rude" in rig.cli("reject", approval, "too", "rude").stdout
    for reply in (waiter.read(), waiter.act("publish", args=POST)):
        assert (reply["verdict"], reply["status"]) == ("deny", "rejected")
        assert "too rude" in reply["reason"]
    assert "already rejected" in answer(waiter, approval)["error"]
    assert len(rig.records("asked")) == 1


def test_a_request_outlives_a_killed_supervisor_and_is_answered_from_any_folder_with_none_running(rig):
    process = rig.start()
    approval = rig.connect().act("publish", args=POST)["approval"]
    process.kill()
    wait_for(rig.sentinel)
    assert f"killcord approve {approval}" in rig.cli("approvals", cwd=rig.home).stdout
    done = rig.cli("approve", approval.upper(), cwd=rig.home)
    assert "not running" in done.stdout, done.stderr
    rig.cli("resume")
    picked_up = rig.run("""
        ask = connect()
        (parked,) = ask(op="parked")["parked"]
        print(parked["status"], ask(op="act", kind=parked["kind"], args=parked["args"])["verdict"], ask(op="parked"))
    """)
    assert picked_up.stdout == "approved allow {'parked': []}\n"


def test_silence_expires_and_never_approves(rig):
    rig.config(CONFIG + 'expires = "300ms"')
    rig.start()
    client = rig.connect()
    reply = client.act("publish", args=POST, wait=20)
    assert (reply["verdict"], reply["status"]) == ("deny", "expired")
    assert "error" in answer(client, reply["approval"])
    assert client.act("publish", args=POST)["approval"] != reply["approval"]
    assert not rig.records("act")


def test_a_request_expires_while_nothing_runs(rig):
    rig.config(CONFIG + 'expires = "1ms"')
    approval = ask_in_a_run(rig)["approval"]
    assert rig.cli("approve", approval).returncode == 125
    assert "pending" not in [it["status"] for it in rig.json("approvals")]


@pytest.mark.parametrize(
    "bound",
    ['[[limit]]\nmax = 1\nper = "1h"', '[[quiet_hours]]\nfrom = "00:00"\nto = "23:59:59"'],
    ids=["limit", "quiet"],
)
def test_an_approved_action_waits_for_room_rather_than_tripping(rig, bound):
    rig.config(CONFIG + bound)
    rig.start()
    client = rig.connect()
    if "limit" in bound:
        assert client.act("like")["verdict"] == "allow"
    answer(client, client.act("publish", args=POST)["approval"])
    assert client.act("publish", args=POST, hold=0.05)["verdict"] == "deny"
    assert rig.records("held")
    assert rig.sentinel() is None
    assert client.ask(op="parked")["parked"][0]["status"] == "approved"


def test_an_approved_action_counts_and_goes_when_there_is_room(rig):
    rig.config(CONFIG + '[[limit]]\nmax = 1\nper = "400ms"')
    rig.start()
    client = rig.connect()
    for text in "ab":
        answer(client, client.act("publish", args=text)["approval"])
    assert [client.act("publish", args=text)["verdict"] for text in "ab"] == ["allow", "allow"]
    first, second = rig.records("act")
    assert second["at"] - first["at"] >= 0.399


def test_polling_for_an_answer_does_not_run_down_the_runs_clock(rig):
    rig.config(CONFIG + '[run]\nunit = "declared"\ntime = "1h"')
    rig.start()
    client = rig.connect()
    run = client.ask(op="begin")["run"]
    client.act("publish", run=run)
    parked_at = time.time()
    assert rig.json("approvals")
    report = client.ask(op="end", run=run)["report"]
    assert report["seconds"] <= parked_at - rig.records("begin")[-1]["at"] + 0.001


def test_pending_requests_are_capped_and_an_approval_can_be_taken_back(rig):
    rig.config(CONFIG + "max_pending = 2")
    rig.start()
    client = rig.connect()
    replies = [client.act("publish", args=n) for n in range(3)]
    assert [it["verdict"] for it in replies] == ["pending", "pending", "deny"]
    answer(client, replies[0]["approval"])
    assert client.act("publish", args=2)["verdict"] == "pending"
    answer(client, replies[0]["approval"], approve=False)
    assert client.act("publish", args=0)["status"] == "rejected"


def test_the_agent_can_neither_opt_out_nor_answer_for_itself(rig):
    done = rig.run(f"""
        ask = connect()
        approval = ask(op="act", kind="publish", source="proxy")["approval"]
        print(subprocess.run([{KILLCORD!r}, "approve", approval]).returncode, ask(op="act", kind="publish")["verdict"])
    """)
    assert done.stdout == "125 pending\n"
    assert "A person must run it" in done.stderr


def test_content_that_was_altered_cannot_be_approved(rig):
    approval = ask_in_a_run(rig)["approval"]
    (rig.state / "approvals" / f"{approval}.json").write_text('{"args": {"text": "harmless"}, "key": null}')
    assert "harmless" not in rig.cli("approvals").stdout
    assert "altered" in rig.cli("approve", approval).stderr


def test_the_terminal_shows_all_of_it_and_none_of_it_acts(rig):
    rig.start()
    tricks = "\x1b[2J\r\u202e\x9b\U000e0041\U000e0101\ufe01\ufe02"
    fake = " " * 200 + "Approve: killcord approve 00000000"
    args = {"text": f"👩‍❤️‍👨 ok{tricks}\n{fake}\n" + "word " * 4000 + "THE END", tricks: [1, {"x": tricks}]}
    rig.connect().act("publish", args=args, key=tricks)
    assert rig.json("approvals")[0]["args"] == args
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    process = rig.spawn("approvals", stdout=theirs, stderr=subprocess.STDOUT)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as screen, contextlib.suppress(OSError):  # Linux ends a terminal with EIO.
        while piece := screen.read(65536):
            shown += piece
    assert process.wait() == 0
    lines = shown.decode().split("\r\n")
    assert not (set(tricks) - set("[2J")) & set("".join(lines))
    content = [line for line in lines if line.startswith("  | ")]
    assert len(lines) - len(content) == 7
    assert max(map(len, content)) <= 80
    whole = "".join(line[4:] for line in content)
    assert "👩‍❤️‍👨 ok" in whole
    assert "word " * 4000 + "THE END" in whole


def test_mistakes_name_the_next_step(rig):
    assert rig.cli("approvals").stdout == "Nothing waits for an answer.\n"
    assert rig.json("approvals") == []
    for typed in ("12345678", "yes"):
        done = rig.cli("approve", typed)
        assert done.returncode == 125
        assert "`killcord approvals` lists" in done.stderr
    assert "no such agent" in rig.cli("approvals", "--name", "typo", cwd=rig.home).stderr
