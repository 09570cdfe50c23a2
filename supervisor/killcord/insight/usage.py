"""Use against each cap over time: the fullest that each limit's window was in each period."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from decimal import Decimal
from itertools import accumulate, repeat
from operator import sub
from typing import Any

from msgspec import Struct

from killcord.config.describe import limit_words
from killcord.config.schema import MISHAPS, Config
from killcord.engine import records
from killcord.engine.records import Record
from killcord.engine.rules.limits import Limits, Meter
from killcord.engine.rules.spend import spent_by
from killcord.engine.state import State
from killcord.engine.window import SLICES
from killcord.units import from_amount

ByType = dict[type[Record], list[Any]]

_MOST_PERIODS = 360
_CHARGED_BY: dict[str, type[Record]] = {
    "actions": records.Act,
    "turns": records.Turn,
    "tokens": records.Done,
    "usd": records.Done,
    "runs": records.Begin,
    "stopped_runs": records.Stopped,
    "crashes": records.Crash,
}


class LimitUse(Struct):
    limit: str
    count: str
    lane: str
    built_in: bool
    max: Decimal
    peak: Decimal
    points: list[tuple[float, Decimal]]  # The start of a period, and the most that was in the window during it.


class _Track:
    """The engine's window takes one charge at a time. This takes a file's worth, which is several times quicker."""

    def __init__(self, meter: Meter, since: float) -> None:
        self.meter, self.per, self.since = meter, meter.limit.per, since
        self.times: list[float] = []
        self.sums = [0]  # sums[i] is everything charged before times[i].
        self.width = 2.0**-4
        self.peaks: dict[int, int] = {}
        self.period: int | None = None  # The newest in `peaks`.

    def charge(self, new_times: list[float], amounts: Sequence[int], start: float, end: float) -> None:
        """Adds the charges made from `start` to `end`."""
        first_new = len(self.times)
        times, sums, per = self.times, self.sums, self.per
        times += new_times
        sums += accumulate(amounts, initial=sums.pop())
        if end >= self.since:
            if self.period is None:
                self.since = max(self.since, start)
            while (end - self.since) / self.width > _MOST_PERIODS:
                self._widen()
            first = int(self.since // self.width) if self.period is None else self.period
            self.period = max(first, int(end // self.width))
            for period in range(first, self.period + 1):
                opens = max(period * self.width, self.since)
                low = max(first_new, bisect_left(times, opens))
                high = max(low, bisect_left(times, (period + 1) * self.width))
                if period not in self.peaks:
                    self.peaks[period] = sums[low] - sums[min(low, bisect_right(times, opens - per))]
                gone = map(bisect_right, repeat(times), map(sub, times[low:high], repeat(per)))
                used = map(sub, sums[low + 1 : high + 1], map(sums.__getitem__, gone))
                self.peaks[period] = max(self.peaks[period], max(used, default=0))
        self._forget(end)

    def clear(self) -> None:
        self.times, self.sums = [], [0]

    def _widen(self) -> None:
        narrow, self.peaks = self.peaks, {}
        for period, peak in narrow.items():
            self.peaks[period // 2] = max(peak, self.peaks.get(period // 2, 0))
        self.width *= 2
        self.period = None if self.period is None else self.period // 2

    def _forget(self, now: float) -> None:
        """Drops what has left the window, and merges close charges at the later time, as the engine does."""
        gone = bisect_right(self.times, now - self.per)
        del self.times[:gone], self.sums[:gone]
        if len(self.times) > 4 * SLICES:
            size = self.per / SLICES
            edges = range(int(self.times[0] // size) + 1, int(self.times[-1] // size) + 2)
            ends = sorted({bisect_left(self.times, edge * size) for edge in edges} - {0} | {len(self.times)})
            self.times, self.sums = [self.times[end - 1] for end in ends], [self.sums[end] for end in (0, *ends)]


class Usage:
    def __init__(self, config: Config, since: float) -> None:
        self._declared = config.run.unit == "declared"
        self._tracks = [_Track(meter, since) for meter in Limits(config, State()).meters]
        self._stepped = 0.0
        self._start = math.inf

    def add(self, batch: list[Record], by_type: ByType) -> None:
        """`batch` has a `clock` or a `resume` only as its last record."""
        last = batch[-1]
        end = last.at - self._stepped - (last.step if isinstance(last, records.Clock) else 0)
        self._start = min(self._start, batch[0].at - self._stepped, end)
        for track in self._tracks:
            count = track.meter.limit.count
            charges = self._covered(track.meter, by_type.get(_CHARGED_BY[count], []))
            if _CHARGED_BY[count] is records.Done:
                amounts = [spent_by(done, count) for done in charges]
            else:
                amounts = [1] * len(charges)
            track.charge([each.at - self._stepped for each in charges], amounts, self._start, end)
            if isinstance(last, records.Resume) and (last.reset or count in MISHAPS):
                track.clear()
        if isinstance(last, records.Clock):
            self._stepped += last.step

    def _covered(self, meter: Meter, found: list[Any]) -> list[Any]:
        limit = meter.limit
        if meter.is_spend:
            found = [done for done in found if done.tokens or done.usd]
        elif limit.count == "runs" and self._declared:
            found = [begin for begin in found if not begin.process]
        if not (limit.kind or limit.lane):
            return found
        label = "name" if limit.count == "runs" else "kind"
        places = [(getattr(each, label, None), each.lane) for each in found]
        covered = {place for place in set(places) if meter.covers(*place)}
        return [each for each, place in zip(found, places, strict=True) if place in covered]

    def result(self, end: float) -> list[LimitUse]:
        uses = []
        for track in self._tracks:
            limit = track.meter.limit
            if self._start < math.inf:
                track.charge([], [], self._start, max(self._start, end - self._stepped))
            points = [
                (max(period * track.width, track.since) + self._stepped, from_amount(limit.count, peak))
                for period, peak in sorted(track.peaks.items())
            ]
            peak = max((used for _, used in points), default=Decimal(0))
            uses.append(LimitUse(limit_words(limit), limit.count, limit.lane, limit.built_in, limit.max, peak, points))
        return uses
