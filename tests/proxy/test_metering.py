import gzip
import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import psutil
import pytest

from metered import APIS, ROOMY, fetch, request_for, send
from model_server import Call, Reply, Usage
from rig import PATIENCE_S, wait_for

try:
    from compression import zstd
except ImportError:
    from backports import zstd

USAGE = Usage(input=1000, output=200, cache_read=5000, thinking=50)
# From the providers' price lists, per million: input, cached input, output.
RATES = {
    "anthropic": ("3", "0.3", "15"),
    "chat": ("2.5", "1.25", "10"),
    "responses": ("2.5", "1.25", "10"),
    "gemini": ("0.3", "0.03", "2.5"),
}


def events(data):
    return [line for line in data.split(b"\n") if line]


@pytest.mark.parametrize("compress", [False, True])
def test_every_api_is_billed_exactly_and_its_reply_is_untouched(metered, compress):
    reply = Reply("héllo there", [Call("look", {"for": "é"}, "call_1")], USAGE)
    agent = metered(lambda seen: setattr(seen, "number", 0) or reply, compress=compress)
    for api in APIS:
        for stream in (False, True):
            direct = fetch(*request_for(agent.server.env(), api, stream=stream))
            through = agent.call(api, {"accept-encoding": "gzip, br, zstd"}, stream=stream)
            assert (through.status, through.getheader("content-type")) == (200, direct.getheader("content-type"))
            if (api, stream) == ("chat", True):  # The proxy asked for usage, so each chunk gained a null.
                assert events(through.data.replace(b', "usage": null', b"")) == events(direct.data)
            else:
                assert through.data == direct.data
                assert agent.server.calls[-1].raw == agent.server.calls[-2].raw
            bill = agent.bills()[-1]
            fresh, cached, output = map(Decimal, RATES[api])
            assert Decimal(str(bill["usd"])) == (1000 * fresh + 5000 * cached + 250 * output) / 10**6, (api, stream)
            assert (bill["tokens"], bill.get("estimated")) == (USAGE.tokens, None)
    assert len(agent.rig.records("turn")) == len(agent.bills()) == 8
    assert agent.notices() == []


@pytest.mark.parametrize("compress", [False, True])
def test_a_stream_reaches_the_client_before_the_provider_has_finished_it(metered, compress):
    received = threading.Semaphore(0)
    agent = metered(lambda seen: Reply("hello", midway=received.acquire), compress=compress)
    for api in APIS:
        connection = send(*request_for(agent.env, api, stream=True))
        response = connection.getresponse()
        assert response.readline().startswith((b"data:", b"event:"))
        received.release()
        response.read()
        connection.close()
    assert [bill["tokens"] for bill in agent.bills()] == [120] * 4


def test_a_compressed_request_is_read_and_a_corrupt_one_is_refused(metered):
    agent = metered()
    url, body = request_for(agent.env, "responses")
    for name, pack in (("gzip", gzip.compress), ("zstd", zstd.compress)):
        assert fetch(url, pack(json.dumps(body).encode()), {"content-encoding": name}).status == 200
    assert fetch(url, b"not gzip at all", {"content-encoding": "gzip"}).status == 400
    assert [seen.body for seen in agent.server.calls] == [body, body]
    assert [turn["kind"] for turn in agent.rig.records("turn")] == ["gpt-4o", "gpt-4o"]


def test_a_client_that_asks_for_chat_usage_still_gets_it(metered):
    agent = metered()
    assert b'"total_tokens": 120' in agent.call(stream=True, stream_options={"include_usage": True}).data
    assert b"total_tokens" not in agent.call(stream=True, stream_options={"include_usage": False}).data
    assert [bill["tokens"] for bill in agent.bills()] == [120, 120]


def test_a_server_that_rejects_the_usage_option_is_asked_without_it(metered):
    complaint = Reply(status=422, body={"error": {"message": "stream_options: extra inputs are not permitted"}})
    agent = metered(lambda seen: complaint if "stream_options" in seen.body else "hello")
    assert [agent.call(stream=True).status for _ in range(2)] == [200, 200]
    assert len(agent.server.calls) == 3
    assert [bill["estimated"] for bill in agent.bills()] == [True, True]


def test_an_unknown_model_is_dear_until_the_config_prices_it(metered):
    prices = '[[price]]\nmodel = "mine-*"\ninput = 2\noutput = 4\ncache_read = 1\n'
    agent = metered(lambda seen: Reply("hi", usage=USAGE), ROOMY + prices)
    for model in ("never-heard-of-it", "mine-7b", "openai/gpt-4o"):
        agent.call(model=model)
    assert [(Decimal(str(bill["usd"])), bill.get("estimated")) for bill in agent.bills()] == [
        (Decimal("0.04125"), True),
        (Decimal("0.008"), None),
        (Decimal("0.01125"), None),
    ]
    assert ["'never-heard-of-it'" in text and "[[price]]" in text for text in agent.notices()] == [True]
    quote = fetch(f"{agent.env['KILLCORD_PROXY']}/price?model=mine-7b&input=6000&output=250&cache_read=5000")
    assert json.loads(quote.data) == {"usd": "0.008", "estimated": False}


def test_a_cut_stream_is_cut_for_the_client_too_and_is_never_free(metered):
    agent = metered(lambda seen: Reply("some words", usage=Usage(5, 20), cut_after=1))
    for api in APIS:
        with pytest.raises(http.client.IncompleteRead):
            agent.call(api, stream=True)
    for bill in agent.bills(4):
        assert bill["estimated"] and Decimal(str(bill["usd"])) > 0 and bill["tokens"] > 25
    assert "cautious estimate" in agent.notices()[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_the_agent_hangs_up_on_costs_an_estimate_far_below_its_reservation(metered, stream):
    finish = threading.Event()
    agent = metered([Reply("slow", midway=finish.wait)])
    connection = send(*request_for(agent.env, "anthropic", stream=stream, max_tokens=128_000))
    wait_for(lambda: agent.server.billed)
    connection.close()
    [bill] = agent.bills(1)
    finish.set()
    assert bill["estimated"] and 1000 < bill["tokens"] < 10_000


def test_a_provider_error_arrives_as_it_was_sent_and_costs_nothing(metered):
    error = {"type": "error", "error": {"type": "rate_limit_error", "message": "account suspended? no, slow down"}}
    agent = metered([Reply(status=429, body=error)], compress=True)
    response = agent.call("anthropic")
    assert (response.status, json.loads(response.data)) == (429, error)
    assert [(bill["error"], bill.get("tokens")) for bill in agent.bills()] == [(True, None)]
    assert agent.call("anthropic").status == 200


def test_a_suspended_account_locks_without_recording_the_key_in_the_error(metered):
    error = {"message": "Consumer 'api_key:hunter2' is suspended.", "details": [{"reason": "CONSUMER_SUSPENDED"}]}
    agent = metered([Reply(status=403, body={"error": error})])
    send(*request_for(agent.env, "gemini")).getresponse()
    assert agent.process.wait(PATIENCE_S) == 124
    assert agent.rig.sentinel()["rule"].startswith("lockout")
    assert "hunter2" not in json.dumps(agent.rig.records())


@pytest.mark.parametrize(("count", "cap"), [("usd", "0.1"), ("tokens", "50000")])
def test_fifty_parallel_calls_end_at_most_one_call_past_the_cap(metered, count, cap):
    cost = {"usd": Decimal("0.03"), "tokens": 9000}[count]
    agent = metered(lambda seen: Reply("hi", usage=Usage(8000, 1000)), f"[run]\n{count} = {cap}")
    connections = [send(*request_for(agent.env, "chat", max_tokens=1000)) for _ in range(50)]
    assert agent.process.wait(PATIENCE_S) == 124
    for connection in connections:
        connection.close()
    assert agent.rig.sentinel()["rule"] == f"run:{count}"
    assert Decimal(cap) < len(agent.server.billed) * cost <= Decimal(cap) + cost


def test_with_room_in_the_budget_fifty_calls_run_at_once(metered):
    everyone = threading.Barrier(50, timeout=PATIENCE_S)
    agent = metered(lambda seen: Reply("hi", midway=everyone.wait))
    with ThreadPoolExecutor(50) as pool:
        assert list(pool.map(lambda _: agent.call().status, range(50))) == [200] * 50
    assert sum(bill["tokens"] for bill in agent.bills()) == agent.server.tokens


def test_a_reservation_makes_others_wait_but_never_trips(metered):
    finish = threading.Event()
    agent = metered([Reply("slow", midway=finish.wait)], "[run]\nusd = 0.05")
    first = send(*request_for(agent.env, "chat"))
    wait_for(lambda: agent.server.billed)
    assert agent.call(headers={"x-stainless-timeout": "0.1"}).status == 429
    assert {agent.call(headers={"x-stainless-timeout": "0"}).status for _ in range(25)} == {429}
    patient = send(*request_for(agent.env, "chat"))
    wait_for(lambda: len(agent.rig.records("held")) == 2)
    finish.set()
    assert [connection.getresponse().status for connection in (first, patient)] == [200, 200]
    assert not agent.rig.sentinel()


@pytest.mark.parametrize("on_breach", ["deny", "wait"])
def test_a_refusal_comes_before_the_clients_timeout_and_says_not_to_retry(metered, on_breach):
    agent = metered(config=f'[[limit]]\nmax = 1\nper = "1h"\ncount = "turns"\non_breach = "{on_breach}"')
    allowed, refused = (agent.call(headers={"x-stainless-read-timeout": "0.2"}) for _ in range(2))
    assert (allowed.status, refused.status, refused.getheader("x-should-retry")) == (200, 400, "false")
    assert json.loads(refused.data)["error"]["type"] == "billing_error"
    assert len(agent.server.calls) == 1


def test_an_agent_that_retries_refusals_for_ever_trips(metered):
    agent = metered(config='[[limit]]\nmax = 0\nper = "1h"\ncount = "turns"\non_breach = "deny"')
    assert {agent.call().status for _ in range(20)} == {400}
    last = send(*request_for(agent.env, "chat"))
    assert agent.process.wait(PATIENCE_S) == 124
    last.close()
    assert agent.server.calls == []


def test_a_header_names_the_run_so_one_conversation_stops_alone(metered):
    agent = metered(config='[run]\nunit = "declared"\nturns = 2')
    statuses = [agent.call(headers={"x-killcord-run": name}).status for name in ("ann", "ann", "ann", "bob")]
    assert statuses == [200, 200, 400, 200]
    run = agent.rig.connect().ask(op="begin")["run"]
    replies = [agent.call(headers={"x-killcord-run-id": each}) for each in (run, run, run, "r999")]
    assert [reply.getheader("x-killcord-verdict") for reply in replies] == [None, None, "stop", None]
    assert not any(name.startswith("x-killcord") for seen in agent.server.calls for name in seen.headers)
    assert not agent.rig.sentinel()


def test_the_last_bill_trips_even_if_the_agent_exits_on_reading_it(rig, model_server):
    server = model_server([Reply("hi", usage=Usage(10**6, 0))])
    agent = """
        import urllib.request
        body = b'{"model": "gpt-4o", "stream": true, "input": "go"}'
        for line in urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/responses", body):
            if b"response.completed" in line:
                os._exit(0)
    """
    assert rig.run(agent, "--max-usd", "1").returncode == 124
    assert rig.sentinel()["rule"] == "run:usd" and len(server.calls) == 1


def test_a_killed_proxy_comes_back_on_its_port_and_its_call_in_flight_is_charged(metered):
    finish = threading.Event()
    agent = metered([Reply("slow", midway=finish.wait)])
    connection = send(*request_for(agent.env, "chat"))
    wait_for(lambda: agent.server.billed)
    [proxy] = [it for it in psutil.Process(agent.process.pid).children() if "killcord.proxy" in it.cmdline()]
    proxy.kill()
    with pytest.raises(ConnectionError):
        connection.getresponse()
    finish.set()
    assert agent.call().status == 200
    assert [(bill.get("estimated"), bill["tokens"] > 120) for bill in agent.bills()] == [(True, True), (None, False)]


def test_a_turn_that_the_agent_reports_itself_is_counted_once(rig, model_server):
    server = model_server()
    rig.config('[run]\nunit = "declared"\nturns = 3\nusd = 5')
    agent = """
        import urllib.request
        ask = connect()
        run = ask(op="begin")["run"]
        for _ in range(3):
            turn = ask(op="turn", run=run, model="openai/gpt-4o")
            urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/responses", b'{"model": "gpt-4o"}').read()
            assert ask(op="done", id=turn["id"], tokens=120, usd=0.001) == {"ok": True}
        print(json.dumps(ask(op="end", run=run)["report"]))
    """
    done = rig.run(agent)
    assert done.returncode == 0, done.stderr
    for report in (json.loads(done.stdout), rig.records("end")[-1]["report"]):
        assert (report["turns"], report["tokens"], float(report["usd"])) == (3, server.tokens, 0.00135)


def test_a_request_that_names_its_turn_is_billed_to_that_turn(metered):
    agent = metered(config='[run]\nunit = "declared"\nusd = 5')
    client = agent.rig.connect()
    runs = [client.ask(op="begin")["run"] for _ in range(2)]
    turns = [client.ask(op="turn", run=run, model="my-alias")["id"] for run in runs]
    for _ in range(2):  # The second is a retry by the SDK.
        agent.call(headers={"x-killcord-turn-id": str(turns[1]), "x-killcord-run-id": runs[1]})
    reports = [client.ask(op="end", run=run)["report"] for run in runs]
    assert [(report["turns"], report["tokens"]) for report in reports] == [(1, 0), (2, 240)]


def test_turns_that_the_agent_reports_in_parallel_still_hold_reservations(rig, model_server):
    server = model_server(lambda seen: Reply("hi", usage=Usage(8000, 1000)))
    agent = """
        import urllib.request
        def call():
            connect()(op="turn")
            everyone.wait()
            urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/responses", b'{"model": "gpt-4o"}').read()
        everyone = threading.Barrier(20)
        for _ in range(20):
            threading.Thread(target=call).start()
    """
    assert rig.run(agent, "--max-usd", "0.1").returncode == 124
    assert len(server.billed) == 4


def test_a_request_abandoned_before_it_is_admitted_is_not_charged_its_reservation(metered):
    agent = metered()
    for _ in range(5):
        send(*request_for(agent.env, "anthropic", max_tokens=128_000)).close()
    assert agent.call().status == 200
    assert max(bill.get("tokens", 0) for bill in agent.bills(len(agent.rig.records("turn")))) < 10_000
