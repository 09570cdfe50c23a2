"""The alerts sidecar: `python -m killcord.alerts STATE_DIR`. It runs until its standard input closes."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time

from killcord.alerts import outbox
from killcord.alerts.courier import Courier, Runner
from killcord.errors import KillcordError
from killcord.store import enforced
from killcord.store.folder import StateFolder
from killcord.units import span

_KEEP_TRYING = "--keep-trying"
_KEEP_TRYING_S = 6 * 3600.0


def deliver(folder: StateFolder, parent: int) -> list[Runner]:
    """Returns the errands that are still owed."""
    if not (known := enforced.read(folder)):
        return []
    try:
        turn = outbox.take_turn(folder)
    except OSError:  # With no room for an outbox, the alert that says so must still go.
        turn = os.open(os.devnull, os.O_RDONLY)
    try:
        # Not asyncio.run, which would wait for a thread that is stuck on the network.
        return asyncio.new_event_loop().run_until_complete(Courier(folder, known.config).run(parent))
    finally:
        os.close(turn)


def is_passing(runner: Runner) -> bool:
    return not (runner.failure and runner.failure.lasting)


def keep_trying(folder: StateFolder) -> None:
    """A locked agent has no next start to wait for, so an outage must be outlasted without one."""
    if outbox.lock(folder.file("alerts", "keep-trying.lock")) is None:
        return
    deadline, pause = time.monotonic() + _KEEP_TRYING_S, 1.0
    while time.monotonic() < deadline:
        time.sleep(pause)
        if folder.supervisor():  # Its own sidecar has the outbox, and may hand it back.
            pause = min(60.0, 2 * pause)
            if not any(queue.alerts for queue in outbox.load(folder).queues.values()):
                return
        elif owed := list(filter(is_passing, deliver(folder, os.getppid()))):
            pause = max(min(60.0, 2 * pause), *(it.failure.retry_in for it in owed if it.failure), 0)
        else:
            return


def main(state_dir: str, *flags: str) -> None:
    folder = StateFolder(state_dir)
    if _KEEP_TRYING in flags:
        return keep_trying(folder)
    signal.signal(signal.SIGTERM, lambda *_: None)  # A service manager sends it to all, just as there is news.
    owed = deliver(folder, os.getppid())
    if any(map(is_passing, owed)):
        null = subprocess.DEVNULL
        argv = [*sys.orig_argv, _KEEP_TRYING]
        subprocess.Popen(argv, stdin=null, stdout=null, stderr=null, cwd="/", start_new_session=True)
    for runner in owed:
        later = f"in the background for {span(_KEEP_TRYING_S)}, and " * is_passing(runner)
        with contextlib.suppress(OSError):
            print(
                f"killcord: warning: {runner.complaint} It will be retried {later}at the next start.", file=sys.stderr
            )
    return None


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KillcordError as error:
        sys.exit(f"killcord: {error}")
    os._exit(0)
