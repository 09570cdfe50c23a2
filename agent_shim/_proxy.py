"""Working beside killcord's metering proxy. Loaded only while that is on, once a run or a turn begins.

The proxy has to know which run and turn a request belongs to, and SDKs share no way to add a header, so the HTTP
clients are wrapped. A request to anywhere else is left as it is.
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

from agent_shim._errors import STOPPED, Stopped
from agent_shim._runs import PROXY, current_run
from agent_shim._turns import find_current

_PRICE_TIMEOUT_S = 30


def _is_for_proxy(url: object) -> bool:
    return re.sub("//[^/]*@", "//", str(url), count=1).startswith(f"{PROXY}/")


def _tags() -> dict[str, str]:
    turn = find_current.get()()
    tags = {"x-killcord-run-id": current_run(), "x-killcord-turn-id": turn and turn.id}
    return {name: str(value) for name, value in tags.items() if value}


def _stop_in(status: int, headers: Any) -> Stopped | None:
    """As an HTTP error, a stop would be retried, or passed on to a fallback model."""
    stop = Stopped(STOPPED) if headers.get("x-killcord-verdict") == "stop" else None
    if turn := find_current.get()():
        turn._proxy_billed |= status < 400
        turn._stop = turn._stop or stop
    return stop


def _watch_send(send: Any) -> Any:
    def watched(client: Any, request: Any, *args: Any, **options: Any) -> Any:
        if not _is_for_proxy(request.url):
            return send(client, request, *args, **options)
        request.headers.update(_tags())
        response = send(client, request, *args, **options)
        if stop := _stop_in(response.status_code, response.headers):
            response.close()
            raise stop
        return response

    return watched


def _watch_async_send(send: Any) -> Any:
    async def watched(client: Any, request: Any, *args: Any, **options: Any) -> Any:
        if not _is_for_proxy(request.url):
            return await send(client, request, *args, **options)
        request.headers.update(_tags())
        response = await send(client, request, *args, **options)
        if stop := _stop_in(response.status_code, response.headers):
            await response.aclose()
            raise stop
        return response

    return watched


def _watch_aiohttp(send: Any) -> Any:
    async def watched(session: Any, method: str, str_or_url: object, **options: Any) -> Any:
        if not _is_for_proxy(str_or_url):
            return await send(session, method, str_or_url, **options)
        options["headers"] = sys.modules["multidict"].CIMultiDict(options.get("headers") or {})
        options["headers"].update(_tags())
        response = await send(session, method, str_or_url, **options)
        if stop := _stop_in(response.status, response.headers):
            response.close()
            raise stop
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
