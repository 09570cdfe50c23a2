"""A real systemd user manager in private mount, PID and cgroup namespaces. Nothing outside them is touched.

with UserManager(rig) as systemd:
    systemd.killcord("install")
    systemd.systemctl("restart", "killcord-bot")

Process ids inside differ from those outside, so use its own `is_alive` and `kill`.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from rig import KILLCORD, need, wait_for

SYSTEMD = "/lib/systemd/systemd"

# The shell is PID 1, and the namespaces end with it: when its input closes, so even if the tests are killed.
_BOOT = f"""
ulimit -c 0
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs -o mode=755 tmpfs /etc/systemd/system
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir -p /run/systemd/system "$XDG_RUNTIME_DIR"
SYSTEMD_UNIT_PATH=/etc/systemd/system: {SYSTEMD} --user </dev/null &
: >"$HOME/booted"
cat >/dev/null
"""


def _cgroup_root():
    mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
    return next((Path(path) for _, path, kind, *_ in mounts if kind == "cgroup2" and os.access(path, os.W_OK)), None)


class UserManager:
    def __init__(self, rig):
        need(sys.platform == "linux" and os.geteuid() == 0, "a private systemd needs root on Linux")
        need(os.path.exists(SYSTEMD) and shutil.which("nsenter"), "systemd is not installed")
        need(_cgroup_root(), "a private systemd needs a writable cgroup v2 mount")
        probe = subprocess.run(["unshare", "--mount", "--pid", "--cgroup", "--fork", "true"], capture_output=True)
        need(probe.returncode == 0, "namespaces are not allowed here")
        self.rig = rig
        self.env = rig.env | {"XDG_RUNTIME_DIR": "/run/user/0"}
        self.units = rig.home / ".config/systemd/user"
        self.cgroup = _cgroup_root() / f"killcord-test-{os.urandom(6).hex()}"

    def __enter__(self):
        log = self.rig.root / "output"
        (self.units / "service.d").mkdir(parents=True)
        (self.units / "service.d/log.conf").write_text(f"[Service]\nStandardOutput=append:{log}\nRestartSec=0.1\n")
        self.cgroup.mkdir()
        join = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', self.cgroup]
        unshare = ["unshare", "--mount", "--pid", "--cgroup", "--fork", "--kill-child", "--mount-proc"]
        with open(log, "ab") as output:
            self.process = subprocess.Popen(
                [*join, *unshare, "sh", "-ec", _BOOT],
                env=self.env | {"PATH": "/usr/bin:/bin", "SYSTEMD_LOG_TARGET": "console"},
                cwd="/",
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            wait_for((self.rig.home / "booted").exists, "the namespaces")
            self.init = psutil.Process(self.process.pid).children()[0].pid
            wait_for(lambda: self.systemctl("is-system-running").stdout in ("running\n", "degraded\n"), "systemd")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.stdin.close()
        self.process.wait(30)
        wait_for(lambda: "populated 0" in (self.cgroup / "cgroup.events").read_text(), "the cgroup to empty")
        for folder, _, _ in os.walk(self.cgroup, topdown=False):
            os.rmdir(folder)

    def run(self, *argv, cwd=None, env=None):
        """Runs a command inside the namespaces, outside any unit."""
        enter = ["nsenter", "--target", self.init, "--mount", "--pid", "env", "--chdir", cwd or self.rig.work]
        return subprocess.run(
            list(map(str, [*enter, *argv])),
            env=self.env | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )

    def killcord(self, *args, **options):
        return self.run(KILLCORD, *args, **options)

    def systemctl(self, *args):
        return self.run("systemctl", "--user", *args)

    def show(self, name, unit="killcord-bot.service"):
        return self.systemctl("show", "--value", "--property", name, unit).stdout.strip()

    def is_alive(self, pid):
        return self.run("ps", "-o", "stat=", "-p", pid).stdout[:1] not in ("", "Z")

    def kill(self, pid, name="KILL"):
        assert int(pid) > 1
        assert self.run("kill", "-s", name, pid).returncode == 0

    def as_system(self):
        """An environment in which `systemctl` without --user reaches this manager, which reads the system's folder."""
        wrapper = self.rig.root / "bin/systemctl"
        wrapper.parent.mkdir(exist_ok=True)
        wrapper.write_text(f'#!/bin/sh\nHOME={self.rig.home} exec {shutil.which("systemctl")} --user "$@"\n')
        wrapper.chmod(0o755)
        self.run("chmod", "a+w", "/run/user/0/systemd/notify")  # As the system's is, for units with a User=.
        return {"PATH": f"{wrapper.parent}:{self.env['PATH']}"}
