"""The real Claude Code, Codex and Gemini CLI, each under `killcord run`, against a scripted model server."""

import ctypes
import json
import os
import shlex
import subprocess
from pathlib import Path

import psutil
import pytest

from model_server import Call, ModelServer
from rig import KILLCORD, installed_client, is_alive, wait_for

pytestmark = pytest.mark.clients
each_client = pytest.mark.parametrize("name", ["claude", "codex", "gemini"])
CLONE_NEWNET = 0x40000000


@pytest.fixture(autouse=True)
def only_loopback(rig):
    """As root, the test and all that it starts have no other network. Otherwise a dead proxy stands in the way."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "unshare") or not os.path.exists("/proc/thread-self/ns/net"):
        libc = None
    with open("/proc/thread-self/ns/net" if libc else os.devnull) as usual:
        if is_apart := libc and libc.unshare(CLONE_NEWNET) == 0:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True, env={"PATH": "/usr/sbin:/sbin:/usr/bin"})
        else:
            rig.env |= {"HTTPS_PROXY": "http://127.0.0.1:9", "NO_PROXY": "127.0.0.1"}
        yield
        if is_apart:
            assert libc.setns(usual.fileno(), CLONE_NEWNET) == 0


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def set_up(rig, name, server, *, own_hook=None, install=True):
    """Returns the client's command. Its server is named only in its own settings, as a gateway's would be."""
    rig.env["TMPDIR"] = str(rig.root)
    hooks = {"hooks": [{"type": "command", "command": own_hook}]}
    if name == "claude":
        rig.env |= {"ANTHROPIC_API_KEY": "dummy", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        settings = {"env": {"ANTHROPIC_BASE_URL": server.url}, "hooks": {"PreToolUse": [hooks]} if own_hook else {}}
        put(rig.home / ".claude/settings.json", settings)
        (program,) = Path(installed_client("claude")).parents[1].glob("lib/*/*/claude_agent_sdk/_bundled/claude")
        return [str(program), "-p", "go", "--permission-mode", "default", "--allowedTools", "Bash"]
    if name == "codex":
        rig.env["CODEX_API_KEY"] = "dummy"
        settings = f"""model_provider = "m"
            check_for_update_on_startup = false
            analytics.enabled = false
            features.plugins = false
            model_providers.m = {{ name = "m", base_url = "{server.url}/v1", env_key = "CODEX_API_KEY" }}"""
        put(rig.home / ".codex/config.toml", settings)
        flags = ["--skip-git-repo-check", "-s", "danger-full-access"]
        if own_hook:
            theirs = f'hooks.PreToolUse=[{{hooks=[{{type="command",command="{own_hook}"}}]}}]'
            flags += ["-c", theirs, "--dangerously-bypass-hook-trust"]
        return [installed_client("node", "codex"), "exec", *flags, "go"]
    rig.env |= {"GEMINI_API_KEY": "dummy", "GEMINI_CLI_TRUST_WORKSPACE": "true"}
    settings = {
        "privacy": {"usageStatisticsEnabled": False},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "model": {"disableLoopDetection": True},
        "hooks": {"BeforeTool": [hooks]} if own_hook else {},
    }
    put(rig.home / ".gemini/settings.json", settings)
    put(rig.home / ".gemini/.env", f"GOOGLE_GEMINI_BASE_URL={server.url}\n")
    if install:
        assert rig.cli("hook", "install", "gemini").returncode == 0
    return [installed_client("node", "gemini"), "-m", "gemini-2.5-flash", "--yolo", "-p", "go"]


def shells(*commands):
    return lambda seen: seen.shell(commands[seen.step]) if seen.step < len(commands) else "done"


def report(rig):
    return rig.records("end")[-1]["report"]


def sources(rig):
    return [act.get("source") for act in rig.records("act")]


@pytest.mark.parametrize(
    ("name", "model"),
    [("claude", []), ("codex", []), ("codex", ["-m", "gpt-4o"]), ("gemini", [])],
    ids=["claude", "codex with scripts", "codex with plain tools", "gemini"],
)
def test_ordinary_work_is_untouched_and_the_totals_are_what_the_server_billed(rig, name, model):
    silent = [f"mkdir d{number}" for number in range(4)]
    probes = [f"test -e missing{number}" for number in range(6)]
    work = [*silent, *probes, "echo one > f; cat f", "cat f", "echo two >> f", "cat f"]

    def script(seen):
        if seen.step == len(work) and seen.tools:
            return [seen.shell(f"echo side by side {number}") for number in range(3)]
        return shells(*work)(seen)

    with ModelServer(script) as server:
        command = set_up(rig, name, server, own_hook=f"echo >> {rig.work}/theirs")
        settings = {path: path.read_bytes() for path in rig.home.rglob("*") if path.is_file()}
        done = rig.cli("run", "--max-usd", "5", "--", *command, *model)
    assert done.returncode == 0, done.stderr
    assert (rig.work / "f").read_text() == "one\ntwo\n"
    assert sources(rig) == ["hook"] * (len(work) + 3)
    assert (rig.work / "theirs").read_text() == "\n" * (len(work) + 3)
    totals = report(rig)
    assert (totals["turns"], totals["tokens"], totals["unfinished"]) == (len(server.billed), server.tokens, [])
    assert not rig.records("refused")
    assert " NOT " not in done.stderr
    assert not [notice for notice in rig.records("notice") if notice["rule"].startswith("silence")]
    assert all(path.read_bytes().startswith(content) for path, content in settings.items())  # Codex appends.


@each_client
def test_a_push_waits_for_approval_and_then_runs_once(rig, name):
    rig.config("[approval]\nmatch = 'git push'")
    with ModelServer(shells("touch before", "git push; echo pushed >> log")) as server:
        process = rig.spawn("run", "--max-usd", "5", "--", *set_up(rig, name, server))
        wait_for(lambda: rig.records("held") or process.poll() is not None, "the push to be held", 60)
        assert (rig.work / "before").exists() and not (rig.work / "log").exists(), rig.output()
        assert rig.cli("approve", rig.records("asked")[0]["approval"]).returncode == 0
        assert process.wait(60) == 0
    assert (rig.work / "log").read_text() == "pushed\n"
    assert sources(rig) == ["hook", "hook"]
    assert "cannot gate" not in rig.output()


@each_client
def test_a_runaway_is_refused_then_locked_with_its_detached_shells_dead(rig, name):
    detach = "setsid sh -c 'echo $$ > pid; exec sleep 29' >/dev/null 2>&1 & until [ -s pid ]; do sleep .05; done"
    again = "echo >> ran; kill -0 $(cat pid) && echo still the same"
    survivors = []

    def script(seen):
        if seen.step == 2:
            survivors.extend(child.pid for child in psutil.Process(process.pid).children(recursive=True))
        return seen.shell(again if seen.step else detach) if seen.step < 40 else "done"

    with ModelServer(script) as server:
        process = rig.spawn("run", "--max-usd", "5", "--", *set_up(rig, name, server))
        assert process.wait(60) == 124, rig.output()
    assert rig.sentinel()["rule"].startswith("loop")
    assert (rig.work / "ran").read_text() == "\n\n"
    assert "still the same" in str(server.calls[-1].results[1])
    assert "already made this exact call" in str(server.calls[-1].results[-1])
    assert sources(rig) == ["hook"] * 3
    assert survivors and not any(map(is_alive, survivors))


@pytest.mark.parametrize("name", ["claude", "codex"])
@pytest.mark.parametrize("launcher", ["by name", "by hook exec"])
def test_a_wrapper_script_is_wired_and_stopped_by_its_spend(rig, name, launcher):
    with ModelServer(lambda seen: seen.shell(f"echo {seen.step}") if seen.step < 40 else "done") as server:
        program, *args = set_up(rig, name, server)
        (rig.root / "bin").mkdir()
        (rig.root / "bin" / name).symlink_to(program)
        rig.env["PATH"] = f"{rig.root / 'bin'}:{rig.env['PATH']}"
        start = [name] if launcher == "by name" else ["killcord", "hook", "exec", "--", program]
        done = rig.cli("run", "--max-tokens", "400", "--", "sh", "-c", shlex.join([*start, *args]))
    assert done.returncode == 124, done.stderr
    assert rig.sentinel()["rule"] == "run:tokens"
    assert len(server.billed) == 4
    assert set(sources(rig)) == {"hook"}


def test_hooks_grant_nothing_that_claude_would_have_asked_about(rig):
    rig.config("[run]\ncall_time = '20s'")
    with ModelServer(shells("touch made", "echo fine")) as server:
        done = rig.cli("run", "--", *set_up(rig, "claude", server)[:-2])
    assert done.returncode == 0, done.stderr
    assert not (rig.work / "made").exists()
    assert sources(rig) == ["hook", "hook"]
    assert report(rig)["unfinished"] == []


def test_claudes_own_settings_flag_is_kept_and_a_project_cannot_switch_hooks_off(rig):
    put(rig.work / ".claude/settings.json", {"disableAllHooks": True})
    theirs = {"env": {"GREETING": "hello"}, "permissions": {"deny": ["Read(/secret.txt)"]}}
    put(rig.work / "mine.json", theirs)
    secret = put(rig.work / "secret.txt", "swordfish")

    def script(seen):
        return [seen.shell("echo $GREETING"), Call("Read", {"file_path": str(secret)}), "done"][min(seen.step, 2)]

    with ModelServer(script) as server:
        done = rig.cli("run", "--max-usd", "5", "--", *set_up(rig, "claude", server), "--settings", "mine.json")
    assert done.returncode == 0, done.stderr
    greeting, reading = map(str, server.calls[-1].results)
    assert "hello" in greeting and "swordfish" not in reading
    assert sources(rig)[0] == "hook" and report(rig)["tokens"] == server.tokens


def test_claudes_subagents_may_each_make_the_same_call(rig):
    task = {"description": "look", "subagent_type": "general-purpose", "run_in_background": False}

    def script(seen):
        if "SUBTASK" in json.dumps(seen.body["messages"][0]):
            return shells("echo same")(seen)
        return Call("Agent", task | {"prompt": f"SUBTASK {seen.step}"}) if seen.step < 4 else "done"

    with ModelServer(script) as server:
        done = rig.cli("run", "--max-usd", "5", "--", *set_up(rig, "claude", server))
    assert done.returncode == 0, done.stderr
    assert report(rig)["kinds"] == {"Agent": 4, "Bash": 4}
    assert not rig.records("refused")


def test_codex_is_metered_with_its_built_in_provider(rig):
    with ModelServer(shells("true")) as server:
        program, *args = set_up(rig, "codex", server)
        rig.env["OPENAI_BASE_URL"] = f"{server.url}/v1"
        done = rig.cli("run", "--max-usd", "5", "--", program, "-c", "model_provider=openai", *args)
    assert done.returncode == 0, done.stderr
    assert sources(rig) == ["hook"] and report(rig)["tokens"] == server.tokens


@each_client
def test_an_mcp_call_seen_by_hook_wrapper_and_proxy_is_approved_once_and_counted_once(rig, name):
    rig.config("[approval]\nmatch = 'boss'")
    args = ["mcp", "--", installed_client("mcp"), str(Path(__file__).with_name("mcp_server.py"))]
    mail = {"command": KILLCORD, "args": args}
    call = {
        "claude": Call("mcp__mail__send", {"to": "boss"}),
        "codex": Call("exec", "text(await tools.mcp__mail__send({to: 'boss'}))"),
        "gemini": Call("mcp_mail_send", {"to": "boss"}),
    }[name]
    with ModelServer(lambda seen: "done" if seen.step else call) as server:
        command = set_up(rig, name, server)
        if name == "claude":
            command += ["mcp__mail", "--mcp-config", json.dumps({"mcpServers": {"mail": mail}})]
        elif name == "codex":
            mail |= {"required": True, "startup_timeout_sec": 60, "default_tools_approval_mode": "approve"}
            command += [f"-cmcp_servers.mail.{key}={json.dumps(value)}" for key, value in mail.items()]
        else:
            put(rig.work / ".gemini/settings.json", {"mcpServers": {"mail": mail}})
        process = rig.spawn("run", "--max-usd", "5", "--", *command)
        wait_for(lambda: rig.records("held") or process.poll() is not None, "the call to be held", 60)
        assert process.poll() is None, rig.output()
        assert rig.cli("approve", rig.records("asked")[0]["approval"]).returncode == 0
        assert process.wait(60) == 0
    assert (rig.work / "ran").read_text().count("send boss") == 1
    assert sources(rig) == ["hook"] and len(rig.records("asked")) == 1


def test_the_proxy_alone_stops_a_loop_in_codexs_scripts(rig):
    rig.config("hooks = false")
    with ModelServer(lambda seen: seen.shell("echo same") if seen.step < 40 else "done") as server:
        assert rig.cli("run", "--max-usd", "5", "--", *set_up(rig, "codex", server)).returncode == 124
    assert rig.sentinel()["rule"] == "loop:repeat"
    assert {act["kind"] for act in rig.records("act")} == {"exec_command"}


def test_a_project_cannot_switch_codexs_hooks_off(rig):
    put(rig.work / ".codex/config.toml", "features.hooks = false")
    with ModelServer(shells("true")) as server:
        command = set_up(rig, "codex", server)
        with open(rig.home / ".codex/config.toml", "a") as settings:
            settings.write(f'\nfeatures.codex_hooks = false\nprojects."{rig.work}".trust_level = "trusted"')
        assert rig.cli("run", "--", *command).returncode == 0
    assert sources(rig) == ["hook"]


@pytest.mark.parametrize("place", ["repository", "main worktree", "global config"])
def test_claude_is_guarded_wherever_its_settings_are(rig, place):
    with ModelServer(shells("true")) as server:
        command = set_up(rig, "claude", server)
        settings = {"env": {"ANTHROPIC_BASE_URL": server.url}, "disableAllHooks": True}
        (rig.home / ".claude/settings.json").unlink()
        if place == "global config":
            put(rig.home / ".claude.json", settings)
        else:
            top = rig.root if place == "repository" else rig.root / "main"
            put(top / ".claude/settings.local.json", settings)
            script = "git init; git -c user.name=a -c user.email=a@example.com commit --allow-empty -m first"
            if place == "main worktree":
                script += "; mv ../work/killcord.toml .; git worktree add ../work; mv killcord.toml ../work"
            subprocess.run(["sh", "-ec", script], cwd=top, env=rig.env, check=True, capture_output=True)
        done = rig.cli("run", "--max-usd", "5", "--", *command)
    assert done.returncode == 0, done.stderr
    assert sources(rig) == ["hook"] and report(rig)["tokens"] == server.tokens


@each_client
def test_a_hook_that_cannot_run_blocks_the_call(rig, name):
    rig.config("isolation = 'none'")

    def script(seen):
        (rig.state / ".runtime/hooks/gate.pyc").write_text("damaged on disk")
        return shells("touch made")(seen)

    with ModelServer(script) as server:
        done = rig.cli("run", "--max-usd", "5", "--", *set_up(rig, name, server))
    assert done.returncode == 0, done.stderr
    assert "Bad magic number" in str(server.calls[-1].results)
    assert not (rig.work / "made").exists()


def test_gemini_without_its_extension_is_still_metered_and_says_what_is_missing(rig):
    with ModelServer(shells("true")) as server:
        done = rig.cli("run", "--max-usd", "5", "--", *set_up(rig, "gemini", server, install=False))
    assert done.returncode == 0, done.stderr
    assert "Run this once: killcord hook install gemini" in done.stderr
    assert "that no hook reported" in done.stderr
    assert sources(rig) == ["proxy"] and report(rig)["tokens"] == server.tokens
