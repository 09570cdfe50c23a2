"""Prometheus metrics: counters folded from the journal, and gauges from the status. docs/metrics.md lists them."""

import os
import secrets
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate

from aiohttp import web
from msgspec import Struct
from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from killcord.config.schema import Config
from killcord.engine import records
from killcord.engine.records import Record
from killcord.errors import KillcordError
from killcord.insight.bookmark import Bookmark, export_file
from killcord.insight.server import is_token
from killcord.insight.status import Status, read_status
from killcord.insight.steps import outcome_of
from killcord.store import disk
from killcord.store.folder import StateFolder
from killcord.text import plain

Agents = Callable[[], Iterable[tuple[StateFolder, Config]]]

MOST_NAMES = 50  # Of kinds, and of models, for each agent. Later ones are counted together.
_NAME_CHARS = 64
_OTHER = "(other)"
_SHORTEST_TOKEN = 16
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_TRIP_RULES = ("limit", "quiet_hours", "lockout", "run", "loop", "manual", "tamper", "journal", "supervisor", "fleet")
_WARNING_RULES = (*_TRIP_RULES, "baseline", "outage", "rhythm")
_COUNTERS = {
    "actions": ("Actions allowed.", "lane", "kind"),
    "refusals": ("Requests refused.", "lane", "verdict"),
    "results": ("Results of actions.", "lane", "kind", "outcome"),
    "turns": ("Model calls allowed.", "lane", "model"),
    "tokens": ("Tokens reported.", "lane", "model"),
    "spend_usd": ("Dollars reported.", "lane", "model"),
    "runs": ("Runs ended, starts of the agent included.", "lane", "outcome"),
    "crashes": ("Restarts of an agent that had exited.", "lane"),
    "trips": ("Trips.", "rule"),
    "warnings": ("Warnings told to a person.", "rule"),
}
_HISTOGRAMS = {
    "run_steps": ("Actions and model calls in each run.", (1, 2, 3, 5, 8, 13, 20, 35, 50, 100, 200, 500, 1000, 5000)),
    "run_usd": ("The cost of each run.", (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)),
    "run_seconds": ("The time that each run took.", (1, 3, 10, 30, 60, 180, 600, 1800, 3600, 10800, 86400)),
}
_GAUGES = {
    "locked": "1 while the agent is locked.",
    "running": "1 while a supervisor answers.",
    "quiet": "1 during quiet hours.",
    "approvals_pending": "Questions that wait for a person.",
    "unfed_bounds": "Bounds that nothing is feeding.",
    "last_record_timestamp_seconds": "When the journal was last written.",
    "open_runs": "Declared runs in progress.",
    "limit_used": "What is in a limit's window, in its own count.",
    "limit_max": "A limit's cap.",
}


class Counts(Struct):
    """A series' key is its name and label values, joined by tabs."""

    series: dict[str, float] = {}
    histograms: dict[str, list[float]] = {}  # A count for each bucket, then the sum.
    kinds: dict[str, str] = {}
    models: dict[str, str] = {}

    def add(self, record: Record) -> None:
        if type(record) is records.Act:
            self._count(f"actions\t{record.lane}\t{_bounded(self.kinds, record.kind)}")
        elif type(record) is records.Turn:
            self._count(f"turns\t{record.lane}\t{_bounded(self.models, record.kind)}")
        elif type(record) is records.Done:
            if not record.turn:
                self._count(f"results\t{record.lane}\t{_bounded(self.kinds, record.kind)}\t{outcome_of(record)}")
            if record.tokens or record.usd:
                model = _bounded(self.models, (record.kind if record.turn else "") or record.model)
                self._count(f"tokens\t{record.lane}\t{model}", record.tokens)
                self._count(f"spend_usd\t{record.lane}\t{model}", float(record.usd or 0))
        elif type(record) is records.Refused:
            self._count(f"refusals\t{record.lane}\t{record.verdict}")
        elif type(record) is records.End and (report := record.report):
            self._count(f"runs\t{record.lane}\t{report.outcome}")
            unit = "process" if record.process else "declared"
            values = report.actions + report.turns, float(report.usd), report.seconds
            for name, value in zip(_HISTOGRAMS, values, strict=True):
                edges = _HISTOGRAMS[name][1]
                buckets = self.histograms.setdefault(f"{name}\t{record.lane}\t{unit}", [0.0] * (len(edges) + 2))
                buckets[bisect_left(edges, value)] += 1
                buckets[-1] += value
        elif type(record) is records.Crash:
            self._count(f"crashes\t{record.lane}")
        elif type(record) is records.Trip:
            self._count(f"trips\t{_family(record.rule, _TRIP_RULES)}")
        elif type(record) is records.Notice and record.level == "warning":
            self._count(f"warnings\t{_family(record.rule, _WARNING_RULES)}")

    def _count(self, key: str, amount: float = 1) -> None:
        self.series[key] = self.series.get(key, 0) + amount


def _bounded(known: dict[str, str], name: str) -> str:
    name = name[:_NAME_CHARS]
    if name not in known and len(known) < MOST_NAMES:
        known[name] = plain(name)
    return known.get(name, _OTHER)


def _family(rule: str, known: tuple[str, ...]) -> str:
    return family if (family := rule.partition(":")[0]) in known else _OTHER


class Metrics(Collector):
    def __init__(self, agents: Agents) -> None:
        self._agents = agents
        self._bookmarks: dict[str, Bookmark[Counts]] = {}

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        families = {name: Metric(f"killcord_{name}", text, "gauge") for name, text in _GAUGES.items()}
        families |= {name: Metric(f"killcord_{name}", it[0], "counter") for name, it in _COUNTERS.items()}
        families |= {name: Metric(f"killcord_{name}", it[0], "histogram") for name, it in _HISTOGRAMS.items()}
        named: set[str] = set()
        for folder, config in self._agents():
            agent = f"{config.name} ({folder.path})" if config.name in named else config.name
            named.add(agent)
            samples = (*_gauges(read_status(folder, config)), *_counters(self._counts(folder), config))
            for name, suffix, labels, value in samples:
                families[name].add_sample(f"killcord_{name}{suffix}", {"agent": agent, **labels}, value)
        yield from families.values()

    def _counts(self, folder: StateFolder) -> Counts:
        """They are saved, or a restart after retention had deleted a file would look like a reset and a burst."""
        if folder.path not in self._bookmarks:
            self._bookmarks[folder.path] = Bookmark(folder.journal, "prometheus", Counts)
        bookmark = self._bookmarks[folder.path]
        for batch in bookmark.batches():
            for record in batch:
                bookmark.memory.add(record)
            bookmark.save()
        return bookmark.memory


_Sample = tuple[str, str, dict[str, str], float]


def _gauges(status: Status) -> Iterator[_Sample]:
    yield "locked", "", {}, status.locked
    yield "running", "", {}, status.running
    yield "quiet", "", {}, bool(status.quiet and status.quiet.active)
    yield "approvals_pending", "", {}, len(status.approvals)
    yield "unfed_bounds", "", {}, len(status.unfed)
    yield "last_record_timestamp_seconds", "", {}, status.last_record_at or 0
    for lane in status.lanes:
        yield "open_runs", "", {"lane": lane.name}, lane.open_runs
    for gauge in {(gauge.limit, gauge.on_breach): gauge for gauge in status.limits}.values():
        labels = {"limit": gauge.limit, "count": gauge.count, "lane": gauge.lane, "on_breach": gauge.on_breach}
        yield "limit_used", "", labels, float(gauge.used)
        yield "limit_max", "", labels, float(gauge.max)


def _counters(counts: Counts, config: Config) -> Iterator[_Sample]:
    # Prometheus sees no increase in a series that first appears at 1, so the rare ones start at 0.
    rare = [f"trips\t{rule}" for rule in _TRIP_RULES] + [f"warnings\t{rule}" for rule in _WARNING_RULES]
    rare += [key for lane in config.lanes for key in (f"crashes\t{lane.name}", f"runs\t{lane.name}\tstopped")]
    for key, value in (dict.fromkeys(rare, 0.0) | counts.series).items():
        name, *values = key.split("\t")
        yield name, "_total", dict(zip(_COUNTERS[name][1:], values, strict=True)), value
    for key, (*buckets, total) in counts.histograms.items():
        name, lane, unit = key.split("\t")
        labels = {"lane": lane, "unit": unit}
        for edge, count in zip((*map(float, _HISTOGRAMS[name][1]), "+Inf"), accumulate(buckets), strict=True):
            yield name, "_bucket", labels | {"le": str(edge)}, count
        yield name, "_count", labels, sum(buckets)
        yield name, "_sum", labels, total


def scrape_token(path: str | None) -> tuple[str, str]:
    """The token and its file, which is made on first use."""
    path = os.path.abspath(path) if path else export_file("metrics.token")
    if not os.path.lexists(path):
        disk.replace(path, secrets.token_urlsafe(24).encode())
    token = (disk.read(path) or b"").decode("utf-8-sig", "replace").strip()
    if len(token) < _SHORTEST_TOKEN:
        raise KillcordError(
            f"{path} needs a token of {_SHORTEST_TOKEN} characters or more. Delete it to get a new one."
        )
    return token, path


def scrape_app(metrics: Metrics, token: str) -> web.Application:
    async def scrape(request: web.Request) -> web.Response:
        if not is_token(request.headers.get("Authorization", ""), f"Bearer {token}"):
            hint = "Set authorization.credentials_file in the scrape config to the token's file.\n"
            raise web.HTTPUnauthorized(text=hint, headers={"WWW-Authenticate": "Bearer"})
        return web.Response(body=metrics.text(), headers={"Content-Type": _CONTENT_TYPE})

    app = web.Application(client_max_size=1024)
    app.add_routes([web.get("/metrics", scrape)])
    return app
