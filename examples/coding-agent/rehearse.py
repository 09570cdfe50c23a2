"""Runs Claude Code under this folder's config, offline: a scripted model commits, pushes, then spends without end.

    python3 rehearse.py PATH_TO_CLAUDE

The client gets scratch settings, a scratch repository and a dummy key.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[1] / "tests"))

from model_server import ModelServer, Reply, Usage  # noqa: E402

SET_UP = "git init -q --bare ../origin && git init -q && git config user.name bot && git config user.email a@localhost"
WORK = ["git commit --allow-empty -m 'Fix the bug'", "git push ../origin HEAD:main"]


def model(request):
    if not request.tools:
        return "done"
    if request.step < len(WORK):
        return request.shell(WORK[request.step])
    if request.step < 30:
        return Reply(calls=[request.shell(f"echo one more idea {request.step}")], usage=Usage(output=60_000))
    return "done"


if len(sys.argv) != 2:
    sys.exit(__doc__)

with tempfile.TemporaryDirectory() as scratch, ModelServer(model) as server:
    repository = Path(scratch, "repository")
    repository.mkdir()
    subprocess.run(SET_UP, shell=True, cwd=repository, check=True)
    env = {
        name: os.environ[name] for name in ("PATH", "HOME", "XDG_STATE_HOME", "LD_LIBRARY_PATH") if name in os.environ
    }
    env |= {"GIT_CONFIG_GLOBAL": os.devnull} | server.env()
    env |= {"CLAUDE_CONFIG_DIR": f"{scratch}/claude", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    env |= {"HTTPS_PROXY": "http://127.0.0.1:9", "NO_PROXY": "127.0.0.1"}  # A dead end for any other traffic.
    client = [sys.argv[1], "-p", "Fix the bug and push", "--model", "sonnet", "--allowedTools", "Bash"]
    done = subprocess.run(["killcord", "run", "-c", HERE / "killcord.toml", "--", *client], cwd=repository, env=env)
    print("The remote has:", flush=True)
    subprocess.run(["git", "-C", f"{scratch}/origin", "log", "--all", "--format=  %s"])
    sys.exit(done.returncode)
