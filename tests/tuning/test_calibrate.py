import codecs
import time
import tomllib
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from killcord.config.load import load
from killcord.config.schema import Ceilings
from killcord.store.folder import StateFolder
from killcord.tuning import reviews
from killcord.tuning.calibration import Sample, propose
from killcord.tuning.rewrite import set_ceilings
from simulation import Simulation

DAY = 86400


def record_runs(rig, count):
    """A run a day, each a step longer than the last, and then one that is cut off."""
    sim = Simulation("run = {unit = 'declared', turns = 500}", now=time.time() - 40 * DAY)
    for steps in [*range(1, count + 1), 501]:
        run = sim.begin()
        for step in range(steps):
            sim.turn(run, seconds=2, tokens=1000, usd=Decimal("0.01"))
            sim.call("read", step, run=run)
        sim.engine.end(run, "finished", sim.now)
        sim.wait(DAY)
    sim.save(rig.state)


def test_it_proposes_three_times_the_highest_ordinary_run_and_shows_drift(rig):
    record_runs(rig, 20)
    found = rig.json("calibrate")
    assert (found["runs"], found["left_out"]) == (20, {"stopped": 1})
    assert found["proposed"] == {
        "unit": "declared", "turns": 60, "actions": 60, "tokens": 60_000, "usd": 0.6, "time": "2m", "call_time": "6s"
    }  # fmt: skip
    highest = [week["highest"]["turns"] for week in found["drift"]]
    assert highest == sorted(set(highest)) and len(highest) >= 3
    assert "[run]" not in (rig.work / "killcord.toml").read_text()
    outlier = found["measures"]["turns"]["highest_run"]
    assert rig.json("calibrate", "--exclude", outlier, "--factor", "2")["proposed"]["turns"] == 38


def test_too_few_runs_says_how_to_gather_more(rig):
    record_runs(rig, 9)
    done = rig.cli("calibrate", "--write")
    assert done.returncode == 125
    assert "has 9 (left out: 1 stopped)" in done.stderr and "--observe-only" in done.stderr


def test_write_keeps_comments_records_both_numbers_and_clears_the_reminder(rig):
    record_runs(rig, 10)
    rig.config('# mine\n[run]\nunit = "declared"\nturns = 500  # a guess\n\n[loops]  # careful\npolling = ["job"]\n')
    path, folder = rig.work / "killcord.toml", StateFolder(str(rig.state))
    assert "40 days" in reviews.overdue(folder, load(str(path)), time.time() + 60)
    assert "turns 500 -> 30" in rig.cli("calibrate", "--write").stdout
    assert all(kept in path.read_text() for kept in ("# mine", "turns = 30  # a guess", "[loops]  # careful"))
    config = load(str(path))
    assert (config.run.usd, config.run.time, config.loops.polling) == (Decimal("0.3"), 60, ("job",))
    assert reviews.overdue(folder, config, time.time() + 29 * DAY) is None
    assert "31 days ago" in reviews.overdue(folder, config, time.time() + 31 * DAY)


def test_runs_gathered_in_observe_only_mode_leave_out_all_that_looped(rig):
    rig.config('observe_only = true\nrun = {unit = "declared", actions = 1}')
    rig.run("""
        ask = connect()
        for calls in [range(4)] * 10 + [[0] * 50] * 15:
            run = ask(op="begin")["run"]
            for call in calls:
                ask(op="done", id=ask(op="act", kind="read", args=call, run=run)["id"], result="same")
            ask(op="end", run=run)
    """)
    found = rig.json("calibrate")
    assert (found["proposed"]["actions"], found["left_out"]) == (12, {"looped": 15})


@pytest.mark.parametrize(
    "text",
    [
        "# only a comment\n",
        'name = "a"  # no line end',
        "run = {turns = 1}  # inline\n",
        "run.turns = 1  # dotted\nname = 'a'\n[loops]\nenabled = true\n",
        "[run.call_time_by_kind]  # only a sub-table\nbuild = '1m'\n",
        "[run]\nturns = 1\n[[limit]]  # between\nmax = 1\n[run.call_time_by_kind]\nbuild = '1m'\n",
        "\ufeff# from Notepad\r\n[run]\r\nturns = 1\r\n",
    ],
)
def test_a_config_in_any_layout_keeps_all_else(tmp_path, text):
    real, link = tmp_path / "real.toml", tmp_path / "link.toml"
    real.write_bytes(text.encode())
    real.chmod(0o640)
    link.symlink_to(real)
    set_ceilings(str(link), {"turns": 7, "time": "2m"})
    data, before = real.read_bytes(), tomllib.loads(text.lstrip("\ufeff"))
    after = data.decode("utf-8-sig")
    assert tomllib.loads(after) == before | {"run": before.get("run", {}) | {"turns": 7, "time": "2m"}}
    assert all(line[line.index("#") :] in after for line in text.splitlines() if "#" in line)
    assert data.startswith(codecs.BOM_UTF8) == (after.count("\r\n") == after.count("\n")) == ("Notepad" in text)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o640


@given(st.integers(1, 10**9), st.decimals("0.000001", 10**4, places=6), st.decimals(2, 3, places=1))
def test_a_proposal_is_always_two_to_three_times_the_highest(tokens, usd, factor):
    proposals = propose([Sample("r1", 0, (0, 0, tokens, usd, usd + 1, 0), True)], Ceilings(), factor)
    assert list(proposals) == ["tokens", "usd", "time"]
    assert all(2 * it.highest <= it.proposed <= 3 * it.highest for it in proposals.values())
