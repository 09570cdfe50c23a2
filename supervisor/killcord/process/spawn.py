"""Becomes the agent. This runs in the guardian's fork, which has no threads, so ordinary Python is safe here."""

from __future__ import annotations

import os
import resource
import signal

from killcord.process.tree import PR_SET_PDEATHSIG, prctl

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn, TypedDict

    class Spec(TypedDict):
        """All that the guardian is told."""

        argv: list[str]
        env: dict[str, str]
        cwd: str
        token: str
        cgroup: str
        exact: bool
        ignored_signals: list[int]
        open_files: int
        owns_terminal: bool  # Its standard input is a new terminal, to be the controlling one.
        foreground: bool
        state_dir: str
        resume: str


def spawn(spec: Spec) -> tuple[int, str]:
    """Returns the agent's pid and, if it could not be started, why."""
    reader, writer = os.pipe()
    guardian = os.getpid()
    if (pid := os.fork()) == 0:
        _become_agent(spec, guardian, writer)
    os.close(writer)
    with open(reader, "rb") as failure:
        return pid, os.fsdecode(failure.read())


def _become_agent(spec: Spec, guardian: int, failure: int) -> NoReturn:
    status, doing = 125, "set up the agent"
    try:
        os.setpgid(0, 0)
        if spec["cgroup"]:
            with open(f"{spec['cgroup']}/cgroup.procs", "wb", buffering=0) as members:
                members.write(b"0")
        if spec["foreground"]:
            os.tcsetpgrp(0, os.getpid())
        signal.set_wakeup_fd(-1)
        for number in catchable_signals():
            signal.signal(number, signal.SIG_IGN if number in spec["ignored_signals"] else signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_NOFILE, (spec["open_files"], resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        os.chdir(spec["cwd"])
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == guardian:
            status, doing = 126, f"run {spec['argv'][0]}"
            os.execvpe(spec["argv"][0], spec["argv"], spec["env"])
    except (OSError, ValueError) as error:
        status += status == 126 and isinstance(error, FileNotFoundError)
        cause = getattr(error, "strerror", None) or error
        os.write(failure, os.fsencode(f"cannot {doing}: {cause}. Check the command and its PATH."))
    finally:
        os._exit(status)


def catchable_signals() -> set[int]:
    return set(map(int, signal.valid_signals())) - {signal.SIGKILL, signal.SIGSTOP}
