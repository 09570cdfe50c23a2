from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

from msgspec import Struct

# A window keeps this many charges apart. Further ones that fall within the same 1/SLICES of its length
# are merged at the later time, so memory is flat and room can open a moment late but never early.
EXACT_CHARGES = 1024
SLICES = 4096


class Window(Struct):
    """The sum of what was charged in the last `per` seconds, on the steady clock."""

    per: float
    times: list[float] = []
    amounts: list[int] = []
    total: int = 0  # Never below the true sum, and exact after `used`.
    charges: int = 0
    tripped_until: float = 0.0

    def used(self, now: float) -> int:
        times = self.times
        if times and times[0] <= now - self.per:
            gone = bisect_right(times, now - self.per)
            self.total -= sum(self.amounts[:gone])
            del times[:gone], self.amounts[:gone]
        return self.total

    def charge(self, amount: int, now: float) -> None:
        times = self.times
        if len(times) >= EXACT_CHARGES and now * SLICES // self.per == times[-1] * SLICES // self.per:
            times[-1] = now
            self.amounts[-1] += amount
        else:
            self.used(now)
            times.append(now)
            self.amounts.append(amount)
        self.total += amount
        self.charges += 1

    def falls_to(self, level: int) -> float | None:
        """When the sum will be `level` or less. None if it never will."""
        excess = self.total - level
        for time, amount in zip(self.times, self.amounts, strict=True):
            excess -= amount
            if excess <= 0:
                return time + self.per
        return None

    def newest(self, amount: int) -> Iterator[tuple[float, int]]:
        """The latest charges that add up to `amount`, or all of them."""
        for time, charged in zip(reversed(self.times), reversed(self.amounts), strict=True):
            if amount <= 0:
                return
            yield time, min(charged, amount)
            amount -= charged

    def insert(self, charges: Iterable[tuple[float, int]]) -> None:
        """Adds charges from any time."""
        merged = sorted([*zip(self.times, self.amounts, strict=True), *charges])
        self.times, self.amounts = [time for time, _ in merged], [amount for _, amount in merged]
        self.total = sum(self.amounts)

    def take_back(self, amount: int, since: float) -> None:
        """From the oldest charges made at or after `since`, so that room never opens early."""
        for index in range(bisect_left(self.times, since), len(self.times)):
            taken = min(amount, self.amounts[index])
            self.amounts[index] -= taken
            self.total -= taken
            if not (amount := amount - taken):
                return

    def clear(self) -> None:
        self.times, self.amounts, self.total, self.tripped_until = [], [], 0, 0.0
