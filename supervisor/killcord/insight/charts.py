"""The pages' charts, drawn by pygal as inline SVG. pages/style.css colours them. No agent's text goes into one."""

import math
from collections.abc import Callable, Sequence
from datetime import date, datetime
from decimal import Decimal
from itertools import pairwise
from typing import Any
from xml.etree.ElementTree import Element

import pygal
from markupsafe import Markup

from killcord.config.values import DAY_S
from killcord.insight.report import Day, Gaps, Runs
from killcord.insight.report_text import DAYS_MAPPED, gap_labels, shade
from killcord.insight.usage import LimitUse
from killcord.units import span

_TICKS_S = (1, 5, 15, 30, 60, 300, 600, 900, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600)
_MOST_TICKS = 5


def limit_chart(use: LimitUse, until: float) -> Markup:
    points = [(at, float(used)) for at, used in use.points]
    points.append((max(until, points[-1][0] + 0.001), points[-1][1]))
    stairs = [(edge, used) for (start, used), (end, _) in pairwise(points) for edge in (start, end)]
    chart = _over_time(points[0][0], points[-1][0], float(max(use.max, use.peak)), "$" * (use.count == "usd"))
    chart.config.width, chart.config.height = 300, 150  # These sit several to a row.
    chart.add("used", stairs, fill=True)
    chart.add("limit", [(points[0][0], float(use.max)), (points[-1][0], float(use.max))])
    return _svg(chart, "usage", "Use of this limit over time")


def runs_chart(runs: Runs) -> Markup:
    chart = _over_time(runs.points[0][0], runs.points[-1][0], max(most for _, _, most in runs.points), "")
    chart.add("mean", [(at, mean) for at, mean, _ in runs.points])
    chart.add("longest", [(at, most) for at, _, most in runs.points])
    return _svg(chart, "lengths", "Steps per run over time")


def gaps_chart(gaps: Gaps) -> Markup:
    chart = _chart(pygal.Histogram, height=150, xrange=(0, len(gaps.counts)), **_y_axis(max(gaps.counts), ""))
    chart.x_labels = [{"value": index + 1, "label": f"{edge:g}s" if edge < 1 else span(edge)}
                      for index, edge in enumerate(gaps.edges)]  # fmt: skip
    bars = enumerate(zip(gaps.counts, gap_labels(gaps), strict=True))
    chart.add("gaps", [{"value": (count, i, i + 1), "tooltip": f"{label}: {count:,}"} for i, (count, label) in bars])
    return _svg(chart, "gaps", "How often each gap between actions occurred")


def activity_chart(days: Sequence[Day]) -> Markup:
    """Each day is a bar of 24 equal pieces."""
    rows = days[-DAYS_MAPPED:][::-1]
    most = max(max(day.steps) for day in rows)
    height = 34 + len(rows) * min(28, max(11, 260 // len(rows)))
    chart = _chart(pygal.HorizontalStackedBar, height=height, range=(0, 24))
    chart.x_labels = [f"{date.fromisoformat(day.date):%a %d %b}" for day in rows]
    chart.y_labels = [{"value": hour, "label": f"{hour:02}:00"} for hour in range(0, 24, 3)]
    for hour in range(24):
        cells = []
        for day in rows:
            steps, quiet = day.steps[hour], day.quiet[hour]
            tooltip = f"{day.date} {hour:02}:00: {steps:,} steps{' in quiet hours' * quiet}"
            classes = f"shade{shade(steps, most)}{' quiet' * quiet}"
            cells.append({"value": 1, "tooltip": tooltip, "xlink": {"class": classes}})  # Pygal's way to give a class.
        chart.add(str(hour), cells)
    return _svg(chart, "activity", "Steps in each hour of each day")


def _chart(kind: Callable[..., Any], height: int = 190, **options: Any) -> Any:
    style = pygal.style.Style(label_font_size=9, major_label_font_size=9)
    bare = {"css": (), "js": (), "no_prefix": True, "show_legend": False, "disable_xml_declaration": True}
    return kind(width=440, height=height, margin=6, spacing=6, style=style, truncate_label=-1, **bare, **options)


def _y_axis(highest: float, prefix: str) -> dict[str, Any]:
    rough = (highest or 1) / 4
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * each for each in (1, 2, 5, 10) if power * each >= rough)
    step = step if prefix else max(1, step)
    values = [round(step * index, 12) for index in range(int((highest or 1) * 1.001 / step) + 1)]
    labels = [{"value": value, "label": prefix + _short(value)} for value in values]
    return {"range": (0, (highest or 1) * 1.04), "y_labels": labels}


def _short(value: float) -> str:
    size, suffix = next((each for each in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if value >= each[0]), (1, ""))
    return f"{Decimal(f'{value / size:g}'):f}{suffix}"


def _over_time(start: float, end: float, highest: float, prefix: str) -> Any:
    rough = (end - start) / _MOST_TICKS
    step = next((each for each in _TICKS_S if each >= rough), math.ceil(rough / DAY_S) * DAY_S)
    offset = datetime.fromtimestamp(end).astimezone().utcoffset()
    ahead = offset.total_seconds() if offset else 0
    labels = []
    for index in range(math.ceil((start + ahead) / step), math.floor((end + ahead) / step) + 1):
        local = datetime.fromtimestamp(index * step - ahead, datetime.fromtimestamp(end).astimezone().tzinfo)
        form = "%H:%M:%S" if step < 60 else "%H:%M" if index * step % DAY_S else "%d %b"
        labels.append({"value": index * step - ahead, "label": local.strftime(form)})
    x_axis: dict[str, Any] = {"xrange": (start, end), "x_labels": labels, "show_x_labels": bool(labels)}
    return _chart(pygal.XY, show_dots=False, margin_right=18, **x_axis, **_y_axis(highest, prefix))


def _svg(chart: Any, name: str, label: str) -> Markup:
    def inline(root: Element) -> Element:
        """Drops what is there only for pygal's own script and styles, which the pages' policy forbids."""
        root[:] = [child for child in root if child.tag == "g"]
        for parent in root.iter():
            parent[:] = [it for it in parent if it.tag != "desc" and "overlay" not in it.get("class", "")]
        root.attrib = {"viewBox": root.attrib["viewBox"], "class": f"chart {name}", "role": "img", "aria-label": label}
        return root

    chart.add_xml_filter(inline)
    return Markup(chart.render())
