import json
import socket

import pytest

from killcord.config.schema import Config, matches
from killcord.tuning.drills import drills_for
from killcord.tuning.rehearsal import Rehearsal
from killcord.tuning.samples import kind_matching, line_matching


def test_every_bound_fires_and_nothing_real_is_touched(rig):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        rig.config(f"""
            command = ["touch", "the-real-agent-ran"]
            limit = [{{max = 5000, per = "24h", kind = "re*"}}, {{max = 9, per = "7d", count = "usd", on_breach = "wait"}}]
            quiet_hours = [{{from = "18:00", to = "01:00"}}, {{from = "2:00", to = "3:00", on_breach = "sleep"}}]
            lockout = {{match = 'HTTP 40[13]', file = "bot.log"}}
            run = {{unit = "declared", tokens = 2_000_000, time = "30m", call_time = "2m"}}
            approval = {{kind = "publish", on_answer = ["touch", "answered"]}}
            alerts.heartbeat_url = "http://{address}/"
            fleet = {{url = "redis://{address}", group = "real"}}
        """)  # noqa: E501
        done = rig.cli("drill", "--json", timeout=110)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    drills = {drill["bound"]: drill for drill in json.loads(done.stdout)["drills"]}
    assert [drill for drill in drills.values() if not drill["passed"]] == []
    assert (done.returncode, len(drills)) == (0, 16)
    flood, hang = drills["limit of 5,000 actions of kind re* in 24h"], drills["ceiling of 2m a call"]
    assert flood["changed"] == ["4,995 actions were counted beforehand"]
    assert flood["checks"].keys() >= {"tree dead", "report right", "locked", "restart refused"}
    assert (hang["report"]["rule"], hang["report"]["unfinished_count"]) == ("run:call_time", 1)
    assert [path.name for path in (*rig.work.iterdir(), *rig.home.iterdir())] == ["killcord.toml"]
    assert not rig.state.exists()


def test_a_bound_that_only_warns_fails(rig):
    rig.config("observe_only = true\nrun.turns = 3")
    done = rig.cli("drill", "--only", "turns")
    assert done.returncode == 1
    assert "FAILED" in done.stdout and "only warns" in done.stdout


def test_a_pattern_with_no_sample_fails_until_a_line_is_given(rig):
    rig.config(r"lockout = {match = '\p{Greek}{3}'}")
    done = rig.cli("drill", "--only", "greek")
    assert (done.returncode, "--line" in done.stdout) == (1, True)
    assert rig.cli("drill", "--only", "greek", "--line", "λμπ").returncode == 0


def test_a_bound_that_does_not_fire_fails(tmp_path):
    drill = next(each for each in drills_for(Config(), ()) if each.bound == "loops: repeats")
    drill.settings = {"loops": {"enabled": False}}
    outcome = Rehearsal(drill, "auto", tmp_path / "scratch").run()
    assert not outcome.passed and "did not fire" in outcome.problem


@pytest.mark.parametrize(
    "pattern", [r"(?i)^account (is )?(locked|suspended)$", r"\b4[0-9]{2}\s+[^\s:]+:", r"error.*\bbanned\b", r"é\.\W"]
)
def test_a_line_is_made_up_for_usual_patterns(pattern):
    assert line_matching(pattern, "locked", ())


@pytest.mark.parametrize("glob", ["reply", "mcp__*__send", "v[12]?", "[!x]y"])
def test_a_kind_is_made_up_for_a_glob(glob):
    assert matches((glob,), kind_matching((glob,), ""))
