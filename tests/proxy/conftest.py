import contextlib

import pytest

from metered import Metered
from model_server import ModelServer


@pytest.fixture
def metered(rig):
    """`metered(script, config)` starts an idle agent under killcord, and lends the test its base URLs."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Metered(rig, *args, **options))


@pytest.fixture
def model_server(rig):
    """`model_server(script)` starts a server, and makes it every provider's upstream."""

    def start(*args, **options):
        server = stack.enter_context(ModelServer(*args, **options))
        rig.env |= server.env()
        return server

    with contextlib.ExitStack() as stack:
        yield start
