"""Interactive programs, typed at a real shell on a real terminal."""

import contextlib
import os
import re
import select
import shlex
import signal
import subprocess
import termios

import psutil
import pytest

from rig import is_alive, wait_for
from sandbox import need_namespaces

WAYS = {"direct": "", "relayed": "--lockout LOCKOUT", "strict": "--isolation strict", "portable": ""}


class Shell:
    def __init__(self, rig, flags):
        self.rig, self.flags, self.unread = rig, flags, ""
        self.fd, self.inner = os.openpty()
        termios.tcsetwinsize(self.fd, (24, 80))
        self.process = subprocess.Popen(
            ["setsid", "--ctty", "bash", "--norc", "--noediting", "-i"],
            cwd=rig.work,
            env=rig.env | {"PS1": "prompt> ", "TERM": "xterm"},
            stdin=self.inner,
            stdout=self.inner,
            stderr=self.inner,
        )
        self.expect("prompt> ")

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def expect(self, pattern):
        """Returns all that was shown up to the end of the match."""

        def shown():
            while select.select([self.fd], [], [], 0)[0]:
                self.unread += os.read(self.fd, 65536).decode(errors="replace")
            return re.search(pattern, self.unread)

        try:
            end = wait_for(shown, pattern).end()
        except AssertionError as error:
            raise AssertionError(f"{error}, after {self.unread!r}") from None
        text, self.unread = self.unread[:end], self.unread[end:]
        return text

    def run(self, source, after=""):
        self.type(f"killcord run {self.flags} {shlex.join(self.rig.agent(source))} {after}\n")

    def status(self):
        self.expect("prompt> ")
        self.type("echo status=$?\n")
        status = int(self.expect(r"status=\d+\r").rpartition("=")[2])
        self.expect("prompt> ")
        return status

    def pythons(self):
        """The agent's processes, by the pids that they have out here."""
        below = psutil.Process(self.process.pid).children(recursive=True)
        return [it for it in below if it.cmdline()[1:] == ["agent.py"]]


@pytest.fixture(params=WAYS)
def shell(request, rig):
    if request.param == "strict":
        need_namespaces()
    if request.param == "portable":
        rig.env["KILLCORD_PORTABLE"] = "1"
    made = Shell(rig, WAYS[request.param])
    yield made
    for process in [*psutil.Process(made.process.pid).children(), made.process]:
        with contextlib.suppress(psutil.Error):
            process.kill()
    made.process.wait()
    os.close(made.inner)
    with contextlib.suppress(OSError):
        os.close(made.fd)


def test_typing_ctrl_c_and_resizing_reach_the_agent(shell, rig):
    shell.run("""
        signal.signal(signal.SIGWINCH, lambda *_: os.write(1, b"size %d %d\\n" % tuple(os.get_terminal_size())))
        print("ttys", [os.isatty(fd) for fd in (0, 1, 2)], *os.get_terminal_size())
        print("got", open("/dev/tty").readline().upper())
        try:
            print("napping"); time.sleep(29)
        except KeyboardInterrupt:
            print("survived")
        print("got", input().upper())
        time.sleep(29)
    """)
    start = shell.expect(r"ttys \[True, True, True\] 80 24\r\n")
    assert ("a person is at the terminal" in start) == ("strict" not in shell.flags)
    shell.type("one\n")
    shell.expect(r"one\r\ngot ONE[\s\S]*napping")
    termios.tcsetwinsize(shell.fd, (50, 132))
    shell.expect("size 132 50")
    shell.type("\x03")
    shell.expect("survived")
    shell.type("two\n")
    shell.expect("got TWO")
    shell.type("\x03")
    assert shell.status() == 128 + signal.SIGINT
    assert rig.sentinel() is None


@pytest.mark.parametrize("after", ["", "| cat"], ids=["alone", "in a pipeline"])
def test_ctrl_z_freezes_the_whole_tree_and_fg_thaws_it(shell, rig, after):
    source = """
        if not os.fork():
            os.setsid(); ready("daemon"); time.sleep(29)
        print("got", input().upper(), flush=True)
        print("got", input().upper(), connect()(op="act", kind="x")["verdict"], flush=True)
    """
    shell.run(source, after)
    rig.pid("daemon")
    shell.type("one\n")
    shell.expect("got ONE")
    shell.type("\x1a")
    shell.expect(r"Stopped[\s\S]*prompt> ")
    tree = shell.pythons()
    assert len(tree) == 2
    wait_for(lambda: all(it.status() == psutil.STATUS_STOPPED for it in tree))
    shell.type("fg\n")
    wait_for(lambda: all(it.status() != psutil.STATUS_STOPPED for it in tree))
    shell.type("two\n")
    shell.expect("got TWO allow")
    assert shell.status() == 0
    assert rig.sentinel() is None


@pytest.mark.parametrize("shell", ["direct", "relayed"], indirect=True)
def test_a_suspended_agent_can_be_tripped_and_never_thaws(shell, rig):
    shell.run("signal.signal(signal.SIGCONT, lambda *_: ready('thawed')); ready(); print('up'); time.sleep(29)")
    shell.expect("up\r")
    shell.type("\x1a")
    shell.expect(r"Stopped[\s\S]*prompt> ")
    assert "Run `fg`" in rig.cli("reload").stderr
    assert rig.cli("trip").stdout.startswith("Killed and locked")
    assert not is_alive(rig.pid()) and not (rig.work / "thawed").exists()


@pytest.mark.parametrize("shell", ["direct", "relayed"], indirect=True)
@pytest.mark.parametrize("waits", ["try: time.sleep(29)\nfinally: sys.exit(1)", "print(input().upper()); input()"])
def test_ctrl_c_ends_a_service(shell, rig, waits):
    shell.flags += " --service"
    shell.run(f"ready()\n{waits}")
    rig.pid()
    if "input" in waits:
        shell.type("one\n")
        shell.expect("ONE")
    shell.type("\x03")
    assert shell.status() == 0
    assert not rig.records("crash")


def test_the_terminal_is_restored_after_a_kill(shell, rig):
    before = termios.tcgetattr(shell.inner)
    shell.run("import tty; tty.setraw(0); print('\\x1b[?1049h\\x1b[?25lfull screen'); time.sleep(29)", "; exit")
    shell.expect("full screen")
    assert termios.tcgetattr(shell.inner) != before
    shell.process.send_signal(signal.SIGSTOP)  # Or the shell might do the restoring.
    assert rig.cli("trip").returncode == 0
    assert re.search(r"\x1b\[\?1049l\x1b\[\?25h", shell.expect("killcord resume"))
    assert termios.tcgetattr(shell.inner) == before


def test_a_job_started_in_the_background_gets_the_terminal_on_fg(shell, rig):
    shell.run("ready(); print('got', input().upper())", "& wait %1" if "strict" not in shell.flags else "&")
    rig.pid()
    shell.expect("prompt> ")  # Its read has stopped the job. A sealed agent's does not, as it has no terminal.
    shell.type("fg\n")
    shell.expect(r"fg\r\n.*killcord run")
    shell.type("late\n")
    shell.expect("got LATE")
    assert shell.status() == 0


def test_closing_the_terminal_ends_the_agent_and_never_locks(shell, rig):
    shell.run("ready(); time.sleep(29)")
    rig.pid()
    everyone = psutil.Process(shell.process.pid).children(recursive=True)
    os.close(shell.fd)
    shell.fd = -1
    wait_for(lambda: not any(is_alive(it.pid) for it in everyone))
    assert rig.sentinel() is None
    assert rig.run("pass").returncode == 0


@pytest.mark.parametrize("shell", ["strict"], indirect=True)
@pytest.mark.parametrize("after", ["", "| cat"], ids=["alone", "in a pipeline"])
def test_a_strict_agent_cannot_type_at_the_shell(shell, rig, after):
    source = """
        import contextlib, fcntl, termios
        for fd in (0, 1, 2):
            with contextlib.suppress(OSError):
                for key in b"touch typed\\n":
                    fcntl.ioctl(fd, termios.TIOCSTI, bytes([key]))
    """
    shell.run(source, after)
    assert shell.status() == 0
    assert not (rig.work / "typed").exists()
