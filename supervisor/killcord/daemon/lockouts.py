"""Looks for lockout signals in a stream of text: the agent's output, or a log file."""

import re
from collections.abc import Callable, Sequence

from killcord.config.schema import Lockout
from killcord.loop import Loop, Timer
from killcord.patterns import first_match, matcher

_ESCAPE = re.compile(rb"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\)|[()][0-~]|[0-9=>M])")
_WHOLE_TEXT_ANCHOR = re.compile(r"\\[Az]|\(\?\w*-\w*m")
_LONGEST_LINE = 32 << 10  # Of a longer one, this much is carried from each piece to the next.
_UNFINISHED_AFTER_S = 0.05

OnMatch = Callable[[Lockout, str], None]


class Scanner:
    """Lines match at once. One with no end yet is given a moment, so that `$` and `unless` see all of it."""

    def __init__(self, loop: Loop, rules: Callable[[], Sequence[Lockout]], on_match: OnMatch) -> None:
        self.loop, self.rules, self.on_match = loop, rules, on_match
        self._unfinished = b""
        self._timer: Timer | None = None

    def feed(self, data: bytes) -> None:
        """b"" ends the stream."""
        text = self._unfinished + data.replace(b"\r", b"\n")
        cut = text.rfind(b"\n") + 1 if data else len(text)
        too_long = len(text) - cut > _LONGEST_LINE
        self._unfinished = text[cut:][-_LONGEST_LINE:]
        self._scan(text if too_long else text[:cut])
        if self._unfinished and not self._timer:
            self._timer = self.loop.call_later(_UNFINISHED_AFTER_S, self._scan_unfinished)
        elif self._timer and cut:
            self._timer.cancel()
            self._timer = self.loop.call_later(_UNFINISHED_AFTER_S, self._scan_unfinished) if self._unfinished else None

    def forget(self) -> None:
        self._unfinished = b""

    def _scan_unfinished(self) -> None:
        self._timer = None
        self._scan(self._unfinished)

    def _scan(self, text: bytes) -> None:
        if b"\x1b" in text:
            text = _ESCAPE.sub(b"", text)
        for rule in self.rules() if text else ():
            # One search clears most text, unless the pattern could match a line only when given it alone.
            if not (matcher(rule.match)(text) or _WHOLE_TEXT_ANCHOR.search(rule.match)):
                continue
            if line := first_match(rule.match, rule.unless, filter(None, text.split(b"\n"))):
                self.on_match(rule, line.decode(errors="replace").strip())
