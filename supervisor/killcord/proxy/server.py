"""The proxy's HTTP side: finds a request's route, and relays it with a meter on if it is a model call."""

import asyncio
import contextlib
import gc
import logging
import os
import re
import socket
from collections.abc import Awaitable, Callable, Mapping

import aiohttp
import msgspec
from aiohttp import web
from genai_prices import Usage

from killcord import protocol
from killcord.daemon.server import raise_descriptor_limit
from killcord.proxy.apis import MALFORMED, api_for
from killcord.proxy.link import Link, NoSupervisor
from killcord.proxy.meter import Books, Meter
from killcord.proxy.plan import Plan
from killcord.proxy.prompt import Prompt
from killcord.proxy.refusals import Refused, is_suspension
from killcord.proxy.tap import Tap
from killcord.proxy.upstream import Upstream, reply_headers, unreachable

MAX_REQUEST_BYTES = 256 << 20
_UNPRICED = re.compile(
    r"(?i)[/:](embeddings|images|audio|videos|batches|runs|realtime|rerank"
    r"|(batch)?embedContents?|batchGenerateContent|\w*predict\w*)(/|$)"
)
_NETWORK = (aiohttp.ClientError, OSError)
_NEVER_SENT = (aiohttp.ClientConnectorError, aiohttp.ClientHttpProxyError, aiohttp.ConnectionTimeoutError)
_GATEWAY_TIMEOUTS = (504, 524)  # The model may have run to the end behind these.
_SETTLE_WITHIN_S = 1.0


class Proxy:
    def __init__(self, plan: Plan) -> None:
        self.doors = plan.doors
        self.books = Books(plan.config, [door.lane for door in plan.doors.values()])
        self.link = Link(os.environ["KILLCORD_SOCKET"])
        self.upstream = Upstream()
        self._rejects_usage_option: set[str] = set()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            return await self._route(request)
        except Refused as refused:
            return refused.response()
        except NoSupervisor:
            return Refused("the supervisor is not answering, so no model call is allowed.").response()

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        parts = re.fullmatch(r"/(\w+)/(\w+)([/?].*)?", request.raw_path)
        door = parts and self.doors.get(parts[1])
        if parts and door and parts[2] == "price":
            return self._quote(request.query)
        if not (parts and door and (route := door.routes.get(parts[2]))):
            raise Refused("this proxy serves only its own agent. Use the base URL in the agent's environment.", 403)
        if route.problem and (route.only_with is None or _carries(request, route.only_with)):
            raise Refused(route.problem)
        target, path = parts[3] or "/", request.path
        if route.origin == "https://api.anthropic.com" and target.startswith("/messages"):
            target = f"/v1{target}"  # Vercel's AI SDK expects ANTHROPIC_BASE_URL to hold the version.
        if request.headers.get("upgrade", "").lower() == "websocket":  # At 426, Codex turns to HTTP at once.
            raise Refused("a WebSocket cannot be metered. Use HTTP, or set `proxy = false`.", 426)
        if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if not (api := api_for(request.method, path)):
            return await self._pass_through(request, route.origin, target)
        prompt = Prompt(api, path, await _read(request))
        async with self.link.line() as line:
            meter = Meter(self.books, line, door.lane, prompt, route.origin)
            await meter.admit(request.headers)
            try:
                return await self._call(request, meter, target)
            finally:  # Also when the client hangs up, which cancels this task.
                await meter.settle()

    async def _call(self, request: web.BaseRequest, meter: Meter, target: str) -> web.StreamResponse:
        origin, prompt = meter.origin, meter.prompt
        amended = None if origin in self._rejects_usage_option else prompt.asking_for_usage()
        try:
            answer = await self.upstream.send(
                "POST", origin, target, request.headers, amended or prompt.body, decode=True
            )
            error = await answer.read() if answer.status >= 300 else b""
        except (Refused, *_NETWORK) as failure:
            await meter.settle(is_free=isinstance(failure, (Refused, *_NEVER_SENT)))
            raise failure if isinstance(failure, Refused) else unreachable(origin, failure) from None
        if amended and answer.status in (400, 422) and re.search(rb"stream_options|include_usage", error):
            self._rejects_usage_option.add(origin)
            return await self._call(request, meter, target)
        if answer.status >= 300:
            return await self._fail(meter, answer, error)
        is_stream = answer.content_type == "text/event-stream" or (
            prompt.wants_stream and "json" not in answer.content_type
        )
        tap = Tap(meter.reply, is_stream=is_stream, hide_usage=bool(amended))

        async def read(chunk: bytes, is_last: bool) -> bytes:
            shown = tap.feed(chunk, is_last=is_last)
            if is_last or meter.reply.is_over:  # Before the client has it all, so that no exit outruns the bill.
                await self._conclude(meter, answer.status)
            return shown

        is_changed = tap.hide_usage or "content-encoding" in answer.headers
        return await _relay(request, answer, is_changed=is_changed, read=read)

    async def _fail(self, meter: Meter, answer: aiohttp.ClientResponse, body: bytes) -> web.Response:
        Tap(meter.reply, is_stream=False).feed(body, is_last=True)
        if may_be_billed := answer.status in _GATEWAY_TIMEOUTS:
            meter.reply = meter.prompt.api()
        await self._conclude(meter, answer.status, is_free=not may_be_billed)
        if answer.status < 400:  # The client would follow it, around the proxy.
            raise Refused(f"{meter.origin} redirects this call elsewhere. Set the base URL to where it leads.")
        return web.Response(status=answer.status, body=body, headers=reply_headers(answer, is_changed=True))

    async def _conclude(self, meter: Meter, status: int, *, is_free: bool = False) -> None:
        await meter.settle(is_free=is_free)
        if is_suspension(status, meter.reply.error):
            # The provider's own words are left out: Google's repeat the key.
            detail = f"{meter.origin} says that the account is suspended (HTTP {status})"
            with contextlib.suppress(NoSupervisor):  # It hangs up once the agent is dead.
                await meter.line.ask(protocol.Observe("lockout", detail))

    async def _pass_through(self, request: web.BaseRequest, origin: str, target: str) -> web.StreamResponse:
        if request.method == "POST" and (costly := _UNPRICED.search(request.path)):
            async with self.link.line() as line:
                text = f"the agent uses {costly[1]} at {origin}, which the proxy does not meter. No bound counts it."
                await self.books.warn(line, f"proxy:unmetered:{costly[1]}", text)
        body = request.content if request.body_exists else None
        try:
            answer = await self.upstream.send(request.method, origin, target, request.headers, body, decode=False)
        except _NETWORK as failure:
            raise unreachable(origin, failure) from None
        return await _relay(request, answer, is_changed=False)

    def _quote(self, query: Mapping[str, str]) -> web.Response:
        """Prices a call that the shim saw go around the proxy."""
        try:
            counts = ("input", "output", "cache_read", "cache_write")
            usage = Usage(**{f"{count}_tokens": int(query.get(count, 0)) for count in counts})
            cost = self.books.bills.prices.cost(usage, (query.get("model", ""),), "")
        except MALFORMED:
            raise Refused("token counts must be whole numbers, 0 or more.") from None
        body = msgspec.json.encode({"usd": cost.usd, "estimated": not cost.is_listed})
        return web.Response(body=body, content_type="application/json")


def _carries(request: web.BaseRequest, keys: list[str]) -> bool:
    sent = (*request.headers.values(), *request.query.values())
    return any(value.removeprefix("Bearer ") in keys for value in sent)


async def _read(request: web.BaseRequest) -> bytes:
    chunks: list[bytes] = []
    try:
        while max(request.content_length or 0, request.content.total_bytes) <= MAX_REQUEST_BYTES:
            if not (chunk := await request.content.readany()):
                return b"".join(chunks)
            chunks.append(chunk)
    except web.RequestPayloadError:
        raise Refused("the request's body is not what its Content-Encoding says.") from None
    raise Refused(f"a request may be {MAX_REQUEST_BYTES >> 20} MiB at most.", 413)


async def _relay(
    request: web.BaseRequest,
    answer: aiohttp.ClientResponse,
    *,
    is_changed: bool,
    read: Callable[[bytes, bool], Awaitable[bytes]] | None = None,
) -> web.StreamResponse:
    """Passes each piece on as it arrives."""
    headers = reply_headers(answer, is_changed=is_changed)
    if read and answer.content.is_eof() and not answer.content.exception():  # It is all here, so one write will do.
        return web.Response(status=answer.status, headers=headers, body=await read(await answer.read(), True))
    response = web.StreamResponse(status=answer.status, headers=headers)
    async with answer:
        try:
            await response.prepare(request)
            while True:
                chunk = await answer.content.readany()
                is_last = answer.content.at_eof()
                shown = await read(chunk, is_last) if read else chunk
                if is_last:
                    await response.write_eof(shown)
                    return response
                await response.write(shown)
        except (*_NETWORK, NoSupervisor):
            if read:
                with contextlib.suppress(NoSupervisor):
                    await read(b"", True)
            if request.transport:
                request.transport.close()  # With no last chunk, so that the client too sees it cut short.
            return response


async def serve(plan: Plan, listener: int) -> None:
    """Until standard input closes."""
    logging.disable()  # aiohttp quotes the requests that it cannot parse, keys and all.
    raise_descriptor_limit()
    server = web.Server(Proxy(plan).handle, handler_cancellation=True, access_log=None, max_field_size=1 << 16)
    gc.freeze()
    loop, closing = asyncio.get_running_loop(), asyncio.Event()
    await loop.create_server(server, sock=socket.socket(fileno=listener), backlog=1024)
    loop.add_reader(0, closing.set)
    await closing.wait()
    loop.remove_reader(0)
    # The agent is gone, so each call in flight has been hung up on, and is sending its bill.
    server.pre_shutdown()
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(others, timeout=_SETTLE_WITHIN_S)
