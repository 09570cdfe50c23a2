"""An action with a key happens at most once."""

import json

from rig import wait_for


def leave_unknown(rig, kind="post", **fields):
    """Takes the key "k" on a connection that then goes away without a result."""
    client = rig.connect()
    assert client.act(kind, key="k", **fields)["verdict"] == "allow"
    client.close()


def leave_approved_and_unknown(rig):
    rig.config('[approval]\nkind = "publish"')
    rig.start()
    client = rig.connect()
    client.ask(op="answer", approval=client.act("publish", args="a", key="k")["approval"], approve=True)
    leave_unknown(rig, "publish", args="a")
    return client


def test_asked_again_it_returns_the_whole_result_even_after_the_journal_is_gone(rig):
    rig.config("journal_max_mb = 1")
    process = rig.start()
    client = rig.connect()
    result = {"url": "x" * 5000, "password": "kept whole"}
    assert client.ask(op="done", id=client.act(key="k")["id"], result=result) == {"ok": True}
    assert client.act(key="k", args="changed") == {"verdict": "done", "result": result}
    first = rig.state / "journal" / "00000001.jsonl"
    for _ in range(3000):  # Each takes 1.5 KB of the journal.
        client.ask(op="turn", model="\1" * 256)
    wait_for(lambda: not first.exists(), "the first journal file to be retired")
    process.terminate()
    process.wait(20)
    again = rig.run("print(json.dumps(connect()(op='act', kind='post', key='k')))")
    assert json.loads(again.stdout) == {"verdict": "done", "result": result}


def test_of_many_callers_with_one_key_one_goes_and_those_who_wait_get_its_result(rig):
    rig.start()
    clients = [rig.connect() for _ in range(20)]
    for client in clients:
        client.send(op="act", kind="post", key="k", check=True)
    replies = [client.read() for client in clients]
    (winner,) = [n for n, reply in enumerate(replies) if reply["verdict"] == "allow"]
    assert replies.count({"verdict": "unknown", "running": True}) == 19
    waiter = rig.connect()
    waiter.send(op="act", kind="post", key="k", wait=20)
    wait_for(lambda: rig.records("held"))
    clients[winner].ask(op="done", id=replies[winner]["id"], result=7)
    assert waiter.read() == {"verdict": "done", "result": 7}
    assert not rig.records("asked")


def test_an_unknown_outcome_is_never_retried_until_a_person_says_that_it_did_not_happen(rig):
    process = rig.start()
    assert rig.connect().act(key="k", args="hello")["verdict"] == "allow"
    process.kill()
    wait_for(rig.sentinel)
    rig.cli("resume")
    rig.start()
    client = rig.connect()
    unknown = client.act(key="k", args="hello")
    assert unknown["verdict"] == "unknown"
    assert client.act(key="k", args="hello", wait=0.02) == unknown
    shown = rig.cli("approvals").stdout
    assert "UNKNOWN OUTCOME" in shown
    assert "| hello" in shown
    assert "did NOT happen: do it again" in next(line for line in shown.split("\n") if "killcord approve" in line)
    assert "AGAIN" in rig.cli("approve", unknown["approval"]).stdout
    leave_unknown(rig, args="hello")
    second = wait_for(lambda: client.act(key="k", args="hello").get("approval"))
    assert second != unknown["approval"]
    assert "never be tried again" in rig.cli("reject", second, "it is there").stdout
    spent = client.act(key="k", args="hello")
    assert (spent["verdict"], spent["result"]) == ("done", None)
    assert "it is there" in spent["reason"]
    assert len(rig.records("act")) == 2
    assert rig.json("approvals") == []


def test_the_callers_check_settles_it_without_a_person_and_only_one_caller_checks(rig):
    rig.start()
    leave_unknown(rig)
    checker, other = rig.connect(), rig.connect()
    wait_for(lambda: checker.act(key="k", check=True) == {"verdict": "unknown"})
    assert other.act(key="k", check=True) == {"verdict": "unknown", "running": True}
    assert "error" in other.ask(op="resolve", key="k", happened=False)
    assert checker.ask(op="resolve", key="k", happened=True, result="found") == {"ok": True}
    assert other.act(key="k") == {"verdict": "done", "result": "found"}
    assert not rig.records("asked")


def test_an_approval_is_not_lost_when_the_check_finds_that_nothing_happened(rig):
    client = leave_approved_and_unknown(rig)
    wait_for(lambda: client.act("publish", args="a", key="k", check=True) == {"verdict": "unknown"})
    client.ask(op="resolve", key="k", happened=False)
    assert client.act("publish", args="b", key="k")["verdict"] == "pending"
    allowed = client.act("publish", args="a", key="k")
    assert allowed["verdict"] == "allow"
    client.ask(op="done", id=allowed["id"])
    assert client.ask(op="parked") == {"parked": []}


def test_leave_to_go_again_does_not_approve_other_content(rig):
    client = leave_approved_and_unknown(rig)
    question = wait_for(lambda: client.act("publish", args="a", key="k").get("approval"))
    client.ask(op="answer", approval=question, approve=True)
    assert client.act("publish", args="b", key="k")["verdict"] == "pending"


def test_a_late_result_withdraws_the_question(rig):
    rig.start()
    leave_unknown(rig)
    client = rig.connect()
    wait_for(lambda: client.act(key="k").get("approval"))
    client.ask(op="done", id=rig.records("act")[0]["n"], result=1)
    assert client.act(key="k") == {"verdict": "done", "result": 1}
    assert client.ask(op="parked") == {"parked": []}


def test_a_result_that_reached_the_vault_but_not_the_journal_still_counts(rig):
    rig.start()
    leave_unknown(rig)
    client = rig.connect()
    wait_for(lambda: client.act(key="k").get("approval"))
    (rig.state / "keys" / f"{rig.records('act')[0]['key']}.json").write_text('{"verdict": "done", "result": 1}')
    assert client.act(key="k") == {"verdict": "done", "result": 1}
    assert client.ask(op="parked") == {"parked": []}
