"""Working beside killcord's metering proxy. Loaded only while that is on, once a run or a turn begins.

No framework says where a model call will go, so the HTTP clients are watched. A request to the proxy is told which
run it belongs to. A request to anywhere else is left as it is, and is the sign that a turn must be reported from here.
"""

from __future__ import annotations

import functools
import http.client
import json
import logging
import re
import sys
from typing import Any
from urllib.parse import urlencode, urlsplit

from agent_shim._errors import STOPPED, Stop, Stopped
from agent_shim._runs import PROXY, current_run
from agent_shim._steps import Step
from agent_shim._turns import find_current

_PRICE_TIMEOUT_S = 30


class _Exchange:
    """One HTTP request and its response."""

    def __init__(self, method: str, url: object) -> None:
        self.turn = find_current.get()() if method.upper() == "POST" else None
        self.to_proxy = re.sub("//[^/]*@", "//", str(url), count=1).startswith(f"{PROXY}/")
        self.run = current_run() if self.to_proxy else None
        self.headers = {"x-killcord-run-id": self.run} if self.run else {}
        self.unasked = self.turn if self.turn and self.turn._saw_request(self.to_proxy) else None

    def __enter__(self) -> _Exchange:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.turn and isinstance(error, Stop):
            self.turn._stop = error

    def is_stopped(self, status: int, headers: Any) -> bool:
        """As an HTTP error, a stop would be retried, or passed on to a fallback model."""
        if self.to_proxy and self.turn and status < 400:
            self.turn._proxy_billed = True
        return self.to_proxy and headers.get("x-killcord-verdict") == "stop"


def _watch_send(send: Any) -> Any:
    def watched(client: Any, request: Any, *args: Any, **options: Any) -> Any:
        with _Exchange(request.method, request.url) as exchange:
            request.headers.update(exchange.headers)
            if exchange.unasked:
                Step.__enter__(exchange.unasked)
            response = send(client, request, *args, **options)
            if exchange.is_stopped(response.status_code, response.headers):
                response.close()
                raise Stopped(STOPPED)
            return response

    return watched


def _watch_async_send(send: Any) -> Any:
    async def watched(client: Any, request: Any, *args: Any, **options: Any) -> Any:
        with _Exchange(request.method, request.url) as exchange:
            request.headers.update(exchange.headers)
            if exchange.unasked:
                await Step.__aenter__(exchange.unasked)
            response = await send(client, request, *args, **options)
            if exchange.is_stopped(response.status_code, response.headers):
                await response.aclose()
                raise Stopped(STOPPED)
            return response

    return watched


def _watch_aiohttp(send: Any) -> Any:
    async def watched(session: Any, method: str, str_or_url: object, **options: Any) -> Any:
        with _Exchange(method, str_or_url) as exchange:
            if exchange.headers:
                options["headers"] = sys.modules["multidict"].CIMultiDict(options.get("headers") or {})
                options["headers"].update(exchange.headers)
            if exchange.unasked:
                await Step.__aenter__(exchange.unasked)
            response = await send(session, method, str_or_url, **options)
            if exchange.is_stopped(response.status, response.headers):
                response.close()
                raise Stopped(STOPPED)
            return response

    return watched


_unwatched = {
    ("httpx", "Client", "send"): _watch_send,
    ("httpx", "AsyncClient", "send"): _watch_async_send,
    ("httpx2", "Client", "send"): _watch_send,
    ("httpx2", "AsyncClient", "send"): _watch_async_send,
    ("requests", "Session", "send"): _watch_send,
    ("aiohttp", "ClientSession", "_request"): _watch_aiohttp,
}


def watch_clients() -> None:
    for place in list(_unwatched):
        module, name, method = place
        client = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if client and (watch := _unwatched.pop(place, None)):
            send = getattr(client, method)
            setattr(client, method, functools.wraps(send)(watch(send)))


class _OnImport:
    """Finds nothing. A client may be imported in the middle of a run, and something else always is before its use."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        watch_clients()


sys.meta_path.insert(0, _OnImport)


def price(model: str, usage: dict[str, int]) -> dict[str, Any]:
    """The `usd` and `estimated` of a call that went round the proxy."""
    address = urlsplit(PROXY)
    connection = http.client.HTTPConnection(address.netloc, timeout=_PRICE_TIMEOUT_S)
    try:
        connection.request("GET", f"{address.path}/price?{urlencode({'model': model, **usage})}")
        answer = json.load(connection.getresponse())
        return {"usd": answer["usd"], "estimated": answer["estimated"]}
    except (OSError, ValueError, KeyError, http.client.HTTPException) as error:
        logging.getLogger("agent_shim").warning("no dollar bound counts this call of %s: no price (%r)", model, error)
        return {}
    finally:
        connection.close()
