"""TLS, passwords, and what a person is told when they are wrong."""

import shutil
import subprocess

import pytest

from redis_server import RedisServer, free_port
from rig import need

SECRET = "correct-horse-battery"
ACT = "print(connect()(op='act', kind='post')['verdict'], dict(os.environ))"


@pytest.fixture
def guarded(tmp_path):
    need(shutil.which("openssl"), "openssl is not installed")
    key, certificate, port = tmp_path / "key.pem", tmp_path / "cert.pem", free_port()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=store -addext".split()
    request += ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([shutil.which("openssl"), *request], check=True, capture_output=True, env={})
    options = f"--tls-port {port} --tls-cert-file {certificate} --tls-key-file {key} --tls-auth-clients no".split()
    with RedisServer(tmp_path / "guarded", *options) as server:
        commands = "+time +xadd +xrange +xread +xtrim +get +set +del".split()  # As docs/fleet.md lists them.
        server.client.execute_command("ACL", "SETUSER", "killcord", "on", f">{SECRET}", "~killcord:*", *commands)
        yield f"rediss://killcord@127.0.0.1:{port}", certificate


def test_tls_and_an_acl_user_work_and_the_password_goes_nowhere(host, guarded):
    url, certificate = guarded
    rig = host(url=url, fleet=f'password_file = "secret"\nca_file = "{certificate}"')
    (rig.work / "secret").write_bytes(b"\xef\xbb\xbf" + SECRET.encode() + b"\r\n")
    done = rig.run(ACT)
    assert done.stdout.startswith("allow"), done.stderr
    stored = "".join(path.read_text() for path in rig.state.rglob("*") if path.is_file())
    assert SECRET not in done.stdout + done.stderr + stored


def test_a_wrong_password_or_certificate_stops_the_start_and_is_named(host, guarded):
    url, certificate = guarded
    wrong = host(url=url.replace("@", ":not-the-password@"), fleet=f'ca_file = "{certificate}"').run(ACT)
    assert (wrong.returncode, wrong.stdout) == (125, "")
    assert "password_file" in wrong.stderr and "not-the-password" not in wrong.stderr
    untrusted = host(url=url).run(ACT)
    assert (untrusted.returncode, untrusted.stdout) == (125, "")
    assert "certificate verify failed" in untrusted.stderr
