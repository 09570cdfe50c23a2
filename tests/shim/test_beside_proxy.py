"""Turns and runs while the metering proxy is on. The frameworks' tests cover httpx."""

import pytest

from model_server import ModelServer

HEAD = """
import asyncio
import agent_shim as shim
async def post(base):
    import aiohttp
    async with aiohttp.ClientSession() as session:
        async with session.post(base + "/chat/completions", json={"model": "gpt-4o-mini", "messages": []}) as response:
            return (await response.json())["usage"]
async def call(base):
    async with shim.turn("gpt-4o-mini") as turn:
        usage = await post(base)
        turn.spent(input_tokens=usage["prompt_tokens"], output_tokens=usage["completion_tokens"])
proxy, direct = os.environ["OPENAI_BASE_URL"], os.environ["DIRECT_URL"]
"""


@pytest.fixture
def server(rig):
    with ModelServer() as server:
        rig.env |= server.env() | {"DIRECT_URL": f"{server.url}/v1"}
        rig.config('[run]\nunit = "declared"\nturns = 3')
        yield server


def test_a_turn_counts_once_in_its_run_whichever_way_it_goes(rig, server):
    done = rig.run(
        HEAD + "with shim.run():\n for way in (post(proxy), call(proxy), call(direct), call(proxy)): asyncio.run(way)"
    )
    assert "Stopped: This run" in done.stderr
    report = rig.records("end")[0]["report"]
    assert (report["turns"], report["tokens"]) == (len(server.calls), server.tokens) == (3, 360)
    assert len({it["usd"] for it in rig.records("done")}) == 1


def test_a_turn_of_an_unknown_model_that_goes_round_the_proxy_is_not_free(rig, server):
    source = """
with shim.run():
    for n in range(9):
        with shim.turn("homemade") as turn:
            print(n)
            turn.spent(input_tokens=1000)
"""
    assert rig.run(HEAD + source).stdout.split() == ["0", "1", "2"]
    assert [(it["estimated"], float(it["usd"]) > 0) for it in rig.records("done")] == [(True, True)] * 3


def test_conversations_at_once_each_get_their_own_bill(rig):
    source = """
async def conversation(calls):
    async with shim.run(str(calls)):
        for n in range(calls):
            await call(direct if n % 2 else proxy)
async def main():
    await asyncio.gather(*map(conversation, range(1, 9)))
asyncio.run(main())
"""
    with ModelServer() as server:
        rig.env |= server.env() | {"DIRECT_URL": f"{server.url}/v1"}
        rig.config('[run]\nunit = "declared"\nturns = 99')
        assert rig.run(HEAD + source).returncode == 0
    reports = [it["report"] for it in rig.records("end") if not it.get("process")]
    assert sorted((it["name"], it["turns"], it["tokens"]) for it in reports) == [
        (str(n), n, 120 * n) for n in range(1, 9)
    ]
