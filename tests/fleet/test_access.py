"""TLS, passwords, and what a person is told when they are wrong."""

import shutil
import subprocess

import pytest

from redis_server import RedisServer, free_port
from rig import ROOT, need

SECRET = "correct-horse-battery"
ACT = "print(connect()(op='act', kind='post', key='k')['verdict'], dict(os.environ))"


@pytest.fixture
def guarded(tmp_path):
    """A store with the redis.conf of docs/fleet.md."""
    need(shutil.which("openssl"), "openssl is not installed")
    key, certificate, port = tmp_path / "store.key", tmp_path / "store.crt", free_port()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=store -addext".split()
    request += ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([shutil.which("openssl"), *request], check=True, capture_output=True, env={})
    conf = (ROOT / "docs/fleet.md").read_text().partition("```text\n")[2].partition("```")[0]
    conf = conf.replace("/etc/redis", str(tmp_path)).replace("6379", str(port)).replace("PASSWORD", SECRET)
    with RedisServer(tmp_path / "guarded", conf=conf):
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
    assert "certificate verify failed" in untrusted.stderr and "`ca_file`" in untrusted.stderr


@pytest.mark.parametrize(
    "url", ["redis://me:first@second@%s", "redis://me:first/second@%s", "redis://%s?password=first"]
)
def test_no_message_shows_a_password_that_is_in_the_url(host, store, url):
    store.client.config_set("requirepass", SECRET)
    done = host(url=url % f"127.0.0.1:{store.port}").run(ACT)
    assert done.returncode == 125 and f"store at redis://127.0.0.1:{store.port} " in done.stderr
    assert "first" not in done.stderr and "second" not in done.stderr


def test_a_command_that_the_acl_lacks_is_named_at_the_start(host, store):
    store.client.execute_command("ACL", "SETUSER", "default", "-xtrim")
    done = host().run(ACT)
    assert (done.returncode, done.stdout) == (125, "") and "xtrim" in done.stderr
