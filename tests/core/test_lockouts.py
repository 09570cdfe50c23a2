"""A lockout signal trips at once, from wherever it comes."""

import os
import signal
import subprocess
import time
from unittest.mock import Mock

import psutil
import pytest

from killcord.daemon.logfile import LogFile
from rig import is_alive, need, wait_for

RULE = '[[lockout]]\nmatch = "LOCKOUT DETECTED"\n'
IN_FILE = RULE + 'file = "logs/bot.log"\n'


@pytest.mark.parametrize(
    "says",
    [
        "print('LOCKOUT DETECTED')",
        "print('LOCKOUT DETECTED', file=sys.stderr)",
        "print('LOCKOUT DETECTED', end='')",
        r"print('\x1b[1;31mLOCKOUT\x1b[0m \x1b[31mDETECTED\x1b[0m')",
        r"for byte in b'\x1b[31mLOCKOUT DETECTED\r\n': os.write(1, bytes([byte])); time.sleep(0.005)",
        r"os.write(1, b'\xff\xfe' + b'x' * 1_000_000 + b' LOCKOUT DETECTED\n')",
        "subprocess.run(['echo', 'LOCKOUT DETECTED'])",
    ],
)
def test_an_unmodified_agents_output_trips(rig, says):
    rig.config(RULE)
    done = rig.run(f"{says}\ntime.sleep(29)", errors="replace")
    assert done.returncode == 124 and rig.sentinel()["rule"].startswith("lockout")


@pytest.mark.parametrize(
    ("config", "last_words"),
    [
        (RULE, "print('LOCKOUT DETECTED', end='')"),
        (IN_FILE, "os.mkdir('logs'); open('logs/bot.log', 'w').write('LOCKOUT DETECTED')"),
        ("", """connect().sock.sendall(b'{"op":"observe","signal":"lockout"}')"""),
    ],
)
def test_an_agent_that_exits_with_its_last_word_is_still_locked(rig, config, last_words):
    rig.config(config)
    assert rig.run(f"{last_words}\nos._exit(0)").returncode == 124


@pytest.mark.parametrize(("config", "file"), [(RULE, "sys.stdout"), (IN_FILE, "open('logs/bot.log', 'a', 1)")])
def test_no_action_is_allowed_after_a_lockout_was_written(rig, config, file):
    """The supervisor stands still meanwhile, and then finds the socket ready first."""
    rig.config('isolation = "none"\n' + config)
    (rig.work / "logs").mkdir()
    supervisor = rig.start(
        f"""
        ask, file = connect(), {file}
        ask(op="act", kind="first"); ready(); input()
        ask.sock.sendall(b" ")
        print("LOCKOUT DETECTED", file=file)
        ask.sock.sendall(b'{{"op":"act","kind":"second"}}\\n'); ready("sent"); time.sleep(29)
    """,
        stdin=subprocess.PIPE,
    )
    supervisor.send_signal(signal.SIGSTOP)
    os.write(supervisor.stdin.fileno(), b"\n")
    rig.pid("sent")
    supervisor.send_signal(signal.SIGCONT)
    assert supervisor.wait() == 124
    assert [record["kind"] for record in rig.records("act")] == ["first"]


CHATTER = """
ready()
while True:
    try: os.write(1, b"LOCKOUT DETECTED\\n" if os.path.exists("now") else b"chatter\\n")
    except OSError: pass
    time.sleep(0.01)
"""


def test_a_closed_pipe_ends_the_agent_as_it_would_without_us(rig):
    rig.config(RULE)
    supervisor = rig.spawn("run", "--", "yes", stdout=subprocess.PIPE)
    supervisor.stdout.close()
    assert supervisor.wait() == 128 + signal.SIGPIPE and not rig.sentinel()


def test_an_agent_that_outlives_its_watched_output_is_stopped(rig):
    rig.config(RULE)
    supervisor = rig.start(CHATTER, stdout=subprocess.PIPE)
    supervisor.stdout.close()
    assert supervisor.wait() == 128 + signal.SIGTERM and not rig.sentinel()
    assert "a lockout would go unseen" in rig.output()


@pytest.mark.parametrize("output", ["a full disk", "a service's closed pipe"])
def test_output_that_cannot_be_written_is_still_watched(rig, output):
    rig.config(RULE)
    if output == "a full disk":
        need(os.path.exists("/dev/full"), "this system has no /dev/full")
        with open("/dev/full", "wb") as full:
            rig.start(CHATTER, stdout=full)
    else:
        rig.start(CHATTER, "--service", stdout=subprocess.PIPE).stdout.close()
    agent = psutil.Process(rig.pid())
    wait_for(lambda: agent.num_ctx_switches().voluntary > 30)
    (rig.work / "now").touch()
    assert wait_for(rig.sentinel)["rule"].startswith("lockout")


def test_a_slow_reader_gets_everything_up_to_the_lockout(rig):
    rig.config(RULE)
    supervisor = rig.start("ready(); print('x' * 400_000, 'LOCKOUT DETECTED'); time.sleep(29)", stdout=subprocess.PIPE)
    shown = b""
    while piece := supervisor.stdout.read1(65536):
        shown += piece
        time.sleep(0.5 * len(piece) / 65536)
    assert b"x" * 400_000 + b" LOCKOUT DETECTED" in shown and supervisor.wait() == 124


def test_near_misses_and_excepted_lines_do_not_trip(rig):
    rig.config(RULE + 'unless = "^NO "')
    done = rig.run(r"print('LOCKOUT\nDETECTED\nNO LOCKOUT DETECTED')")
    assert done.returncode == 0 and not rig.sentinel()


def test_a_pattern_that_would_backtrack_for_ever_delays_nothing(rig):
    rig.config("[[lockout]]\nmatch = '^(a+)+$'\n" + RULE)
    done = rig.run("print('a' * 20_000 + '!'); print('LOCKOUT DETECTED'); time.sleep(29)")
    assert done.returncode == 124 and "LOCKOUT DETECTED" in rig.sentinel()["reason"]


def test_an_observation_passes_a_held_action_on_its_own_connection(rig):
    rig.config('[[limit]]\nmax = 1\nper = "24h"\non_breach = "wait"')
    supervisor = rig.start()
    client = rig.connect()
    client.act()
    client.send(op="act", kind="post")
    wait_for(lambda: rig.records("held"))
    client.send(op="observe", signal="lockout", detail="captcha \x1b[2J")
    assert supervisor.wait() == 124
    assert "captcha" in rig.sentinel()["reason"] and "\x1b" not in rig.output()


def append(path, text):
    with open(path, "a") as file:
        file.write(text)


def rotate(log):
    log.rename(log.with_suffix(".1"))
    append(log, "LOCKOUT DETECTED\n")


def write_to_the_rotated_file(log):
    log.rename(log.with_suffix(".1"))
    log.touch()
    append(log.with_suffix(".1"), "LOCKOUT DETECTED\n")


def recreate(log):
    log.unlink()
    log.parent.rmdir()
    log.parent.mkdir()
    append(log, "LOCKOUT DETECTED\n")


CHANGES = {
    "append": lambda log: append(log, "12:00 LOCKOUT DETECTED\n"),
    "truncate": lambda log: log.write_text("LOCKOUT DETECTED\n"),
    "truncate and outgrow": lambda log: log.write_text("LOCKOUT DETECTED\n" + "later\n" * 500),
    "rotate": rotate,
    "write to the rotated file": write_to_the_rotated_file,
    "recreate the folder": recreate,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_log_file_is_followed(rig, change):
    rig.config(IN_FILE)
    log = rig.work / "logs" / "bot.log"
    log.parent.mkdir()
    log.write_text("an ordinary line\n" * 20)
    supervisor = rig.start()
    CHANGES[change](log)
    assert supervisor.wait() == 124 and "bot.log showed" in rig.sentinel()["reason"]


def test_a_log_that_appears_late_trips_and_its_old_lines_never_trip_again(rig):
    rig.config(IN_FILE)
    supervisor = rig.start("ready(); time.sleep(29)", "--service")
    (rig.work / "ready").unlink()
    log = rig.work / "logs" / "bot.log"
    log.parent.mkdir()
    append(log, "LOCKOUT DETECTED\n")
    wait_for(rig.sentinel)
    append(log, "LOCKOUT DETECTED again, while locked\n")
    rig.cli("resume")
    append(log, "an ordinary line\n")
    assert is_alive(rig.pid())
    supervisor.terminate()
    supervisor.wait()
    assert rig.run("pass").returncode == 0 and len(rig.records("trip")) == 1


def test_trimming_a_log_brings_back_no_old_line_and_hides_no_new_one(rig):
    rig.config(IN_FILE)
    log = rig.work / "logs" / "bot.log"
    log.parent.mkdir()
    lines = [f"line {n}\n" for n in range(200)] + ["old LOCKOUT DETECTED\n", "resumed\n"]
    log.write_text("".join(lines))
    supervisor = rig.start()
    log.with_suffix(".new").write_text("".join(lines[-100:]) + "new LOCKOUT DETECTED\n")
    log.with_suffix(".new").replace(log)
    assert supervisor.wait() == 124 and "new LOCKOUT" in rig.sentinel()["reason"]


def test_an_append_that_is_just_landing_is_no_rewrite_however_often_it_is_looked_at(tmp_path, monkeypatch):
    path, fed = tmp_path / "bot.log", []
    path.write_text("an old LOCKOUT DETECTED\n")
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    log = LogFile(Mock(), str(path), Mock(feed=fed.append))
    os.utime(path, (1, 2))  # Linux moves the time before the size.
    log.poll()
    log.poll()
    append(path, "a new line\n")
    log.poll()
    log.close()
    assert fed == [b"a new line\n"]


@pytest.mark.parametrize("pattern", [r"\Alocked", r"locked\z", "(?-m)^locked$"])
def test_an_anchor_means_the_end_of_a_line_however_lines_arrive(rig, pattern):
    rig.config(f"[[lockout]]\nmatch = '{pattern}'")
    assert rig.run(r"os.write(1, b'hello\nlocked\nbye\n')").returncode == 124
