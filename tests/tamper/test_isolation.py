"""Each level says what it does, refuses where it cannot be had, and leaves ordinary work alone."""

import ensurepip
import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
import zipfile
from pathlib import Path

import psutil
import pytest

from model_server import ModelServer
from rig import is_alive, need, wait_for
from sandbox import inside, need_landlock, need_namespaces, need_nobody, open_rig

STRICT = ("--isolation", "strict")
USERS = pytest.mark.parametrize("ordinary", [True, False], ids=["ordinary", "as is"])


@pytest.mark.parametrize(("level", "can_signal"), [("auto", False), ("none", True)])
def test_the_start_line_says_whether_the_agent_can_signal_killcord(rig, level, can_signal):
    need_landlock()
    done = rig.run("os.kill(os.getppid(), 0)", "--isolation", level)
    assert (done.returncode == 0) == can_signal
    assert f'isolation = "{level}": the agent {"can" if can_signal else "cannot"} signal' in done.stderr


def test_auto_says_when_the_kernel_cannot_scope_signals(rig):
    need(shutil.which("strace"), "strace is not installed")
    lacking = ["strace", "-o", os.devnull, "-e", "inject=landlock_create_ruleset:error=ENOSYS"]
    assert rig.spawn("run", *rig.agent("os.kill(os.getppid(), 0)"), prefix=lacking).wait(20) == 0
    assert 'isolation = "auto" is skipped, as this system has no Landlock' in rig.output()


WORK = {
    "git": "git init -q repo && cd repo && git -c user.name=a -c user.email=a@b commit -q --allow-empty -m worked"
    " && git clone -q . ../copy && git -C ../copy log",
    "pip": f"{sys.executable} $PIP install -q --no-index --target site tiny-1-py3-none-any.whl"
    f" && PYTHONPATH=site {sys.executable} -m tiny",
    "node": """node -e "child_process.spawn('sleep', ['29']).on('exit', () => console.log('worked')).kill()" """,
    "chromium": "chromium --headless --disable-background-networking --host-resolver-rules='MAP * ~NOTFOUND'"
    """ --dump-dom 'data:text/html,<script>document.write("wor" + "ked")</script>'""",
    "bwrap": "bwrap --unshare-all --ro-bind / / --dev /dev --proc /proc sh -c '[ $$ = 2 ] && echo worked'",
    "ssh": "ssh -F /dev/null -i key -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -p $PORT"
    " guest@127.0.0.1 echo worked",
}


def prepare_pip(rig):
    wheels = sysconfig.get_config_var("WHEEL_PKG_DIR") or Path(ensurepip.__file__).with_name("_bundled")
    rig.env["PIP"] = f"{next(Path(wheels).glob('pip-*.whl'))}/pip"
    with zipfile.ZipFile(rig.work / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('worked')")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")


def prepare_ssh(rig):
    """An sshd for one loopback connection, with a scratch key. It sees its own /etc/passwd, whose user has a shell."""
    key, passwd = rig.work / "key", rig.work / "passwd"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    passwd.write_text(f"guest:*:{os.getuid()}:{os.getgid()}::{rig.home}:/bin/sh\n")
    private = ["bwrap", "--dev-bind", "/", "/", "--ro-bind", passwd, "/etc/passwd"]
    sshd = ["/usr/sbin/sshd", "-ie", "-f/dev/null", "-h", key, f"-oAuthorizedKeysFile={key}.pub", "-oStrictModes=no"]
    listener = socket.create_server(("127.0.0.1", 0))
    rig.env["PORT"] = str(listener.getsockname()[1])

    def serve():
        with listener.accept()[0] as client:
            subprocess.run([*private, *sshd], stdin=client, stdout=client, env=rig.env)

    threading.Thread(target=serve, daemon=True).start()


def do_work(rig, level, name):
    rig.env["TMPDIR"] = str(rig.home)
    globals().get(f"prepare_{name}", id)(rig)
    done = rig.cli("run", "--isolation", level, "--", "sh", "-c", WORK[name])
    assert (done.returncode, "worked" in done.stdout) == (0, True), done.stderr
    assert "cannot signal" in done.stderr or "own PID" in done.stderr


@pytest.mark.parametrize("name", WORK)
@pytest.mark.parametrize("level", ["auto", "strict"])
def test_ordinary_work_runs(level, name):
    need_landlock()
    for program in {"pip": [], "ssh": ["ssh", "sshd", "bwrap"]}.get(name, [name]):
        need(shutil.which(program, path="/usr/local/bin:/usr/bin:/usr/sbin"), f"{program} is not installed")
    inside(do_work, level, name, ordinary=True)


def reach_killcord(rig, settings):
    """Through the shim and the proxy, from the agent and again from a PID namespace that it made."""
    with ModelServer() as model:
        rig.config(f"proxy = true\n{settings}")
        rig.env |= {"OPENAI_BASE_URL": f"{model.url}/v1", "OPENAI_API_KEY": "dummy"}
        source = """
            import agent_shim, urllib.request
            agent_shim.act("post")
            body = json.dumps({"model": "gpt-4o", "messages": [{"role": "user", "content": str(os.getpid())}]})
            url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
            urllib.request.urlopen(urllib.request.Request(url, body.encode(), {"Content-Type": "application/json"}))
            if os.getpid() != 1:
                subprocess.run(["unshare", "--map-current-user", "--pid", "--fork", *sys.orig_argv], check=True)
        """
        os.umask(0o077)  # As a service may have. It must not leave private bytecode in the checkout.
        rig.env["PYTHONDONTWRITEBYTECODE"] = "1"
        command = rig.agent(source)
        (rig.work / "agent.py").chmod(0o644)
        done = rig.cli("run", *command)
    assert done.returncode == 0, done.stderr
    assert (len(rig.records("act")), len(rig.records("turn"))) == (2, 2)


@pytest.mark.parametrize(
    ("settings", "ordinary"),
    [
        ('isolation = "auto"', True),
        ('isolation = "strict"', True),
        ('isolation = "strict"', False),
        ('user = "nobody"', False),
        ('user = "nobody"\nisolation = "strict"', False),
    ],
)
def test_the_shim_and_the_proxy_are_reachable(settings, ordinary):
    if "user" in settings:
        need_nobody()
    inside(reach_killcord, settings, ordinary=ordinary)


def look_around(rig):
    """The config and the state folder are reached through links, as dotfile managers arrange."""
    (rig.root / "real").mkdir()
    (rig.root / "link").symlink_to("real")
    rig.state = rig.root / "link" / "state"
    rig.config('isolation = "strict"\n[alerts]\nurls_file = "secret"')
    (rig.work / "killcord.toml").rename(rig.home / "dotfile.toml")
    (rig.work / "killcord.toml").symlink_to(rig.home / "dotfile.toml")
    (rig.work / "secret").write_text("# hidden")
    done = rig.run(f"""
        import killcord, msgspec
        for path in ({str(rig.state)!r}, "killcord.toml", killcord.__file__, msgspec.__file__, os.__file__,
                     sys.executable, "/sys/fs/cgroup", os.path.expanduser("~/.local/state/killcord")):
            assert os.statvfs(path).f_flag & os.ST_RDONLY, path
        for path in ("killcord.toml", "secret", "../link", "../real", "../home", "../work", {str(rig.root)!r}):
            try:
                os.rename(path, path + "2")
                sys.exit(path + " was renamed")
            except OSError:
                pass
        assert os.listdir({str(rig.state)!r}) == [".runtime"]
        assert open("secret").read() == ""
        assert sorted(filter(str.isdigit, os.listdir("/proc"))) == ["1", "2"]
        for folder in (".", "../home", ".."):
            open(folder + "/written", "w").close()
    """)
    assert done.returncode == 0, done.stderr


@USERS
def test_what_a_strict_agent_can_see_and_change(ordinary):
    inside(look_around, ordinary=ordinary)


def test_a_strict_tree_dies_even_if_supervisor_and_guardian_die_together(rig):
    need_namespaces()
    process = rig.start("os.fork() or os.setsid(); ready(str(os.getpid())); ready(); time.sleep(29)", *STRICT)
    rig.pid("3")
    everyone = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGSTOP)
    next(it for it in everyone if it.name() == "killcord-guard").kill()
    process.kill()
    wait_for(lambda: not any(is_alive(it.pid) for it in everyone))
    assert rig.cli("run", "--", "true").returncode == 124


def test_strict_passes_on_the_exit_status_and_signals(rig):
    need_namespaces()
    assert rig.run("sys.exit(7)", *STRICT).returncode == 7
    process = rig.start("ready(); time.sleep(29)", *STRICT)
    process.terminate()
    assert process.wait(20) == 128 + signal.SIGTERM


def start_without_namespaces(rig, flags):
    barred = ["bwrap", "--unshare-user", "--disable-userns", "--dev-bind", "/", "/"]
    assert rig.spawn("run", *flags, *STRICT, "--", "touch", "ran", prefix=barred).wait(20) == 125
    assert "user.max_user_namespaces" in rig.output()
    assert not (rig.work / "ran").exists()
    assert rig.sentinel() is None


@pytest.mark.parametrize("flags", [[], ["--service"]])
def test_strict_refuses_to_start_where_it_cannot_be_had(flags):
    need(shutil.which("bwrap"), "bwrap is not installed")
    inside(start_without_namespaces, flags, ordinary=True)


def test_user_runs_the_agent_as_that_user():
    need_nobody()
    with open_rig() as rig:
        rig.config('user = "nobody"')
        done = rig.run("print(*os.getresuid(), *os.getresgid(), *os.getgroups(), os.environ['HOME'])")
    nobody = pwd.getpwnam("nobody")
    assert done.stdout.split() == [str(nobody.pw_uid)] * 3 + [str(nobody.pw_gid)] * 4 + [nobody.pw_dir]
    assert 'user = "nobody"' in done.stderr


def name_a_user(rig, name):
    rig.config(f'user = "{name}"')
    done = rig.cli("run", "--", "true")
    assert done.returncode == 125
    return done.stderr


@pytest.mark.parametrize(
    ("name", "cause"), [("no-such", "no such user"), ("root", "protects nothing"), ("daemon", "to run as root")]
)
def test_a_user_that_cannot_be_had_stops_the_start(name, cause):
    assert cause in inside(name_a_user, name, ordinary=True)
