"""A keyed action happens once in the whole group."""

import json
import shutil
import signal

from rig import wait_for


def connected(*rigs):
    for rig in rigs:
        rig.start()
    return [rig.connect() for rig in rigs]


def test_of_many_hosts_with_one_key_one_goes_and_the_rest_get_its_result(host):
    clients = connected(host(), host(), host())
    for key in map(str, range(30)):
        for client in clients:
            client.send(op="act", kind="publish", key=key)
        replies = [client.read() for client in clients]
        (winner,) = [number for number, reply in enumerate(replies) if reply["verdict"] == "allow"]
        assert replies.count({"verdict": "unknown", "running": True}) == 2
        waiter = clients[winner - 1]
        waiter.send(op="act", kind="publish", key=key, wait=20)
        clients[winner].ask(op="done", id=replies[winner]["id"], result={"post": key})
        assert waiter.read() == {"verdict": "done", "result": {"post": key}}


def test_keys_outlive_the_host_that_used_them_and_the_store(host, store):
    first, second = host(), host()
    one, two = connected(first, second)
    one.ask(op="done", id=one.act(key="k")["id"], result="posted")
    wait_for(lambda: list((second.state / "keys").glob("*.json")))
    first.processes[0].send_signal(signal.SIGTERM)
    first.processes[0].wait()
    assert two.act()["verdict"] == "allow"  # So it has heard the first leave, and will not wait for it.
    store.kill()
    store.start()
    wait_for(lambda: store.client.keys("*:key:*"))
    (late,) = connected(host())
    assert late.act(key="k") == {"verdict": "done", "result": "posted"}


def test_an_outcome_lost_on_one_host_is_checked_on_another_and_retried_once(host):
    one, two, three = connected(host(), host(), host())
    assert one.act(key="k")["verdict"] == "allow"
    one.close()
    assert two.act(key="k", check=True, wait=20) == {"verdict": "unknown"}
    assert three.act(key="k", check=True, wait=20) == {"verdict": "unknown"}
    for client in (two, three):
        assert client.ask(op="resolve", key="k", happened=False) == {"ok": True}
    assert two.act(key="k")["verdict"] == "allow"
    assert three.act(key="k") == {"verdict": "unknown", "running": True}


def test_a_copy_of_a_state_folder_does_not_free_the_keys_of_the_original(host):
    original, copy = host(), host()
    original.run("pass")
    copy.state.mkdir(0o700)
    shutil.copy(original.state / "fleet.json", copy.state)
    (one,) = connected(original)
    assert one.act(key="k")["verdict"] == "allow"
    (two,) = connected(copy)
    assert one.act()["verdict"] == "allow"
    assert two.act(key="k", check=True) == {"verdict": "unknown", "running": True}


def test_a_key_cut_short_by_a_restart_is_checked_and_retried_once(host):
    rig = host()
    rig.run("connect()(op='act', kind='post', key='k')")
    one, two = connected(rig, host())
    assert one.act(key="k", check=True) == {"verdict": "unknown"}
    one.ask(op="resolve", key="k", happened=False)
    assert one.act(key="k")["verdict"] == "allow"
    assert two.act(key="k") == {"verdict": "unknown", "running": True}


def test_a_person_on_another_host_rules_on_an_unknown_outcome(host):
    first, second = host(), host()
    one, two = connected(first, second)
    one.act(key="k", args={"text": "hello"})
    one.close()
    question = wait_for(lambda: two.act(key="k", args={"text": "hello"}).get("approval"))
    assert "hello" in json.dumps(second.json("approvals"))
    second.cli("reject", question)
    assert wait_for(lambda: first.connect().act(key="k", check=True)["verdict"] == "done")
