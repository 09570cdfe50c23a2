"""Sliding-window limits, through a real supervisor."""

import threading

import pytest

from rig import is_alive, wait_for

FLOOD = """
ask = connect()
for number in range(50):
    print(ask(op="act", kind="post", hold=0)["verdict"], flush=True)
    if number > 6: break
"""


def limit(most, on_breach="trip", per="24h", more=""):
    return f'[[limit]]\nmax = {most}\nper = "{per}"\non_breach = "{on_breach}"\n{more}\n'


def verdicts(client, count, kind="post", **fields):
    return [client.act(kind, **fields)["verdict"] for _ in range(count)]


def test_the_request_past_the_cap_gets_no_reply_and_the_agent_stays_down(rig):
    rig.config(limit(3))
    done = rig.run(FLOOD)
    assert (done.returncode, done.stdout) == (124, "allow\n" * 3)
    sentinel = rig.sentinel()
    assert sentinel["rule"].startswith("limit") and sentinel["report"]["actions"] == 3
    assert "killcord resume" in sentinel["resume"] and sentinel["detected_at"]
    again = rig.run("print('ran')")
    assert (again.returncode, again.stdout) == (124, "") and "LOCKED" in again.stderr


def test_a_cap_is_exact_with_64_clients_at_once(rig):
    rig.config(limit(1000, "deny"))
    rig.start()
    counts = []

    def race(client):
        counts.append(next(count for count in range(1001) if client.act()["verdict"] != "allow"))

    racers = [threading.Thread(target=race, args=(rig.connect(),)) for _ in range(64)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert sum(counts) == len(rig.records("act")) == 1000


def test_kinds_share_the_total_and_a_refused_action_charges_nothing(rig):
    rig.config(limit(5, "deny") + limit(2, "deny", more='kind = "repl*"'))
    rig.start()
    client = rig.connect()
    assert verdicts(client, 6, "Reply") == ["allow"] * 2 + ["deny"] * 4
    assert verdicts(client, 4, "like") == ["allow"] * 3 + ["deny"]


def test_a_refusal_tells_the_agent_no_count(rig):
    rig.config(limit(0, "deny"))
    rig.start()
    assert not any(character.isdigit() for character in str(rig.connect().act()))


def test_wait_holds_an_action_until_it_fits(rig):
    rig.config(limit(1, "wait", "400ms"))
    rig.start()
    assert verdicts(rig.connect(), 3) == ["allow"] * 3
    times = [record["at"] for record in rig.records("act")]
    assert times[1] - times[0] >= 0.4 and times[2] - times[1] >= 0.4


def test_closing_a_held_connection_cancels_it_uncharged(rig):
    rig.config(limit(1, "wait"))
    rig.start()
    client = rig.connect()
    client.act()
    client.send(op="act", kind="post")
    wait_for(lambda: rig.records("held"))
    client.close()
    wait_for(lambda: rig.records("released"))
    rig.cli("resume", "--reset")
    assert rig.connect().act()["verdict"] == "allow"
    assert len(rig.records("act")) == 2


def test_warnings_come_at_80_percent_and_warn_lets_the_action_through(rig):
    rig.config(limit(5, "warn"))
    rig.start()
    client = rig.connect()
    verdicts(client, 3)
    assert not rig.records("notice")
    assert verdicts(client, 5) == ["allow"] * 5
    first, second = (record["text"] for record in rig.records("notice"))
    assert "80%" in first and "6 actions in 24h; the limit is 5" in second


def test_an_agent_that_ignores_20_refusals_trips(rig):
    rig.config(limit(0, "deny"))
    done = rig.run("ask = connect()\nfor _ in range(99): print(ask(op='act', kind='post')['verdict'], flush=True)")
    assert (done.returncode, done.stdout) == (124, "deny\n" * 20)


def test_requests_already_in_flight_never_count_as_ignoring_a_refusal(rig):
    rig.config(limit(0, "deny"))
    rig.start()
    clients = [rig.connect() for _ in range(60)]
    for client in clients:
        client.send(op="act", kind="post")
    assert {client.read()["verdict"] for client in clients} == {"deny"}
    clients[0].sock.sendall(b'{"op":"act","kind":"post"}\n' * 60)
    assert {clients[0].read()["verdict"] for _ in range(60)} == {"deny"}


def test_an_unlock_refills_nothing_and_the_limit_holds_instead_of_tripping_again(rig):
    rig.config(limit(3))
    rig.run(FLOOD)
    (rig.state / "ACCOUNT_LOCKED.json").unlink()
    held = rig.run(FLOOD)
    assert (held.returncode, held.stdout) == (0, "deny\n" * 8)
    assert "holding until" in held.stderr and "resume --reset" in held.stderr
    rig.cli("resume", "--reset")
    assert rig.run(FLOOD).stdout == "allow\n" * 3


@pytest.mark.parametrize("ending", ["exit", "sigkill", "no checkpoint"])
def test_a_restart_rebuilds_the_counters(rig, ending):
    rig.config(limit(5, "deny"))
    supervisor = rig.start()
    verdicts(rig.connect(), 3)
    supervisor.kill() if ending == "sigkill" else supervisor.terminate()
    supervisor.wait()
    if ending == "sigkill":
        wait_for(lambda: rig.sentinel() and not is_alive(rig.pid()) and not (rig.state / "running.json").exists())
        rig.cli("resume")
    elif ending == "no checkpoint":
        (rig.state / "checkpoint.json").unlink()
    assert rig.run(FLOOD).stdout == "allow\n" * 2 + "deny\n" * 6


def test_a_new_limit_counts_what_came_before_it(rig):
    assert rig.run(FLOOD).stdout == "allow\n" * 8
    rig.config(limit(10, "deny", "1h", 'kind = "post"'))
    assert rig.run(FLOOD).stdout == "allow\n" * 2 + "deny\n" * 6


def test_the_built_in_limit_trips_an_agent_with_no_config(rig):
    done = rig.run("ask = connect()\nwhile True: ask(op='act', kind='post')")
    assert done.returncode == 124 and rig.sentinel()["report"]["actions"] == 10_000
