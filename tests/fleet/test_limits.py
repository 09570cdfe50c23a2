"""Hosts in one group share each limit exactly, whatever happens to the store."""

import json
import shutil
import subprocess

import pytest

from fleet_race import FAULTS, race, started
from killcord.fleet.replica import SNAPSHOT_EVERY
from rig import need, wait_for

LOG = "killcord:account:log"


def cap(most, on_breach="deny", more=""):
    return f'[[limit]]\nmax = {most}\nper = "24h"\non_breach = "{on_breach}"\n{more}\n'


def allowed(client, kind="post", most=50):
    """How many actions pass before the first refusal."""
    return next(count for count in range(most + 1) if client.act(kind)["verdict"] != "allow")


@pytest.mark.parametrize("fault", FAULTS)
def test_eight_supervisors_racing_for_10000_admit_exactly_10000(host, store, fault):
    assert race(host, store, fault) == (10_000, 10_000)


def test_a_refused_action_charges_no_shared_limit(host):
    limits = cap(6) + cap(2, more='kind = "reply"')
    one, two = started(host(limits), host(limits))
    assert allowed(one, "reply") == 2
    assert [two.act("reply")["verdict"] for _ in range(5)] == ["deny"] * 5
    assert allowed(two, "like") == 4


def test_a_claim_that_the_host_then_refuses_is_given_back(host):
    narrow = host(cap(40) + '[run]\nunit = "declared"\nactions = 3')
    wide = started(narrow, host(cap(40)))[1]
    clients = [narrow.connect() for _ in range(8)]
    run = clients[0].ask(op="begin")["run"]
    for client in clients:
        client.send(op="act", kind="post", run=run)
    assert sum(client.read()["verdict"] == "allow" for client in clients) == 3
    assert clients[0].act()["verdict"] == "allow"  # Ordered after whatever was given back.
    assert allowed(wide) == 36


def test_spend_on_one_host_trips_the_budget_of_all(host):
    rigs = [host(cap(1, "trip", 'count = "usd"')) for _ in range(2)]
    for client in started(*rigs):
        client.send(op="done", id=client.ask(op="turn")["id"], usd=0.6)
    for rig in rigs:
        assert "$1.20 in 24h" in wait_for(rig.sentinel)["reason"]


def test_a_call_in_flight_on_one_host_makes_the_others_wait(host):
    one, two = started(*(host(cap(1, "deny", 'count = "usd"')) for _ in range(2)))
    first = one.ask(op="turn", reserve_usd=1)
    assert two.ask(op="turn", hold=0)["rule"] == "reserved"
    two.send(op="turn")
    one.ask(op="done", id=first["id"], usd=0.1)
    assert two.read()["verdict"] == "allow"


def test_a_turn_that_the_proxy_sees_too_counts_once_and_its_reservation_is_shared(host):
    limits = cap(1, "deny", 'count = "usd"') + cap(3, "deny", 'count = "turns"')
    rig = host(limits)
    agent, other = started(rig, host(limits))
    proxy, turn = rig.connect(), agent.ask(op="turn")["id"]
    assert proxy.ask(op="turn", source="proxy", reserve_usd=1)["id"] == turn
    assert agent.act()["verdict"] == "allow"  # Ordered after whatever was given back.
    assert other.ask(op="turn", hold=0)["rule"] == "reserved"
    proxy.ask(op="done", id=turn, usd=0.1)
    assert [other.ask(op="turn")["verdict"] for _ in range(3)] == ["allow", "allow", "deny"]


def test_pacing_is_shared(host):
    one, two = started(*(host(cap(24, "trip")) for _ in range(2)))
    assert one.act(pace=True)["verdict"] == "allow"
    assert two.act(pace=True, hold=0)["rule"] == "pace"


def test_starts_count_against_a_shared_limit_on_runs(host):
    rigs = [host(cap(2, "trip", 'count = "runs"')) for _ in range(3)]
    assert [rig.run("print('ran')").stdout for rig in rigs] == ["ran\n", "ran\n", ""]
    assert rigs[2].sentinel()["rule"].startswith("limit")


def test_a_store_that_lost_everything_is_refilled_by_a_host_that_was_not_running(host, store):
    one, two = host(cap(5)), host(cap(5))
    act = "ask = connect(); print(sum(ask(op='act', kind='post')['verdict'] == 'allow' for _ in range(%d)))"
    assert one.run(act % 3).stdout == "3\n"
    assert two.run(act % 1).stdout == "1\n"
    store.client.flushall()
    assert two.run(act % 5).stdout == "1\n"


def test_a_changed_window_keeps_what_the_group_has_used(host):
    (one,) = started(host(cap(5)))
    assert allowed(one) == 5
    (two,) = started(host(cap(7).replace("24h", "12h")))
    assert allowed(two) == 2


def test_a_host_whose_clock_is_days_ahead_refills_nothing(host):
    need(shutil.which("faketime"), "faketime is not installed")
    (one,) = started(host(cap(5)))
    assert [one.act()["verdict"] for _ in range(3)] == ["allow"] * 3
    ahead = host(cap(5))
    ahead.env["DONT_FAKE_MONOTONIC"] = "1"
    source = "ask = connect(); print(sum(ask(op='act', kind='post')['verdict'] == 'allow' for _ in range(5)))"
    assert ahead.spawn("run", *ahead.agent(source), prefix=["faketime", "-f", "+3d"]).wait() == 0
    assert ahead.records("act")[0]["at"] > ahead.work.stat().st_mtime + 2 * 86400
    assert len(ahead.records("act")) == 2
    assert allowed(one) == 0


def test_a_host_whose_clock_is_behind_waits_no_longer_for_room(host):
    need(shutil.which("faketime"), "faketime is not installed")
    limit = cap(1, "wait").replace("24h", "2s")
    behind = host(limit)
    behind.env["DONT_FAKE_MONOTONIC"] = "1"
    source = "ready(); sys.stdin.read(); connect()(op='act', kind='post')"
    process = behind.spawn("run", *behind.agent(source), prefix=["faketime", "-f", "-3d"], stdin=subprocess.PIPE)
    (other,) = started(host(limit))
    behind.pid()
    assert other.act()["verdict"] == "allow"
    process.stdin.close()
    assert process.wait() == 0 and behind.records("act")


def test_a_store_whose_clock_was_stepped_refills_nothing(host):
    returning, running = host(cap(5)), host(cap(5))
    returning.run("pass")
    (client,) = started(running)
    assert allowed(client) == 5
    path = returning.state / "fleet.json"
    memory = json.loads(path.read_text())
    stamp = int(memory["state"]["last"].partition("-")[0])
    memory["state"]["last"] = f"{stamp - 3 * 86_400_000}-0"  # As the store's clock read before its step.
    path.write_text(json.dumps(memory))
    assert allowed(*started(returning)) == 0


def test_the_log_stays_bounded_and_a_late_host_still_learns_the_total(host, store):
    total = 4 * SNAPSHOT_EVERY
    rig = host(cap(total + 3))
    started(rig)
    clients = [rig.connect() for _ in range(50)]
    for _ in range(total // len(clients)):
        for client in clients:
            client.send(op="act", kind="post")
        assert {client.read()["verdict"] for client in clients} == {"allow"}
    assert store.client.xlen(LOG) <= 2 * SNAPSHOT_EVERY + 100
    assert allowed(*started(host(cap(total + 3)))) == 3


def test_actions_wait_out_an_outage_and_are_never_waved_through(host, store):
    rig = host(cap(5))
    (client,) = started(rig)
    store.kill()
    assert client.act(hold=0.05)["verdict"] == "deny"
    client.send(op="act", kind="post")
    wait_for(lambda: len(rig.records("held")) == 2)
    assert not rig.records("act")
    store.start()
    assert client.read()["verdict"] == "allow"


def test_a_long_outage_stops_the_agent_and_a_service_starts_it_again_after(host, store):
    foreground, service = host(outage="3s"), host('restart = "never"', outage="3s")
    process = foreground.start()
    service.start("ready(); time.sleep(29)", "--service")
    store.client.replicaof("127.0.0.1", store.port)  # It still answers, as after a failover, but takes no writes.
    assert process.wait() == 124
    assert "writable primary" in foreground.output() and not foreground.sentinel()
    wait_for(lambda: service.records("end"))
    (service.work / "ready").unlink()
    store.client.replicaof("NO", "ONE")
    service.pid()
    assert "store is back" in service.output() and not service.records("crash", "stopped")


def test_no_agent_starts_without_the_store(host, store):
    store.kill()
    done = host(outage="1s").run("print('ran')")
    assert (done.returncode, done.stdout) == (125, "")
    assert "Connection refused" in done.stderr
