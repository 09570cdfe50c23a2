"""What `install` writes and refuses, on any system. No service manager is reached: stand-ins record each call."""

import json
import os
import plistlib
import shutil
import subprocess
import sys

import pytest

from rig import need

COMMAND = ["--", sys.executable, "-c", "pass"]
SYSTEM = ["--system", "--run-as", "daemon"]


def printed(rig, *args, **options):
    done = rig.cli("install", "--print", *args, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def plist(rig, *args, **options):
    return plistlib.loads(printed(rig, "--launchd", *args, **options).encode())


@pytest.fixture
def calls(rig):
    """Puts stand-ins first on the PATH. One exits with the first line of `fail-VERB`, if any, and removes that line."""
    folder = rig.root / "bin"
    folder.mkdir()
    for name in ("launchctl", "systemctl"):
        (folder / name).write_text(
            f'#!/bin/sh\ncd {folder}\necho "$*" >>calls\n[ -s "fail-$1" ] || exit 0\n'
            'status=$(head -1 "fail-$1"); tail -n +2 "fail-$1" >rest; mv rest "fail-$1"; echo no >&2; exit $status\n'
        )
        (folder / name).chmod(0o755)
    rig.env["PATH"] = f"{folder}:{rig.env['PATH']}"
    (folder / "calls").touch()
    return folder / "calls"


def test_a_launch_agent_keeps_the_supervisor_alive_with_the_name_and_state_pinned(rig):
    rig.config('stop_grace = "2m"\ncommand = ["bot"]')
    job = plist(rig)
    pinned = ["--name=bot", f"--state-dir={rig.state}", f"--config={rig.work}/killcord.toml"]
    assert job["ProgramArguments"] == [sys.executable, "-P", "-m", "killcord", "run", "--service", *pinned]
    assert job["KeepAlive"] is job["RunAtLoad"] is job["AbandonProcessGroup"] is True
    assert job["ExitTimeOut"] > 120
    assert (job["Label"], job["WorkingDirectory"], job["ProcessType"]) == ("killcord.bot", str(rig.work), "Interactive")
    assert job["EnvironmentVariables"] == rig.env
    assert "UserName" not in job
    assert list(rig.home.iterdir()) == []


def test_a_launchd_job_has_an_interval_and_is_not_kept_alive(rig):
    job = plist(rig, "--every", "1 day", *COMMAND)
    assert job["StartInterval"] == 86400
    assert "KeepAlive" not in job
    assert "--service" not in job["ProgramArguments"]


def test_a_daemon_has_its_user_and_that_users_home(rig):
    (rig.work / "killcord.toml").write_text('name = "bot"')
    job = plist(rig, *SYSTEM, *COMMAND)
    home = os.path.expanduser("~daemon")
    assert (job["UserName"], job["EnvironmentVariables"]["HOME"]) == ("daemon", home)
    assert any(word.startswith(f"--state-dir={home}") for word in job["ProgramArguments"])


def test_markup_in_a_plist_stays_text(rig):
    words = ["", "</string><string>x", "a&b", "]]>", "--> $label ${x}", "two\r\nlines", " é😀 "]
    job = plist(rig, "--env", "KEY=<&>", "--", "bot", *words)
    assert job["ProgramArguments"][-len(words) :] == words
    assert job["EnvironmentVariables"]["KEY"] == "<&>"


def test_the_printed_command_runs_with_every_flag_and_no_other_variable(rig):
    flags = ["--max-time", "5m", "--limit", "7/1h", "--limit", "9/1d", "--observe-only", "--isolation", "none"]
    job = plist(rig, "--every", "1h", *flags, *COMMAND, env=rig.env | {"API_KEY": "dummy", "PATH": "bin::/usr/bin"})
    env = job["EnvironmentVariables"]
    assert ("API_KEY" in env, env["PATH"]) == (False, f"{rig.work}/bin:/usr/bin")
    done = subprocess.run(job["ProgramArguments"], cwd=job["WorkingDirectory"], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(bound in done.stderr for bound in ("7 actions in 1h, then only warn", "9 actions in 24h", "5m"))


def test_install_names_the_keys_that_it_leaves_behind(rig, calls):
    env = rig.env | {"ONE_API_KEY": "dummy", "ONE_BASE_URL": "dummy"}
    said = rig.cli("install", "--launchd", "--env", "ONE_API_KEY", *COMMAND, env=env).stdout
    assert "install again with: --env ONE_BASE_URL\n" in said
    assert "dummy" not in said


def test_launchctl_is_retried_while_the_old_job_unloads(rig, calls):
    path = rig.home / "Library/LaunchAgents/killcord.bot.plist"
    assert rig.cli("install", "--launchd", *COMMAND).returncode == 0
    assert (path.stat().st_mode & 0o777, (rig.home / "Library/Logs").is_dir()) == (0o644, True)
    calls.write_text("")
    calls.with_name("fail-bootstrap").write_text("5\n5\n")
    assert rig.cli("install", "--launchd", "--env", "KEY=dummy", *COMMAND).returncode == 0
    domain = f"gui/{os.getuid()}"
    changes = [line for line in calls.read_text().splitlines() if not line.startswith("print")]
    loading = [f"bootstrap {domain} {path}"] * 3
    assert changes == [f"bootout {domain}/killcord.bot", f"enable {domain}/killcord.bot", *loading]
    assert path.stat().st_mode & 0o777 == 0o600
    calls.with_name("fail-bootout").write_text("3\n")
    assert rig.json("uninstall", "--launchd")["files"] == [str(path)]
    assert not path.exists()


@pytest.mark.parametrize("flags", [[], SYSTEM, ["--every", "90m"], [*SYSTEM, "--every", "1d"]])
def test_systemd_finds_no_fault_in_the_units(rig, flags):
    need(shutil.which("systemd-analyze"), "systemd is not installed")
    rig.config('stop_grace = "2m"')
    files = json.loads(printed(rig, "--systemd", "--json", *flags, *COMMAND))
    for path, text in files.items():
        (rig.root / os.path.basename(path)).write_text(text)
    units = sorted(rig.root.glob("killcord-bot.*"))
    done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True, env=rig.env)
    assert (done.returncode, "killcord" in done.stderr) == (0, False), done.stderr
    assert "\nTimeoutStopSec=150\n" in units[0].read_text()
    assert len(units) == 1 + ("--every" in flags)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "nothing to run"),
        (["--", "no-such-program"], "'no-such-program' is not on your PATH"),
        (["--", "python", "missing.py"], "missing.py does not exist"),
        (["--every", "5", *COMMAND], "--every '5' is not a length of time"),
        (["--every", "10ms", *COMMAND], "too short"),
        (["--limit", "5/1 fortnight", *COMMAND], "not a length of time"),
        (["--env", "UNSET", *COMMAND], "not set here"),
        (["--env", "a b=c", *COMMAND], "takes a variable's name"),
        (["--run-as", "daemon", *COMMAND], "needs --system"),
        (["--print", "--system", "--run-as", "no-such-user", *COMMAND], "no user no-such-user"),
        (["--launchd", *COMMAND, "\x1b"], "control character"),
        ([*COMMAND, os.fsdecode(b"\xff")], "not UTF-8"),
    ],
)
def test_a_mistake_installs_nothing(rig, calls, args, message):
    done = rig.cli("install", *args)
    assert (done.returncode, calls.read_text(), list(rig.home.iterdir())) == (125, "", [])
    assert message in done.stderr


def test_nothing_is_written_when_the_manager_cannot_be_reached(rig, calls):
    calls.with_name("fail---user").write_text("1\n")
    done = rig.cli("install", "--systemd", *COMMAND)
    assert (done.returncode, list(rig.home.iterdir())) == (125, [])
    assert "real login" in done.stderr


def test_files_of_others_are_left_alone(rig, calls):
    unit = rig.home / ".config/systemd/user/killcord-bot.service"
    assert rig.cli("install", "--systemd", *COMMAND).returncode == 0
    assert "another agent called bot" in rig.cli("install", "--systemd", "--state-dir", "other", *COMMAND).stderr
    unit.write_text("mine")
    for args in (["install", "--systemd", *COMMAND], ["uninstall", "--systemd"]):
        assert "did not write" in rig.cli(*args).stderr
    assert unit.read_text() == "mine"


def test_an_agent_that_is_running_is_not_installed_twice_and_cannot_uninstall(rig, calls):
    rig.start("""
        done = subprocess.run([sys.executable, "-m", "killcord", "uninstall"], stderr=open("said", "w"))
        ready(); time.sleep(29)
    """)
    assert "refused from inside" in (rig.work / "said").read_text()
    assert "already running" in rig.cli("install", *COMMAND).stderr
    assert calls.read_text() == ""
