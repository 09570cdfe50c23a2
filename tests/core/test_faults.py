"""The disk fills, fails and stalls, the clock steps and the machine sleeps."""

import subprocess

import pytest

from rig import is_alive, need, wait_for
from sandbox import IS_ROOT, inside

# Loaded into the supervisor. Each fault begins when the test creates its file.
INJECTOR = """
import errno, os, time
def setting(name):
    try:
        return float(os.readlink(os.path.join(os.environ["HOME"], name)))
    except OSError:
        return 0
real_fsync, real_write, real_time, real_clock = os.fsync, os.write, time.time, time.clock_gettime
def fsync(fd):
    if setting("fsync fails"):
        raise OSError(errno.EIO, os.strerror(errno.EIO))
    if seconds := setting("fsync stalls"):
        open(os.path.join(os.environ["HOME"], "stalled"), "w").close()
        time.sleep(seconds)
    real_fsync(fd)
def write(fd, data):
    if setting("read-only") and data[:8] == b'{"type":':
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))
    return real_write(fd, data)
os.fsync, os.write = fsync, write
time.time = lambda: real_time() + setting("step") + setting("sleep")
time.clock_gettime = lambda clock: real_clock(clock) + setting("sleep") + setting("paused")
time.monotonic = lambda: real_clock(time.CLOCK_MONOTONIC) + setting("paused")
"""
THREE_AN_HOUR = '[[limit]]\nmax = 3\nper = "1h"\non_breach = "deny"\n'


@pytest.fixture
def inject(rig):
    (rig.root / "injector").mkdir()
    (rig.root / "injector" / "sitecustomize.py").write_text(INJECTOR)
    rig.env["PYTHONPATH"] = str(rig.root / "injector")
    return lambda fault, amount=1: (rig.home / fault).symlink_to(str(amount))


def allowed(client):
    return [client.act()["verdict"] for _ in range(5)].count("allow")


@pytest.mark.parametrize(("fault", "fields"), [("read-only", {}), ("fsync fails", {"key": "k"})])
def test_an_action_that_cannot_be_journalled_is_not_allowed(rig, inject, fault, fields):
    rig.start(f"ready(); wait = input(); print('told', connect()(op='act', kind='post', **{fields}))", stdin=-1)
    inject(fault)
    rig.processes[0].communicate(b"\n")
    assert rig.processes[0].returncode == 124 and "told" not in rig.output()
    assert rig.sentinel()["rule"].startswith("journal")


def test_a_failing_fsync_trips_an_agent_whose_action_was_written(rig, inject):
    supervisor = rig.start()
    inject("fsync fails")
    rig.connect().act()
    assert supervisor.wait() == 124 and "Input/output error" in rig.sentinel()["reason"]


def test_a_stalled_fsync_delays_neither_decisions_nor_the_kill(rig, inject):
    supervisor = rig.start()
    inject("fsync stalls", 600)
    keyed, client = rig.connect(), rig.connect()
    keyed.send(op="act", kind="publish", key="k")
    assert allowed(client) == 5
    client.send(op="observe", signal="lockout")
    wait_for(lambda: rig.sentinel() and not is_alive(rig.pid()))
    assert supervisor.wait() == 124 and keyed.read() is None


def test_time_spent_suspended_is_not_taken_for_a_stalled_disk(rig, inject):
    rig.start()
    inject("fsync stalls", 2)
    client = rig.connect()
    client.send(op="act", kind="publish", key="k")
    wait_for((rig.home / "stalled").exists)
    inject("paused", 3600)
    (rig.home / "fsync stalls").unlink()
    assert client.read()["verdict"] == "allow" and not rig.sentinel()


@pytest.mark.parametrize("step", [-7200, 7200, 400 * 86400])
def test_a_clock_step_refills_nothing_and_fires_no_timer(rig, inject, step):
    rig.config(THREE_AN_HOUR + '[run]\ntime = "30m"')
    supervisor = rig.start()
    client = rig.connect()
    client.act()
    inject("step", step)
    assert allowed(client) == 2
    supervisor.terminate()
    supervisor.wait()
    rig.start()
    assert allowed(rig.connect()) == 0 and not rig.sentinel()


def test_a_clock_step_while_stopped_refills_nothing(rig, inject):
    rig.config(THREE_AN_HOUR)
    act = "ask = connect(); print(sum(ask(op='act', kind='post')['verdict'] == 'allow' for _ in range(5)))"
    assert rig.run(act).stdout == "3\n"
    inject("step", 7200)
    assert rig.run(act).stdout == "0\n"


def test_time_asleep_drains_windows_but_not_the_runs_time(rig, inject):
    rig.config(THREE_AN_HOUR + '[run]\ntime = "30m"')
    supervisor = rig.start()
    client = rig.connect()
    assert allowed(client) == 3
    inject("sleep", 7200)
    assert allowed(client) == 3
    supervisor.terminate()
    assert supervisor.wait() == 143 and rig.records("end")[0]["report"]["seconds"] < 1800


def mount(rig, options):
    rig.state.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"{options},mode=700", "none", rig.state], check=True)


def fill_the_disk(rig):
    mount(rig, "size=400k")
    done = rig.run(f"""
        with open({str(rig.state / "filler")!r}, "wb", 0) as filler:
            filler.write(bytes(500_000))
        ask = connect()
        while True:
            print(ask(op="act", kind="post")["verdict"], flush=True)
        """)
    allowed = done.stdout.count("allow")
    assert done.returncode == 124 and 0 < allowed <= len(rig.records("act")) <= allowed + 1
    assert "No space left" in rig.sentinel()["reason"]
    assert rig.run("print('ran')").stdout == ""
    (rig.state / "filler").unlink()
    assert rig.cli("resume").returncode == 0 and rig.run("print('ran')").stdout == "ran\n"


def start_read_only(rig):
    mount(rig, "ro")
    done = rig.run("print('ran')")
    assert (done.returncode, done.stdout) == (125, "") and "Read-only file system" in done.stderr


@pytest.mark.parametrize("scenario", [fill_the_disk, start_read_only])
def test_a_disk_that_takes_nothing_more_never_means_allowed(scenario):
    need(IS_ROOT, "only root can mount a file system")
    inside(scenario)
