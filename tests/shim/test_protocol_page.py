"""docs/protocol.md, against the real thing."""

import re
import shutil

import pytest

from killcord import protocol
from rig import ROOT, need

PAGE = (ROOT / "docs" / "protocol.md").read_text()


@pytest.fixture
def client(rig):
    need(node := shutil.which("node"), "node is not installed")
    (rig.work / "client.mjs").write_text(re.search(r"```js\n(.*?)```", PAGE, re.DOTALL)[1])
    return node, "client.mjs"


def test_the_node_client_is_allowed_and_then_refused(rig, client):
    rig.config('[[limit]]\nmax = 1\nper = "1h"\non_breach = "deny"')
    allowed, refused = (rig.cli("run", "--", *client) for _ in range(2))
    assert (allowed.returncode, allowed.stdout) == (0, "replied\n")
    assert "limit" in refused.stdout
    assert [it["preview"] for it in rig.records("act", "done")] == ['{"to":"ada"}', '"sent"']


@pytest.mark.parametrize("socket", [["-u", "KILLCORD_SOCKET"], ["KILLCORD_SOCKET=gone.sock"]])
def test_the_node_client_does_nothing_without_a_supervisor(rig, client, socket):
    done = rig.cli("run", "--", "env", *socket, *client)
    assert done.returncode != 0 and not done.stdout


def test_every_field_of_an_agents_requests_is_described():
    requests = protocol.Act, protocol.Turn, protocol.Begin, protocol.Done, protocol.End, protocol.Resolve
    fields = {name for request in requests for name in request.__struct_fields__}
    assert {name for name in fields if not re.search(f'[`"]{name}[`"]', PAGE)} == set()
