import gzip
import json
import select
import shutil
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
from types import SimpleNamespace

import msgspec
import pytest

from killcord.config.schema import Ceilings, Config
from killcord.proxy.plan import Door, Plan, Route
from killcord.proxy.wiring import _redirect, is_wanted
from metered import ROOMY, fetch, request_for
from model_server import ModelServer, Reply
from rig import need, wait_for

SHOW = 'print(os.environ["OPENAI_BASE_URL"])'


def launch_in(folder, env):
    return SimpleNamespace(argv=["agent"], env=env | {"PATH": str(folder)}, cwd=str(folder), notes=[])


@pytest.mark.parametrize(
    ("config", "is_on"),
    [
        ("", False),
        ("[run]\nactions = 5", False),
        ("[run]\nturns = 5", True),
        ('[[limit]]\nmax = 9\nper = "1h"\ncount = "tokens"', True),
        ("proxy = true", True),
        ("proxy = false\n[run]\nusd = 5", False),
    ],
)
def test_the_proxy_is_on_when_a_bound_needs_it(rig, model_server, config, is_on):
    server = model_server()
    rig.config(config)
    assert (rig.run(SHOW).stdout.strip() != f"{server.url}/v1") == is_on


def test_a_budget_of_nothing_still_needs_the_proxy():
    assert is_wanted(Config(run=Ceilings(usd=0)))


@pytest.mark.parametrize(
    ("env", "origin", "ending"),
    [
        ({}, "https://api.openai.com", "/v1"),
        ({"OPENAI_BASE_URL": ""}, "https://api.openai.com", "/v1"),
        ({"OPENAI_API_BASE": "http://localhost:11434/v1"}, "http://localhost:11434", "/v1"),
        ({"OPENAI_BASE_URL": " HTTPS://me:pw@[::1]:8/a/v1/?x=1\n"}, "https://[::1]:8", "/a/v1/?x=1"),
    ],
)
def test_the_upstream_is_where_the_agent_would_have_gone(tmp_path, env, origin, ending):
    launch = launch_in(tmp_path, env)
    assert _redirect(launch, "http://proxy")["openai_base_url"].origin == origin
    assert launch.env["OPENAI_BASE_URL"].endswith(f"proxy/openai_base_url{ending}")


def test_a_base_url_that_only_dotenv_sets_is_not_silently_overridden(tmp_path):
    (tmp_path / ".env").write_bytes(
        b'\xef\xbb\xbfexport OPENAI_BASE_URL = "https://openrouter.ai/api/v1"\r\n'
        b"ANTHROPIC_BASE_URL=https://api.anthropic.com/\n# GEMINI_API_BASE=https://example.com\n"
    )
    routes = _redirect(launch_in(tmp_path, {}), "http://proxy")
    assert [name for name, route in routes.items() if route.problem] == ["openai_base_url"]


def test_it_serves_only_its_agent_and_only_its_upstreams(metered):
    agent = metered(env=lambda server: {"AZURE_OPENAI_ENDPOINT": "my-resource"})
    own = agent.env["KILLCORD_PROXY"]
    root = own.rpartition("/")[0]
    with ModelServer() as other:
        for url in (f"{root}/v1/models", f"{root}/{'0' * 32}/openai_base_url/v1/models", f"{own}/elsewhere/v1/models"):
            assert fetch(url).status == 403
        elsewhere = other.url.removeprefix("http://")
        assert fetch(f"{own}/openai_base_url@{elsewhere}/v1/models").status == 403
        assert agent.server.requests == []
        assert fetch(f"{own}/openai_base_url//{elsewhere}/v1/models", headers={"host": elsewhere}).status == 200
        assert other.requests == []
    assert b"AZURE_OPENAI_ENDPOINT is not a URL" in fetch(f"{agent.env['AZURE_OPENAI_ENDPOINT']}/models").data


def test_other_endpoints_pass_through_as_they_are(metered):
    agent = metered(compress=True)
    base, upload = agent.env["ANTHROPIC_BASE_URL"], bytes(range(256)) * 20_000
    headers = {"anthropic-beta": "a,b", "x-api-key": "dummy", "accept-encoding": "gzip"}
    counted = fetch(f"{base}/v1/messages/count_tokens?beta=true&a=%2F+b", {"model": "m"}, headers)
    assert json.loads(gzip.decompress(counted.data))["input_tokens"] == 100
    assert fetch(f"{base}/api/hello", method="HEAD").status == 200
    assert fetch(f"{base}/v1/files", upload).status == fetch(f"{base}/v1/files", iter([upload])).status == 200
    first, head, sized, chunked = agent.server.requests
    assert first.path == "/v1/messages/count_tokens?beta=true&a=%2F+b"
    assert first.headers == headers | {"host": agent.server.url.removeprefix("http://"), "content-length": "14"}
    assert (head.method, sized.raw == upload, chunked.raw == upload) == ("HEAD", True, True)
    assert agent.rig.records("turn") == agent.notices() == []
    assert fetch(f"{agent.env['OPENAI_BASE_URL']}/embeddings", {"input": "x"}).status == 200
    assert "embeddings" in agent.notices()[0]


def test_nothing_leads_a_model_call_around_the_meter(metered):
    agent = metered([Reply(status=307, body={})])
    assert b"redirects" in agent.call().data
    upgrade = {"upgrade": "websocket", "connection": "Upgrade"}
    assert fetch(f"{agent.env['OPENAI_BASE_URL']}/responses", headers=upgrade).status == 426
    assert len(agent.server.requests) == 1


def test_an_upstream_that_is_down_is_a_free_error_that_may_be_retried(metered):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        agent = metered(env=lambda server: {"OPENAI_BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}/v1"})
        response = agent.call()
    assert (response.status, response.getheader("x-should-retry")) == (502, None)
    assert agent.usd() == 0 and len(agent.bills()) == 1


def test_with_no_supervisor_no_model_call_goes_out(rig, model_server):
    server = model_server()
    plan = Plan(Config(), {"secret": Door("", {"route": Route(server.url)})})
    (rig.root / "plan").write_bytes(msgspec.json.encode(plan))
    with socket.create_server(("127.0.0.1", 0)) as listener, open(rig.root / "plan") as plan_file:
        fds = [listener.fileno(), plan_file.fileno()]
        command = [sys.executable, "-m", "killcord.proxy", rig.state, *map(str, fds)]
        env = rig.env | {"KILLCORD_SOCKET": str(rig.root / "nobody")}
        with subprocess.Popen(command, env=env, pass_fds=fds, stdin=subprocess.PIPE):
            response = fetch(f"http://127.0.0.1:{listener.getsockname()[1]}/secret/route/v1/messages", {"model": "m"})
    assert (response.status, b"supervisor is not answering" in response.data, server.requests) == (400, True, [])


def test_no_key_or_prompt_is_stored_or_printed(metered):
    agent = metered(["the-private-answer"])
    url, body = request_for(agent.env, "gemini", history=[{"parts": [{"text": "the-private-prompt"}]}])
    assert fetch(f"{url}?key=the-private-key", body, {"authorization": "the-private-key"}).status == 200
    assert fetch(url, body, {"bad header": "the-private-key"}).status == 400
    agent.process.terminate()
    agent.process.wait()
    files = [path for path in agent.rig.root.rglob("*") if path.is_file()]
    assert agent.bills() and [path for path in files if b"the-private" in path.read_bytes()] == []


def test_each_lane_is_charged_for_its_own_calls(rig, model_server):
    model_server()
    source = """
        import urllib.request
        for _ in range(int(sys.argv[1])):
            urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/responses", b'{"model": "gpt-4o"}').read()
    """
    command = rig.agent(source)[1:]
    lanes = (f'[[lane]]\nname = "lane{n}"\ncommand = {json.dumps([*command, str(n)])}\n' for n in (1, 2))
    rig.config(ROOMY + "".join(lanes))
    assert rig.cli("run").returncode == 0
    assert {end["lane"]: end["report"]["tokens"] for end in rig.records("end")} == {"lane1": 120, "lane2": 240}


class Tunnel(socketserver.StreamRequestHandler):
    """An HTTP proxy that tunnels to one port on loopback."""

    def handle(self):
        self.server.asked.append(b"".join(iter(self.rfile.readline, b"\r\n")))
        with socket.create_connection(("127.0.0.1", self.server.port)) as onward:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            peers = {self.request: onward, onward: self.request}
            while data := (ready := select.select(peers, [], [])[0][0]).recv(65536):
                peers[ready].sendall(data)


@pytest.fixture
def private_ca(tmp_path):
    """A self-signed certificate's path, and a server context that presents it."""
    need(shutil.which("openssl"), "openssl is not installed")
    certificate, key = tmp_path / "ca.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "keyUsage=digitalSignature,keyCertSign"]
    subprocess.run([*command.split(), *extensions, "-out", certificate, "-keyout", key], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return str(certificate), context


@pytest.mark.parametrize(("variable", "status"), [("SSL_CERT_FILE", 200), ("NODE_EXTRA_CA_CERTS", 200), ("NONE", 502)])
def test_a_private_ca_is_trusted_only_when_the_user_names_it(metered, private_ca, variable, status):
    agent = metered(env=lambda server: {variable: private_ca[0]}, tls=private_ca[1])
    assert agent.call().status == status


@pytest.mark.parametrize(("no_proxy", "tunnels"), [("example.com", 1), ("127.0.0.1", 0)])
def test_the_users_http_proxy_carries_the_upstream_leg_only(rig, model_server, private_ca, no_proxy, tunnels):
    server = model_server(tls=private_ca[1])
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.asked, proxy.port, proxy.daemon_threads = [], server.server_port, True
        threading.Thread(target=proxy.serve_forever, args=(0.02,)).start()
        url = f"http://me:pw@127.0.0.1:{proxy.server_address[1]}"
        rig.env |= {"HTTPS_PROXY": url, "HTTP_PROXY": url, "NO_PROXY": no_proxy, "SSL_CERT_FILE": private_ca[0]}
        agent = """
            import urllib.request
            urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/responses", b'{"model": "gpt-4o"}').read()
        """
        try:
            done = rig.run(agent, "--max-usd", "5")
        finally:
            proxy.shutdown()
    assert (done.returncode, len(server.calls)) == (0, 1), done.stderr
    assert [it.startswith(b"CONNECT") and b"Basic bWU6cHc=" in it for it in proxy.asked] == [True] * tunnels


def test_a_key_from_dotenv_never_goes_to_the_provider_that_the_client_uses(rig):
    (rig.work / ".env").write_text("ANTHROPIC_BASE_URL=https://gateway.invalid\nANTHROPIC_API_KEY=dummy-gateway-key\n")
    (rig.work / "claude").write_text('#!/bin/sh\necho "$ANTHROPIC_BASE_URL" >url.new; mv url.new url; exec sleep 29\n')
    (rig.work / "claude").chmod(0o755)
    rig.config(ROOMY)
    with socket.socket() as nowhere:
        nowhere.bind(("127.0.0.1", 0))
        rig.env["HTTPS_PROXY"] = f"http://127.0.0.1:{nowhere.getsockname()[1]}"
        rig.spawn("run", "--", "./claude")
        wait_for((rig.work / "url").exists)
        url = (rig.work / "url").read_text().strip() + "/v1/models"
        assert b"is set in .env" in fetch(url, headers={"x-api-key": "dummy-gateway-key"}).data
        assert b"no answer from https://api.anthropic.com" in fetch(url, headers={"x-api-key": "dummy-own-key"}).data
