"""The way out to the providers: through the user's own HTTP proxy, trusting the user's own CAs."""

import functools
import os
import ssl
import urllib.request
from collections.abc import Mapping
from typing import Any

import aiohttp
import certifi
from yarl import URL

from killcord.proxy.refusals import Refused

_EXTRA_CAS = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "CODEX_CA_CERTIFICATE")
_HOP_BY_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "proxy-authorization"}
# aiohttp has decoded the request's body already.
_NOT_SENT = _HOP_BY_HOP | {
    "host",
    "expect",
    "content-length",
    "content-encoding",
    "x-killcord-run",
    "x-killcord-run-id",
    "x-killcord-turn-id",
}
_CONNECT_WITHIN_S = 60


@functools.cache
def _tls() -> ssl.SSLContext:
    context = ssl.create_default_context()  # This reads SSL_CERT_FILE and SSL_CERT_DIR.
    if not (os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")):
        context.load_verify_locations(certifi.where())
    for name in _EXTRA_CAS:
        path = os.environ.get(name, "")
        if os.path.isdir(path):
            context.load_verify_locations(capath=path)
        elif os.path.exists(path):
            context.load_verify_locations(path)
    return context


@functools.cache
def _way_to(origin: str) -> dict[str, Any]:
    """Worked out once. aiohttp's `trust_env` would do it for every request, and add credentials from ~/.netrc."""
    scheme, _, host = origin.partition("://")
    way: dict[str, Any] = {"ssl": _tls()} if scheme == "https" else {}
    proxies = urllib.request.getproxies()
    if (proxy := proxies.get(scheme) or proxies.get("all")) and not urllib.request.proxy_bypass(host):
        if proxy.startswith("socks"):
            raise Refused(f"a SOCKS proxy is not supported. Set {scheme.upper()}_PROXY to an HTTP proxy.")
        way["proxy"] = URL(proxy if "://" in proxy else f"http://{proxy}")
    return way


class Upstream:
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_WITHIN_S),  # How long to wait is the client's choice.
            cookie_jar=aiohttp.DummyCookieJar(),
            max_field_size=1 << 16,
        )

    async def send(
        self, method: str, origin: str, target: str, headers: Mapping[str, str], body: Any, *, decode: bool
    ) -> aiohttp.ClientResponse:
        """With `decode`, the reply is compressed only in ways that can be read here, and arrives decoded."""
        dropped = _NOT_SENT | {"accept-encoding"} if decode else _NOT_SENT
        sent = [(name, value) for name, value in headers.items() if name.lower() not in dropped]
        if isinstance(body, aiohttp.StreamReader) and "content-length" in headers and "content-encoding" not in headers:
            sent.append(("Content-Length", headers["content-length"]))
        return await self._session.request(
            method,
            URL(origin + target, encoded=True),
            headers=sent,
            data=body,
            allow_redirects=False,
            auto_decompress=decode,
            skip_auto_headers=("Accept", "User-Agent", "Content-Type", *([] if decode else ["Accept-Encoding"])),
            **_way_to(origin),
        )


def reply_headers(answer: aiohttp.ClientResponse, *, is_changed: bool) -> list[tuple[str, str]]:
    dropped = _HOP_BY_HOP | {"content-length", "content-encoding"} if is_changed else _HOP_BY_HOP
    return [(name, value) for name, value in answer.headers.items() if name.lower() not in dropped]


def unreachable(origin: str, error: Exception) -> Refused:
    """Only some errors are quoted: the others may hold the URL, and with it a key."""
    cause = type(error).__name__
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = f"{error.certificate_error}. For a private CA, set SSL_CERT_FILE"
    elif isinstance(error, OSError) and error.strerror:
        cause = error.strerror
    return Refused(f"no answer from {origin}: {cause}.", 502)
