"""Runs a function on a rig of its own, in a private PID namespace, as root or as an ordinary user.

    def scenario(rig, count): ...
    assert inside(scenario, 3, ordinary=True) == ...

The function is at the top level of its module; its arguments and result travel as JSON, and a failed assertion fails
the caller. Whatever it started dies with the namespace.
"""

import contextlib
import functools
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from rig import Rig, need

NOBODY = 65534
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
IS_ROOT = os.geteuid() == 0
PID_NAMESPACE = ["unshare", *([] if IS_ROOT else ["--map-current-user"]), "--pid", "--kill-child", "--mount-proc"]
_ENV = {"PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin", "LANG": "C.UTF-8"}


@functools.cache
def _works(*command):
    with contextlib.suppress(FileNotFoundError):
        return subprocess.run(command, env=_ENV, capture_output=True).returncode == 0
    return False


def need_namespaces():
    need(_works(*PID_NAMESPACE, "true"), "this user cannot make a PID namespace")


def need_landlock():
    from killcord.process.walls import signal_scope

    try:
        os.close(signal_scope())
    except OSError:
        need(False, "this kernel has no Landlock signal scoping")


def need_nobody():
    need(IS_ROOT, "only root can run a process as another user")
    need(_works(*AS_NOBODY, sys.executable, "-c", "import killcord"), "other users cannot read this checkout or Python")


@contextlib.contextmanager
def open_rig():
    """A rig whose working folder other users can use, as pytest's own folders are closed to them."""
    with (
        tempfile.TemporaryDirectory(prefix="kc-", dir="/tmp", ignore_cleanup_errors=True) as folder,
        Rig(folder) as rig,
    ):
        rig.root.chmod(0o755)
        rig.work.chmod(0o777)
        yield rig


def inside(function, *args, ordinary=False, timeout=110):
    """Unless `ordinary` is set, it runs as the user who runs the tests."""
    need_namespaces()
    if ordinary and IS_ROOT:
        need_nobody()
    init = ["sh", "-c", '"$@"; exit $?', "init"]  # As PID 1, the shell reaps the orphans.
    call = [sys.executable, __file__, function.__code__.co_filename, function.__name__, json.dumps(args)]
    command = [*PID_NAMESPACE, *init, *(AS_NOBODY if ordinary and IS_ROOT else []), *call]
    done = subprocess.run(
        command, env=_ENV, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def _serve(file, name, args):
    os.umask(0o022)
    sys.path.append(str(Path(file).parent))
    with open_rig() as rig:
        try:
            result = runpy.run_path(file)[name](rig, *json.loads(args))
        except BaseException:
            with contextlib.suppress(FileNotFoundError):
                print(rig.output()[-4000:])
            raise
    print(json.dumps(result))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
