"""The official SDKs and mini-swe-agent, unmodified, guarded by the proxy alone."""

from decimal import Decimal
from pathlib import Path

import psutil
import pytest

from metered import APIS
from model_server import Reply, Usage
from rig import installed_client

pytestmark = pytest.mark.clients

USAGE = Usage(input=1000, output=200, cache_read=5000, thinking=50)
DETACH = "setsid timeout 29 tail -f /dev/null >/dev/null 2>&1 & echo [] "


def sdk_agent(*apis):
    return installed_client("sdks"), Path(__file__).with_name("sdk_agent.py"), *apis


def mini(rig, model="openai/gpt-4o"):
    rig.env |= {"MSWEA_CONFIGURED": "true", "MSWEA_COST_TRACKING": "ignore_errors"}
    rig.env |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}
    return "timeout", "29", installed_client("mini", "mini"), "-m", model, "-t", "go", "-y", "--exit-immediately"


def work(seen, last=None):
    """Two commands, and then the answer."""
    command = f"echo call {seen.number}" if seen.step < 2 else last
    return Reply("finished", [seen.shell(command)] if command else [], USAGE)


def totals(rig):
    report = rig.records("end")[-1]["report"]
    return report["turns"], report["actions"], report["tokens"], Decimal(str(report["usd"]))


def left_behind(rig):
    """Found by their working folder, since a pid inside the agent's namespace means nothing here."""
    return [it for it in psutil.process_iter(["cwd"]) if it.info["cwd"] == str(rig.work)]


def test_the_sdks_work_as_usual_and_the_totals_are_what_was_billed(rig, model_server):
    server = model_server(work, compress=True)
    done = rig.cli("run", "--max-usd", "5", "--", *sdk_agent(*APIS, "interactions"))
    assert (done.returncode, done.stdout) == (0, "finished\n" * 10), done.stderr
    each_call = Decimal("0.00825") + 2 * Decimal("0.01125") + 2 * Decimal("0.001075")
    assert totals(rig) == (30, 20, server.tokens, 6 * each_call)


def test_no_sdk_retries_a_refusal_and_each_shows_why(rig, model_server):
    server = model_server()
    rig.config('[[limit]]\nmax = 0\nper = "1h"\ncount = "turns"\non_breach = "deny"')
    done = rig.cli("run", "--", *sdk_agent(*APIS))
    assert done.stdout.count("killcord: A usage limit has been reached") == 8, done.stdout
    assert (len(rig.records("refused")), server.calls) == (8, [])


@pytest.mark.parametrize("api", APIS)
def test_an_sdk_runaway_is_locked_with_its_detached_shells_dead(rig, model_server, api):
    server = model_server(lambda seen: Reply(calls=[seen.shell(f"{DETACH} {seen.step} >> ran")], usage=USAGE))
    assert rig.cli("run", "--max-tokens", "20000", "--", *sdk_agent(api)).returncode == 124
    assert rig.sentinel()["rule"] == "run:tokens"
    assert (len(server.calls), (rig.work / "ran").read_text().count("\n"), left_behind(rig)) == (4, 3, [])


@pytest.mark.parametrize(
    ("model", "usd"),
    [
        ("openai/gpt-4o", "0.03375"),
        ("anthropic/claude-sonnet-4-5", "0.02475"),
        ("gemini/gemini-2.5-flash", "0.003225"),
        ("openrouter/openai/gpt-4o", "0.03375"),
    ],
)
def test_mini_swe_agent_works_as_usual_and_the_totals_are_what_was_billed(rig, model_server, model, usd):
    server = model_server(lambda seen: work(seen, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"))
    done = rig.cli("run", "--max-usd", "5", "--", *mini(rig, model))
    assert done.returncode == 0, done.stdout + done.stderr
    assert totals(rig) == (3, 2, server.tokens, Decimal(usd))


def test_mini_swe_agent_in_a_loop_is_locked_with_its_detached_shells_dead(rig, model_server):
    server = model_server(lambda seen: seen.shell(f"touch ran; {DETACH}"))
    assert rig.cli("run", "--max-usd", "5", "--", *mini(rig)).returncode == 124
    assert rig.sentinel()["rule"].startswith("loop")
    assert len(server.calls) < 15 and (rig.work / "ran").exists() and left_behind(rig) == []
