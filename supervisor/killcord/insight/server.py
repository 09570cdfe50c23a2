"""The little HTTP that the dashboard and the metrics share: an address, a token, and a loop."""

import asyncio
import hmac
import ipaddress
import socket
import sys

from aiohttp import web

from killcord.errors import KillcordError


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise KillcordError(f"cannot listen: {error.strerror}. Choose another --port or --host.") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def is_token(given: str, token: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), token.encode())


def serve(app: web.Application, listener: socket.socket) -> None:
    """Until SIGINT or SIGTERM."""
    loop = asyncio.new_event_loop()
    web.run_app(app, sock=listener, print=None, access_log=None, shutdown_timeout=1, loop=loop)


def warn_if_exposed(listener: socket.socket) -> None:
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        text = "this is plain HTTP, so anyone on the way can read it and its secret. Use a network that you trust."
        print(f"killcord: {text}", file=sys.stderr)
