"""Quiet hours and pacing."""

import statistics
import time
from datetime import UTC, datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from killcord.engine.records import Act, Notice, Refused
from killcord.engine.verdicts import Hold
from rig import is_alive, wait_for
from simulation import Simulation, word

DAY = 86400


def hours(start, end, more=""):
    return f'[[quiet_hours]]\nfrom = "{start}"\nto = "{end}"\n{more}\n'


def from_now(start_s, end_s, on_breach):
    clock = [f"{datetime.fromtimestamp(time.time() + offset, UTC):%H:%M:%S}" for offset in (start_s, end_s)]
    return hours(*clock, f'timezone = "UTC"\non_breach = "{on_breach}"')


@pytest.mark.parametrize("zone", ["UTC", "America/New_York", "Australia/Lord_Howe", "Asia/Kathmandu"])
@pytest.mark.parametrize(("start", "end"), [("18:00", "01:00"), ("01:30", "02:30"), ("02:15", "06:00")])
@pytest.mark.parametrize("first_day", [(2027, 3, 12), (2027, 4, 2), (2027, 10, 1), (2027, 11, 5)])
def test_an_instant_is_quiet_exactly_when_the_zones_clock_says_so(zone, start, end, first_day):
    config = hours(start, end, f'timezone = "{zone}"\ndays = ["sat", "sun"]\non_breach = "wait"')
    began = datetime(*first_day, tzinfo=UTC).timestamp()
    simulation = Simulation(config, now=began)
    for now in range(int(began), int(began) + 4 * DAY, 900):
        local = datetime.fromtimestamp(now, ZoneInfo(zone))
        clock, day = f"{local:%H:%M}", local.weekday()
        tonight = start <= clock and (clock < end or end < start) and day in (5, 6)
        last_night = clock < end < start and day in (6, 0)
        simulation.now = now
        assert word(simulation.act("post")) == ("hold" if tonight or last_night else "allow"), local


@pytest.mark.parametrize(
    ("on_breach", "status", "printed"), [("trip", 124, ""), ("deny", 0, "deny"), ("warn", 0, "allow")]
)
def test_an_action_in_quiet_hours(rig, on_breach, status, printed):
    rig.config(from_now(-600, 600, on_breach))
    done = rig.run("print(connect()(op='act', kind='post')['verdict'], end='')")
    assert (done.returncode, done.stdout) == (status, printed)
    assert (rig.sentinel() or {"rule": "quiet_hours"})["rule"].startswith("quiet_hours")


def test_wait_holds_an_action_until_quiet_hours_end(rig):
    ends = int(time.time()) + 2
    rig.config(from_now(-600, 2, "wait"))
    assert rig.run("print(connect()(op='act', kind='post')['verdict'])").stdout == "allow\n"
    assert rig.records("act")[0]["at"] >= ends


def test_sleep_stops_an_agent_that_reports_nothing_and_starts_it_after(rig):
    rig.config("")
    rig.start()
    first = rig.pid()
    (rig.work / "ready").unlink()
    rig.config(from_now(-600, 600, "sleep"))
    rig.cli("reload")
    wait_for(lambda: not is_alive(first) and "sleeps until" in rig.output())
    rig.config(from_now(-600, 2, "sleep"))
    rig.cli("reload")
    assert is_alive(rig.pid()) and not rig.sentinel() and not rig.records("crash")


def paced_times(cap, days):
    config = f'[[limit]]\nmax = {cap}\nper = "24h"\n' + hours("18:00", "01:00", 'timezone = "UTC"')
    simulation = Simulation(config, now=datetime(2027, 1, 4, 1, tzinfo=UTC).timestamp())
    end = simulation.now + days * DAY
    while simulation.now < end:
        verdict = simulation.act("post", paced=True)
        assert word(verdict) in ("allow", "hold")
        if isinstance(verdict, Hold):
            simulation.now = verdict.until
    assert not simulation.records(Notice)
    return [record.at for record in simulation.records(Act)]


@pytest.mark.parametrize("cap", [16, 150, 2000])
def test_pacing_spreads_any_cap_over_the_waking_hours_in_uneven_gaps(cap):
    times = paced_times(cap, days=14)
    assert 0.9 * 14 * cap <= len(times) <= 14 * cap
    assert all(later - earlier >= DAY for earlier, later in zip(times, times[cap:], strict=False))
    by_hour = [datetime.fromtimestamp(at, UTC).hour for at in times]
    assert set(by_hour) == set(range(1, 18))
    assert 0.4 < sum(hour < 10 for hour in by_hour) / len(times) < 0.65
    gaps = [later - earlier for earlier, later in pairwise(times) if later - earlier < 7 * 3600]
    assert statistics.stdev(gaps) > 0.5 * statistics.mean(gaps)


def test_a_paced_action_waits_where_another_would_trip(rig):
    rig.config('[[limit]]\nmax = 4\nper = "500ms"')
    done = rig.run("ask = connect()\nfor _ in range(7): print(ask(op='act', kind='post', pace=True)['verdict'])")
    assert (done.returncode, done.stdout) == (0, "allow\n" * 7)


@pytest.mark.parametrize(
    ("gaps", "warnings"),
    [
        ([60] * 30, ["rhythm:metronome"]),
        ([200, 900, 40, 2500] * 30, ["rhythm:round-the-clock"]),
        (([200, 900, 40, 2500] * 12 + [8 * 3600]) * 3, []),
    ],
)
def test_an_unpaced_agent_is_warned_about_an_inhuman_rhythm(gaps, warnings):
    simulation = Simulation()
    for gap in gaps:
        simulation.now += gap
        assert word(simulation.act("post")) == "allow"
    assert [notice.rule for notice in simulation.records(Notice)] == warnings


def test_asking_again_whether_a_paced_action_is_due_never_trips():
    simulation = Simulation('[[limit]]\nmax = 16\nper = "24h"')
    words = [word(simulation.admit(Act(kind="post", paced=True), out_of_time=True)) for _ in range(30)]
    assert words == ["allow"] + ["deny"] * 29
    assert len(simulation.records(Refused)) == 1  # Nor does it fill the journal.
