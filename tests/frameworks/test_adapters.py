"""The real frameworks, against a loopback model server."""

import json
from decimal import Decimal
from pathlib import Path

import pytest

from model_server import Call, ModelServer, Reply, Usage
from rig import installed_client

pytestmark = pytest.mark.clients

AGENTS = Path(__file__).with_name("agents")
every_framework = pytest.mark.parametrize("framework", ["langchain", "openai_agents", "pydantic_ai"])
QUIET = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "PYTHONDONTWRITEBYTECODE": "1"}
ALL_WAYS = [f"{route},{mode}" for route in ("proxy", "direct") for mode in ("whole", "stream")]
DECLARED = '[run]\nunit = "declared"\n'


def model(seen):
    """Plays the part that the prompt names."""
    prompt = (seen.body.get("messages") or seen.body["input"])[0]["content"]
    if "delegate" in seen.tools:
        return "done" if seen.step else Call("delegate", {"input": prompt})
    if "transfer_to_worker" in seen.tools:
        return Call("transfer_to_worker", {})
    if prompt == "ordinary":
        days = {0: ["mon", "tue"], 2: ["broken"]}.get(seen.step, [])
        return Reply("" if days else "done", [Call("lookup", {"day": day}) for day in days], Usage(cache_read=50))
    if prompt == "publish":
        return (
            str(seen.results[-1]) if seen.step > ("transfer" in str(seen.body)) else Call("publish", {"text": "hello"})
        )
    if prompt == "failing":
        return Reply(status=400, body={"error": {"message": "no"}})
    if prompt == "shell":
        call = {"type": "shell_call", "id": "sh", "call_id": f"c{seen.number}", "action": {"commands": ["mon"]}}
        whole = {"id": "resp", "object": "response", "output": [call | {"status": "completed"}]}
        return "done" if len(seen.body["input"]) > 1 else Reply(body=whole)
    return Call("lookup", {"day": f"empty {seen.number}" if prompt == "runaway" else str(seen.number)})


@pytest.fixture
def server(rig):
    with ModelServer(model) as server:
        rig.env |= server.env() | QUIET | {"DIRECT_URL": f"{server.url}/v1"}
        yield server


def work(rig, framework, jobs, status=0):
    done = rig.cli("run", "--", installed_client("frameworks"), AGENTS / f"on_{framework}.py", *jobs)
    assert done.returncode == status, done.stderr
    return [json.loads(line, parse_float=Decimal) for line in done.stdout.splitlines()]


def lookups(rig):
    return (rig.work / "lookups").read_text().splitlines()


@every_framework
@pytest.mark.parametrize("proxy", [True, False])
def test_ordinary_work_is_untouched_and_totals_equal_the_bill(rig, server, framework, proxy):
    rig.config(f"proxy = {json.dumps(proxy)}\n{DECLARED}tokens = 100_000")
    reports = work(rig, framework, [f"ordinary,{way}" for way in ALL_WAYS])
    totals = [[it[name] for name in ("answer", "outcome", "turns", "actions", "tokens")] for it in reports]
    assert totals == [["done", "finished", 3, 3, 510]] * 4
    assert sum(it["tokens"] for it in rig.records("done") if it.get("turn")) == server.tokens == 4 * 510
    assert (len(rig.records("turn")), len(rig.records("act"))) == (len(server.calls), len(lookups(rig)))
    assert all(it["call"].startswith("call_") and not it.get("source") for it in rig.records("act"))
    assert sum(bool(it.get("error")) for it in rig.records("done")) == 4
    assert not any(it["unfinished"] for it in reports)
    assert not any("killcord" in name for seen in server.calls for name in seen.headers)
    if proxy:  # Round the proxy or through it, a call has the same price.
        assert len({it["usd"] for it in reports}) == 1 and reports[0]["usd"] > 0


@every_framework
@pytest.mark.parametrize(("ceiling", "calls"), [("actions = 2\ntokens = 100_000", 3), ("turns = 2", 2)])
def test_a_stop_is_not_swallowed_and_the_next_run_goes_on(rig, server, framework, ceiling, calls):
    rig.config(DECLARED + ceiling)
    reports = work(rig, framework, [f"endless,{way}" for way in ALL_WAYS])
    assert [it["answer"] for it in reports] == ["stopped"] * 4
    assert (len(lookups(rig)), len(server.calls)) == (4 * 2, 4 * calls)


@every_framework
def test_a_refusal_reaches_the_model_and_a_failed_call_leaves_nothing_open(rig, server, framework):
    rig.config(f'[approval]\nkind = ["publish"]\n{DECLARED}tokens = 100_000')
    reports = work(rig, framework, [f"{prompt},{way}" for prompt in ("publish", "failing") for way in ALL_WAYS])
    assert all("waits for a person's approval" in it["answer"] for it in reports[:4])
    assert not any(it["unfinished"] for it in reports)
    assert [json.loads(it["preview"]) for it in rig.records("asked")] == [{"text": "hello"}]
    assert not (rig.work / "published").exists()
    assert not rig.records("act")


@every_framework
@pytest.mark.parametrize("config", ["", "[run]\nusd = 5"])
def test_a_runaway_is_stopped_and_locked(rig, server, framework, config):
    rig.config(config)
    work(rig, framework, ["runaway,proxy,whole"], status=124)
    assert rig.sentinel()["rule"].startswith("loop")
    assert len(lookups(rig)) <= 12 and len(server.calls) <= 30


@pytest.mark.parametrize(
    ("framework", "job", "turns", "kinds"),
    [
        ("langchain", "ordinary,proxy,graph", 3, {"lookup": 3}),
        ("pydantic_ai", "ordinary,direct,fallback", 3, {"lookup": 3}),
        ("openai_agents", "ordinary,direct,nested", 5, {"delegate": 1, "lookup": 3}),
        ("openai_agents", "shell,direct,shell", 2, {"shell": 1}),
    ],
)
def test_other_ways_to_build_an_agent_are_counted(rig, server, framework, job, turns, kinds):
    rig.config(DECLARED + "usd = 5")
    [report] = work(rig, framework, [job])
    assert (report["answer"], report["turns"], report["kinds"], report["unfinished"]) == ("done", turns, kinds, [])
    assert report["tokens"] == server.tokens
    assert any("mon" in it["preview"] for it in rig.records("act"))
    assert {it["model"] for it in rig.records("done") if it.get("tokens")} == {"gpt-4o-mini"}


def test_openai_agents_gates_mcp_tools_and_those_behind_a_handoff(rig, server):
    rig.config('[approval]\nkind = ["publish"]')
    reports = work(rig, "openai_agents", ["publish,direct,mcp", "publish,direct,handoff"])
    assert ["waits for a person's approval" in it["answer"] for it in reports] == [True, True]
    assert not (rig.work / "published").exists()
