"""`killcord run` is invisible until something trips."""

import fcntl
import os
import signal
import sys

import pytest

from rig import is_alive, wait_for


def test_status_input_and_output_pass_through(rig):
    done = rig.run("print(sys.stdin.read().upper()); print('err', file=sys.stderr); sys.exit(7)", input="hello")
    assert (done.returncode, done.stdout) == (7, "HELLO\n")
    assert done.stderr.endswith("err\n")
    assert rig.sentinel() is None


def test_watched_output_passes_through_byte_for_byte(rig):
    done = rig.run("sys.stdout.buffer.write(bytes(range(256)) * 40_000)", "--lockout", "LOCKOUT", text=False)
    assert (done.returncode, done.stdout) == (0, bytes(range(256)) * 40_000)


def test_death_by_signal_exits_as_a_shell_would(rig):
    assert rig.run("os.kill(os.getpid(), signal.SIGSEGV)").returncode == 128 + signal.SIGSEGV


@pytest.mark.parametrize(("command", "status"), [("no-such-program", 127), ("/etc/passwd", 126)])
def test_a_command_that_cannot_run_says_so(rig, command, status):
    done = rig.cli("run", "--", command)
    assert done.returncode == status
    assert f"cannot run {command}" in done.stderr


def test_the_agent_leads_its_own_group_and_inherits_extra_descriptors(rig):
    (rig.work / "extra").write_text("third")
    with open(rig.work / "extra") as extra:
        source = f"print(os.getpgrp() == os.getpid(), os.read({extra.fileno()}, 9), len(os.listdir('/dev/fd')))"
        done = rig.run(source, pass_fds=[extra.fileno()])
    assert done.stdout == "True b'third' 5\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
def test_signals_are_passed_on_the_tree_is_swept_and_nothing_locks(rig, number):
    process = rig.start(f"""
        signal.signal({number}, lambda *_: sys.exit(42))
        if not os.fork():
            os.setsid(); ready("stray"); time.sleep(29)
        ready(); time.sleep(29)
    """)
    stray = rig.pid("stray")
    process.send_signal(number)
    assert process.wait(20) == 42
    assert not is_alive(stray)
    assert rig.sentinel() is None
    assert rig.run("pass").returncode == 0


def test_an_agent_that_ignores_sigterm_is_killed_after_the_grace(rig):
    rig.config('stop_grace = "200ms"')
    process = rig.start("signal.signal(signal.SIGTERM, signal.SIG_IGN); ready(); time.sleep(29)")
    process.terminate()
    assert process.wait(20) == 128 + signal.SIGKILL
    assert rig.sentinel() is None


def test_a_second_run_is_refused_and_suggests_a_name(rig):
    rig.start()
    second = rig.cli("run", "--", "true")
    assert second.returncode == 125
    assert "--name" in second.stderr


def test_a_state_folder_too_long_for_a_socket_path_works(rig):
    deep = rig.root / ("d" * 120) / "state"
    done = rig.run("print(connect()(op='act', kind='x')['verdict'])", "--state-dir", deep)
    assert (done.returncode, done.stdout) == (0, "allow\n")


def test_a_first_try_needs_no_file(rig):
    (rig.work / "killcord.toml").unlink()
    done = rig.run(
        "ask = connect()\nwhile True: print(ask(op='act', kind='x')['verdict'], flush=True)", "--limit", "3/1h"
    )
    assert (done.returncode, done.stdout) == (124, "allow\n" * 3)
    assert "4 actions in 1h; the limit is 3 actions" in done.stderr
    assert rig.cli("run", "--", "true").returncode == 124
    assert rig.cli("resume").returncode == 0
    assert rig.cli("run", "--", "true").returncode == 0


def test_the_agent_sees_the_shim_but_none_of_our_other_packages(rig):
    source = "import agent_shim, importlib.util as u; print(u.find_spec('msgspec'))"
    done = rig.cli("run", "--", sys.executable, "-S", "-c", source)
    assert done.stdout == "None\n", done.stderr


def test_a_service_waits_while_locked_and_starts_when_the_sentinel_goes(rig):
    service = rig.start("ready(); time.sleep(29)", "--service")
    first = rig.pid()
    (rig.work / "ready").unlink()
    assert rig.cli("trip", "enough").returncode == 0
    assert not is_alive(first)
    assert (rig.sentinel()["rule"], rig.sentinel()["reason"]) == ("manual", "enough")
    assert service.poll() is None
    (rig.state / "ACCOUNT_LOCKED.json").unlink()
    assert rig.pid() != first
    service.terminate()
    assert service.wait(20) == 0
    assert rig.sentinel() is None


def test_a_service_restarts_a_crashing_agent_until_the_limit_trips(rig):
    rig.config('[[limit]]\nmax = 2\nper = "1h"\ncount = "crashes"')
    rig.spawn("run", "--service", *rig.agent("sys.exit(3)"))
    assert wait_for(rig.sentinel)["rule"].startswith("limit:2 crashes")
    assert len(rig.records("begin")) == 3


@pytest.mark.parametrize(("restart", "status"), [("on-failure", 0), ("never", 3)])
def test_a_service_stays_up_when_its_agent_stays_down(rig, restart, status):
    rig.config(f'restart = "{restart}"')
    service = rig.spawn("run", "--service", *rig.agent(f"sys.exit({status})"))
    wait_for(lambda: "stays down" in rig.output())
    assert service.poll() is None
    assert not rig.records("crash")


@pytest.mark.parametrize("name", ["ACCOUNT_LOCKED.json", "ACCOUNT_LOCKED"])
def test_creating_a_sentinel_trips_and_its_content_is_kept(rig, name):
    process = rig.start()
    (rig.state / name).write_bytes(b"\xff not json")
    assert process.wait(20) == 124
    assert not is_alive(rig.pid())
    assert (rig.state / name).read_bytes() == b"\xff not json"
    assert rig.cli("run", "--", "true").returncode == 124


def test_arguments_that_are_not_utf8_pass_through_and_never_prevent_a_trip(rig):
    odd = os.fsdecode(b"caf\xe9")
    assert rig.cli("run", "--", "echo", odd, text=False).stdout == b"caf\xe9\n"
    process = rig.start()
    assert rig.cli("trip", odd).returncode == 0
    assert process.wait(20) == 124


def test_trip_does_not_take_another_agents_name_for_a_reason(rig):
    rig.cli("run", "--name", "mailer", "--state-dir", rig.root / "mailer", "--", "true")
    refused = rig.cli("trip", "mailer")
    assert refused.returncode == 125 and "killcord trip --name mailer" in refused.stderr and not rig.sentinel()
    assert rig.cli("trip", "--name", "mailer").stdout.startswith("Locked mailer.")


@pytest.mark.parametrize(("flag", "value"), [("--max-usd", "five"), ("--max-time", "30"), ("--lockout", "(")])
def test_a_bad_flag_is_named(rig, flag, value):
    done = rig.cli("run", flag, value, "--", "true")
    assert done.returncode == 125 and done.stderr.startswith(f"killcord: {flag} '{value}' ")


def test_bounds_that_nothing_feeds_are_named_at_the_start_and_the_end(rig):
    rig.config("proxy = false\n[run]\nusd = 5\nactions = 9")
    for run in ("first", "second"):
        start, _, end = rig.run("connect()(op='act', kind='x')").stderr.partition("nothing fed these bounds")
        assert "not fed yet, as no cost has been reported: ceiling on usd" in start
        assert ("ceiling on actions" in start) == (run == "first")
        assert "ceiling on usd" in end and "actions" not in end


@pytest.mark.parametrize("count", ["runs", "actions"])
def test_every_start_says_why_it_is_held(rig, count):
    rig.config(f'[[limit]]\nmax = 1\nper = "24h"\ncount = "{count}"\non_breach = "wait"')
    act = "connect()(op='act', kind='post')"
    rig.run(act)
    for told in (1, 2):
        process = rig.spawn("run", *rig.agent(act))
        wait_for(lambda told=told: rig.output().count("is held until") == told)
        process.terminate()
        process.wait()
    assert "killcord resume --reset" in rig.output()


def test_an_outsider_whose_request_trips_a_service_is_not_left_waiting(rig):
    rig.start("ready(); time.sleep(29)", "--service", "--limit", "0/1h")
    assert rig.connect().act() is None and rig.sentinel()


def test_a_socket_in_tmp_has_the_lock_that_keeps_systemd_tmpfiles_away(rig):
    deep = rig.root / ("d" * 120)
    rig.start("ready(); time.sleep(29)", "--state-dir", deep)
    runtime = os.open(deep / ".runtime", os.O_RDONLY)
    with pytest.raises(BlockingIOError):
        fcntl.flock(runtime, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(runtime)


def test_under_nohup_a_hangup_stays_ignored(rig):
    process = rig.start(
        "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(9)); ready(); time.sleep(29)", prefix=["nohup"]
    )
    process.send_signal(signal.SIGHUP)
    process.send_signal(signal.SIGUSR1)
    assert process.wait(20) == 9


def test_with_its_streams_closed_no_output_reaches_the_journal(rig):
    agent = rig.agent("print('hello'); sys.exit(connect()(op='act', kind='x')['verdict'] != 'allow')")
    assert rig.spawn("run", *agent, prefix=["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]).wait(20) == 0
    assert len(rig.records("act")) == 1


def test_a_keyed_action_that_is_cut_off_is_told_once(rig):
    assert "publish was cut off" in rig.run("connect()(op='act', kind='publish', key='k')").stderr
    assert "cut off" not in rig.run("pass").stderr


def test_a_run_that_exits_cleanly_when_asked_to_stop_did_not_finish(rig):
    process = rig.start("signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)); ready(); time.sleep(29)")
    process.terminate()
    assert process.wait(20) == 0 and rig.records("end")[0]["report"]["outcome"] == "interrupted"


def test_a_prompt_on_the_command_line_is_not_stored(rig):
    assert rig.cli("run", "--", "echo", "a private prompt").stdout == "a private prompt\n"
    stored = [path.read_bytes() for path in rig.state.rglob("*") if path.is_file()]
    assert stored and not any(b"private prompt" in data for data in stored)
