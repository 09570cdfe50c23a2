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

        def make(config="", *, url=None, fleet="", outage="20s"):
            root = tmp_path / f"h{len(made)}"
            root.mkdir()
            made.append(rig := stack.enter_context(Rig(root)))
            section = f'[fleet]\nurl = "{url or store.url}"\ngroup = "account"\noutage = "{outage}"\n{fleet}'
            rig.config(f"{textwrap.dedent(config)}\n{section}")
            return rig

        yield make
