"""What `run` changes in a client's start, seen by stand-ins that record their arguments and environment."""

import json
import os
import sys
import tempfile
import tomllib

import pytest

from killcord.hooks.client import find
from rig import Rig, need

GATEWAY = "http://127.0.0.1:9/gateway"


def start(rig, name, *args, flags=("--max-usd", "5"), through=()):
    """Returns the arguments and environment that the client got, and what killcord said."""
    program = rig.root / "bin" / name
    program.parent.mkdir(exist_ok=True)
    source = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    program.write_text(f"#!{sys.executable} -IS\n{source}")
    program.chmod(0o755)
    done = rig.cli("run", *flags, "--", *through, name, *args, env=rig.env | {"PATH": f"{program.parent}:/nowhere"})
    assert done.returncode == 0, done.stderr
    return *json.loads(done.stdout), done.stderr


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def codex_settings(args):
    flags = [args[at + 1] for at, word in enumerate(args) if word == "-c"]
    return {flag.partition("=")[0]: flag.partition("=")[2].strip('"') for flag in flags}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("claude -p codex", ("claude", 1)),
        ("/opt/bin/codex exec", ("codex", 1)),
        ("npx -y @google/gemini-cli@0.72.0 -p go", ("gemini", 3)),
        ("npx -p @openai/codex codex exec", ("codex", 4)),
        ("timeout 1h node /lib/codex.js", ("codex", 4)),
        ("python bot.py --model claude", None),
        ("npx other --agent claude", None),
        ("claude-monitor", None),
    ],
)
def test_a_client_is_recognised_in_a_command(command, expected):
    assert find(command.split()) == expected


def test_claudes_arguments_are_left_alone_when_nothing_needs_overriding(rig):
    rig.env["CLAUDE_CODE_PLUGIN_DIRS"] = "/theirs"
    args, env, _ = start(rig, "claude", "--settings", "{}", "-p", "go")
    assert args == ["--settings", "{}", "-p", "go"]
    assert env["CLAUDE_CODE_PLUGIN_DIRS"].startswith("/theirs:")


def test_with_hooks_off_and_no_proxy_nothing_is_wired(rig):
    rig.config("hooks = false")
    args, env, _ = start(rig, "codex", "exec", "go", flags=())
    assert args == ["exec", "go"] and "CLAUDE_CODE_PLUGIN_DIRS" not in env


@pytest.mark.parametrize("command", [["claude", "--bare"], ["codex", "--disable", "hooks"], ["gemini"]])
def test_a_client_whose_hooks_are_off_is_announced(rig, command):
    assert "tool calls are NOT checked" in start(rig, *command, flags=())[2]


@pytest.mark.parametrize(
    ("name", "file", "settings", "advice"),
    [
        ("claude", ".claude/settings.json", {"env": {"CLAUDE_CODE_SIMPLE": "1"}}, "CLAUDE_CODE_SIMPLE turns"),
        ("gemini", ".gemini/settings.json", {"tools": {"sandbox": "docker"}}, "Turn the sandbox off"),
        (
            "gemini",
            ".gemini/extensions/extension-enablement.json",
            {"killcord": {"overrides": ["!/*", "/elsewhere/*"]}},
            "gemini extensions enable killcord",
        ),
    ],
)
def test_a_setting_that_keeps_hooks_from_firing_is_named(rig, name, file, settings, advice):
    rig.cli("hook", "install", name)
    put(rig.home / file, json.dumps(settings))
    said = start(rig, name, flags=())[2]
    assert advice in said and "are checked by hooks" not in said


def test_a_projects_own_dotenv_does_not_get_claudes_calls_refused(rig):
    put(rig.work / ".env", f"ANTHROPIC_BASE_URL={GATEWAY}")
    _, env, said = start(rig, "claude")
    assert "WARNING" not in said and "gateway" not in env["ANTHROPIC_BASE_URL"]


def test_an_untrusted_folder_cannot_choose_where_the_key_goes(rig):
    put(rig.work / ".claude/settings.json", json.dumps({"env": {"ANTHROPIC_BASE_URL": GATEWAY}}))
    put(rig.work / ".gemini/.env", f"GOOGLE_GEMINI_BASE_URL={GATEWAY}")
    args, env, said = start(rig, "claude")
    assert args == [] and "gateway" not in env["ANTHROPIC_BASE_URL"] and "NOT counted" in said
    assert "gateway" not in start(rig, "gemini")[1]["GOOGLE_GEMINI_BASE_URL"]
    put(rig.home / ".claude.json", json.dumps({"projects": {str(rig.work): {"hasTrustDialogAccepted": True}}}))
    put(rig.home / ".gemini/trustedFolders.json", json.dumps({str(rig.root): "TRUST_FOLDER"}))
    assert start(rig, "claude")[0][0] == "--settings"
    assert start(rig, "gemini")[1]["GOOGLE_GEMINI_BASE_URL"].endswith("/gateway")


@pytest.mark.parametrize(
    ("auth", "path"), [({"OPENAI_API_KEY": "dummy"}, "/v1"), ({"tokens": {"a": "dummy"}}, "/backend-api/codex")]
)
def test_codex_is_routed_to_the_server_that_its_login_belongs_to(rig, auth, path):
    put(rig.home / ".codex/auth.json", json.dumps(auth))
    args, env, _ = start(rig, "codex")
    url = codex_settings(args)["openai_base_url"]
    assert url.startswith(env["KILLCORD_PROXY"]) and url.endswith(path)


def test_codex_is_not_rerouted_on_a_guess(rig):
    args, _, said = start(rig, "codex")
    assert "openai_base_url" not in codex_settings(args) and "NOT counted" in said
    rig.env["CODEX_API_KEY"] = "dummy"
    wrapper = ["/bin/sh", "-c", f'"$0" -c openai_base_url={GATEWAY}']
    args, _, said = start(rig, "codex", through=wrapper)
    assert codex_settings(args)["openai_base_url"] == GATEWAY and "NOT counted" in said


def test_codex_keeps_hooks_given_by_flag_and_trusts_only_ours(rig):
    theirs = 'hooks.PreToolUse=[{hooks=[{type="command",command="theirs"}]}]'
    args, _, _ = start(rig, "codex", "exec", "-c", theirs, "--", "-c", flags=())
    assert args[:3] + args[7:] == ["exec", "-c", theirs, "--", "-c"]
    hooks = tomllib.loads(args[4])["hooks"]
    assert hooks["PreToolUse"][0]["hooks"][0]["command"] == "theirs"
    assert [key[-16:] for key in hooks["state"] if "pre_tool_use" in key] == ["pre_tool_use:1:0"]


def test_hooks_work_for_an_agent_that_runs_as_another_user():
    need(os.geteuid() == 0, "needs root")
    event = json.dumps({"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": {}})
    with tempfile.TemporaryDirectory() as folder, Rig(folder) as rig:
        os.chmod(folder, 0o755)
        rig.config("user = 'nobody'")
        script = 'cat "$CLAUDE_CODE_PLUGIN_DIRS/hooks/hooks.json" && eval "$GEMINI_CLI_KILLCORD"'
        rig.env["PYTHONDONTWRITEBYTECODE"] = "1"  # This umask would leave private bytecode in the checkout.
        done = rig.cli("run", "--", "sh", "-c", script, input=event, umask=0o077)
        assert done.returncode == 0, done.stderr
        assert [act["kind"] for act in rig.records("act")] == ["Bash"]
