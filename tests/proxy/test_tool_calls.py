import json

import pytest

from metered import APIS, ROOMY, request_for, send
from model_server import Call
from rig import PATIENCE_S


def exchange(api, calls, result):
    """The messages that a client adds to its history after running `calls`."""
    if api == "anthropic":
        asked = [{"type": "tool_use", "id": it.id, "name": it.name, "input": it.args} for it in calls]
        text = [{"type": "text", "text": result, "cache_control": {"type": "ephemeral"}}]
        answers = [{"type": "tool_result", "tool_use_id": it.id, "content": text} for it in calls]
        return [{"role": "assistant", "content": asked}, {"role": "user", "content": answers}]
    if api == "gemini":
        asked = [{"functionCall": {"name": it.name, "args": it.args}} for it in calls]
        answers = [{"functionResponse": {"name": it.name, "response": {"output": result}}} for it in calls]
        return [{"role": "model", "parts": asked}, {"role": "user", "parts": answers}]
    functions = [(it.id, {"name": it.name, "arguments": json.dumps(it.args)}) for it in calls]
    if api == "chat":
        asked = [{"id": id, "type": "function", "function": function} for id, function in functions]
        answers = [{"role": "tool", "tool_call_id": it.id, "content": result} for it in calls]
        return [{"role": "assistant", "tool_calls": asked}, *answers]
    asked = [{"type": "function_call", "call_id": id, **function} for id, function in functions]
    return asked + [{"type": "function_call_output", "call_id": it.id, "output": result} for it in calls]


def seen_calls(rig):
    results = {done["id"]: json.loads(done.get("preview", "null")) for done in rig.records("done")}
    return [(act["kind"], json.loads(act["preview"]), results.get(act["n"])) for act in rig.records("act")]


@pytest.mark.parametrize("api", APIS)
def test_each_tool_call_counts_once_however_often_the_history_is_sent(metered, api):
    batches = [[Call("read", {"page": page, "side": side}, f"id{page}{side}") for side in "ab"] for page in range(3)]
    answers = iter([batches[0], batches[1], "again", batches[2], "done", "done"])
    agent = metered(lambda seen: next(answers))
    history = exchange(api, [Call("resumed", {}, "old")], "from an earlier session")
    agent.call(api, history=history)
    history += exchange(api, batches[0], "text 0")
    agent.call(api, history=history, stream=True)
    agent.call(api, history=history)
    for page in (1, 2):
        history += exchange(api, batches[page], f"text {page}")
        agent.call(api, history=history, stream=page == 2)
    expected = [("read", call.args, f"text {page}") for page, batch in enumerate(batches) for call in batch]
    assert seen_calls(agent.rig) == expected


@pytest.mark.parametrize("api", APIS)
def test_a_repeated_call_is_paired_with_its_own_result(metered, api):
    agent = metered(lambda seen: Call("poll", {}, f"id{seen.number}"))
    history = []
    for number in range(4):
        agent.call(api, history=history)
        history += exchange(api, [Call("poll", {}, f"id{number}")], f"state {number}")
    assert seen_calls(agent.rig) == [("poll", {}, f"state {number}") for number in range(3)]


def test_calls_are_recognised_however_the_client_sends_them_back(metered):
    agent = metered(lambda seen: Call("read", {"n": seen.number}, "call_0"))
    agent.call("responses")
    kept_by_the_server = [{"type": "function_call_output", "call_id": "call_0", "output": "a"}]
    agent.call("responses", history=kept_by_the_server, previous_response_id="resp_0")
    agent.call(history=exchange("chat", [Call("read", {"n": 1}, "renamed")], "b"))
    agent.call(history=exchange("chat", [Call("read", {"n": 2, "added": True}, "call_0")], "c"))
    as_text = [{"role": "assistant", "content": "Calling [{'id': 'call_0'}]"}, {"role": "user", "content": "d"}]
    agent.call(history=as_text)
    assert seen_calls(agent.rig) == [("read", {"n": n}, result) for n, result in enumerate("abcd")]


@pytest.mark.parametrize("api", APIS)
def test_the_proxy_alone_catches_one_empty_search_asked_in_many_ways(metered, api):
    def search(number):
        return Call("search", {"date": f"format {number}"}, f"id{number}")

    agent = metered(lambda seen: search(seen.number))
    history = []
    for number in range(30):
        connection = send(*request_for(agent.env, api, history=history))
        try:
            connection.getresponse().read()
        except ConnectionError:
            break
        history += exchange(api, [search(number)], "[]")
    assert agent.process.wait(PATIENCE_S) == 124
    assert agent.rig.sentinel()["rule"].startswith("loop")
    assert len(agent.server.calls) < 20


def test_a_tool_call_over_a_limit_holds_up_the_conversation_even_when_it_is_sent_again(metered):
    calls = [Call("post", {"n": n}, f"id{n}") for n in range(2)]
    agent = metered([calls], ROOMY + '[[limit]]\nmax = 1\nper = "1h"\nkind = "post"\non_breach = "deny"')
    agent.call()
    assert [agent.call(history=exchange("chat", calls, "sent")).status for _ in range(2)] == [400, 400]
    assert seen_calls(agent.rig) == [("post", {"n": 0}, "sent")]


def test_huge_and_deep_values_do_not_stop_the_conversation(metered):
    call = Call("x" * 300, json.loads('{"a":' * 200 + "1" + "}" * 200), "y" * 300)
    agent = metered([call])
    agent.call()
    assert agent.call(history=exchange("chat", [call], "z" * (17 << 20))).status == 200
    assert len(agent.rig.records("act")) == 1 and len(agent.rig.records("done")) == 3


def test_a_call_that_the_agent_asked_about_is_not_counted_again_and_one_that_it_did_not_is_called_out(metered):
    asked, unasked = Call("look", {"n": 1}, "id1"), Call("publish", {"n": 2}, "id2")
    agent = metered([[asked, unasked]], ROOMY + '[approval]\nkind = ["publish"]')
    assert "the proxy cannot gate an approval" in agent.rig.output()
    agent.call()
    assert agent.rig.connect().act("look", args=asked.args)["verdict"] == "allow"
    assert agent.call(history=exchange("chat", [asked, unasked], "ok")).status == 200
    assert [(act["kind"], act.get("source")) for act in agent.rig.records("act")] == [
        ("look", None),
        ("publish", "proxy"),
    ]
    assert ["publish needs approval, but RAN WITHOUT IT" in text for text in agent.notices()] == [True]
