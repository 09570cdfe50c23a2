from decimal import Decimal

import pytest

from metered import APIS, fetch, request_for
from model_server import Call, Reply, Usage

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
