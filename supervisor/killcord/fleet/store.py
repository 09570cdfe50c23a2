"""Connects to Redis or Valkey and reads the group's log. All of this blocks, so it runs on a thread of its own."""

import itertools
import os
import re
import socket
import time
from collections.abc import Iterator
from typing import Any

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from killcord.config.schema import Config, Fleet
from killcord.fleet import entries, mending
from killcord.fleet.entries import GroupState
from killcord.fleet.group import Group, replay
from killcord.fleet.wire import Command
from killcord.store.vault import KeyedResult, Vault

TIMEOUT_S = 3.0


class StoreError(Exception):
    def __init__(self, cause: object, fix: str = "", *, needs_person: bool = False) -> None:
        super().__init__(str(cause).rstrip("."))
        self.fix = fix or "Check that the store is running and that this host can reach it"
        self.needs_person = needs_person


class Opened(msgspec.Struct):
    sockets: list[socket.socket]
    group: Group
    time: float  # By the store's clock.


def address(fleet: Fleet) -> str:
    """The URL without its user and options, since either may hold a password."""
    return re.sub(r"(?s)(?<=://).*@|\?.*", "", re.sub(r"(?s)[?&]password=.*", "", fleet.url))


def log_name(fleet: Fleet) -> str:
    return f"killcord:{fleet.group}:log"


def result_name(fleet: Fleet, key: str) -> str:
    return f"killcord:{fleet.group}:key:{key}"


def keep_result(config: Config, key: str, result: KeyedResult, age_s: float = 0.0) -> Command:
    assert config.fleet
    seconds = max(1, int(config.retention - age_s))
    return "SET", result_name(config.fleet, key), msgspec.json.encode(result), "NX", "EX", seconds


def decode_log(reply: list[Any]) -> list[tuple[str, entries.Entry]]:
    try:
        return [(entry_id.decode(), entries.decode(fields[1])) for entry_id, fields in reply]
    except msgspec.DecodeError:
        fix = "Install the same version of killcord on every host"
        raise StoreError("its log holds an entry that this host cannot read", fix, needs_person=True) from None


def open_store(config: Config, memory: GroupState, vault: Vault) -> Opened:
    assert config.fleet
    connections: list[Any] = []
    try:
        pool = redis.ConnectionPool(**_options(config.fleet))
        connections += [pool.make_connection(), pool.make_connection()]
        for connection in connections:
            connection.connect()
        group, now = _read(connections[0], config.fleet)
        if mending.knows_more(memory, group.state):
            results = _results(config, vault)
            while batch := list(itertools.islice(results, 500)):
                _ask(connections[0], batch)
        sockets = [connection._sock for connection in connections]
        for connection in connections:
            connection._sock = None  # It is ours now.
        return Opened(sockets, group, now)
    except (redis.AuthenticationError, redis.exceptions.NoPermissionError) as error:
        fix = "Check the user in `url`, the `password_file`, and that user's ACL"
        raise StoreError(error, fix, needs_person=True) from None
    except redis.ResponseError as error:
        raise StoreError(error, "It must be one writable primary with room to spare: Redis 6.2+ or Valkey") from None
    except (ValueError, TypeError):  # Their text may quote a password.
        fix = "Write it as redis://USER@HOST:PORT, and put any password in a `password_file`"
        raise StoreError("`url` is malformed", fix, needs_person=True) from None
    except (redis.RedisError, OSError) as error:
        if "CERTIFICATE" in str(error):
            raise StoreError(error, "Check `ca_file`, and the host's name in `url`", needs_person=True) from None
        raise StoreError(error) from None
    finally:
        for connection in connections:
            connection.disconnect()


def _options(fleet: Fleet) -> dict[str, Any]:
    if re.match(r"rediss?://[^/?#]*(/|#|\?(?!\w+=)).*@", fleet.url):  # Part of a password would be taken for a host.
        raise ValueError
    options: dict[str, Any] = parse_url(fleet.url)  # type: ignore[no-untyped-call]
    options |= {"protocol": 2, "decode_responses": False, "retry": Retry(NoBackoff(), 0)}
    options["socket_timeout"] = options["socket_connect_timeout"] = TIMEOUT_S
    if fleet.ca_file:
        _read_text(fleet, "ca_file")  # OpenSSL would not name the file.
        options["ssl_ca_certs"] = fleet.ca_file
    if fleet.password_file:
        options["password"] = _read_text(fleet, "password_file").strip()
    return options


def _read_text(fleet: Fleet, setting: str) -> str:
    path = getattr(fleet, setting)
    try:
        with open(path, encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise StoreError(f"cannot read {path}: {cause}", f"Check `{setting}`", needs_person=True) from None


def _ask(connection: Any, commands: list[Command]) -> list[Any]:
    connection.send_packed_command(connection.pack_commands(commands))
    return [connection.read_response() for _ in commands]


def _read(connection: Any, fleet: Fleet) -> tuple[Group, float]:
    """The group, and the store's time. Each command is first tried on nothing, so that none is refused later."""
    log, nothing = log_name(fleet), result_name(fleet, "")
    trials: list[Command] = [
        ("XADD", nothing, "NOMKSTREAM", "*", "e", ""),
        ("XTRIM", nothing, "MINID", 0),
        ("XREAD", "STREAMS", nothing, 0),
        ("SET", nothing, "", "XX"),
        ("GET", nothing),
        ("DEL", nothing),
    ]
    _ask(connection, trials)
    (seconds, micros), reply = _ask(connection, [("TIME",), ("XRANGE", log, "-", "+")])
    if not (group := replay(decode_log(reply))):  # Someone cut it by hand. Those who remember will write it again.
        _ask(connection, [("DEL", log)])
    return group or Group(), int(seconds) + int(micros) / 1e6


def _results(config: Config, vault: Vault) -> Iterator[Command]:
    for file in os.scandir(vault.keys):
        key = file.name.removesuffix(".json")
        if (result := vault.result(key)) and (age_s := time.time() - file.stat().st_mtime) < config.retention:
            yield keep_result(config, key, result, max(0.0, age_s))
