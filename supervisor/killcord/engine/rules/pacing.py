"""The cadence that a cap implies: its actions spread over the hours that are not quiet."""

from _blake2 import blake2b

from killcord.config.values import DAY_S
from killcord.engine.rules.quiet_hours import Schedule
from killcord.engine.window import Window

_BURST = 6  # Each group of this many gaps has one long pause, at a random place.


def gap_factor(seed: str, index: int) -> float:
    """The length of a gap in mean gaps. Each group sums to its size, so jitter costs no throughput."""
    noise = blake2b(f"{seed}/{index // _BURST}".encode(), digest_size=_BURST + 1).digest()
    gaps = [0.25 + 0.75 * byte / 255 for byte in noise[:_BURST]]
    gaps[noise[_BURST] % _BURST] += 2.5
    return gaps[index % _BURST] * _BURST / sum(gaps)


class Pacer:
    def __init__(self, seed: str, cap: int, per: float, quiet: Schedule) -> None:
        self.seed, self.cap, self.per, self.quiet = seed, cap, per, quiet
        self._mean_gap = 0.0
        self._due = (0.0, 0.0)

    def due(self, window: Window, stepped: float) -> float:
        """The wall time before which the next paced action may not go."""
        if not window.times:
            return 0.0
        last = window.times[-1] + stepped
        if self._due[0] != last:
            self._mean_gap = self._mean_gap or self._active_seconds(last) / self.cap
            self._due = last, self._after_active(last, self._mean_gap * gap_factor(self.seed, window.charges))
        return self._due[1]

    def _active_seconds(self, now: float) -> float:
        """In the busiest window of a week. A window shorter than a day can be wholly active."""
        if self.per < DAY_S:
            return self.per
        length = min(self.per, 7 * DAY_S)
        active = [(start, end) for start, end, quiet in self.quiet.stretches(now, now + 15 * DAY_S) if not quiet]
        sums = (
            sum(max(0.0, min(end, opening + length) - start) for start, end in active[index:])
            for index, (opening, _) in enumerate(active)
        )
        return max(sums, default=length) * self.per / length

    def _after_active(self, start: float, gap: float) -> float:
        """Quiet time does not use up a gap, or every day's first action would land on the same second."""
        if not self.quiet.windows:
            return start + gap
        for _ in range(2 * 3660 * 7):
            for opening, closing, quiet in self.quiet.stretches(start, start + min(DAY_S, gap + 3600)):
                if not quiet:
                    if opening + gap <= closing:
                        return opening + gap
                    gap -= closing - opening
            start = closing
        return start
