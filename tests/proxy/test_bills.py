"""Replies as providers really vary them, read and priced without a network."""

import itertools
import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from genai_prices import Usage
from genai_prices.data_snapshot import get_snapshot
from hypothesis import given
from hypothesis import strategies as st

from killcord.proxy.apis import Anthropic, Chat, Gemini, Responses, api_for
from killcord.proxy.bills import Bills
from killcord.proxy.prices import Prices, _total
from killcord.proxy.prompt import Prompt
from killcord.proxy.refusals import is_suspension
from killcord.proxy.tap import Tap
from killcord.proxy.tool_calls import Outstanding

M = 10**6


def stream(*events, end="\n"):
    return "".join(f": ping{end}{end}data: {json.dumps(it, ensure_ascii=False)}{end}{end}" for it in events).encode()


def bill_for(api, model, data, origin="http://127.0.0.1", **request):
    tap = Tap(api(), is_stream=isinstance(data, bytes))
    tap.feed(data if isinstance(data, bytes) else json.dumps(data).encode(), is_last=True)
    prompt = Prompt(api, "", json.dumps({"model": model, **request}).encode())
    return Bills(Prices(())).settle(prompt, tap.reply, origin, 0.0)


def anthropic_start(**usage):
    return {"type": "message_start", "message": {"usage": {"input_tokens": 0, "output_tokens": 1, **usage}}}


HOUR = {"cache_creation_input_tokens": M, "cache_creation": {"ephemeral_1h_input_tokens": M}}
CLOSING = {"type": "message_delta", "usage": {"input_tokens": None, "output_tokens": M}}
COMPACTED = [{"type": kind, "input_tokens": M, "output_tokens": 0} for kind in ("compaction", "message")]
SEARCHED = {"input_tokens": M, "output_tokens": 0, "server_tool_use": {"web_search_requests": 100}}
THOUGHT = {"promptTokenCount": M, "thoughtsTokenCount": M, "toolUsePromptTokenCount": M}
OVERCACHED = {"prompt_tokens": M, "completion_tokens": 0, "prompt_tokens_details": {"cached_tokens": 2 * M}}
ADVICE = {"type": "advisor_message", "model": "claude-opus-4-5", "input_tokens": M, "output_tokens": M}
SEARCHES = [{"type": "web_search_call", "action": {"type": action}} for action in ("search", "search", "open_page")]
RESEARCHED = {"usage": {"input_tokens": M, "output_tokens": 0}, "output": SEARCHES}
RESEARCHING = [{"type": "response.output_item.done", "item": item} for item in SEARCHES]
PLAIN = {"prompt_tokens": M, "completion_tokens": 0}


@pytest.mark.parametrize(
    ("api", "model", "data", "usd"),
    [
        (Anthropic, "claude-haiku-4-5", stream(anthropic_start(input_tokens=M), CLOSING, CLOSING), "6"),
        (Anthropic, "claude-haiku-4-5", stream(anthropic_start(cache_creation_input_tokens=M), CLOSING), "6.25"),
        (Anthropic, "claude-haiku-4-5", stream(anthropic_start(**HOUR), CLOSING, end="\r\n"), "7"),
        (Anthropic, "claude-haiku-4-5", {"usage": COMPACTED[1] | {"iterations": COMPACTED}}, "2"),
        (Anthropic, "claude-haiku-4-5", {"usage": COMPACTED[1] | {"iterations": [COMPACTED[1], ADVICE]}}, "31"),
        (Anthropic, "claude-haiku-4-5", {"usage": SEARCHED}, "2"),
        (Responses, "gpt-4o", RESEARCHED, "2.52"),
        (Responses, "gpt-4o", stream(*RESEARCHING, {"type": "response.completed", "response": RESEARCHED}), "2.52"),
        (Chat, "gpt-4o", {"usage": PLAIN | {"total_tokens": 2 * M}}, "12.5"),
        (Chat, "gpt-4o", {"usage": OVERCACHED}, "2.5"),
        (Chat, "gpt-4o", {"usage": PLAIN, "service_tier": "priority"}, "4.25"),
        (Chat, "my-azure-deployment", {"usage": PLAIN, "model": "gpt-4o-2024-08-06"}, "2.5"),
        (Gemini, "gemini-2.5-flash", [{"usageMetadata": THOUGHT, "candidates": [{"finishReason": "STOP"}]}], "3.1"),
        (Responses, "gpt-4o", stream({"type": "response.failed", "response": {"error": {"code": "rate"}}}), "0"),
    ],
)
def test_the_bill_follows_the_providers_rules(api, model, data, usd):
    bill = bill_for(api, model, data)
    assert (bill.usd, bill.warnings) == (Decimal(usd), {})


def test_the_quick_sum_agrees_with_genai_prices_for_every_model_in_its_table():
    now, checked = datetime.now(UTC), 0
    for sent in (9000, 900_000):
        counts = {"input": sent, "cache_read": 4001, "cache_write": 303, "output": 77, "output_reasoning": 20}
        usage = Usage(**{f"{kind}_tokens": count for kind, count in counts.items()})
        for model in (model for provider in get_snapshot().providers for model in provider.models):
            rates = model.get_prices(now)
            assert _total(rates, usage) == rates.calc_price(usage)["total_price"], model.id
            checked += 1
    assert checked > 2000


def test_openrouter_is_believed_about_its_own_price():
    reply = {"usage": PLAIN | {"cost": 0.5}}
    assert bill_for(Chat, "new/model", reply, "https://openrouter.ai").usd == Decimal("0.5")
    assert bill_for(Chat, "new/model", reply).usd == 15


@pytest.mark.parametrize(
    ("api", "data"),
    [
        (Chat, {"usage": {"prompt_tokens": 0, "completion_tokens": 0}}),
        (Chat, {"usage": {"prompt_tokens": -5, "completion_tokens": "many"}}),
        (Chat, stream({"choices": [{"delta": {"content": "a"}}], "usage": PLAIN})),
        (Responses, {"status": "queued", "usage": None}),
        (Responses, stream({"type": "response.output_text.delta", "delta": "a"}, {"type": "error", "code": "x"})),
        (Anthropic, stream(anthropic_start(input_tokens=5), {"type": "error", "error": {"type": "overloaded"}})),
        (Gemini, b"<html>"),
    ],
)
def test_a_reply_without_a_final_usage_report_is_never_free(api, data):
    bill = bill_for(api, "gpt-4o", data)
    assert bill.input_tokens > 0 and bill.output_tokens >= 1000 and "proxy:no usage" in bill.warnings


def test_a_call_left_running_in_the_background_costs_all_that_it_may_write():
    queued = {"status": "queued", "usage": None}
    assert bill_for(Responses, "gpt-4o", queued, background=True, max_output_tokens=90_000).output_tokens == 90_000


def test_an_estimate_does_not_take_a_picture_for_text():
    assert bill_for(Chat, "gpt-4o", b"", picture="A" * 3 * M).input_tokens < 10_000


def piece(id, name, arguments):
    call = {"index": 0, "id": id, "function": {"name": name, "arguments": arguments}}
    return {"choices": [{"index": 0, "delta": {"tool_calls": [call]}}]}


@given(st.lists(st.integers(0, 700)), st.sampled_from(["\n", "\r\n"]))
def test_a_stream_reads_the_same_however_it_is_cut_up(cuts, end):
    shown = [piece("a", "f", '{"é"'), piece(None, None, ":1}"), piece("b", "g", "")]
    data = stream(*shown, {"choices": [], "usage": PLAIN}, end=end)
    tap, edges = Tap(Chat(), is_stream=True, hide_usage=True), [0, *sorted(cuts), len(data)]
    passed = b"".join(tap.feed(data[a:b], is_last=False) for a, b in itertools.pairwise(edges))
    assert passed == stream(*shown, end=end) + f": ping{end}{end}{end}".encode()
    assert [(call.id, call.name, call.args) for call in tap.reply.calls] == [("a", "f", {"é": 1}), ("b", "g", {})]
    assert tap.reply.is_final and tap.reply.usage == PLAIN


NAMES = (
    "type usage usageMetadata model error choices delta message content tool_calls function id name index input_tokens"
    " output_tokens prompt_tokens completion_tokens total_tokens candidates parts functionCall messages input contents"
    " role tool max_tokens n stream stream_options generationConfig response iterations"
)
WORDS = st.sampled_from(NAMES.split())
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=5),
)


@given(st.sampled_from([Anthropic, Chat, Responses, Gemini]), JSON, JSON, st.booleans())
def test_no_json_from_either_side_breaks_the_meter(api, request, reply, is_stream):
    prompt, bills, outstanding = Prompt(api, "", json.dumps(request).encode()), Bills(Prices(())), Outstanding()
    tap = Tap(api(), is_stream=is_stream)
    tap.feed(stream(reply) if is_stream else json.dumps(reply).encode(), is_last=True)
    outstanding.expect(tap.reply.calls)
    outstanding.take_answered(prompt)
    assert bills.reserve(prompt, "")[1] > 0
    assert bills.settle(prompt, tap.reply, "", 0.0).usd > 0 or tap.reply.error


@pytest.mark.parametrize(
    ("status", "error", "expected"),
    [
        (400, {"type": "invalid_request_error", "message": "This organization has been disabled."}, True),
        (401, {"code": "account_deactivated", "message": "..."}, True),
        (403, {"details": [{"reason": "CONSUMER_SUSPENDED"}]}, True),
        (403, {"message": "Your account has been suspended"}, True),
        (403, "account suspended", True),
        (429, {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}}, False),
        (429, {"type": "insufficient_quota"}, False),
        (402, {"type": "billing_error", "message": "Your credit balance is too low"}, False),
        (401, {"code": "invalid_api_key"}, False),
        (400, {"details": [{"reason": "API_KEY_INVALID"}]}, False),
        (400, {"message": "Unknown tool: 'This organization has been disabled'"}, False),
    ],
)
def test_only_a_suspension_is_a_lockout(status, error, expected):
    assert is_suspension(status, error) == expected


@pytest.mark.parametrize(
    ("request_line", "api"),
    [
        ("POST /openai/deployments/mine/chat/completions", Chat),
        ("POST /backend-api/codex/responses/compact", Responses),
        ("POST /v1/projects/p/locations/l/publishers/google/models/m:streamGenerateContent", Gemini),
        ("POST /api/v1/messages/", Anthropic),
        ("POST /v1/threads/t/messages", None),
        ("POST /v1/responses/input_tokens", None),
        ("POST /v1beta/models/m:countTokens", None),
        ("GET /v1/chat/completions", None),
    ],
)
def test_model_calls_are_told_from_other_requests(request_line, api):
    assert api_for(*request_line.split()) is api
