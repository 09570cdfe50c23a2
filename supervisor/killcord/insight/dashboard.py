"""The report, live. It answers only GET, only with the secret in the path, and only to its own pages."""

import asyncio
import ipaddress
import math
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from aiohttp.typedefs import Handler

from killcord.config.schema import Config
from killcord.config.values import DAY_S
from killcord.errors import KillcordError
from killcord.insight import html
from killcord.insight.log import Filter
from killcord.insight.report import Tally
from killcord.insight.server import is_token
from killcord.insight.status import read_status
from killcord.insight.steps import read_run
from killcord.store import enforced
from killcord.store.folder import StateFolder
from killcord.text import plain

PERIODS = {"1h": 3600, "24h": DAY_S, "7d": 7 * DAY_S, "30d": 30 * DAY_S, "all": math.inf}

_OVERGROWTH = 1.05  # A tally only grows, so it is begun afresh once it covers this much of its period.


class Dashboard:
    def __init__(self, folder: StateFolder, config: Config, token: str, names: Collection[str]) -> None:
        self.folder, self.config, self.token = folder, config, token
        self.names = {"localhost", *(name.lower() for name in names)}
        self._tallies: dict[str, Tally] = {}
        self._renderer = ThreadPoolExecutor(1)  # One page at a time, however many tabs are open.

    def app(self) -> web.Application:
        app = web.Application(middlewares=[self._guard], client_max_size=1024)
        app.add_routes([web.get("/{token}/", self._overview), web.get("/{token}/run", self._run)])
        app.on_response_prepare.append(_add_headers)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._is_our_host(request):
            raise web.HTTPForbidden(text="This is not a name of the dashboard's. Start it with --allow-host NAME.\n")
        own = {f"{scheme}://{request.host}" for scheme in ("http", "https")}
        is_foreign = "Origin" in request.headers and request.headers["Origin"] not in own
        is_embedded = request.headers.get("Sec-Fetch-Dest", "document") != "document"
        if is_foreign or (is_embedded and request.headers.get("Sec-Fetch-Site") != "same-origin"):
            raise web.HTTPForbidden(text="Other pages may not use the dashboard.\n")
        if not is_token(request.path.lstrip("/").partition("/")[0], self.token):
            raise web.HTTPForbidden(text="Open the whole address that `killcord dashboard` printed.\n")
        if request.path.count("/") == 1:
            raise web.HTTPFound(f"{self.token}/")
        return await handler(request)

    def _is_our_host(self, request: web.Request) -> bool:
        """Another site can point its own name at this machine. It cannot do that with an address."""
        try:
            host = request.url.host or ""
            return host in self.names or bool(ipaddress.ip_address(host))
        except ValueError:
            return False

    async def _overview(self, request: web.Request) -> web.Response:
        period = request.query.get("period", "all")
        if period not in PERIODS:
            raise web.HTTPBadRequest(text=f"Use one of these periods: {', '.join(PERIODS)}.\n")
        return await self._respond(lambda: self._render(period))

    async def _run(self, request: web.Request) -> web.Response:
        run, journal = request.query.get("id", ""), self.folder.journal
        return await self._respond(
            lambda: html.page("run", live=True, name=self.config.name, view=read_run(journal, run))
        )

    async def _respond(self, render: Callable[[], str]) -> web.Response:
        try:
            page = await asyncio.wrap_future(self._renderer.submit(render))
        except (KillcordError, OSError) as error:
            raise web.HTTPNotFound(text=f"{plain(str(error))}\n") from None
        return web.Response(text=page, content_type="text/html")

    def _render(self, period: str) -> str:
        if found := enforced.read(self.folder):
            self.config = found.config
        now, length = time.time(), PERIODS[period]
        tally = self._tallies.get(period)
        if not tally or tally.config != self.config or tally.chosen.since < now - length * _OVERGROWTH:
            tally = self._tallies[period] = Tally(self.folder.journal, self.config, Filter(since=now - length))
        tally.read()
        status = read_status(self.folder, self.config)
        summary = tally.summary(now if status.running or period != "all" else None)
        return html.page("report", live=True, status=status, summary=summary, periods=PERIODS, period=period)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(
        {
            "Content-Security-Policy": f"{html.policy(live=True)}; frame-ancestors 'none'",
            "Cross-Origin-Opener-Policy": "same-origin",
            "Cross-Origin-Resource-Policy": "same-origin",
            "Referrer-Policy": "no-referrer",
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-store",
        }
    )
