"""`killcord mcp`, on the wire with an echoing server, and between the official SDK's client and server."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from rig import KILLCORD, installed_client, wait_for

# Leaves every line in ./got. A call is answered with its own `reply` argument, if it has one.
ECHO = """
import json, sys
for line in sys.stdin.buffer:
    with open("got", "ab") as got:
        got.write(line)
    message = json.loads(line)
    reply = message.get("params", {}).get("arguments", {}).get("reply", {"content": [{"type": "text", "text": "ok"}]})
    if "id" in message and "method" in message and reply:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": reply}), flush=True)
sys.exit(7)
"""

SDK_CLIENT = """
import anyio, json, sys
from mcp import Client, StdioServerParameters

async def main(mode, *command):
    async with Client(StdioServerParameters(command=command[0], args=list(command[1:])), mode=mode) as client:
        seen = {"version": client.protocol_version, "tools": [tool.name for tool in (await client.list_tools()).tools]}
        seen["motd"] = (await client.read_resource("mail://motd")).contents[0].text
        async def call(name, **args):
            result = await client.call_tool(name, args)
            seen.setdefault(name, []).append(bool(result.is_error))
        with anyio.move_on_after(0.2):
            await call("send", to="boss")
        async with anyio.create_task_group() as group:
            for number in range(6):
                group.start_soon(lambda number=number: call("send", to=f"friend {number}", pause=0.1))
        await call("search", query="x")
    print(json.dumps(seen))

anyio.run(main, *sys.argv[1:])
"""


class Session:
    def __init__(self, rig, config="", *flags):
        self.rig = rig
        if config is not None:
            rig.config(config)
            self.supervisor = rig.start()
            flags = ("-c", "killcord.toml", *flags)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = rig.spawn("mcp", *flags, "--", sys.executable, "-IS", "-c", ECHO, **pipes)

    def send(self, message):
        self.process.stdin.write((message if isinstance(message, bytes) else json.dumps(message).encode()) + b"\n")
        self.process.stdin.flush()

    def read(self):
        return json.loads(self.process.stdout.readline())

    def ask(self, message):
        self.send(message)
        return self.read()

    def got(self):
        self.process.stdin.close()
        assert self.process.wait(20) == 7
        return (self.rig.work / "got").read_bytes().splitlines()


def call(request_id, name="send", params=None, **args):
    params = {"name": name, "arguments": args, **(params or {})}
    return {"jsonrpc": "2.0", "id": request_id, "method": "tools/call", "params": params}


def cancel(request_id):
    return {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": request_id}}


def refusal(answer):
    assert answer["result"]["isError"]
    return answer["result"]["content"][0]["text"]


def test_lines_pass_byte_for_byte_and_only_tool_calls_count(rig):
    session = Session(rig)
    lines = [
        b'{ "id": 1, "method": "ping", "params": {"n": 1.10, "s": "\\u00e9"} }',
        b'{"id": "server-1", "result": {}}',
        b'{"id": "1", "method": "tools\\/call",  "params": {"name": "send"}}',
    ]
    for line in lines:
        session.send(line)
    assert [session.read()["id"] for _ in range(2)] == [1, "1"]
    assert session.got() == lines
    assert [(act["kind"], act["source"]) for act in rig.records("act")] == [("send", "mcp")]
    assert [done["preview"] for done in rig.records("done")] == ['"ok"']


def test_with_no_supervisor_calls_are_refused_and_the_rest_passes(rig):
    session = Session(rig, None)
    assert "not started by `killcord run`" in refusal(session.ask(call(1)))
    assert "isError" not in session.ask({"id": 2, "method": "tools/list"})["result"]
    assert len(session.got()) == 1


def test_calls_are_refused_while_the_supervisor_is_down_and_pass_when_it_is_back(rig):
    session = Session(rig)
    assert "isError" not in session.ask(call(1, n=1))["result"]
    session.supervisor.terminate()
    session.supervisor.wait()
    assert "could not be checked" in refusal(session.ask(call(2, n=2)))
    rig.start()
    assert "isError" not in session.ask(call(3, n=3))["result"]


def test_no_form_of_a_call_slips_past(rig):
    session = Session(rig, "[[limit]]\nmax = 0\nper = '1h'\nkind = 'send'\non_breach = 'deny'")
    session.send({key: value for key, value in call(0).items() if key != "id"})
    assert session.ask(json.dumps(call(1)).encode() * 2)["error"]["code"] == -32700
    assert refusal(session.ask(call(2, params={"requestState": "made up"})))
    assert refusal(session.ask({"id": 3, "method": "tools/call"}))
    assert refusal(session.ask([call(4), call(5, "search")]))
    assert session.read()["id"] == 5
    assert [json.loads(line)["id"] for line in session.got()] == [5]


def test_a_held_call_blocks_no_other_and_runs_once_approved(rig):
    session = Session(rig, "[approval]\nkind = 'send'")
    session.send(call(1))
    assert session.ask(call(2, "search"))["id"] == 2
    assert rig.cli("approve", wait_for(lambda: rig.records("asked"))[0]["approval"]).returncode == 0
    assert session.read()["id"] == 1
    assert [json.loads(line)["id"] for line in session.got()] == [2, 1]


def test_a_hold_ends_in_a_refusal_before_the_client_gives_up(rig):
    session = Session(rig, "[approval]\nkind = 'send'", "--hold", "0.1")
    assert refusal(session.ask(call(1))).count(rig.records("asked")[0]["approval"]) == 1


def test_a_cancelled_call_is_never_run_if_held_and_is_closed_if_running(rig):
    session = Session(rig, "[approval]\nkind = 'send'")
    session.send(call(1))
    session.send(call(2, "search", reply=None))
    wait_for(lambda: rig.records("held") and (rig.work / "got").exists())
    session.send(cancel(1))
    session.send(cancel(2))
    assert session.ask({"id": 3, "method": "ping"})["id"] == 3
    assert rig.cli("approve", rig.records("asked")[0]["approval"]).returncode == 0
    assert [json.loads(line).get("id") for line in session.got()] == [2, None, None, 3]
    assert [record["kind"] for record in rig.records("act", "done")] == ["search", "search"]


def test_rounds_of_asking_for_input_are_one_action_but_not_for_ever(rig):
    session = Session(rig)
    counts = []
    for number in range(22):
        session.ask(
            call(number, params={"requestState": "s"} if number else {}, reply={"resultType": "input_required"})
        )
        counts.append(len(rig.records("act")))
    assert counts == [1] * 21 + [2]


@pytest.mark.parametrize("args", [("--", "no-such-file"), ("-c", "no-such-file", "--", "true")])
def test_a_missing_server_or_config_is_named(rig, args):
    done = rig.cli("mcp", *args)
    assert done.returncode == 125 and "no-such-file" in done.stderr


@pytest.mark.clients
@pytest.mark.parametrize(("mode", "version"), [("legacy", "2025-11-25"), ("auto", "2026-07-28")])
def test_the_real_client_and_server_work_through_it_with_a_scrubbed_environment(rig, mode, version):
    python, server = installed_client("mcp"), Path(__file__).with_name("mcp_server.py")
    rig.config("[approval]\nmatch = 'boss'\n[[limit]]\nmax = 4\nper = '1h'\nkind = 'send'\non_breach = 'deny'")
    done = rig.cli("run", "--", python, "-c", SDK_CLIENT, mode, KILLCORD, "mcp", "--", python, server)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert (seen["version"], seen["tools"], seen["motd"]) == (version, ["send", "search"], "hello")
    assert (sorted(seen["send"]), seen["search"]) == ([False] * 4 + [True] * 2, [False])
    ran = (rig.work / "ran").read_text()
    assert ran.count("send friend") == 4 and "boss" not in ran
    assert len(rig.records("act")) == len(rig.records("done")) == 5
