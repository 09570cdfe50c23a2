"""Connects to Redis or Valkey and reads the group's log. All of this blocks, so it runs on a thread of its own."""

import itertools
import os
import socket
import time
from collections.abc import Iterator
from typing import Any

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from killcord.config.schema import Config, Fleet
from killcord.fleet import entries, mending
from killcord.fleet.entries import GroupState
from killcord.fleet.group import Group
from killcord.fleet.wire import Command
from killcord.store import disk

TIMEOUT_S = 3.0


class StoreError(Exception):
    def __init__(self, message: str, *, needs_person: bool = False) -> None:
        super().__init__(message)
        self.needs_person = needs_person


class Opened(msgspec.Struct):
    sockets: list[socket.socket]
    group: Group
    time: float  # By the store's clock.
    has_lost: bool  # The log lacks something that is remembered here.


def log_name(fleet: Fleet) -> str:
    return f"killcord:{fleet.group}:log"


def result_name(fleet: Fleet, key: str) -> str:
    return f"killcord:{fleet.group}:key:{key}"


def keep_result(config: Config, key: str, data: bytes, age_s: float = 0.0) -> Command:
    assert config.fleet
    return "SET", result_name(config.fleet, key), data, "NX", "EX", max(1, int(config.retention - age_s))


def open_store(config: Config, memory: GroupState, keys_folder: str) -> Opened:
    fleet = config.fleet
    assert fleet
    connections: list[Any] = []
    try:
        pool = redis.ConnectionPool.from_url(fleet.url, **_options(fleet))
        connections += [pool.make_connection(), pool.make_connection()]
        for connection in connections:
            connection.connect()
        (seconds, micros), log = _ask(connections[0], [("TIME",), ("XRANGE", log_name(fleet), "-", "+")])
        if not (group := _fold(log)):  # Someone cut it by hand. Those who remember will write it again.
            _ask(connections[0], [("DEL", log_name(fleet))])
            group = Group()
        if has_lost := mending.knows_more(memory, group.state):
            results = _results(config, keys_folder)
            while batch := list(itertools.islice(results, 500)):
                _ask(connections[0], batch)
        sockets = [connection._sock for connection in connections]
        for connection in connections:
            connection._sock = None  # It is ours now.
        return Opened(sockets, group, int(seconds) + int(micros) / 1e6, has_lost)
    except (redis.AuthenticationError, redis.exceptions.NoPermissionError) as error:
        fix = "Check the user in `url`, the `password_file`, and that user's ACL"
        raise StoreError(f"{str(error).rstrip('.')}. {fix}", needs_person=True) from None
    except msgspec.DecodeError:
        raise StoreError("its log was written by a newer killcord. Upgrade this host", needs_person=True) from None
    except (ValueError, TypeError) as error:
        raise StoreError(f"{error}. Check `url`", needs_person=True) from None
    except (redis.RedisError, OSError) as error:
        raise StoreError(str(error).rstrip("."), needs_person="CERTIFICATE" in str(error)) from None
    finally:
        for connection in connections:
            connection.disconnect()


def _options(fleet: Fleet) -> dict[str, Any]:
    options: dict[str, Any] = {"protocol": 2, "retry": Retry(NoBackoff(), 0)}
    options["socket_timeout"] = options["socket_connect_timeout"] = TIMEOUT_S
    if fleet.ca_file:
        options["ssl_ca_certs"] = fleet.ca_file
    if fleet.password_file:
        try:
            with open(fleet.password_file, encoding="utf-8-sig") as file:
                options["password"] = file.read().strip()
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", "it is not UTF-8 text")
            raise StoreError(f"cannot read {fleet.password_file}: {cause}", needs_person=True) from None
    return options


def _ask(connection: Any, commands: list[Command]) -> list[Any]:
    connection.send_packed_command(connection.pack_commands(commands))
    return [connection.read_response() for _ in commands]


def _fold(log: list[Any]) -> Group | None:
    """From the last snapshot, or else from the founding. None if the log has neither."""
    places = {entry_id.decode(): place for place, (entry_id, _) in enumerate(log)}
    decoded: list[entries.Entry] = [entries.decode(fields[1]) for _, fields in log]
    snapshots = (entry for entry in reversed(decoded) if isinstance(entry, entries.Snapshot) and entry.last in places)
    if snapshot := next(snapshots, None):
        group, start = Group(msgspec.json.decode(snapshot.state, type=GroupState)), places[snapshot.last] + 1
    elif not decoded or getattr(decoded[0], "founding", False):
        group, start = Group(), 0
    else:
        return None
    for entry_id, entry in zip(list(places)[start:], decoded[start:], strict=True):
        group.apply(entry_id, entry)
    return group


def _results(config: Config, keys_folder: str) -> Iterator[Command]:
    for file in os.scandir(keys_folder):
        age_s = max(0.0, time.time() - file.stat().st_mtime) if file.name.endswith(".json") else config.retention
        if age_s < config.retention and (data := disk.read(file.path)):
            yield keep_result(config, file.name.removesuffix(".json"), data, age_s)
