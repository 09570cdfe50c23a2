"""A lockout signal trips at once, from wherever it comes."""

import pytest

from rig import is_alive, wait_for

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
