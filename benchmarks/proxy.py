"""What the metering proxy adds to a model call, beside the LiteLLM proxy (one worker, no database).

A client on one core calls a loopback model server over kept-alive connections; every server runs on the other core.
Each round makes the same OpenAI Chat call directly and through each proxy, and "added" is the difference of the
medians. killcord has a daily dollar limit and a token ceiling in force, and journals every call. The conversation is
made of tool calls and their results. Memory is resident size after all the calls. The floor is an aiohttp
relay that reads, meters and journals nothing.
"""

import http.client
import json
import multiprocessing
import signal
import socket
import subprocess
import sys
import time
from urllib.parse import urlsplit

import psutil

import harness
from harness import duration, percentile, row
from model_server import ModelServer
from rig import wait_for

CONFIG = '[[limit]]\nmax = 100000\nper = "24h"\ncount = "usd"\n[run]\ntokens = 10_000_000_000\n'
AGENT = 'signal.alarm(600); open("url", "w").write(os.environ["OPENAI_BASE_URL"]); ready(); signal.pause()'
RELAY = """
import asyncio, aiohttp.web, signal, socket, sys, uvloop
signal.alarm(600)
async def main():
    async def relay(request):
        answer = await session.post(sys.argv[1] + request.path, data=await request.read(), headers=request.headers)
        return aiohttp.web.Response(body=await answer.read())
    session, listener = aiohttp.ClientSession(), socket.socket(fileno=int(sys.argv[2]))
    await asyncio.get_running_loop().create_server(aiohttp.web.Server(relay, access_log=None), sock=listener)
    await asyncio.Event().wait()
uvloop.run(main())
"""


def conversation(size, **fields):
    messages = [{"role": "user", "content": "Find the bug."}]
    for n in range(size // 2000):
        call = {"id": f"old_{n}", "type": "function", "function": {"name": "read", "arguments": f'{{"page": {n}}}'}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": f'    print("line {n:04}")\n' * 70})
    return json.dumps({"model": "gpt-4o", "messages": messages, **fields}).encode()


def time_call(connection, path, body):
    """Seconds to the reply's first byte, and to its last."""
    began = time.perf_counter()
    connection.request("POST", path, body, {"content-type": "application/json", "authorization": "Bearer sk-dummy"})
    response = connection.getresponse()
    data = response.read(1)
    first = time.perf_counter()
    data += response.read()
    last = time.perf_counter()
    assert response.status == 200 and b"total_tokens" in data, data
    return first - began, last - began


def added(urls, body, rounds, *, first_byte=False):
    """For each URL after the first, its median time less the first's."""
    parts = [urlsplit(url) for url in urls]
    ways = [(http.client.HTTPConnection(it.netloc), f"{it.path}/chat/completions") for it in parts]
    samples = [[] for _ in ways]
    for _ in range(3):
        for way, times in zip(ways, samples, strict=True):
            wait_for(lambda: psutil.cpu_percent(0.2) < 10, "quiet", 120)  # LiteLLM goes on working after it replies.
            times += [time_call(*way, body)[not first_byte] for _ in range(2 + rounds // 3)][2:]
            way[0].close()
    direct, *others = map(percentile, samples)
    return [each - direct for each in others]


def compare(urls, case, body, rounds, target):
    ours, theirs = added(urls, body, rounds, first_byte="first" in case)
    beside = f"LiteLLM {duration(theirs)}"
    row(f"Added time {case}", duration(ours), beside=beside, target=duration(target), met=ours <= target)


def start_litellm(rig, upstream, nowhere):
    model = {"model": "openai/gpt-4o", "api_base": upstream, "api_key": "dummy"}
    config = {"model_list": [{"model_name": "gpt-4o", "litellm_params": model}]}
    (rig.root / "litellm.yaml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}
    offline |= {"HTTPS_PROXY": nowhere, "LITELLM_MASTER_KEY": "sk-dummy", "LITELLM_MODE": "PRODUCTION"}
    options = f"--config litellm.yaml --host 127.0.0.1 --port {port} --telemetry False".split()
    command, quiet = [harness.peer("litellm", "litellm"), *options], subprocess.DEVNULL
    process = subprocess.Popen(command, cwd=rig.root, env=rig.env | offline, stdout=quiet, stderr=quiet)
    rig.processes.append(process)

    def is_up():
        assert process.poll() is None, "LiteLLM exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_for(is_up, "LiteLLM", timeout=120)
    return psutil.Process(process.pid), f"http://127.0.0.1:{port}/v1"


def start_relay(rig, upstream):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-c", RELAY, upstream, str(listener.fileno())]
        rig.processes.append(subprocess.Popen(command, env=rig.env, pass_fds=[listener.fileno()]))
        return rig.processes[-1], f"http://127.0.0.1:{listener.getsockname()[1]}/v1"


def serve(server):
    signal.alarm(600)
    server.script = lambda seen: server.requests.clear() or "The bug is on line 3."
    server.serve_forever()


def main():
    server = ModelServer()
    upstream = multiprocessing.get_context("fork").Process(target=serve, args=(server,), daemon=True)
    upstream.start()
    with harness.scratch() as rig, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        rig.env |= server.env()
        rig.config(CONFIG)
        peer, peer_url = start_litellm(rig, f"{server.url}/v1", f"http://127.0.0.1:{closed.getsockname()[1]}")
        supervisor = psutil.Process(rig.start(AGENT).pid)
        [proxy] = [child for child in supervisor.children() if "killcord.proxy" in child.cmdline()]
        relay, relay_url = start_relay(rig, server.url)
        for process in (upstream, relay, peer, supervisor, proxy):
            harness.pin(process.pid, 1)
        harness.pin(0, 0)
        urls = [f"{server.url}/v1", (rig.work / "url").read_text(), peer_url]

        ours, theirs, floor = added([*urls, relay_url], conversation(0), 600)
        beside = f"LiteLLM {duration(theirs)} ({theirs / ours:.0f}x); floor {duration(floor)}"
        row("Added time per proxied call", duration(ours), beside=beside, target="20x less", met=theirs >= 20 * ours)
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        cases = [
            ("to the first streamed byte", conversation(0, **streamed), 90, 0.002),
            ("with a 1 MB conversation", conversation(10**6), 30, 0.01),
            ("to the first streamed byte, with a 1 MB conversation", conversation(10**6, **streamed), 15, 0.01),
        ]
        for case in cases:
            compare(urls, *case)
        ours, theirs = (process.memory_info().rss / 2**20 for process in (proxy, peer))
        beside = f"LiteLLM {theirs:.0f} MiB"
        row("Proxy memory", f"{ours:.0f} MiB", beside=beside, target="a quarter", met=ours <= theirs / 4)
        if harness.FULL:
            compare(urls, "with a 10 MB conversation", conversation(10**7), 9, 0.1)
        assert rig.records("done")[-1]["tokens"] == 120, "the calls were not metered"


if __name__ == "__main__":
    main()
