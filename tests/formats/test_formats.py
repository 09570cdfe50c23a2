"""Each numbered folder is a config and the state that a release left. They never change, and must always open."""

import json
import shutil
from pathlib import Path

import pytest

FORMATS = sorted(Path(__file__).parent.glob("[0-9]*"))
AGENT = """
ask = connect()
print(json.dumps([
    ask(op="act", kind="pay", key="invoice-1"),
    ask(op="act", kind="pay", key="invoice-2")["verdict"],
    ask(op="act", kind="publish", args={"text": "hi"}, key="post-1")["verdict"],
    ask(op="act", kind="reply")["verdict"],
]))
"""


@pytest.mark.parametrize("checkpoint", ["kept", "lost"])
@pytest.mark.parametrize("stored", FORMATS, ids=lambda path: path.name)
def test_the_lock_counters_keys_and_approvals_of_a_release_still_hold(rig, stored, checkpoint):
    shutil.copytree(stored, rig.work, dirs_exist_ok=True)
    rig.state = rig.work / "state"
    if checkpoint == "lost":
        (rig.state / "checkpoint.json").unlink()
    written = [record["n"] for record in rig.records() if "n" in record]
    assert [json.loads(line)["n"] for line in rig.cli("log", "--json").stdout.splitlines()] == written
    assert "login page shown" in rig.json("status")["lock"]["reason"]
    assert rig.run(AGENT).returncode == 124
    assert rig.cli("resume").returncode == 0
    # Four of the five actions were used, so the approved one is the last.
    replies = json.loads(rig.run(AGENT).stdout)
    assert replies == [{"verdict": "done", "result": {"receipt": 7}}, "unknown", "allow", "deny"]
