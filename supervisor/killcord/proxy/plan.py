"""What the supervisor tells the proxy. It holds secrets, so it travels in an unlinked file and not in argv."""

from msgspec import Struct

from killcord.config.schema import Config


class Route(Struct):
    origin: str = ""  # Scheme, host and port.
    problem: str = ""  # Why nothing may be sent this way.
    only_with: list[str] | None = None  # If set, the problem concerns only calls that carry one of these keys.


class Door(Struct):
    """One lane's way in. Its base URLs are http://127.0.0.1:PORT/SECRET/ROUTE, then the upstream's own path."""

    lane: str
    routes: dict[str, Route] = {}


class Plan(Struct):
    config: Config
    doors: dict[str, Door] = {}  # By secret.
