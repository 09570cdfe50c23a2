"""`install` under a real systemd."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from rig import PRELUDE, Rig, need, wait_for
from systemd_rig import UserManager

UNIT = "killcord-bot.service"

# It notes each start, leaves a stray in another session, and prints a lockout when told to.
AGENT = """
    if not os.fork():
        signal.alarm(29); os.setsid(); signal.signal(signal.SIGTERM, signal.SIG_IGN); ready("stray"); time.sleep(29)
    while not os.path.exists("stray"):
        time.sleep(0.01)
    signal.signal(signal.SIGUSR1, lambda *_: print("LOCKOUT"))
    with open("starts", "a") as file:
        print(os.getpid(), open("stray").read(), file=file)
    os.unlink("stray")
    while True:
        time.sleep(1)
"""


@pytest.fixture
def systemd(rig):
    # An agent's process ids must be the manager's own.
    rig.config('isolation = "none"\n[[lockout]]\nmatch = "LOCKOUT"')
    with UserManager(rig) as manager:
        yield manager


def starts(rig):
    path = rig.work / "starts"
    return [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def start_number(rig, number):
    return wait_for(lambda: starts(rig)[number - 1 :], f"start {number}")[0]


def succeed(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_trip_keeps_the_agent_down_until_the_sentinel_is_deleted(rig, systemd):
    assert "It has been started." in succeed(systemd.killcord("install", *rig.agent(AGENT)))
    assert (systemd.show("ActiveState"), systemd.show("UnitFileState")) == ("active", "enabled")
    supervisor = systemd.show("MainPID")
    tree = start_number(rig, 1)
    systemd.kill(tree[0], "USR1")
    assert wait_for(rig.sentinel)["rule"].startswith("lockout")
    wait_for(lambda: not any(map(systemd.is_alive, tree)), "the tree to die")
    wait_for(lambda: systemd.show("StatusText").startswith("locked"), "the unit's status")
    assert (systemd.show("MainPID"), systemd.show("NRestarts")) == (supervisor, "0")

    # Readiness comes after the decision to start an agent, so by now a wrong start would be in the journal.
    succeed(systemd.systemctl("restart", UNIT))
    assert "It is locked" in succeed(systemd.killcord("install", *rig.agent(AGENT)))
    assert (systemd.show("ActiveState"), len(rig.records("begin")), len(starts(rig))) == ("active", 1, 1)
    assert systemd.show("StatusText").startswith("locked")

    (rig.state / "ACCOUNT_LOCKED.json").unlink()
    assert systemd.is_alive(start_number(rig, 2)[0])


def test_restart_stop_and_uninstall_sweep_the_tree_and_never_lock(rig, systemd):
    succeed(systemd.killcord("install", *rig.agent(AGENT)))
    first = start_number(rig, 1)
    succeed(systemd.systemctl("restart", UNIT))
    second = start_number(rig, 2)
    succeed(systemd.systemctl("stop", UNIT))
    assert (systemd.show("ActiveState"), systemd.show("Result")) == ("inactive", "success")
    assert not any(map(systemd.is_alive, first + second))
    succeed(systemd.systemctl("start", UNIT))
    third = start_number(rig, 3)

    assert "Removed" in succeed(systemd.killcord("uninstall"))
    assert not any(map(systemd.is_alive, third))
    assert systemd.show("LoadState") == "not-found"
    assert list(systemd.units.rglob("killcord*")) == []
    assert (rig.sentinel(), len(rig.records("begin"))) == (None, 3)
    assert "not installed" in succeed(systemd.killcord("uninstall"))


def test_an_agent_that_ignores_sigterm_is_stopped_without_a_lock(rig, systemd):
    rig.config('stop_grace = "200ms"')
    agent = rig.agent("signal.signal(signal.SIGTERM, signal.SIG_IGN); ready(); time.sleep(29)")
    succeed(systemd.killcord("install", *agent))
    rig.pid()
    succeed(systemd.systemctl("stop", UNIT))
    assert (systemd.show("Result"), rig.sentinel()) == ("success", None)


@pytest.mark.parametrize("signal", ["KILL", "STOP"])
def test_a_killed_or_frozen_supervisor_comes_back_locked(rig, systemd, signal):
    if signal == "STOP":
        (systemd.units / "service.d/impatient.conf").write_text("[Service]\nWatchdogSec=3\n")
    succeed(systemd.killcord("install", *rig.agent(AGENT)))
    tree = start_number(rig, 1)
    systemd.kill(systemd.show("MainPID"), signal)
    wait_for(lambda: (systemd.show("NRestarts"), systemd.show("ActiveState")) == ("1", "active"), "a new supervisor")
    assert rig.sentinel()["rule"].startswith("supervisor")
    assert not any(map(systemd.is_alive, tree))
    assert len(rig.records("begin")) == 1
    succeed(systemd.killcord("resume"))
    start_number(rig, 2)


def test_the_watchdog_is_fed_even_while_locked(rig, systemd):
    succeed(systemd.killcord("trip"))
    succeed(systemd.killcord("install", *rig.agent(AGENT)))
    first = systemd.show("WatchdogTimestampMonotonic")
    wait_for(lambda: systemd.show("WatchdogTimestampMonotonic") != first, "a ping")
    assert (systemd.show("WatchdogUSec"), systemd.show("NRestarts")) == ("1min", "0")


def test_editing_the_name_and_state_folder_does_not_shed_the_lock(rig, systemd):
    succeed(systemd.killcord("install", *rig.agent(AGENT)))
    start_number(rig, 1)
    succeed(systemd.killcord("trip"))
    (rig.work / "killcord.toml").write_text('name = "other"\nstate_dir = "elsewhere"')
    succeed(systemd.systemctl("restart", UNIT))
    assert not (rig.work / "elsewhere").exists()
    assert len(rig.records("begin")) == 1


def test_installing_again_says_when_an_edit_is_not_yet_accepted(rig, systemd):
    succeed(systemd.killcord("install", *rig.agent(AGENT)))
    start_number(rig, 1)
    rig.config('isolation = "none"')
    assert "killcord reload" in succeed(systemd.killcord("install", *rig.agent(AGENT)))
    assert "- lockout" in succeed(systemd.killcord("reload"))


def test_awkward_paths_arguments_and_variables_arrive_unchanged(rig, systemd):
    folder = rig.root / 'it\'s 100% "odd" $HOME ${X} é;#\\'
    folder.mkdir()
    (folder / "venv").symlink_to(sys.prefix)
    (folder / "killcord.toml").write_text('name = "me@x.y"\nstate_dir = "%h state $1"')
    report = "json.dump([sys.argv[1:], os.getcwd(), dict(os.environ)], open('seen', 'w')); ready(); time.sleep(29)"
    (folder / "agent.py").write_text(PRELUDE + report)
    words = ["", ";", "a b", "%n %%", "$PATH", "${PATH}", "$$", "\\", "\\n", "'\"", "two\nlines\t\r", "é😀", "#", "-c"]
    key = "a \"b\" 'c' \\ \\n $d `e` %h #\nsecond line "
    env = {"PATH": f"{folder}/venv/bin:{rig.env['PATH']}", "KEY": key}
    install = ["install", "--env", "KEY", "--env", "EMPTY=", "--lockout", r"-\d+% \$", "--", "python", "agent.py"]
    succeed(systemd.run(folder / "venv/bin/python", "-m", "killcord", *install, *words, cwd=folder, env=env))
    wait_for((folder / "ready").exists, "the agent")
    argv, cwd, seen = json.loads((folder / "seen").read_text())
    assert (argv, cwd, seen["PATH"], seen["KEY"], seen["EMPTY"]) == (words, str(folder), env["PATH"], key, "")
    assert "NOTIFY_SOCKET" not in seen
    assert (folder / "%h state $1/journal").is_dir()
    assert r"/-\d+% \$/" in rig.output()
    assert "second line" not in next(systemd.units.glob("*.service")).read_text()
    assert next(systemd.units.glob("*.env")).stat().st_mode & 0o777 == 0o600
    succeed(systemd.killcord("uninstall", "--name", "me@x.y"))
    assert list(systemd.units.rglob("killcord*")) == []


def test_a_scheduled_job_repeats_until_it_is_locked(rig, systemd):
    job = rig.agent("print(os.getpid(), file=open('starts', 'a'))")
    succeed(systemd.killcord("install", "--every", "1s", "--limit", "1runs/1h", *job))
    assert wait_for(rig.sentinel)["rule"].startswith("limit")
    tripped = systemd.show("InvocationID")
    wait_for(lambda: systemd.show("InvocationID") != tripped, "the next start")
    wait_for(lambda: systemd.show("ExecMainStatus") == "124", "it to be refused")
    assert len(starts(rig)) == 1
    succeed(systemd.killcord("resume", "--reset"))
    start_number(rig, 2)

    succeed(systemd.killcord("install", *rig.agent(AGENT)))
    assert systemd.show("LoadState", "killcord-bot.timer") == "not-found"
    assert list(systemd.units.rglob("*.timer")) == []


def test_a_start_that_fails_is_reported(rig, systemd):
    rig.state.write_text("a file where the folder should be")
    done = systemd.killcord("install", *rig.agent(AGENT))
    assert done.returncode == 125
    assert "journalctl --user-unit killcord-bot.service" in done.stderr
    succeed(systemd.killcord("uninstall", "--name", "bot"))
    assert systemd.show("LoadState") == "not-found"


def test_a_system_service_runs_as_whoever_called_sudo():
    with tempfile.TemporaryDirectory() as root, Rig(root) as rig, UserManager(rig) as systemd:
        probe = ["setpriv", "--reuid=65534", sys.executable, "-P", "-c", "import killcord"]
        is_readable = subprocess.run(probe, capture_output=True, env=rig.env).returncode == 0
        need(is_readable, "an ordinary user cannot read this Python or this checkout")
        for folder in (root, rig.work):
            shutil.chown(folder, "nobody")
        env = systemd.as_system() | {"SUDO_USER": "nobody"}
        succeed(systemd.killcord("install", "--system", *rig.agent("ready(); time.sleep(29)"), env=env))
        rig.pid()
        assert Path(rig.work, "ready").owner() == rig.state.owner() == "nobody"
        assert not os.path.exists(f"/etc/systemd/system/{UNIT}")
        assert '"$PATH" killcord uninstall --name bot --system' in systemd.killcord("uninstall").stderr
        succeed(systemd.killcord("uninstall", "--system", env=env))
        assert (systemd.show("LoadState"), rig.sentinel()) == ("not-found", None)
