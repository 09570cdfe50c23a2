"""Becomes the agent. This runs in the guardian's fork, which has no threads, so ordinary Python is safe here."""

from __future__ import annotations

import os
import resource
import signal

from killcord.process import brand
from killcord.process.libc import PR_SET_PDEATHSIG, prctl
from killcord.process.walls import enclose, enter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn, TypedDict

    from killcord.process.walls import Walls

    class Spec(TypedDict):
        """All that the guardian is told."""

        argv: list[str]
        env: dict[str, str]
        cwd: str
        token: str
        brand: int
        cgroup: str
        exact: bool
        ignored_signals: list[int]
        open_files: int
        owns_terminal: bool  # Its standard input is a new terminal, to be the controlling one.
        foreground: bool
        own_session: bool
        walls: Walls
        state_dir: str
        resume: str


def spawn(spec: Spec) -> tuple[int, str]:
    """Returns the agent's pid, or 0 if there is not even a process, and why it could not be started."""
    parent = 0 if spec["walls"]["namespaces"] else os.getpid()  # As the agent will see it.
    try:
        enclose(spec["walls"])
        reader, writer = os.pipe()
        pid = os.fork()
    except OSError as error:
        return 0, f"cannot make a process for the agent: {error.strerror}. Check the limits on processes and memory."
    if not pid:
        _become_agent(spec, parent, writer)
    os.close(writer)
    with open(reader, "rb") as failure:
        return pid, os.fsdecode(failure.read())


def _become_agent(spec: Spec, parent: int, failure: int) -> NoReturn:
    status, doing, advice = 125, "set up the agent", "Check `isolation` and `user`"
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
        brand.apply(spec["brand"])
        os.get_exec_path()  # Its first call imports a module, which another user may be unable to read.
        enter(spec["walls"])
        doing, advice = f"enter {spec['cwd']}", "Check that the agent's user can open that folder"
        os.chdir(spec["cwd"])
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # Last, since a change of user clears it.
        if os.getppid() == parent:
            status, doing, advice = 126, f"run {spec['argv'][0]}", "Check the command and its PATH"
            os.execvpe(spec["argv"][0], spec["argv"], spec["env"])
    except (OSError, ValueError) as error:
        if status == 126 and isinstance(error, FileNotFoundError):
            status = 127
        cause = getattr(error, "strerror", None) or error
        os.write(failure, os.fsencode(f"cannot {doing}: {cause}. {advice}."))
    finally:
        os._exit(status)


def catchable_signals() -> set[int]:
    return set(map(int, signal.valid_signals())) - {signal.SIGKILL, signal.SIGSTOP}
