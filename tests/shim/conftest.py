import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

HEAD = """\
import asyncio, concurrent.futures
import agent_shim as shim
def raised(kind, call, *args, **options):
    try:
        call(*args, **options)
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")
def until(name):
    while not os.path.exists(name):
        time.sleep(0.005)
"""


@pytest.fixture(scope="session")
def oldest_python():
    """Python 3.9, or None. It has nothing installed, so it gets the shim from the supervisor."""
    for path in filter(None, (*Path.home().glob(".pyenv/versions/3.9*/bin/python"), shutil.which("python3.9"))):
        if subprocess.run([path, "-V"], capture_output=True).returncode == 0:
            return str(path)
    return None


@pytest.fixture
def agent(rig, oldest_python):
    """Agents that use the shim, on the oldest Python that it supports wherever that is installed."""

    class Agent:
        def command(self, source):
            _, _, name = rig.agent(HEAD + textwrap.dedent(source))
            return ["run", "--", oldest_python or sys.executable, name]

        def run(self, source, status=0):
            done = rig.cli(*self.command(source))
            assert done.returncode == status, done.stdout + done.stderr
            return done

        def start(self, source):
            return rig.spawn(*self.command(source))

        def finishes(self, process):
            assert process.wait(25) == 0, rig.output()

    return Agent()
