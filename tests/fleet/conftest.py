import contextlib
import textwrap

import pytest

from redis_server import RedisServer
from rig import Rig


@pytest.fixture
def store(tmp_path):
    with RedisServer(tmp_path / "redis") as server:
        yield server


@pytest.fixture
def host(tmp_path, store):
    """Makes a rig of its own for each host of one group."""
    with contextlib.ExitStack() as stack:
        made = []

        def make(config="", *, url=None, fleet=""):
            root = tmp_path / f"h{len(made)}"
            root.mkdir()
            made.append(rig := stack.enter_context(Rig(root)))
            rig.config(f'{textwrap.dedent(config)}\n[fleet]\nurl = "{url or store.url}"\ngroup = "account"\n{fleet}')
            return rig

        yield make
