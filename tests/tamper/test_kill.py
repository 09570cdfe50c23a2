"""The kill reaches every process, and the supervisor and the guardian each cover for the other."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from killcord.process import leftovers, tree
from rig import KILLCORD, is_alive, need, wait_for
from sandbox import AS_NOBODY, PID_NAMESPACE, inside, need_namespaces, need_nobody, open_rig

FAMILY = """
def child(name, *steps):
    if not os.fork():
        for step in steps:
            step()
        signal.alarm(29); ready(name); time.sleep(29); os._exit(0)
child("plain")
child("deaf", lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN))
child("session", os.setsid)
child("daemon", os.setsid, lambda: os.fork() and os._exit(0))
NAMES = ("plain", "deaf", "session", "daemon")
while not all(map(os.path.exists, NAMES)):
    time.sleep(0.01)
ready()
"""
STAY = FAMILY + "time.sleep(29)"
WAYS = pytest.mark.parametrize("way", ["cgroup", "subreaper", "portable"])


def family(rig):
    return [rig.pid(name) for name in ("ready", "plain", "deaf", "session", "daemon")]


def guardian_of(process):
    return next(child for child in psutil.Process(process.pid).children() if child.name() == "killcord-guard")


def freeze(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
        wait_for(lambda pid=pid: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


def kill_both(process):
    guardian = guardian_of(process)
    freeze(process.pid)
    guardian.kill()
    process.kill()
    process.wait()


def each_way(scenario, way):
    """An ordinary user here has no cgroup, and so only the subreaper."""
    if way == "cgroup":
        made = tree.make_cgroup(os.urandom(8).hex())
        need(made, "this user cannot make a cgroup")
        tree.remove_cgroup(made)
    inside(on_way, scenario.__name__, way, ordinary=way != "cgroup")


def on_way(rig, scenario, way):
    if way == "portable":
        rig.env["KILLCORD_PORTABLE"] = "1"
    globals()[scenario](rig)
    assert {"cgroup": "subreaper, cgroup", "subreaper": "subreaper", "portable": "process scan"}[way] in rig.output()
    others = [it for it in psutil.process_iter() if it.pid not in (1, os.getpid())]
    wait_for(lambda: not any(is_alive(it.pid) for it in others), "the namespace to empty")


def a_trip_while_forking(rig):
    process = rig.start(
        FAMILY
        + """
for _ in range(3):
    if not os.fork():
        for _ in range(150):
            if not os.fork():
                os.setsid(); os.execv("/bin/sleep", ["sleep", "29"])
        os._exit(0)
time.sleep(0.03)
connect()(op="observe", signal="lockout")
"""
    )
    assert process.wait(20) == 124
    assert not [it for it in psutil.process_iter() if it.name() == "sleep" and is_alive(it.pid)]
    assert not any(map(is_alive, family(rig)))
    assert rig.sentinel()["survivors"] == []


def a_clean_exit(rig):
    assert rig.start(FAMILY).wait(20) == 0
    assert not any(map(is_alive, family(rig)))
    assert rig.sentinel() is None


def the_supervisor_killed(rig):
    rig.start(STAY).kill()
    wait_for(lambda: not any(map(is_alive, family(rig))))
    assert wait_for(rig.sentinel)["rule"] == "supervisor:died"
    assert rig.cli("run", "--", "true").returncode == 124


def the_guardian_killed(rig):
    process = rig.start(STAY)
    guardian_of(process).kill()
    assert process.wait(20) == 124
    assert not any(map(is_alive, family(rig)))
    assert rig.sentinel()["rule"] == "supervisor:guardian died"


def both_killed(rig):
    kill_both(rig.start(STAY))
    assert is_alive(rig.pid("daemon"))
    assert rig.cli("run", "--", "touch", "second").returncode == 124
    assert not any(map(is_alive, family(rig)))
    assert not (rig.work / "second").exists()
    assert rig.sentinel()["rule"] == "supervisor:died"


@WAYS
@pytest.mark.parametrize(
    "scenario", [a_trip_while_forking, a_clean_exit, the_supervisor_killed, the_guardian_killed, both_killed]
)
def test_nothing_outlives(scenario, way):
    each_way(scenario, way)


def test_a_frozen_guardian_trips(rig):
    process = rig.start(STAY)
    guardian_of(process).suspend()
    assert process.wait(20) == 124
    assert not any(map(is_alive, family(rig)))
    assert rig.sentinel()["rule"] == "supervisor:guardian was frozen"


def test_a_wedged_supervisor_is_killed_with_the_tree(rig):
    (rig.root / "sitecustomize.py").write_text(
        "import signal, threading; signal.signal(signal.SIGPROF, lambda *_: threading.Event().wait(29))"
    )
    process = rig.start(STAY, env=rig.env | {"PYTHONPATH": str(rig.root)})
    process.send_signal(signal.SIGPROF)
    assert process.wait(25) == -signal.SIGKILL
    assert not any(map(is_alive, family(rig)))
    assert rig.sentinel()["rule"] == "supervisor:stopped responding"


def test_with_no_descriptor_to_be_had_the_tree_dies_and_the_lock_is_readable():
    inside(no_descriptors, ordinary=True)


def no_descriptors(rig):
    process = rig.start(STAY)
    for pid in (guardian_of(process).pid, process.pid):
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (0, 0))
    process.kill()
    wait_for(lambda: not any(map(is_alive, family(rig))))
    assert "killcord resume" in wait_for(rig.sentinel)["resume"]


def test_a_supervisor_that_the_machine_holds_up_freezes_the_tree_and_never_locks(rig):
    """It waits in the kernel, as on a slow disk: for a new process that is opening a pipe."""
    os.mkfifo(slow := rig.root / "slow")
    (rig.root / "sitecustomize.py").write_text(
        "import os, signal; signal.signal(signal.SIGPROF, lambda *_: os.posix_spawn("
        f"'/bin/true', ['true'], {{}}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, '{slow}', os.O_RDONLY, 0)]))"
    )
    process = rig.start(STAY, env=rig.env | {"PYTHONPATH": str(rig.root)})
    members = [psutil.Process(pid) for pid in family(rig)]
    process.send_signal(signal.SIGPROF)
    try:
        wait_for(lambda: all(it.status() == psutil.STATUS_STOPPED for it in members))
    finally:
        os.close(os.open(slow, os.O_RDWR))
    wait_for(lambda: all(it.status() == psutil.STATUS_SLEEPING for it in members))
    assert rig.connect().act()["verdict"] == "allow" and not rig.sentinel()


def test_a_closed_lid_never_locks(rig):
    """Everything stands still for longer than either side would wait for the other."""
    process = rig.start("ask = connect(); ask(op='act', kind='x'); ready(); time.sleep(29)", "--limit", "1/1h")
    everyone = [process.pid, rig.pid(), guardian_of(process).pid]
    freeze(*everyone)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(7.5)
    for pid in reversed(everyone):
        os.kill(pid, signal.SIGCONT)
    client = rig.connect()
    assert "run" in client.ask(op="begin")
    assert rig.sentinel() is None
    assert is_alive(rig.pid())
    client.send(op="act", kind="x")
    assert process.wait(20) == 124
    assert rig.sentinel()["rule"].startswith("limit")


def test_a_survivor_is_named():
    """An ordinary user's agent starts a process as root, as it might through sudo."""
    need_nobody()
    inside(an_unkillable_child)


def an_unkillable_child(rig):
    rig.root.chmod(0o777)
    rig.config('isolation = "none"')
    agent = rig.agent("""
        if not os.fork():
            os.setresuid(1, 1, 1); ready("other"); time.sleep(29)
        while not os.path.exists("other"): time.sleep(0.01)
    """)
    process = rig.spawn("run", *agent, prefix=[*AS_NOBODY, "--inh-caps=+setuid", "--ambient-caps=+setuid"])
    assert process.wait(25) == 124
    assert re.match(rf"{rig.pid('other')} \(python", rig.sentinel()["survivors"][0])
    assert f"End them by hand: {rig.pid('other')} " in rig.output()


def test_a_reused_pid_is_never_killed(rig):
    kill_both(rig.start())
    with subprocess.Popen(["sleep", "29"], env=rig.env) as stranger:
        note = json.loads((rig.state / "running.json").read_text())
        (born,) = note["trees"][0]["births"].values()
        assert born != leftovers.birth(stranger.pid)
        note["trees"][0]["births"] = {stranger.pid: born}
        (rig.state / "running.json").write_text(json.dumps(note))
        assert rig.cli("run", "--", "true").returncode == 124
        assert stranger.poll() is None
        stranger.kill()


SPEND_ONE = "print(connect()(op='act', kind='post')['verdict'], flush=True); ready(); time.sleep(29)"
ONE_AN_HOUR = '[[limit]]\nmax = 1\nper = "1h"\non_breach = "deny"'


def assert_unlocked_and_spent(rig, **options):
    again = rig.run("print(connect()(op='act', kind='post')['verdict'])", **options)
    assert (again.returncode, again.stdout) == (0, "deny\n"), again.stderr


@pytest.mark.parametrize("init", [[], ["sh", "-c", '"$@"; exit $?', "init"]], ids=["as PID 1", "under an init"])
def test_a_container_restart_never_locks_and_keeps_the_counters(rig, init):
    need_namespaces()
    rig.config(ONE_AN_HOUR)
    container = rig.start(SPEND_ONE, prefix=[*PID_NAMESPACE, *init])
    cgroup = json.loads((rig.state / "running.json").read_text())["trees"][0]["cgroup"]
    psutil.Process(container.pid).children()[0].kill()
    container.wait(20)
    assert_unlocked_and_spent(rig)
    assert not os.path.exists(cgroup)


@pytest.mark.parametrize("note", ["from another boot", "empty"])
def test_a_power_cut_never_locks_and_keeps_the_counters(rig, note):
    rig.config(ONE_AN_HOUR)
    process = rig.start(SPEND_ONE)
    path = rig.state / "running.json"
    cgroup = json.loads(path.read_text())["trees"][0]["cgroup"]
    kill_both(process)
    wait_for(lambda: not is_alive(rig.pid()))
    tree.remove_cgroup(cgroup)
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    assert boot in path.read_text()
    path.write_text("" if note == "empty" else path.read_text().replace(boot, "0" * len(boot)))
    assert_unlocked_and_spent(rig)


def test_a_shutdown_that_ends_in_sigkill_never_locks(rig):
    rig.config(ONE_AN_HOUR)
    process = rig.start("signal.signal(signal.SIGTERM, lambda *_: ready('asked'))\n" + SPEND_ONE)
    guardian = guardian_of(process)
    guardian.terminate()
    process.terminate()
    rig.pid("asked")
    process.kill()
    wait_for(lambda: not is_alive(guardian.pid))
    assert not is_alive(rig.pid())
    assert_unlocked_and_spent(rig)


@pytest.mark.parametrize("isolation", ["auto", "strict"])
def test_as_pid_1_it_reaps_orphans_passes_sigterm_on_and_trips(rig, isolation):
    need_namespaces()
    source = """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
        orphan = subprocess.check_output("sleep 0.05 >/dev/null & echo $!", shell=True, text=True).strip()
        while os.path.exists("/proc/" + orphan): time.sleep(0.01)
        ready(); time.sleep(29)
    """
    container = rig.start(source, "--isolation", isolation, prefix=PID_NAMESPACE)
    psutil.Process(container.pid).children()[0].terminate()
    assert container.wait(20) == 42
    container = rig.start(STAY, "--isolation", isolation, prefix=PID_NAMESPACE)
    assert rig.cli("trip").returncode == 0
    assert container.wait(20) == 124


def test_a_flood_of_output_does_not_delay_a_trip_or_fill_memory(rig):
    source = "ready()\nwhile True: os.write(1, b'x' * 99 + b'\\n' + b'y' * 65436)"
    process = rig.start(source, "--lockout", "LOCKOUT", stdout=subprocess.DEVNULL)
    agent = psutil.Process(rig.pid())
    wait_for(lambda: agent.io_counters().write_chars > 200 << 20)
    assert psutil.Process(process.pid).memory_info().rss < 100 << 20
    assert rig.cli("trip").returncode == 0
    assert process.wait(20) == 124


@pytest.mark.parametrize("flags", [[], ["--lockout", "LOCKOUT"]], ids=["direct", "relayed"])
def test_a_blocked_reader_delays_neither_decisions_nor_the_kill(rig, flags):
    reader, writer = os.pipe()
    source = "ready()\nwhile True: os.write(1, b'x' * 65535 + b'\\n')"
    process = rig.start(source, *flags, stdout=writer, stderr=writer)
    agent = psutil.Process(rig.pid())
    wait_for(lambda: agent.status() == (psutil.STATUS_STOPPED if flags else psutil.STATUS_SLEEPING))
    assert rig.connect().act()["verdict"] == "allow"
    assert rig.cli("trip").returncode == 0
    assert not is_alive(agent.pid)
    assert process.wait(20) == 124
    os.close(reader)
    os.close(writer)


def test_an_agent_held_for_a_blocked_reader_goes_on_when_it_reads(rig):
    source = "ready()\nfor _ in range(100): os.write(1, b'x' * 65535 + b'\\n')"
    process = rig.start(source, "--lockout", "LOCKOUT", stdout=subprocess.PIPE)
    wait_for(lambda: psutil.Process(rig.pid()).status() == psutil.STATUS_STOPPED)
    assert len(process.communicate(timeout=20)[0]) == 100 << 16
    assert process.returncode == 0


@pytest.mark.parametrize("way", ["exact", "portable"])
def test_loosening_is_refused_from_a_detached_child_with_no_environment(rig, way):
    rig.config('[approval]\nkind = "publish"')
    rig.env |= {"KILLCORD_PORTABLE": "1"} if way == "portable" else {}
    rig.start(f"""
        approval = connect()(op="act", kind="publish")["approval"]
        lines = [f"{KILLCORD} {{words}} --state-dir {rig.state} 2>>said; echo $? >>statuses"
                 for words in ("resume --reset", "reload", "approve " + approval)]
        detach = ["setsid", "-f"] if {way == "exact"} else ["setsid", "-w"]
        subprocess.run([*detach, "sh", "-c", "; ".join([*lines, ": >finished"])], env={{}})
        ready(); time.sleep(29)
    """)
    wait_for((rig.work / "finished").exists)
    assert (rig.work / "statuses").read_text().split() == ["125"] * 3
    assert (rig.work / "said").read_text().count("refused from inside") == 3
    assert not rig.records("resume", "reload", "answered")


@pytest.mark.parametrize("state", ["stopped", "running"])
def test_one_agent_cannot_resume_another(rig, state):
    if state == "running":
        rig.start("ready(); time.sleep(29)", "--service")
    assert rig.cli("trip").returncode == 0
    meddler = ["env", "-i", KILLCORD, "resume", "--state-dir", rig.state]
    done = rig.cli("run", "--name", "other", "--state-dir", rig.root / "other", "--", *meddler)
    assert done.returncode == 125
    assert "refused" in done.stderr
    assert rig.sentinel()


def test_an_agent_may_resume_what_it_ran_itself(rig):
    inner = f"--state-dir {rig.root / 'inner'}"
    script = f"killcord run {inner} -- true && killcord trip {inner} && killcord resume {inner}"
    done = rig.cli("run", "--", "sh", "-c", script)
    assert done.returncode == 0, done.stderr


def test_only_the_tree_and_the_owner_can_use_the_socket():
    need_nobody()
    knock = "import socket, sys; s = socket.socket(1); s.connect(sys.argv[1]); print(s.recv(999))"
    for settings, answer in (("", "Permission denied"), ('user = "nobody"', "owner may use this socket")):
        with open_rig() as rig:
            rig.config(settings)
            rig.start("assert connect()(op='act', kind='x')['verdict'] == 'allow'; ready(); time.sleep(29)")
            path = json.loads((rig.state / "supervisor.json").read_text())["socket"]
            command = [*AS_NOBODY, sys.executable, "-c", knock, path]
            stranger = subprocess.run(command, env=rig.env, capture_output=True, text=True, timeout=20)
            assert answer in stranger.stdout + stranger.stderr
            assert rig.connect().act()["verdict"] == "allow"
