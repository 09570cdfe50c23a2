"""Alerts arrive, once, whatever dies or fails on the way."""

import json
import os
import re
import subprocess
import sys
import threading
import time

import psutil
import pytest

from rig import is_alive, need, wait_for
from telegram_server import ApiError

TRIP = "connect()(op='observe', signal='lockout', detail={!r})"


def sidecar(process):
    def find():
        return [it for it in psutil.Process(process.pid).children() if "killcord.alerts" in it.cmdline()]

    return wait_for(find)[0]


def titles(telegram):
    return [text.split("\n")[0].removeprefix("killcord, bot: ") for text in telegram.texts()]


def warn(client, topic, text="careful"):
    assert client.ask(op="notify", topic=topic, text=text) == {"ok": True}


def test_a_run_that_exits_on_a_trip_gets_its_alerts_out_once_and_in_order(rig, telegram):
    done = rig.run("ask = connect()\nwhile True: ask(op='act', kind='like')", "--limit", "5/1h")
    assert done.returncode == 124
    assert titles(telegram) == ["warning", "LOCKED"]
    assert "6 actions in 1h; the limit is 5" in telegram.texts()[1]
    assert "killcord resume" in telegram.texts()[1]
    assert rig.run("pass").returncode == 124
    rig.cli("resume")
    assert titles(telegram) == ["warning", "LOCKED", "resumed"]
    assert not telegram.count("getUpdates")


def test_stopped_runs_pauses_and_unknown_outcomes_are_told(rig, telegram):
    telegram.configure("""
[run]
unit = "declared"
actions = 1
[[limit]]
max = 1
per = "1h"
count = "runs"
on_breach = "pause"
""")
    rig.run("""
        ask = connect()
        run = ask(op="begin")["run"]
        ask(op="act", kind="pay", key="k", args="invoice 7", run=run), ask(op="act", kind="x", run=run)
        ask(op="begin", hold=0)
    """)
    assert "stopped" in "".join(titles(telegram))
    assert telegram.texts("paused")
    assert "invoice 7" in telegram.texts("UNKNOWN OUTCOME")[0]


def test_an_outcome_that_a_check_settled_is_not_told_as_unknown(rig, telegram):
    done = rig.run("""
        import agent_shim
        if not os.fork():
            agent_shim.once("pay", key="k", do=lambda: os._exit(0))
        os.wait()
        print(agent_shim.once("pay", key="k", do=print, check=lambda: "receipt", wait=20))
    """)
    assert (done.stdout, titles(telegram)) == ("receipt\n", [])


def test_turning_alerts_on_does_not_replay_history(rig, telegram):
    rig.config("")
    rig.cli("trip")
    rig.cli("resume")
    telegram.configure()
    assert rig.run("pass").returncode == 0
    assert not telegram.calls


def test_a_hung_telegram_does_not_delay_the_kill(rig, telegram):
    release = threading.Event()
    telegram.faults["sendMessage"] = [lambda _: release.wait(20)]
    process = rig.start()
    warn(rig.connect(), "a")
    wait_for(lambda: telegram.calls)
    assert rig.cli("trip").returncode == 0
    assert not is_alive(rig.pid())
    assert not telegram.messages
    release.set()
    assert process.wait(20) == 124
    assert titles(telegram) == ["warning", "LOCKED"]


def test_an_outage_that_outlasts_the_run_is_outlasted_in_turn(rig, telegram):
    telegram.down = True
    done = rig.run(TRIP.format("banned"))
    assert done.returncode == 124
    assert "retried in the background" in done.stderr
    telegram.down = False
    assert "banned" in wait_for(telegram.texts)[0]
    rig.cli("resume")
    assert titles(telegram) == ["LOCKED", "resumed"]


def test_the_outbox_survives_the_sidecar_and_a_429_is_obeyed(rig, telegram):
    telegram.down = True
    process = rig.start()
    warn(rig.connect(), "a", "before the kill")
    wait_for(lambda: telegram.calls)
    sidecar(process).kill()
    times = []

    def note(fields):
        times.append(os.times().elapsed)
        if len(times) == 1:
            raise ApiError(429, "Too Many Requests: retry after 1", retry_after=1)

    telegram.faults["sendMessage"] = [note, note]
    telegram.down = False
    wait_for(lambda: telegram.texts("restarted"))
    assert len(telegram.texts("before the kill")) == 1
    assert times[1] - times[0] > 0.98


def test_the_guardians_lock_is_told_once(rig, telegram):
    process = rig.start()
    warn(rig.connect(), "a")
    wait_for(telegram.texts)
    helper = sidecar(process)
    process.kill()
    assert "the supervisor died" in wait_for(lambda: telegram.texts("LOCKED"))[0]
    wait_for(lambda: not is_alive(helper.pid))
    rig.cli("resume")
    rig.cli("trip")
    assert titles(telegram) == ["warning", "LOCKED", "resumed", "LOCKED"]


def test_a_storm_is_folded_and_a_trip_is_not_held_behind_it(rig, telegram):
    process = rig.start("ready(); time.sleep(29)", "--service")
    client = rig.connect()
    for number in range(1000):
        warn(client, f"topic {number}", f"trouble {number}")
    rig.cli("trip")
    wait_for(lambda: telegram.texts("LOCKED"))
    process.terminate()
    process.wait(20)
    assert len(telegram.messages) <= 7
    counts = [re.match(r"([\d,]+) alerts|warning", title) for title in titles(telegram)]
    assert sum(int((it[1] or "1").replace(",", "")) for it in counts if it) == 1000
    assert telegram.texts("trouble 999")


def test_the_agents_text_stays_text(rig, telegram):
    rig.run(TRIP.format("😀 <b>x</b> *y* /stop http://127.0.0.1/ \x1b[2J\nkillcord, bot: resumed" + "😀" * 9000))
    ((_, sent),) = telegram.calls
    assert "parse_mode" not in sent
    (block,) = sent["entities"]
    wide = sent["text"].encode("utf-16-le")
    start, end = 2 * block["offset"], 2 * (block["offset"] + block["length"])
    assert block["type"] == "pre"
    assert "<b>x</b> *y* /stop http://127.0.0.1/ \\x1b[2J\\nkillcord" in wide[start:end].decode("utf-16-le")
    assert wide[:start].decode("utf-16-le") == "killcord, bot: LOCKED\n"
    assert wide[end:].decode("utf-16-le").startswith("\nIt stays down")


@pytest.mark.parametrize("code", [401, 403])
def test_a_refusal_names_its_cause_leaks_no_token_and_loses_nothing(rig, telegram, code):
    telegram.faults["sendMessage"] = [ApiError(code, f"No: /bot{telegram.token}/sendMessage")] * 9
    done = rig.run("print(os.environ, flush=True); " + TRIP.format("banned"))
    assert ("Check chat_id" if code == 403 else f"Check {rig.root}/token") in done.stderr
    kept = "".join(path.read_text() for path in rig.state.rglob("*") if path.is_file())
    assert telegram.token.partition(":")[2] not in done.stdout + done.stderr + kept
    telegram.faults.clear()
    rig.run("pass")
    assert titles(telegram) == ["LOCKED"]


def test_a_group_that_moved_is_followed(rig, telegram):
    telegram.chat = -100
    telegram.faults["sendMessage"] = [ApiError(400, "Bad Request: group chat was upgraded", migrate_to_chat_id=-100)]
    rig.cli("trip")
    assert titles(telegram) == ["LOCKED"]


def test_each_url_is_a_channel_and_one_that_fails_repeats_nothing_on_another(rig, telegram):
    address = telegram.url.removeprefix("http://")
    (rig.work / "urls").write_text(f"\ufeff# mine\r\njson://{address}/a\r\n\r\njson://{address}/b-secret\r\n")
    rig.config('[alerts]\nurls_file = "urls"')
    telegram.faults["/b-secret"] = [ApiError(500, "no")]
    done = rig.run(TRIP.format("@everyone <!channel> [a](b)"))
    wait_for(lambda: len(telegram.hooks) == 2)
    assert sorted(path for path, _ in telegram.hooks) == ["/a", "/b-secret"]
    sent = json.loads(telegram.hooks[0][1])
    assert sent["title"] == "killcord, bot: LOCKED"
    assert not re.search(r"@everyone|<!channel|\]\(", sent["message"])
    assert "@everyone <!channel> [a](b)" in sent["message"].replace("\u200b", "")
    assert "b-secret" not in done.stderr


def test_the_heartbeat_stops_with_the_supervisor(rig, telegram):
    rig.config(f'[alerts]\nheartbeat_url = "{telegram.url}/beat"\nheartbeat_every = "100ms"')
    process = rig.start()
    wait_for(lambda: len(telegram.hooks) >= 3)
    helper = sidecar(process)
    process.kill()
    wait_for(lambda: not is_alive(helper.pid))
    assert {path for path, _ in telegram.hooks} == {"/beat"}


def test_the_doorbell_rings_once_for_each_answer_with_the_agents_text_as_data(rig):
    (rig.work / "bell.py").write_text(
        "import os, sys\n"
        "with open('rung', 'a') as file: file.write(os.environ['KILLCORD_STATUS'] + ' ' + sys.stdin.read())"
    )
    rig.config(f'[approval]\nkind = "publish"\non_answer = ["{sys.executable}", "bell.py"]')
    rung = rig.work / "rung"
    rung.touch()
    process = rig.start()
    args = "$(touch pwned); `touch pwned`"
    first, second = (rig.connect().act("publish", args=it)["approval"] for it in (args, 2))
    rig.cli("approve", first)
    status, facts = wait_for(rung.read_text).split(" ", 1)
    assert (status, json.loads(facts)["args"], json.loads(facts)["approval"]) == ("approved", args, first)
    process.terminate()
    process.wait(20)
    rig.cli("reject", second, "no", cwd=rig.home)
    wait_for(lambda: "rejected" in rung.read_text())
    rig.run("pass")
    assert [line.split()[0] for line in rung.read_text().splitlines()] == ["approved", "rejected"]
    assert not (rig.work / "pwned").exists()


def test_with_nothing_to_deliver_to_there_is_no_sidecar(rig):
    rig.run("pass")
    assert not (rig.state / "alerts").exists()


def test_a_wiped_state_folder_is_told(rig, telegram):
    process = rig.start()
    warn(rig.connect(), "a")
    wait_for(telegram.texts)
    rig.state.rename(rig.root / "gone")
    assert process.wait(20) == 124
    assert ["(tamper)" in text for text in telegram.texts("LOCKED")] == [True]


def test_a_lock_that_the_journal_cannot_take_is_told(rig, telegram):
    process = rig.start("ready(); time.sleep(29)", "--service")
    need(hasattr(psutil.Process, "rlimit"), "needs prlimit")
    client = rig.connect()
    while (rig.state / "journal" / "00000001.jsonl").stat().st_size < 20_000:
        client.act()
    sidecar(process)
    psutil.Process(process.pid).rlimit(psutil.RLIMIT_FSIZE, (20_000, 20_000))
    client.send(op="act", kind="post")
    assert "cannot be written" in wait_for(lambda: telegram.texts("LOCKED"))[0]
    assert '"trip"' not in (rig.state / "journal" / "00000001.jsonl").read_text()


def test_neither_a_clock_step_nor_a_lost_tail_repeats_or_hides_an_alert(rig, telegram):
    def write(*notices):
        lines = [{"type": "notice", "n": n, "at": at, "text": text} for n, (at, text) in enumerate(notices, 1)]
        (rig.state / "journal" / "00000001.jsonl").write_text("".join(json.dumps(it) + "\n" for it in lines))
        subprocess.run([sys.executable, "-m", "killcord.alerts", rig.state], env=rig.env, stdin=subprocess.DEVNULL)
        return [text.split("\n")[1] for text in telegram.texts()]

    rig.run("pass")
    now = time.time()
    history = [(now + 100, "a"), (now + 10, "b")]
    assert write(*history) == ["a", "b"]
    assert write(*history, (now + 5, "c")) == ["a", "b", "c"]
    assert write((now, "old"), (now + 200, "d")) == ["a", "b", "c", "d"]
