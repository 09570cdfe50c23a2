"""Bars and tables for a terminal. These few lines stand in for rich, whose import would take a third of `status`."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from decimal import Decimal

import click

from killcord.text import plain
from killcord.units import moment, span

_BAR_CELLS = 10


def _heading(text: str) -> str:
    return "\n" + click.style(text, bold=True)


def bar(share: float, colour: str = "") -> str:
    filled = min(_BAR_CELLS, max(int(share * _BAR_CELLS), share > 0))
    colour = colour or ("red" if share >= 1 else "yellow" if share >= 0.8 else "green")
    return click.style("█" * filled, fg=colour) + click.style("░" * (_BAR_CELLS - filled), dim=True)


def amount(count: str, value: Decimal) -> str:
    return money(value) if count == "usd" else f"{value:,.0f}"


def money(usd: Decimal) -> str:
    """To the cent, unless that would hide most of it."""
    return f"${usd:,.{2 if usd >= 0.1 or usd == round(usd, 2) else 4 if usd >= 0.001 else 6}f}"


def when(at: float, now: float) -> str:
    return f"{moment(at)} ({f'in {span(at - now)}' if at > now else f'{span(now - at)} ago'})"


def table(rows: Sequence[Sequence[str]], *, header: Sequence[str] = (), right: Sequence[int] = ()) -> list[str]:
    """Cells may be styled, so pass an agent's text through `plain` first. `right` lists the columns of numbers."""
    lines = [[click.style(title, dim=True) for title in header], *rows] if header else rows
    widths = [max(len(click.unstyle(cell)) for cell in column) for column in zip(*lines, strict=True)]

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - len(click.unstyle(cell)))
        return padding + cell if column in right else cell + padding

    return [("  " + "  ".join(padded(*cell) for cell in enumerate(line))).rstrip() for line in lines]


def items(lines: Sequence[str], colour: str | None = None) -> list[str]:
    return ["  " + click.style(plain(line), fg=colour) for line in lines]


def percent(share: float) -> str:
    """Rounded down, so that 100% always means full."""
    return "<1%" if 0 < share < 0.01 else f"{int(share * 100 + 1e-9)}%"


def clock(at: float) -> str:
    return f"{datetime.fromtimestamp(at):%H:%M:%S}"


def sections(titled: Mapping[str, Sequence[str]]) -> list[str]:
    """Leaves out those with nothing to say."""
    return [line for title, body in titled.items() if body for line in (_heading(title), *body)]
