"""The hook as `run` wires it, fed the events that the clients send."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import wait_for

SAVE_ENVIRONMENT = 'json.dump(dict(os.environ), open("env", "w")); ready(); time.sleep(29)'
each_client = pytest.mark.parametrize("client", ["claude", "codex", "gemini"])


class Hooks:
    def __init__(self, rig, config=""):
        rig.config(config)
        self.rig, self.process = rig, rig.start(SAVE_ENVIRONMENT)
        self.command = json.loads((rig.work / "env").read_text())["KILLCORD_HOOK"]

    def fire(self, event, client="claude", hold="3600"):
        command = self.command.replace(" CLIENT 3600 ", f" {client} {hold} ")
        data = event if isinstance(event, bytes) else json.dumps(event).encode()
        return subprocess.run(command, shell=True, input=data, capture_output=True, env={}, timeout=25)

    def call(self, number, tool, args, response, **fields):
        """Returns whether the call was allowed."""
        event = {"tool_name": tool, "tool_input": args, "tool_use_id": f"t{number}", **fields}
        if self.fire(event | {"hook_event_name": "PreToolUse"}).returncode:
            return False
        assert self.fire(event | {"hook_event_name": "PostToolUse", "tool_response": response}).returncode == 0
        return True


def before(command, client="claude", call="t1"):
    if client == "gemini":
        return {"hook_event_name": "BeforeTool", "tool_name": "run_shell_command", "tool_input": {"command": command}}
    return {
        "hook_event_name": "PreToolUse",
        "tool_name": "Bash",
        "tool_input": {"command": command},
        "tool_use_id": call,
    }


def reason_for_blocking(done, client):
    answer = json.loads(done.stdout)
    inner = answer if client == "gemini" else answer["hookSpecificOutput"]
    assert (done.returncode, inner.get("decision") or inner["permissionDecision"]) == (2, "deny")
    assert (inner.get("reason") or inner["permissionDecisionReason"]) == done.stderr.decode().strip()
    assert client != "codex" or "continue" not in answer
    return done.stderr.decode()


def test_an_account_on_hold_locks_and_a_rate_limit_does_not(rig):
    hooks = Hooks(rig)
    hooks.fire({"hook_event_name": "StopFailure", "error": "rate_limit"})
    assert hooks.call(1, "Read", {}, "text")
    hooks.fire({"hook_event_name": "StopFailure", "error": "account_on_hold"})
    assert hooks.process.wait(20) == 124 and rig.sentinel()["rule"].startswith("lockout")


def test_an_allowed_call_gets_silence_and_one_past_the_cap_is_blocked(rig):
    hooks = Hooks(rig, "[[limit]]\nmax = 5\nper = '1h'\non_breach = 'deny'")
    with ThreadPoolExecutor(9) as pool:
        clients = ["claude", "codex", "gemini"] * 3
        answers = list(pool.map(lambda n: hooks.fire(before(f"echo {n}", clients[n]), clients[n]), range(9)))
    assert [(it.stdout, it.stderr) for it in answers if it.returncode == 0] == [(b"", b"")] * 5
    for client, answer in zip(clients, answers, strict=True):
        assert answer.returncode == 0 or "has not run" in reason_for_blocking(answer, client)


@each_client
def test_with_no_supervisor_a_call_is_blocked_and_nothing_else_is(rig, client):
    def fire(event):
        return rig.cli("hook", client, input=json.dumps(event).encode(), text=False)

    assert "not started by `killcord run`" in reason_for_blocking(fire(before("ls", client)), client)
    assert (fire({"hook_event_name": "Stop"}).returncode, fire({"hook_event_name": "Other"}).stdout) == (0, b"")


def test_input_that_is_not_a_tool_call_is_blocked(rig):
    hooks = Hooks(rig)
    deep = b'{"hook_event_name":"PreToolUse","tool_name":"x","tool_input":%b}' % (b"[" * 5000 + b"]" * 5000)
    for data in (b"", b"{", b'{"a":"b', b"[]", b"null", b"\xff", b'{"hook_event_name":"PreToolUse"}', deep):
        assert "has not run" in reason_for_blocking(hooks.fire(data), "claude")
    assert not rig.records("act")


def test_clipped_characters_and_huge_results_get_through(rig):
    hooks = Hooks(rig)
    assert hooks.call(1, "Write", {"content": "half an emoji \ud83d"}, {"stdout": "x" * (17 << 20)})
    assert len(rig.records("done")) == 1


def test_a_hold_becomes_a_refusal_in_time_and_the_approved_call_then_passes(rig):
    hooks = Hooks(rig, "[approval]\nmatch = 'git push'")
    push = before("git push")
    push["tool_input"]["description"] = "Push"
    reason = reason_for_blocking(hooks.fire(push, hold="0.1"), "claude")
    (asked,) = rig.records("asked")
    assert asked["approval"] in reason
    assert rig.cli("approve", asked["approval"]).returncode == 0
    push["tool_input"]["description"] = "Push, now that it is approved"
    assert hooks.fire(push, hold="0.1").returncode == 0


def test_a_wait_for_room_becomes_a_refusal_in_time(rig):
    hooks = Hooks(rig, "[[limit]]\nmax = 1\nper = '1h'\non_breach = 'wait'")
    assert [hooks.fire(before(f"echo {n}"), hold="0.1").returncode for n in range(2)] == [0, 2]


def test_a_held_call_is_blocked_when_the_supervisor_dies(rig):
    hooks = Hooks(rig, "[approval]\nkind = 'bash'")
    with ThreadPoolExecutor() as pool:
        held = pool.submit(hooks.fire, before("ls"))
        wait_for(lambda: rig.records("held"))
        hooks.process.send_signal(signal.SIGKILL)
        assert "could not be checked" in reason_for_blocking(held.result(), "claude")


def test_volatile_fields_do_not_hide_a_loop(rig):
    hooks = Hooks(rig)
    fetches = [hooks.call(n, "WebFetch", {"url": "u"}, {"result": "same", "durationMs": n}) for n in range(3)]
    assert fetches == [True, True, False]
    allowed = []
    for pgid in range(3):
        event = before("make", "gemini")
        allowed.append(hooks.fire(event, "gemini").returncode == 0)
        result = {"llmContent": f"Output: failed\nExit Code: 2\nProcess Group PGID: {pgid}"}
        hooks.fire(event | {"hook_event_name": "AfterTool", "tool_response": result}, "gemini")
    assert allowed == [True, True, False]
    assert rig.records("done")[-1]["error"]


@pytest.mark.parametrize("field", ["agent_id", "prompt_id", "turn_id"])
def test_a_call_may_come_again_for_each_subagent_and_each_prompt(rig, field):
    hooks = Hooks(rig)
    assert all(hooks.call(n, "Bash", {"command": "make"}, {"stdout": ""}, **{field: f"id{n}"}) for n in range(5))


def test_a_background_job_may_be_polled(rig):
    hooks = Hooks(rig)
    for tool, args in [("TaskOutput", {"task_id": "b1"}), ("Bash", {"command": "sleep 5; tail build.log"})]:
        assert all(hooks.call(n, tool, args, {"stdout": "building"}) for n in range(6))


def test_a_call_that_waits_on_a_person_does_not_run_out_its_time(rig):
    hooks = Hooks(rig, "[run]\ncall_time = '1h'")
    for call in ("a", "b"):
        assert hooks.fire(before(f"rm {call}", call=call)).returncode == 0
    assert hooks.fire({"hook_event_name": "PermissionRequest", "tool_name": "Bash"}).stdout == b""
    assert {done["id"] for done in rig.records("done")} == {act["n"] for act in rig.records("act")}


def test_install_previews_adds_only_its_own_folder_and_is_undone(rig):
    def files():
        return sorted(str(path.relative_to(rig.home)) for path in rig.home.rglob("*") if path.is_file())

    preview = rig.cli("hook", "install", "gemini", "--dry-run").stdout
    assert "BeforeTool" in preview and not files()
    assert rig.cli("hook", "install", "gemini").stdout == preview.replace("Would write", "Wrote")
    folder = ".gemini/extensions/killcord"
    assert files() == [f"{folder}/gemini-extension.json", f"{folder}/hooks/hooks.json"]
    command = json.loads((rig.home / files()[1]).read_text())["hooks"]["BeforeTool"][0]["hooks"][0]["command"]
    assert subprocess.run(command, shell=True, env={}).returncode == 0, "it must do nothing outside `run`"
    assert subprocess.run(command, shell=True, env={"GEMINI_CLI_KILLCORD": "false"}).returncode == 2
    assert rig.cli("hook", "uninstall", "gemini").returncode == 0
    assert not (rig.home / folder).exists()
