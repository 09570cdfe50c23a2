"""Bad requests get an error and change nothing; a bad client delays nobody."""

import contextlib
import json
import resource
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from killcord import protocol
from killcord.engine import engine
from killcord.engine.records import Act
from killcord.errors import RequestError
from rig import wait_for
from simulation import Simulation

BAD = {
    b"hello": "not JSON",
    b"\xff\xfe": "not JSON",
    b"[]": "Expected `object`",
    b"{}": "`op`",
    b'{"op":"fly"}': "is one of act",
    b'{"op":"act"}': "`kind`",
    b'{"op":"act","kind":""}': "kind",
    b'{"op":"act","kind":"a","kye":"k"}': "kye",
    b'{"op":"act","kind":"a","wait":-1}': "wait",
    b'{"op":"act","kind":"a","run":"r99"}': "no open run",
    b'{"op":"act","kind":"' + b"k" * 300 + b'"}': "256",
    b'{"op":"act","kind":"a","args":' + b"[" * 101 + b"]" * 101 + b"}": "nests",
    b'{"op":"act","kind":"a","args":' + b"[" * 200_000 + b"]" * 200_000 + b"}": "nests",
    b'{"op":"act","kind":"a","args":"' + b"x" * protocol.MAX_LINE_BYTES + b'"}': "16 MiB",
    b'{"op":"done","id":999}': "no step",
    b'{"op":"done","id":ID,"usd":-1}': "dollars",
    b'{"op":"done","id":ID,"usd":NaN}': "not JSON",
    b'{"op":"done","id":ID,"usd":"NaN"}': "dollars",
    b'{"op":"done","id":ID,"usd":1e999}': "dollars",
    b'{"op":"done","id":ID,"tokens":-5}': "tokens",
    b'{"op":"done","id":ID,"tokens":1.5}': "tokens",
    b'{"op":"end","run":"r99"}': "no open run",
    b'{"op":"observe","signal":"other"}': "signal",
}


def test_each_bad_request_gets_an_error_that_names_the_cause_and_changes_nothing(rig):
    rig.start()
    client = rig.connect()
    step = client.ask(op="turn")["id"]
    before = rig.records()
    for line, cause in BAD.items():
        client.sock.sendall(line.replace(b"ID", b"%d" % step) + b"\n")
        assert cause in client.read()["error"], line[:80]
    assert rig.records() == before
    assert client.ask(op="done", id=step, usd=0.1) == {"ok": True}
    assert "no step" in client.ask(op="done", id=step, usd=0.1)["error"]


def test_framing_does_not_depend_on_how_bytes_arrive(rig):
    rig.start()
    client = rig.connect()
    stream = '{"op":"act","kind":"é"}\r\n\n{"op":"nope"}\n{"op":"turn"}\n'.encode()
    for size in (1, 2, 7, len(stream)):
        for start in range(0, len(stream), size):
            client.sock.sendall(stream[start : start + size])
        assert [next(iter(client.read())) for _ in range(3)] == ["verdict", "error", "verdict"]
    client.sock.sendall(b'{"op":"act","kind":"last"}')
    client.sock.shutdown(socket.SHUT_WR)
    assert client.read()["verdict"] == "allow"


def test_clients_that_stall_or_never_read_delay_nobody(rig):
    rig.start()
    rig.connect().sock.sendall(b'{"op":"act","ki')
    deaf = rig.connect()
    deaf.sock.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        for _ in range(100_000):
            deaf.sock.send(b"junk\n" * 1000)
    assert rig.connect().act()["verdict"] == "allow"


def test_running_out_of_descriptors_refuses_new_clients_and_still_trips(rig):
    rig.start(
        """
        import resource
        ready()
        held = []
        while len(held) < 120:
            held.append(ask := connect())
            try: reply = ask(op="turn")
            except OSError: reply = json.loads(ask.sock.recv(999))
            if "error" in reply:
                print(reply["error"], flush=True)
                break
        time.sleep(29)
        """,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (150, 150)),
    )
    wait_for(lambda: "connections are open already" in rig.output())
    assert rig.cli("trip").returncode == 0 and rig.sentinel()


def test_kinds_and_open_runs_have_limits():
    simulation = Simulation('[[limit]]\nmax = 1_000_000\nper = "1h"')
    for number in range(engine.MAX_KINDS):
        simulation.admit(Act(kind=str(number)))
    with pytest.raises(RequestError, match="10,000 different kinds"):
        simulation.act("one more")
    for _ in range(engine.MAX_OPEN_RUNS):
        simulation.begin()
    with pytest.raises(RequestError, match="50,000 runs are open"):
        simulation.begin()


def test_secrets_in_arguments_and_results_stay_out_of_the_journal(rig):
    rig.start()
    client = rig.connect()
    secrets = ["hunter2hunter2", "sk-ant-dummy0123456789abcdef", "dummy.bearer.value", "s3cr3tpw"]
    args = {"password": secrets[0], "cmd": f"curl -H 'Authorization: Bearer {secrets[2]}' x://u:{secrets[3]}@h"}
    client.ask(op="done", id=client.act(args=args)["id"], result=f"the key is {secrets[1]}")
    journal = json.dumps(rig.records())
    assert "curl -H" in journal and not [secret for secret in secrets if secret in journal]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
FIELDS = (
    "kind args run pace key wait hold id result error tokens usd name model reserve_usd call happened check".split()
)
OPS = st.sampled_from(["act", "turn", "begin", "done", "end", "resolve", "parked"])


def test_whatever_is_sent_gets_one_reply_and_the_supervisor_lives(rig):
    rig.config('[loops]\nenabled = false\n[[limit]]\nmax = 1_000_000\nper = "1s"')
    supervisor = rig.start()
    client = rig.connect()

    @settings(max_examples=600)
    @given(
        OPS, st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=3), st.binary(max_size=3), st.integers(0, 300)
    )
    def send(op, fields, junk, place):
        usual = {"act": {"kind": "a"}, "done": {"id": 5}}.get(op, {})
        line = json.dumps({"op": op, **usual, **fields} | ({"wait": 0} if "wait" in fields else {})).encode()
        client.sock.sendall(line[:place] + junk.replace(b"\n", b"") * (place < len(line)) + line[place:] + b"\n")
        assert client.read().keys() & {"verdict", "error", "ok", "run", "parked"}

    send()
    assert supervisor.poll() is None and not rig.sentinel()
