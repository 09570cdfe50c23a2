import contextlib

import psutil
import pytest

from telegram_server import TelegramServer


@pytest.fixture
def telegram(rig):
    """A stand-in that `rig` is set up for. `telegram.configure` adds to [telegram], then any other tables."""
    with TelegramServer() as server:
        server.configure = lambda more="": rig.config(server.settings(rig.root) + more)
        server.configure()
        yield server
        rig.__exit__()
    for process in psutil.Process(1).children(recursive=True):  # One that this rig's runs left to outlast an outage.
        with contextlib.suppress(psutil.Error):
            if process.cmdline()[-2:] == [str(rig.state), "--keep-trying"]:
                process.kill()
