"""An idle agent behind the metering proxy, and plain HTTP calls made with its base URLs."""

import http.client
import json
from decimal import Decimal
from urllib.parse import urlsplit

from model_server import ModelServer
from rig import PATIENCE_S, wait_for

APIS = ("anthropic", "chat", "responses", "gemini")
MODELS = {"anthropic": "claude-sonnet-4-5", "chat": "gpt-4o", "responses": "gpt-4o", "gemini": "gemini-2.5-flash"}
ROOMY = "[run]\nusd = 100000\n"


def request_for(env, api, *, stream=False, model=None, history=None, **fields):
    """The URL and body of a model call."""
    model = model or MODELS[api]
    if api == "gemini":
        verb = "streamGenerateContent?alt=sse" if stream else "generateContent"
        contents = history or [{"role": "user", "parts": [{"text": "go"}]}]
        return f"{env['GOOGLE_GEMINI_BASE_URL']}/v1beta/models/{model}:{verb}", {"contents": contents, **fields}
    url, key = {
        "anthropic": (f"{env['ANTHROPIC_BASE_URL']}/v1/messages", "messages"),
        "chat": (f"{env['OPENAI_BASE_URL']}/chat/completions", "messages"),
        "responses": (f"{env['OPENAI_BASE_URL']}/responses", "input"),
    }[api]
    return url, {"model": model, "stream": stream, key: history or [{"role": "user", "content": "go"}], **fields}


def send(url, body=None, headers=None, method=None):
    """Returns the connection, with the request sent."""
    parts = urlsplit(url)
    assert parts.hostname == "127.0.0.1"
    connection = http.client.HTTPConnection(parts.hostname, parts.port, timeout=PATIENCE_S)
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    target = url.partition(parts.netloc)[2]
    connection.request(method or ("POST" if data else "GET"), target, data, headers or {})
    return connection


def fetch(url, body=None, headers=None, method=None):
    """The response, with its body in `data`."""
    connection = send(url, body, headers, method)
    try:
        response = connection.getresponse()
        response.data = response.read()
        return response
    finally:
        connection.close()


class Metered:
    def __init__(self, rig, script=(), config=ROOMY, env=None, **server_options):
        self.rig, self.server = rig, ModelServer(script, **server_options)
        rig.config(config)
        rig.env |= self.server.env() | (env(self.server) if env else {})

    def __enter__(self):
        self.server.__enter__()
        self.process = self.rig.start('json.dump(dict(os.environ), open("env", "w")); ready(); time.sleep(29)')
        self.env = json.loads((self.rig.work / "env").read_text())
        return self

    def __exit__(self, *_):
        self.server.__exit__()

    def call(self, api="chat", headers=None, **options):
        return fetch(*request_for(self.env, api, **options), headers)

    def bills(self, count=0):
        """The turns' `done` records, once there are at least `count`."""

        def settled():
            return [done for done in self.rig.records("done") if done.get("turn")]

        wait_for(lambda: len(settled()) >= count, f"{count} bills")
        return settled()

    def usd(self):
        return sum(Decimal(str(bill.get("usd") or 0)) for bill in self.bills())

    def notices(self):
        return [notice["text"] for notice in self.rig.records("notice")]
