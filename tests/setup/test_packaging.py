"""What users install works away from the checkout. These tests fetch dependencies from the package index."""

import os
import shutil
import subprocess
import sys
import tarfile

import pytest
from uv import find_uv_bin

from rig import ROOT, need

pytestmark = [pytest.mark.clients, pytest.mark.timeout(300)]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_works_outside_the_checkout_beside_supervisord(rig, source):
    need(source != "git" or shutil.which("git"), "git is not installed")
    index = {name: value for name, value in os.environ.items() if name.startswith(("UV_", "SSL_CERT_"))}
    venv = rig.root / "venv"

    def call(*argv, env=rig.env, check=True):
        done = subprocess.run(list(map(str, argv)), cwd=rig.work, env=env, capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stderr
        return done

    def uv(*args, **options):
        return call(find_uv_bin(), *args, env=rig.env | index | {"UV_PYTHON": str(venv)}, **options)

    uv("venv", "--python", sys.executable, venv)
    need(uv("pip", "install", "supervisor==4.3.0", check=False).returncode == 0, "the package index is out of reach")
    uv("build", "--out-dir", "dist", ROOT)  # It builds the wheel from the sdist, which tests both.
    if source == "wheel":
        uv("pip", "install", *rig.work.glob("dist/*.whl"))
    else:
        with tarfile.open(*rig.work.glob("dist/*.tar.gz")) as sdist:
            assert not [name for name in sdist.getnames() if "/.venv/" in name or "/.clients/" in name]
        call("tar", "-xzf", *rig.work.glob("dist/*.tar.gz"))
        (repository,) = rig.work.glob("killcord-*")
        call("git", "init", repository)
        call("git", "-C", repository, "add", "--all")
        call("git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All")
        uv("pip", "install", f"git+{repository.as_uri()}")
        shutil.rmtree(repository)

    rig.env["PATH"] = f"{venv}/bin:/usr/bin:/bin"
    assert call("supervisord", "--version").stdout == "4.3.0\n"
    assert str(venv) in call("python", "-c", "import agent_shim; print(agent_shim.__file__)").stdout
    assert "uninstall" in call("killcord", "--help").stdout
    assert "LOCKED" in call("killcord", "demo").stdout
    call("killcord", "init", "social-bot", "--force", "--", "true")
    assert "150 actions" in call("killcord", "check").stdout
    assert f"ExecStart={venv}/bin/python" in call("killcord", "install", "--print", "--systemd").stdout
    assert "StartInterval" in call("killcord", "install", "--print", "--launchd", "--every", "1h").stdout

    # Every file of both packages is there: pages and templates as well as code.
    (packages,) = venv.glob("lib/*/site-packages")
    for package in (ROOT / "supervisor/killcord", ROOT / "agent_shim"):
        for file in package.rglob("*"):
            assert "__pycache__" in file.parts or (packages / file.relative_to(package.parent)).exists()
