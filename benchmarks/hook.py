"""What a hook call and the MCP wrapper add to a tool call.

Each hook is started as a client starts it, by `sh -c`, with an event on its standard input, and is timed to its
exit. So is `python -c pass`, with the interpreter that killcord runs on. The three take turns, and each figure is a
median. The wired hook talks to a live supervisor, which judges and journals every call. The wrapper's figure is a
call's round trip to an echoing server through `killcord mcp`, less the same without it.
"""

import itertools
import json
import shlex
import subprocess
import sys

from harness import duration, peer, percentile, row, scratch, timings

SIZES = {"small": 100, "1 MB": 1 << 20}
ECHO = """
import json, sys
for line in sys.stdin.buffer:
    call = json.loads(line)
    print(json.dumps({"id": call["id"], "result": {"content": [{"type": "text", "text": call["params"]["arguments"]["text"]}]}}), flush=True)
"""  # noqa: E501
numbers = itertools.count()


def text(size):
    line = 'def f(x):\n    return "é"  # a line of code\n'
    return f"{next(numbers)} {line * (size // len(line))}"


def time_hooks(rig, commands, size):
    samples = {(name, event): [] for name in commands for event in ("PreToolUse", "PostToolUse")}
    for _ in range(25):
        call = {"session_id": "s", "cwd": str(rig.work), "tool_name": "Write", "tool_use_id": f"t{next(numbers)}"}
        call["tool_input"] = {"file_path": "f.py", "content": text(size)}
        for name, event in samples:
            result = {"tool_response": call["tool_input"]} if event == "PostToolUse" else {}
            data = json.dumps(call | result | {"hook_event_name": event}, ensure_ascii=False).encode()
            options = {"shell": True, "input": data, "env": rig.env, "cwd": rig.work, "check": True}
            samples[name, event] += timings(lambda: subprocess.run(commands[name], **options), 1)  # noqa: B023
    return {key: percentile(times) for key, times in samples.items()}


def time_mcp(rig, prefix, size, count):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": rig.env, "cwd": rig.work}
    params = ({"name": "echo", "arguments": {"text": text(size)}} for _ in range(count))
    calls = [json.dumps({"id": 1, "method": "tools/call", "params": each}).encode() + b"\n" for each in params]
    with subprocess.Popen([*prefix, sys.executable, "-c", ECHO], bufsize=1 << 16, **options) as server:

        def call():
            server.stdin.write(calls.pop())
            server.stdin.flush()
            assert b"isError" not in server.stdout.readline()

        return percentile(timings(call, count))


def main():
    agentguard = shlex.join([peer("agentguard"), "-m", "agentguard.cli", "hook", "claude-code"])
    for label, size in SIZES.items():
        with scratch() as rig:
            rig.start(
                'open("hook", "w").write(os.environ["KILLCORD_HOOK"]); ready(); signal.alarm(120); time.sleep(120)'
            )
            ours = (rig.work / "hook").read_text().replace(" CLIENT ", " claude ") + " || exit 2"
            commands = {"ours": ours, "bare": shlex.join([sys.executable, "-c", "pass"]), "peer": agentguard}
            medians = time_hooks(rig, commands, size)
            assert len(rig.records("act")) == len(rig.records("done")) == 25
            for event, when in (("PreToolUse", "before"), ("PostToolUse", "after")):
                ours, bare, theirs = (medians[name, event] for name in commands)
                row(
                    f"One hook call {when} a tool, {label}",
                    f"{duration(ours)}, {ours / bare:.2f}x a bare Python",
                    beside=f"agentguard47: {duration(theirs)}, {theirs / bare:.1f}x",
                    target="1.5x",
                    met=ours <= 1.5 * bare,
                )
            count = 1000 if size < 1000 else 30
            direct = time_mcp(rig, [], size, count)
            wrapped = time_mcp(rig, ["killcord", "mcp", "-c", "killcord.toml", "--"], size, count)
            row(
                f"Added by `killcord mcp` to a call, {label}",
                duration(wrapped - direct),
                beside=f"direct: {duration(direct)}",
            )


if __name__ == "__main__":
    main()
