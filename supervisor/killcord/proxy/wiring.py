"""Points each agent's model traffic at the proxy. This runs in the supervisor, so it imports nothing heavy."""

import os
import re
import socket

import msgspec

from killcord.config.schema import Config
from killcord.daemon.launch import Launch, Runtime, Sidecar
from killcord.hooks.claude import OTHER_CLOUDS
from killcord.hooks.client import find, is_on, read_dotenv
from killcord.hooks.start import METERED_VARIABLE, ROUTE, client_named
from killcord.hooks.wiring import own_upstreams
from killcord.proxy.plan import Door, Plan, Route

# Each variable's upstream when it is unset. Those with none are taken over only when they are set.
BASE_URLS = {
    "ANTHROPIC_BASE_URL": "https://api.anthropic.com",
    "OPENAI_BASE_URL": "https://api.openai.com/v1",
    "GOOGLE_GEMINI_BASE_URL": "https://generativelanguage.googleapis.com",
    "GEMINI_API_BASE": "https://generativelanguage.googleapis.com/v1beta",
    "OPENROUTER_API_BASE": "https://openrouter.ai/api/v1",
    "ANTHROPIC_API_BASE": "",
    "ANTHROPIC_API_URL": "",
    "OPENAI_API_BASE": "",
    "AZURE_OPENAI_ENDPOINT": "",
    "AZURE_API_BASE": "",
    "GOOGLE_VERTEX_BASE_URL": "",
}
# Some clients prefer the newer name, so its default must not shadow a choice made under the older one.
_OLDER_NAMES = {"OPENAI_BASE_URL": "OPENAI_API_BASE", "ANTHROPIC_BASE_URL": "ANTHROPIC_API_BASE"}
# Switches that send a client to a cloud's own endpoint, and the variable that brings it back, if there is one.
_DETOURS = dict.fromkeys(OTHER_CLOUDS, "") | {"GOOGLE_GENAI_USE_VERTEXAI": "GOOGLE_VERTEX_BASE_URL"}
_URL = re.compile(r"(?i)(https?)://([^/?#\s]*@)?([\w.:\[\]-]+)([/?#]\S*|)")
_HOST = "127.0.0.1"


def is_wanted(config: Config) -> bool:
    return config.bounds_model_calls if config.proxy is None else config.proxy


def wire(config: Config, launches: dict[str, Launch], runtime: Runtime) -> Sidecar | None:
    if not is_wanted(config):
        return None
    # Bound here, so that the agent can connect at once and the port outlives a restart of the proxy.
    listener = socket.create_server((_HOST, 0), backlog=1024)
    plan = Plan(Config(price=config.price, approval=config.approval))
    for lane, launch in launches.items():
        secret = os.urandom(16).hex()
        url = f"http://{_HOST}:{listener.getsockname()[1]}/{secret}"
        plan.doors[secret] = Door(lane, _redirect(launch, url))
        launch.notes += _notes(config, launch)
        _keep_loopback_direct(launch.env)
    path = os.path.join(runtime.path, "proxy.json")
    plan_file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    os.write(plan_file, msgspec.json.encode(plan))
    fds = [listener.detach(), plan_file]
    return Sidecar("killcord.proxy", [str(fd) for fd in fds], fds)


def _redirect(launch: Launch, url: str) -> dict[str, Route]:
    """Rewrites the base URL variables, and returns where each now leads."""
    env, routes = launch.env, {}
    chosen = {name: value for name in BASE_URLS if (value := env.get(name, "").strip())}
    chosen |= {name: chosen[older] for name, older in _OLDER_NAMES.items() if older in chosen and name not in chosen}
    chosen |= {ROUTE + name: upstream for name, upstream in own_upstreams(launch).items()}
    in_dotenv = read_dotenv(os.path.join(launch.cwd, ".env"))
    client = find(launch.argv)
    clients_own = client and client[0] != "codex" and client_named(client[0]).VARIABLE
    for name, upstream in (BASE_URLS | chosen).items():
        if not upstream:
            continue
        route = routes[name.lower()] = Route()
        login = rest = ""
        if parts := _URL.fullmatch(upstream):
            route.origin, login, rest = f"{parts[1].lower()}://{parts[3]}", parts[2] or "", parts[4]
        else:
            route.problem = f"{name.removeprefix(ROUTE)} is not a URL. Start it with https://, or unset it."
        # Our variable would override the file's, and send one provider's key to another. Obeying the file is no
        # safer: it may have come with a cloned repository, and the agent might never have read it.
        if name not in chosen and in_dotenv.get(name, upstream).rstrip("/") != upstream:
            route.problem = (
                f"{name} is set in .env but not in killcord's environment, so it is unclear where its calls "
                f"should go. Export {name} before `killcord run`."
            )
            if name == clients_own:  # The client's wiring knows whether it reads that file, but its tools may too.
                route.only_with = [key for each, key in in_dotenv.items() if _is_key_beside(name, each)]
        if route.problem and route.only_with is None:
            launch.notes.append(f"WARNING: the proxy will refuse some calls. {route.problem}")
        env[name] = f"{url.replace('://', f'://{login}')}/{name.lower()}{rest}"
    env[METERED_VARIABLE] = url
    return routes


def _is_key_beside(base_url: str, variable: str) -> bool:
    providers = tuple(base_url.split("_")[:-2])  # GOOGLE_GEMINI_BASE_URL goes with GOOGLE_API_KEY, for one.
    return variable.startswith(providers) and variable.endswith(("_KEY", "_TOKEN"))


def _notes(config: Config, launch: Launch) -> list[str]:
    """Of a coding client more is known, and its own wiring says it."""
    notes, is_client = [], find(launch.argv)
    if not is_client:
        notes.append("model calls are metered by the proxy, if the agent takes its base URL from the environment")
        for switch, remedy in _DETOURS.items():
            if is_on(launch.env.get(switch)) and not launch.env.get(remedy):
                advice = f" Set {remedy} to the endpoint that you use." if remedy else ""
                notes.append(f"WARNING: {switch} sends model calls around the proxy, so they are NOT metered.{advice}")
    if config.approval.rules and not (is_client and config.hooks):
        notes.append(
            "WARNING: the proxy cannot gate an approval, because it sees a tool call only after it ran. "
            "Only calls that ask through hooks, `killcord mcp` or the shim wait for you."
        )
    return notes


def _keep_loopback_direct(env: dict[str, str]) -> None:
    """With no proxy variable set, adding one would switch off the macOS system proxy for Python agents."""
    if any(env.get(name) for name in env if name.lower() in ("http_proxy", "https_proxy", "all_proxy")):
        either = env.get("no_proxy") or env.get("NO_PROXY")
        for name in ("no_proxy", "NO_PROXY"):
            listed = env.get(name) or either
            env[name] = listed if listed == "*" else ",".join(filter(None, (listed, _HOST)))
