"""Wires one start of a coding client. As a program, `start COMMAND...` wires a client and becomes it.

Everything that it needs is in the environment that `run` gave the agent, so it works from inside a wrapper script.
"""

import os
import sys
from importlib import import_module
from typing import NoReturn, Protocol, cast

from killcord.hooks.client import HOOK_VARIABLE, Start, find

# Before a provider's variable, these name what it held when `run` started, and the route to the client's own server.
WAS, OWN, ROUTE = "KILLCORD_WAS_", "KILLCORD_OWN_", "KILLCORD_"
METERED_VARIABLE = "KILLCORD_PROXY"


class Client(Protocol):
    VARIABLE: str

    def upstream(self, start: Start) -> str | None:
        """The server that it would call without killcord, unless that simply follows VARIABLE."""

    def wire(self, start: Start, proxy_url: str | None) -> None:
        """`proxy_url` leads to `upstream`. It is None if the proxy is off, and empty if there is no such route."""


def client_named(name: str) -> Client:
    return cast(Client, import_module(f"killcord.hooks.{name}"))


def wire_start(name: str, start: Start) -> None:
    client, env = client_named(name), start.env
    if not env.get(METERED_VARIABLE):
        return client.wire(start, None)
    unproxied = env | {client.VARIABLE: env.get(WAS + client.VARIABLE, "")}
    upstream = client.upstream(Start(start.args, unproxied, start.cwd))
    if upstream and upstream != env.get(OWN + client.VARIABLE):
        start.unmetered(name, "its base URL was chosen after killcord started. Put it in the client's settings file")
        return client.wire(start, None)
    return client.wire(start, env.get(ROUTE + client.VARIABLE, "") if upstream else "")


def become(argv: list[str]) -> NoReturn:
    env = dict(os.environ)
    if (found := find(argv)) and (env.get(HOOK_VARIABLE) or env.get(METERED_VARIABLE)):
        name, at = found
        start = Start(argv[at:], env, os.getcwd())
        wire_start(name, start)
        argv = argv[:at] + start.args
        print(*(f"killcord: {note}\n" for note in start.notes), sep="", end="", file=sys.stderr, flush=True)
        # The client's stand-in leaves the path, or it would be found again.
        stand_in = os.path.join("hooks", "bin", name)
        env["PATH"] = os.pathsep.join(folder for folder in os.get_exec_path() if not folder.endswith(stand_in))
    import signal

    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the client would inherit that.
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(argv[0], argv, env)


if __name__ == "__main__":
    become(sys.argv[1:])
