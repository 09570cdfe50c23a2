"""The test mode."""

import asyncio

import pytest

import agent_shim as shim
from agent_shim.testing import Action, pretend


@pytest.fixture(autouse=True)
def no_supervisor(monkeypatch):
    monkeypatch.delenv("KILLCORD_SOCKET", raising=False)


def test_it_records_and_refuses_as_told_and_ends_with_its_block():
    with pretend() as supervisor:
        supervisor.deny("pub*", "not today")
        shim.act("search", {"q": 1}).done("hit")
        with pytest.raises(shim.Denied, match="not today"):
            shim.act("publish")
        supervisor.park("publish")
        with pytest.raises(shim.Pending):
            asyncio.run(shim.act_async("publish", "text"))
        assert [it["args"] for it in shim.parked()] == ["text"]
        supervisor.stop()
        with pytest.raises(shim.Stopped) as stop, shim.run(), shim.turn():
            shim.act("anything")
        with pytest.raises(shim.Stopped):
            shim.lockout("banned")
    assert stop.value.report["outcome"] == "stopped"
    assert supervisor.actions == [Action("search", {"q": 1}, result="hit")]
    assert (supervisor.turns, supervisor.lockouts) == (1, ["banned"])
    with pytest.raises(shim.NoSupervisor):
        shim.act("search")


def test_keys_work_as_they_really_do():
    with pretend():
        with pytest.raises(ZeroDivisionError):
            shim.once("post", key="k", do=lambda: 1 / 0)
        with pytest.raises(shim.OutcomeUnknown):
            shim.once("post", key="k", do=list, check=lambda: None)
        assert [shim.once("post", key="k", do=do, check=lambda: False) for do in (lambda: 1, lambda: 2)] == [1, 1]


def test_it_refuses_to_stand_in_for_a_real_supervisor(agent):
    agent.run("""
        from agent_shim.testing import pretend
        raised(RuntimeError, pretend().__enter__)
    """)
