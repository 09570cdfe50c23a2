"""The user's terminal: lent to the agent or relayed to it, and handed back as it was found."""

import contextlib
import os
import termios
import tty

_RESET = (
    b"\x1b7\x1b[?1049l\x1b[?25h"  # Leaves the alternate screen without moving the cursor, and shows that.
    b"\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l\x1b[?2031l"  # Mouse, focus, paste, theme.
    b"\x1b[<u\x1b[>4m\x1b[0m"  # kitty's and xterm's key modes, and colours.
)


class Terminal:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.is_raw = False
        self._lent_to = 0
        self._modes = termios.tcgetattr(fd)

    @staticmethod
    def open() -> "Terminal | None":
        try:
            return Terminal(os.open("/dev/tty", os.O_RDWR))
        except (OSError, termios.error):
            return None

    def is_ours(self) -> bool:
        """Whether killcord is the foreground job."""
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(self.fd) == os.getpgrp()
        return False

    def copy_to(self, pty: int) -> None:
        termios.tcsetattr(pty, termios.TCSANOW, self._modes)

    def make_raw(self) -> None:
        self._modes = termios.tcgetattr(self.fd)
        tty.setraw(self.fd, termios.TCSANOW)
        self.is_raw = True

    def lend(self, group: int) -> None:
        self._lent_to = group
        with contextlib.suppress(OSError):  # The group is gone, and its exit is on its way as news.
            os.tcsetpgrp(self.fd, group)

    def take_back(self, *, restore: bool) -> None:
        """`restore` undoes the modes of a program that was given no chance to."""
        with contextlib.suppress(OSError, termios.error):  # A terminal that hung up needs nothing.
            if self._lent_to:
                os.tcsetpgrp(self.fd, os.getpgrp())
            if self.is_ours() and (restore or self.is_raw):
                termios.tcsetattr(self.fd, termios.TCSANOW, self._modes)
        self._lent_to, self.is_raw = 0, False

    def screen_reset(self) -> bytes:
        is_screen = os.isatty(1) and os.environ.get("TERM", "dumb") != "dumb"
        return _RESET if is_screen and (self._lent_to or self.is_ours()) else b""
