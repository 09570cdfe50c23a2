"""Supervisors race for one cap while something happens to their store. The tests and the benchmark both run it."""

import threading

from redis_server import Relay
from rig import wait_for

CAP = 10_000
FAULTS = ["none", "comes back empty", "comes back behind", "is flushed", "is cut off"]


def started(*rigs):
    """A connection to each, once all their agents run."""
    for rig in rigs:
        rig.spawn("run", *rig.agent("ready(); time.sleep(29)"))
    for rig in rigs:
        rig.pid()
    return [rig.connect() for rig in rigs]


def race(host, store, fault):
    """How many actions eight hosts were allowed, and how many they journalled. `host(config, url=...)` makes one."""
    relay, limit = Relay(store.port), f'[[limit]]\nmax = {CAP}\nper = "24h"\non_breach = "deny"\n'
    rigs = [host(limit, url=relay.url if number < 4 else store.url) for number in range(8)]
    clients, counts = started(*rigs), [0] * 8

    def act_until_refused(number):
        while clients[number].act()["verdict"] == "allow":
            counts[number] += 1

    racers = [threading.Thread(target=act_until_refused, args=(number,)) for number in range(8)]
    for racer in racers:
        racer.start()
    wait_for(lambda: sum(counts) > 1000)
    if fault == "comes back behind":
        store.client.save()
    wait_for(lambda: sum(counts) > 3000)
    if fault.startswith("comes back"):
        store.kill()
        store.start()
    elif fault == "is flushed":
        store.client.flushall()
    elif fault == "is cut off":
        relay.drops_replies = True  # So that claims are granted which their senders never hear of.
        wait_for(lambda: sum(counts) > 5000)
        relay.cut()
        relay.mend()
    for racer in racers:
        racer.join()
    for number in range(8):  # Those grants may have been given back only just now.
        act_until_refused(number)
    return sum(counts), sum(len(rig.records("act")) for rig in rigs)
