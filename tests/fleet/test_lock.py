"""One lock for the whole group, which only a person's `resume` lifts."""

import signal

from redis_server import Relay
from rig import is_alive, wait_for

IDLE = "ready(); time.sleep(29)"


def test_a_trip_kills_and_locks_every_host_and_one_resume_lifts_it(host):
    one, two, late = host(), host(), host()
    processes = [one.start(), two.start()]
    agents = [one.pid(), two.pid()]
    one.connect().send(op="observe", signal="lockout", detail="captcha")
    assert [process.wait() for process in processes] == [124, 124]
    assert not any(map(is_alive, agents))
    assert two.sentinel()["rule"].startswith("lockout") and "captcha" in two.sentinel()["reason"]
    refused = late.run("print('ran')")
    assert (refused.returncode, refused.stdout) == (124, "") and late.sentinel()
    assert two.json("resume")["was_locked"]
    assert [rig.run("print('ran')").stdout for rig in (one, two, late)] == ["ran\n"] * 3


def test_services_start_again_after_a_resume_on_any_host(host):
    rigs = [host(), host()]
    for rig in rigs:
        rig.start(IDLE, "--service")
        (rig.work / "ready").unlink()
    rigs[0].cli("trip")
    wait_for(rigs[1].sentinel)
    assert rigs[1].cli("resume").returncode == 0
    for rig in rigs:
        assert is_alive(rig.pid()) and not rig.sentinel()


def test_deleting_one_hosts_sentinel_lifts_nothing(host):
    rig = host()
    rig.cli("trip")
    assert "whole fleet" in rig.sentinel()["resume"]
    (rig.state / "ACCOUNT_LOCKED.json").unlink()
    done = rig.run("print('ran')")
    assert (done.returncode, done.stdout) == (124, "") and rig.sentinel()


def test_a_trip_with_no_supervisor_running_locks_the_others(host):
    running = host()
    process = running.start()
    assert host().cli("trip", "enough").returncode == 0
    assert process.wait() == 124 and "enough" in running.sentinel()["reason"]


def test_a_trip_with_no_supervisor_and_no_store_says_that_the_others_run_on(host, store):
    store.kill()
    done = host().cli("trip")
    assert done.returncode == 0 and "`killcord trip` on another host" in done.stderr


def test_a_store_that_comes_back_empty_lifts_no_lock(host, store):
    rig = host()
    rig.start(IDLE, "--service")
    rig.cli("trip")
    wait_for(lambda: b'"lock"' in repr(store.client.xrange("killcord:account:log")).encode())
    store.kill()
    store.start()
    wait_for(lambda: store.client.exists("killcord:account:log"))
    late = host()
    assert late.run("print('ran')").returncode == 124
    assert rig.sentinel() and late.sentinel()


def test_a_host_that_is_cut_off_still_trips_and_tells_the_group_later(host, store):
    relay = Relay(store.port)
    cut_off, other = host(url=relay.url), host()
    cut_off.start(IDLE, "--service")
    process = other.start()
    relay.cut()
    cut_off.cli("trip")
    assert cut_off.sentinel() and not is_alive(cut_off.pid())
    wait_for(lambda: "only this host is locked" in cut_off.output())
    refused = cut_off.cli("resume")
    assert refused.returncode == 125 and "whole fleet's" in refused.stderr and cut_off.sentinel()
    relay.mend()
    assert process.wait() == 124


def test_a_reset_whose_answer_was_lost_is_not_made_twice(host, store):
    relay, limit = Relay(store.port), '[[limit]]\nmax = 2\nper = "24h"\non_breach = "deny"'
    cut_off, other = host(limit, url=relay.url), host(limit)
    for rig in (cut_off, other):
        rig.start()
    relay.cut_after = b'"lift"'
    cut_off.connect().send(op="resume", reset=True)
    wait_for(lambda: b'"lift"' in repr(store.client.xrange("killcord:account:log")).encode())
    assert [other.connect().act()["verdict"] for _ in range(2)] == ["allow"] * 2
    relay.mend()
    assert cut_off.connect().act()["verdict"] == "deny"


def test_a_frozen_store_delays_no_kill(host, store):
    rig = host()
    rig.start(IDLE, "--service")
    store.process.send_signal(signal.SIGSTOP)
    rig.connect().send(op="act", kind="post")
    rig.connect().send(op="observe", signal="lockout")
    wait_for(lambda: rig.sentinel() and not is_alive(rig.pid()))
    assert not rig.records("act")


def test_an_unlock_refills_nothing_until_a_reset_which_reaches_every_host(host):
    rigs = [host('[[limit]]\nmax = 3\nper = "24h"') for _ in range(2)]
    for rig in rigs:
        rig.start(IDLE, "--service")
    one, two = (rig.connect() for rig in rigs)
    assert [one.act()["verdict"] for _ in range(3)] == ["allow"] * 3
    rigs[1].connect().send(op="act", kind="post")
    wait_for(rigs[0].sentinel)
    rigs[0].cli("resume")
    wait_for(lambda: all(len(rig.records("begin")) == 2 for rig in rigs))
    assert two.act(hold=0)["verdict"] == "deny" and not rigs[1].sentinel()
    rigs[1].cli("resume", "--reset")
    assert [one.act()["verdict"] for _ in range(3)] == ["allow"] * 3
