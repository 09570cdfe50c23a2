"""What the baseline rule has learned to be usual. It is checkpointed, and its size does not grow with history."""

import math

from msgspec import Struct

_CLASSES_PER_DOUBLING = 8
_RUNS_NEEDED = 20
_RUNS_REMEMBERED = 40_000
_NEVER = 1 << 62

_MINUTES_SUMMED = 5
_MINUTES_UNLEARNED = 20  # Learning lags, or the onset of a runaway would become the baseline for the rest of it.
_DAY_MINUTES = 1440
_PEAK_HALF_LIFE_MINUTES = 14 * _DAY_MINUTES
_UNUSUAL_DOUBLES_IN_MINUTES = 360


class RunLengths(Struct):
    """Steps per run, as weights in classes of about 9%. `marks` are the lengths at which a run counts as evidence."""

    weights: dict[int, float] = {}
    total: float = 0.0
    unweighed: int = 0  # Runs learned since `marks` was worked out.
    median: int = 0
    longest: int = 0
    marks: tuple[int, int, int] = (_NEVER, _NEVER, _NEVER)
    passed: dict[str, int] = {}  # For each open run, how many marks it has passed.
    evidence: float = 0.0
    longish: int = _NEVER  # Past this, a run is no surprise alone, but several in a row are.
    streak: int = 0
    streak_since: float = 0.0

    def extend_streak(self, steps: int, began: float, ended: float) -> bool:
        """Of runs that began together the longest end last, so only one begun since the last short one counts."""
        if steps <= self.longish:
            self.streak, self.streak_since = 0, ended
        elif began >= self.streak_since:
            self.streak += 1
            return True
        return False

    def learn(self, steps: int, weight: float) -> None:
        length_class = math.ceil(math.log2(steps) * _CLASSES_PER_DOUBLING)
        self.weights[length_class] = self.weights.get(length_class, 0.0) + weight
        self.total += weight
        self.unweighed += 1
        if self.total > _RUNS_REMEMBERED:
            self.weights = {each: old / 2 for each, old in self.weights.items() if old > 0.2}
            self.total, self.longest = sum(self.weights.values()), self.longest * 9 // 10
        if weight == 1 and steps > self.longest:
            self.longest, self.unweighed = steps, _NEVER
        if self.total >= _RUNS_NEEDED and self.unweighed * 50 > min(self.total, 2000):
            self._set_marks()

    def _set_marks(self) -> None:
        """A long tail spreads the marks out, and so does a short history."""
        median, p90, p95, p99 = map(self._percentile, (0.5, 0.9, 0.95, 0.99))
        tail = min(max(1.25, p99 / p90, (p90 / median) ** 0.8), 2.5)
        doubt = 1 + 200 / self.total
        long = max(p99 * tail**0.75 * doubt, p99 + 5)
        unheard_of = max(long * tail**1.75, 1.6 * self.longest * doubt, long + 10)
        self.marks = round(long), round(min(long * tail, (long + unheard_of) / 2)), round(unheard_of)
        self.longish = round(max(p95, 2 * median, median + 5))
        self.median, self.unweighed = round(median), 0

    def _percentile(self, share: float) -> float:
        left = self.total * share
        for length_class in sorted(self.weights):
            if (left := left - self.weights[length_class]) <= 0:
                break
        return 2 ** (length_class / _CLASSES_PER_DOUBLING)


class SpendRate(Struct):
    """Spend in five minutes, against the most there has been: at any time, and at about this time of day."""

    first_minute: int
    minute: int
    minutes: list[float] = []  # The newest last.
    recent: float = 0.0
    peak: float = 0.0
    hour_peaks: list[float] = []
    hour_minutes: list[int] = []  # How many minutes with spend each hour of the day has had.
    unusual_until: int = 0
    usual: float = 0.0
    threshold: float = 0.0  # 0 while there is too little to go on.

    def add(self, amount: float, minute: int) -> bool:
        """Returns whether the rate is now unusual."""
        if minute > self.minute or not self.minutes:
            self._advance(minute)
        self.minutes[-1] += amount
        self.recent += amount
        if unusual := 0 < self.threshold < self.recent:
            self.unusual_until = self.minute + _MINUTES_SUMMED
        return unusual

    def _advance(self, minute: int) -> None:
        kept = _MINUTES_SUMMED + _MINUTES_UNLEARNED
        if not self.minutes:
            self.minutes, self.hour_peaks, self.hour_minutes = [0.0] * kept, [0.0] * 24, [0] * 24
        for passed in range(min(minute - self.minute, kept)):
            if self.minutes[_MINUTES_SUMMED - 1]:
                self._learn(sum(self.minutes[:_MINUTES_SUMMED]), self.minute + passed - _MINUTES_UNLEARNED)
            self.minutes = [*self.minutes[1:], 0.0]
        self.minute, self.recent = minute, sum(self.minutes[-_MINUTES_SUMMED:])
        if minute - self.first_minute > _DAY_MINUTES + kept and (samples := sum(self.hour_minutes)):
            self.usual, self.threshold = self.peak, self.peak * 4 * (1 + 150 / samples)
            hours = [(minute // 60 + offset) % 24 for offset in (-1, 0, 1)]
            if min(self.hour_minutes[hour] for hour in hours) >= 60:
                nearby = max(self.hour_peaks[hour] for hour in hours)
                if (threshold := max(6 * nearby, self.peak / 2)) < self.threshold:
                    self.usual, self.threshold = nearby, threshold

    def _learn(self, spent: float, minute: int) -> None:
        """What was unusual raises the peaks only slowly, so that it takes many hours of it to make a new normal."""
        hour = minute // 60 % 24
        self.hour_minutes[hour] += 1
        fade = 0.5 ** (1 / _PEAK_HALF_LIFE_MINUTES)
        growth = 2 ** (1 / _UNUSUAL_DOUBLES_IN_MINUTES) if minute <= self.unusual_until else 0
        self.peak = max(self.peak * fade, min(spent, self.peak * growth) if growth else spent)
        old = self.hour_peaks[hour]
        self.hour_peaks[hour] = max(old * fade**24, min(spent, old * growth**4) if growth else spent)


class BaselineMemory(Struct):
    lengths: dict[str, RunLengths] = {}  # By lane. A leading "/" means whole starts of the agent.
    rates: dict[str, SpendRate] = {}  # By count.
    untold: dict[str, tuple[str, str]] = {}  # Rule to text and run.
