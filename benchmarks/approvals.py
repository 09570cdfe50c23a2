"""How soon an answer wakes its waiter, what a keyed action costs, and how soon an alert goes.

A waiter is held on the socket, and timed from just before the answer is given until it has read `allow`. That spans two
disk syncs: the answer's and the action's. Telegram is the loopback stand-in, so its figures leave out the network.

A keyed action is `act` and `done`, each synced before its reply. Beside it is what one would write by hand, with no
limits and in the agent's own process: an intent and a result committed to SQLite (WAL, synchronous=FULL).
"""

import contextlib
import itertools
import sqlite3
import subprocess
import time

import psutil

from harness import FULL, duration, percentile, row, scratch, timings
from rig import wait_for
from telegram_server import TelegramServer, buttons

CONFIG = '[approval]\nkind = "publish"\n[[limit]]\nmax = 1_000_000\nper = "1h"\n'
IDLE = "signal.alarm(0); ready(); time.sleep(600)"


def spread(samples):
    return f"{duration(percentile(samples))} (p99 {duration(percentile(samples, 99))})"


def wakings(rig, count, prepare, label):
    """`prepare(id)` returns the call that answers."""
    waiter, samples = rig.connect(), []
    for number in range(count):
        request = {"op": "act", "kind": "publish", "args": f"{label} {number}"}
        answer = prepare(waiter.ask(**request)["approval"])
        waiter.send(**request, wait=20)
        time.sleep(0.005)
        began = time.perf_counter()
        answer()
        assert waiter.read()["verdict"] == "allow"
        samples.append(time.perf_counter() - began)
    return samples


def answers():
    with scratch() as rig:
        rig.config(CONFIG)
        rig.start(IDLE)
        person = rig.connect()
        samples = wakings(rig, 300, lambda it: lambda: person.ask(op="answer", approval=it, approve=True), "socket")
        row("An answer wakes its waiter", spread(samples), target="50 ms", met=percentile(samples, 99) < 0.05)
        samples = wakings(rig, 15, lambda it: lambda: rig.spawn("approve", it, stdout=subprocess.DEVNULL), "command")
        row("The same, from starting `killcord approve`", duration(percentile(samples)))


def telegram():
    with TelegramServer() as server, scratch() as rig:
        rig.config(server.settings(rig.root) + CONFIG)
        process = rig.start(IDLE)

        def prepare(approval):
            (card,) = wait_for(lambda: [it for it in server.messages if approval in it["text"] and buttons(it)])
            wait_for(lambda: server.polling)
            return lambda: server.press(card, "Approve")

        samples = wakings(rig, 20, prepare, "button")
        row("The same, from a Telegram button", spread(samples), target="50 ms", met=percentile(samples, 99) < 0.05)
        (sidecar,) = [it for it in psutil.Process(process.pid).children() if "killcord.alerts" in it.cmdline()]
        row("The alerts sidecar, with Telegram loaded", f"{sidecar.memory_info().rss / 2**20:.0f} MiB")
        began = time.perf_counter()
        rig.connect().send(op="observe", signal="lockout")
        wait_for(lambda: server.texts("LOCKED"))
        row("From a trip to its alert", duration(time.perf_counter() - began))


def keys():
    with scratch() as rig, contextlib.closing(sqlite3.connect(rig.root / "keys.db", isolation_level=None)) as database:
        rig.config(CONFIG)
        rig.start(IDLE)
        client, numbers = rig.connect(), itertools.count()
        database.executescript("pragma journal_mode=wal; pragma synchronous=full; create table t (k primary key, r)")

        def ours():
            assert client.ask(op="done", id=client.act(key=f"key {next(numbers)}")["id"], result="url")["ok"]

        def by_hand():
            key = f"key {next(numbers)}"
            database.execute("insert into t values (?, null)", (key,))
            database.execute("update t set r = 'url' where k = ?", (key,))

        def compare(label):
            row(label, spread(timings(ours, 500)), beside=f"SQLite by hand: {spread(timings(by_hand, 500))}")

        compare("A keyed action, intent and result")
        many = 100_000 if FULL else 5000
        timings(ours, many)
        compare(f"The same, after {many:,} keys")
        row("Asking again for a spent key", spread(timings(lambda: client.act(key="key 0"), 500)))


if __name__ == "__main__":
    answers()
    telegram()
    keys()
