import contextlib

import pytest

from metered import Metered


@pytest.fixture
def metered(rig):
    """`metered(script, config)` starts an idle agent under killcord, and lends the test its base URLs."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Metered(rig, *args, **options))
