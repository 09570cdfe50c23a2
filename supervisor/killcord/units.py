"""Amounts and spans, as the engine counts them and as people read them."""

from datetime import datetime
from decimal import Decimal

# Money is summed as whole picodollars, which no float rounding can touch.
_PICO_DIGITS = 12


def to_picos(usd: Decimal) -> int:
    return round(usd.scaleb(_PICO_DIGITS))


def to_usd(picos: int) -> Decimal:
    return Decimal(f"{Decimal(picos).scaleb(-_PICO_DIGITS).normalize():f}")


def to_amount(count: str, value: int | Decimal) -> int:
    """A configured bound in the engine's whole units."""
    return to_picos(Decimal(value)) if count == "usd" else int(value)


def from_amount(count: str, amount: int) -> Decimal:
    return to_usd(amount) if count == "usd" else Decimal(amount)


def dollars(usd: Decimal) -> str:
    return f"${usd:,.2f}" if usd == round(usd, 2) else f"${round(usd, 6).normalize():,f}"


def quantity(count: str, amount: int) -> str:
    """`150 actions`, `1 stopped run`, `$2.50`."""
    if count == "usd":
        return dollars(to_usd(amount))
    noun = count.replace("_", " ")
    if amount == 1:
        noun = "crash" if count == "crashes" else noun.removesuffix("s")
    return f"{amount:,} {noun}"


def span(seconds: float) -> str:
    """`250ms`, `1.5s`, `5m`, `24h`, `3d 12h`: the two largest units."""
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{round(seconds, 1):g}s"
    whole = round(seconds)
    for size, unit, small, small_unit, start in ((86400, "d", 3600, "h", 172800), (3600, "h", 60, "m", 3600)):
        if whole >= start:
            rest = whole % size // small
            return f"{whole // size}{unit}" + (f" {rest}{small_unit}" if rest else "")
    return f"{whole // 60}m" + (f" {whole % 60}s" if whole % 60 else "")


def moment(at: float) -> str:
    """A Unix time on the local clock."""
    return f"{datetime.fromtimestamp(at).astimezone():%Y-%m-%d %H:%M:%S %Z}"
