"""Gives every agent the hooks, in case it is a coding client or starts one. No file of the user's is touched."""

import marshal
import os
import shlex
import shutil
import stat
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER

from killcord.config.schema import Config
from killcord.daemon.launch import Launch, Runtime, Sidecar
from killcord.hooks import claude, gemini
from killcord.hooks.client import HOLD_S, HOOK_VARIABLE, PACKAGES, Start, find, folders_up, hook_for, write_files
from killcord.hooks.start import METERED_VARIABLE, OWN, WAS, client_named, wire_start

_GATE = os.path.join(os.path.dirname(__file__), "gate.py")
_SYSTEM_PYTHON = "/usr/bin/python3"


def own_upstreams(launch: Launch) -> dict[str, str]:
    """The servers that the clients' own settings name, by provider variable. The proxy adds a route to each.

    Also leaves in the environment what `start` needs to tell, later, whether those routes still apply.
    """
    upstreams = {}
    for name, at in _clients(launch).items():
        client = client_named(name)
        launch.env[WAS + client.VARIABLE] = launch.env.get(client.VARIABLE, "")
        if upstream := client.upstream(Start(launch.argv[at:] if at else [], launch.env, launch.cwd)):
            upstreams[client.VARIABLE] = launch.env[OWN + client.VARIABLE] = upstream
    return upstreams


def wire(config: Config, launches: dict[str, Launch], runtime: Runtime) -> Sidecar | None:
    folder = os.path.join(runtime.path, "hooks")
    command = _install_gate(folder, runtime) if config.hooks else ""
    for launch in launches.values():
        env = launch.env
        env[HOOK_VARIABLE] = command
        if command:
            plugins = (env.get("CLAUDE_CODE_PLUGIN_DIRS"), os.path.join(folder, "claude"))
            env["CLAUDE_CODE_PLUGIN_DIRS"] = os.pathsep.join(filter(None, plugins))
            env[gemini.HOOK_VARIABLE] = hook_for("gemini", command)
        for name, at in _clients(launch).items() if command or env.get(METERED_VARIABLE) else ():
            if at:
                start = Start(launch.argv[at:], env, launch.cwd, launch.notes, "" if runtime.shared else runtime.path)
                wire_start(name, start)
                if env.get(METERED_VARIABLE) and start.is_metered:
                    launch.notes.append(f"{name}'s model calls are metered by the proxy")
                if command and start.is_hooked:
                    launch.notes.append(f"{name}'s tool calls are checked by hooks before they run")
                launch.argv[at:] = start.args
            elif not runtime.shared or _anyone_can_run(sys.executable, __file__):
                env["PATH"] = os.pathsep.join((_install_stand_in(folder, name), *os.get_exec_path(env)))
    return None


def _clients(launch: Launch) -> dict[str, int]:
    """Those that the agent could start, each with where its arguments begin, or 0 if it is merely on the path."""
    path = os.pathsep.join(os.get_exec_path(launch.env))
    found = find(launch.argv)
    return {name: 0 for name in PACKAGES if shutil.which(name, path=path)} | dict([found] if found else [])


def _install_gate(folder: str, runtime: Runtime) -> str:
    python, script, loader = os.path.realpath(sys.executable), "gate.pyc", SourceFileLoader("gate", _GATE)
    if runtime.shared and not _anyone_can_run(python):
        python, script = _SYSTEM_PYTHON, "gate.py"
        write_files(folder, {script: loader.get_data(_GATE)})
    else:  # Compiled once here, and not for every call.
        write_files(folder, {script: MAGIC_NUMBER + bytes(12) + marshal.dumps(loader.get_code("gate"))})
    # -I and -S keep the agent's Python settings out, and skip most of the interpreter's start.
    command = shlex.join([python, "-IS", os.path.join(folder, script), "CLIENT", str(HOLD_S), runtime.socket])
    write_files(os.path.join(folder, "claude"), claude.plugin_files(hook_for("claude", command)))
    return command


def _install_stand_in(folder: str, name: str) -> str:
    """A script that a wrapper finds in place of the client. Returns its folder."""
    script = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m killcord.hooks.start {name} "$@"\n'
    write_files(folder := os.path.join(folder, "bin", name), {name: script.encode()}, mode=0o755)
    return folder


def _anyone_can_run(*paths: str) -> bool:
    folders = (
        folder
        for path in paths
        for each in (path, os.path.realpath(path))
        for folder in folders_up(os.path.dirname(each))
    )
    return all(os.stat(folder).st_mode & stat.S_IXOTH for folder in folders)
