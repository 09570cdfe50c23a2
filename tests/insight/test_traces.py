"""Traces, as a third party's OTLP receiver (Datadog's test agent) decodes them."""

import json
import subprocess
import urllib.request

import pytest
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from redis_server import free_port
from rig import Rig, installed_client, wait_for

pytestmark = pytest.mark.clients

AGENT = """
    ask = connect()
    run = ask(op="begin", name="ticket")["run"]
    turn = ask(op="turn", model="claude-sonnet-4-5", run=run)["id"]
    ask(op="done", id=turn, input_tokens=900, output_tokens=40, usd=0.25)
    ask(op="done", id=ask(op="act", kind="read", args={"path": "diary"}, run=run)["id"], result="gone", error=True)
    ask(op="act", kind="post", run=run)
    ask(op="act", kind="post", run=run)
    ask(op="end", run=run)
"""
CONFIG = 'limit = {max = 1, per = "1h", kind = "post", on_breach = "deny"}'

get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("otlp")) as rig:
        port = free_port()
        ports = f"--port={free_port()}", f"--otlp-http-port={port}", f"--otlp-grpc-port={free_port()}"
        command = [installed_client("otlp", "ddapm-test-agent"), "--host=127.0.0.1", *ports]
        env = rig.env | {"PYTHONUNBUFFERED": "1"}
        rig.processes.append(subprocess.Popen(command, cwd=rig.work, env=env, stdout=subprocess.PIPE))
        assert any(b"Running OTLP HTTP" in line for line in rig.processes[0].stdout)
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def receiver(server):
    get(f"{server}/test/session/clear")
    return server


def received(receiver):
    """Each span, with its own and its resource's attributes as plain keys."""

    def flat(holder):
        return {it["key"]: next(iter(it["value"].values())) for it in holder["attributes"]}

    requests = json.load(get(f"{receiver}/test/session/traces"))
    groups = [group for request in reversed(requests) for group in request["resource_spans"]]
    return [it | flat(it) | flat(group["resource"]) for group in groups for it in group["scope_spans"][0]["spans"]]


def test_a_run_is_a_trace_and_each_step_a_span_under_the_genai_conventions(rig, receiver):
    rig.config(CONFIG)
    rig.run(AGENT)
    assert rig.json("export", "otel", "--endpoint", receiver) == {"spans": 6}
    chat, read, refused, post, run, start = spans = received(receiver)
    assert [(span["name"], span["kind"].removeprefix("SPAN_KIND_"), span.get("error.type")) for span in spans[:5]] == [
        ("chat claude-sonnet-4-5", "CLIENT", None),
        ("execute_tool read", "INTERNAL", "_OTHER"),
        ("execute_tool post", "INTERNAL", "refused"),
        ("execute_tool post", "INTERNAL", None),
        ("invoke_agent bot", "INTERNAL", None),
    ]
    for step in (chat, read, refused, post):
        assert (step["trace_id"], step["parent_span_id"]) == (run["trace_id"], run["span_id"])
        times = [run["start_time_unix_nano"], step["start_time_unix_nano"], step["end_time_unix_nano"]]
        assert sorted(times) == times
    assert start["trace_id"] != run["trace_id"]
    assert len({span["span_id"] for span in spans}) == 6
    assert {key: value for key, value in chat.items() if key.startswith("gen_ai.")} == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "anthropic",
        "gen_ai.request.model": "claude-sonnet-4-5",
        "gen_ai.agent.name": "bot",
        "gen_ai.usage.input_tokens": "900",
        "gen_ai.usage.output_tokens": "40",
        "gen_ai.usage.cost": 0.25,
    }
    assert (read["gen_ai.tool.name"], read["status"]["code"]) == ("read", "STATUS_CODE_ERROR")
    assert (run["service.name"], run["killcord.run.tokens"], run["killcord.run.usd"]) == ("bot", "940", 0.25)
    assert "diary" not in json.dumps(spans)

    rig.cli("export", "otel", "--endpoint", receiver, "--again", "--content")
    again = received(receiver)[6:]
    assert [span["span_id"] for span in again] == [span["span_id"] for span in spans]
    assert again[1]["gen_ai.tool.call.arguments"] == '{"path":"diary"}'
    used = {key for span in again for key in span if key.startswith("gen_ai.")}
    assert used - set(map(str, vars(gen_ai_attributes).values())) == {"gen_ai.usage.cost"}


def test_following_sends_each_span_once_and_a_failure_loses_none(rig, receiver):
    rig.run("connect()(op='turn', model='home-made')")
    port = free_port()
    rig.env["OTEL_EXPORTER_OTLP_TIMEOUT"] = "0.2"
    for _ in range(2):  # Had the first moved the bookmark, the second would have nothing to fail on.
        failed = rig.cli("export", "otel", "--endpoint", f"http://127.0.0.1:{port}")
        assert (failed.returncode, "Nothing is lost" in failed.stderr) == (125, True)
    del rig.env["OTEL_EXPORTER_OTLP_TIMEOUT"]

    rig.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = receiver
    assert rig.json("export", "otel") == {"spans": 2}
    rig.spawn("export", "otel", "--follow")
    rig.run("connect()(op='act', kind='post')")
    wait_for(lambda: len(received(receiver)) >= 4, "the new spans")
    spans = received(receiver)
    assert [span["name"] for span in spans[::2]] == ["chat home-made", "execute_tool post"]
    assert spans[0]["gen_ai.provider.name"] == "unknown"
