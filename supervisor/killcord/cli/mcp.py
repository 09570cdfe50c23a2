import functools
import os
import signal

import click

from killcord.errors import KillcordError


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-c", "--config", "file", type=click.Path(), metavar="FILE", help="Count against this running agent.")
@click.option("--name", help="Count against the running agent of this name.")
@click.option("--hold", type=click.FloatRange(0, 86400), default=50, metavar="SECONDS", show_default=True,
              help="How long a call may wait for room or approval. Keep it under the client's timeout.")  # fmt: skip
@click.argument("server", nargs=-1, required=True, type=click.UNPROCESSED)
def mcp(file: str | None, name: str | None, hold: float, server: tuple[str, ...]) -> None:
    """Check a stdio MCP server's tool calls before they run.

    Put `killcord mcp --` before the server's command in the client's settings. Calls count against the
    `killcord run` that the client is under, or the one that -c or --name picks. With none, every tool call is refused.
    """
    from killcord.hooks.mcp import Gateway, inherited_socket

    if file and not os.path.exists(file):
        raise KillcordError(f"there is no config at {os.path.abspath(file)}. Give -c the file's full path.")
    find_socket = functools.partial(_socket_of, file, name) if file or name else functools.cache(inherited_socket)
    try:
        gateway = Gateway(list(server), find_socket, hold)
    except OSError as error:
        raise KillcordError(f"cannot start the MCP server {server[0]}: {error.strerror}. Check its path.") from None
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: gateway.server.send_signal(number))
    os._exit(gateway.run())  # Without waiting for the thread that reads from the client.


def _socket_of(file: str | None, name: str | None) -> str:
    from killcord.store import registry

    if not (info := registry.locate(file, name, None).supervisor()):
        raise KillcordError(f"{name or file} is not running")
    return info.socket
