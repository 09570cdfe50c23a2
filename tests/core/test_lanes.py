"""Several commands on one account share its limits and its lock."""

import json
import sys

from rig import is_alive, wait_for

COUNT = """
ask = connect()
allowed = sum(ask(op="act", kind="post", lane="scraper")["verdict"] == "allow" for _ in range(9))
open(sys.argv[1], "w").write(str(allowed))
"""
IDLE = "ready(sys.argv[1]); time.sleep(29)"


def lane(rig, name, source, more=""):
    command = [sys.executable, rig.agent(source, f"{name}.py")[-1], name]
    return f'[[lane]]\nname = "{name}"\ncommand = {json.dumps(command)}\n{more}\n'


def test_lanes_share_the_total_and_each_may_have_its_own_limit(rig):
    own = '[[lane.limit]]\nmax = 2\nper = "24h"\non_breach = "deny"'
    shared = '[[limit]]\nmax = 12\nper = "24h"\non_breach = "deny"\n'
    rig.config(shared + lane(rig, "poster", COUNT, own) + lane(rig, "replier", COUNT) + lane(rig, "scraper", COUNT))
    assert rig.cli("run").returncode == 0
    counts = {name: int((rig.work / name).read_text()) for name in ("poster", "replier", "scraper")}
    assert sum(counts.values()) == 12 and counts["poster"] <= 2
    lanes = [record["lane"] for record in rig.records("act")]
    assert counts == {name: lanes.count(name) for name in counts}


def test_a_lockout_in_one_lane_stops_all_and_names_it(rig):
    locked_out = "while not os.path.exists('poster'): time.sleep(0.01)\nprint('LOCKOUT'); time.sleep(29)"
    rig.config('[[lockout]]\nmatch = "LOCKOUT"\n' + lane(rig, "poster", IDLE) + lane(rig, "replier", locked_out))
    done = rig.cli("run")
    assert done.returncode == 124 and not is_alive(rig.pid("poster"))
    assert rig.sentinel()["report"]["lane"] == "replier" and "lane replier" in rig.sentinel()["reason"]


def test_one_lane_ending_leaves_the_others_running_and_gives_the_exit_status(rig):
    waits = "while not os.path.exists('go'): time.sleep(0.01)\n" + COUNT
    rig.config(lane(rig, "poster", waits) + lane(rig, "replier", "sys.exit(3)"))
    supervisor = rig.spawn("run")
    wait_for(lambda: rig.records("end"))
    (rig.work / "go").touch()
    assert supervisor.wait() == 3 and (rig.work / "poster").read_text() == "9"


def test_a_service_restarts_only_the_lane_that_crashed_and_resumes_all(rig):
    crashes_once = "if not os.path.exists('crashed'): open('crashed', 'w'); sys.exit(1)\n" + IDLE
    rig.config(lane(rig, "poster", IDLE) + lane(rig, "replier", crashes_once))
    rig.spawn("run", "--service")
    first = [rig.pid("poster"), rig.pid("replier")]
    assert [record["lane"] for record in rig.records("crash")] == ["replier"]
    rig.cli("trip")
    assert not any(map(is_alive, first))
    for name in ("poster", "replier"):
        (rig.work / name).unlink()
    rig.cli("resume")
    assert is_alive(rig.pid("poster")) and is_alive(rig.pid("replier"))


def test_a_command_beside_lanes_is_refused(rig):
    rig.config(lane(rig, "poster", IDLE))
    done = rig.run("pass")
    assert done.returncode == 125 and "both a command and [[lane]]" in done.stderr
