"""Percentiles of any number of values, in bounded memory."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from msgspec import Struct

_EXACT_VALUES = 30_000  # Past this many different values, each is kept to three significant digits.


class Spread(Struct):
    p50: float
    p90: float
    p99: float
    max: float


class Distribution:
    def __init__(self) -> None:
        self._counts: Counter[float] = Counter()
        self._highest = 0.0

    def add(self, values: Sequence[float]) -> None:
        self._counts.update(values)
        self._highest = max(self._highest, max(values, default=0))
        if len(self._counts) > _EXACT_VALUES:
            rounded: Counter[float] = Counter()
            for value, count in self._counts.items():
                rounded[float(f"{value:.3g}")] += count
            self._counts = rounded

    def spread(self) -> Spread | None:
        """By nearest rank, so each figure is a value that occurred."""
        if not self._counts:
            return None
        values = sorted(self._counts)
        ranks = list(accumulate(map(self._counts.__getitem__, values)))
        p50, p90, p99 = (values[bisect_left(ranks, math.ceil(ranks[-1] * rank / 100))] for rank in (50, 90, 99))
        return Spread(min(p50, self._highest), min(p90, self._highest), min(p99, self._highest), self._highest)

    def histogram(self, edges: Sequence[float]) -> list[int]:
        """How many values lie below each edge and not below the one before. The last count is of the rest."""
        counts = [0] * (len(edges) + 1)
        for value, count in self._counts.items():
            counts[bisect_right(edges, value)] += count
        return counts
