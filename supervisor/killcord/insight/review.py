"""What is legal in a config but will not do what its author hopes, as far as can be told before a start."""

import contextlib
import os
import pwd
import re
import shutil

from killcord.config.describe import bounds
from killcord.config.schema import METERED, Config
from killcord.patterns import matcher
from killcord.proxy.wiring import is_wanted

_MAX_SCRIPT_BYTES = 16 << 20
_INTERPRETER = re.compile(r"python[\d.]*|(ba|z)?sh|node|ruby")
_SCRIPT = re.compile(r"[^-\s]\S*\.(py|sh|js|mjs|ts|rb)")
_PLAIN_GROUP = re.compile(r"(?<!\\)\([\w ]+\)(?![*+?{])")


def missing_commands(config: Config) -> list[str]:
    found = []
    for command in filter(None, (lane.command for lane in config.lanes)):
        program = command[0]
        path = os.path.join(config.workdir, program)
        has_tilde = any(word.startswith("~") for word in command[:2])
        check = "No shell expands its ~, so write the full path." if has_tilde else "Check `command`."
        if "/" not in program and not shutil.which(program):
            fix = "Put each word in its own quotes." if " " in program else "Install it, or give its full path."
            found.append(f"the command {program!r} is not on your PATH. {fix}")
        elif "/" in program and not shutil.which(path):
            fix = "Make it executable with chmod +x." if os.path.isfile(path) else check
            found.append(f"the command {path} cannot be run. {fix}")
        elif (script := _script(command, config.workdir)) and not os.path.exists(script):
            found.append(f"the script {script} does not exist. {check}")
    try:
        if config.user and not config.user.isdecimal():
            pwd.getpwnam(config.user)
    except KeyError:
        found.append(f"there is no user {config.user!r} to run the agent as. Create it, or change `user`.")
    return found


def idle_bounds(config: Config) -> list[str]:
    """Bounds that the rest of the config leaves with nothing to act on."""
    found = []
    if config.observe_only:
        found.append("observe_only is on, so your limits, quiet hours, ceilings and loop rules only warn.")
    if config.file and bounds(config) == bounds(Config()):
        found.append("the file sets no bound, so only the built-in ones apply. `killcord init` writes examples.")
    counts = {limit.count for limit in config.limits}
    metered = [count for count in METERED if count in counts or count in config.run.counted]
    if metered and config.proxy is False and not any(re.search(rb"\bturn\(", it) for it in _sources(config).values()):
        found.append(
            f"proxy = false, so nothing feeds the bounds on {', '.join(metered)} "
            "unless the agent reports each model call with agent_shim.turn."
        )
    kinds = [limit.kind for limit in config.limits] + [rule.kind for rule in config.approval.rules]
    for kind in (kind for listed in kinds for kind in listed if " " in kind):
        found.append(
            f"the kind {kind!r} matches only an action of that very name. Several kinds go in a list, "
            "and a shell command that needs approval goes in `match`."
        )
    for lockout in config.lockout:
        if lockout.file and not os.path.isfile(lockout.file):
            found.append(f"the lockout's file {lockout.file} is not there. It is watched once it is; check the path.")
        if _PLAIN_GROUP.search(lockout.match) and not matcher(lockout.match)(lockout.match.encode()):
            found.append(f"in /{lockout.match}/, ( and ) only group. If the agent prints them, write \\( and \\).")
    return found


def silent_scripts(config: Config) -> list[str]:
    """A guess from the agent's source, for want of a run that would show what it reports."""
    needs = []
    if not is_wanted(config):  # The proxy sees an agent's tool calls for it.
        own_limits = (limit for limit in config.limits if not limit.built_in)
        needs += ["limits on actions"] * any(limit.count == "actions" for limit in own_limits)
        needs += ["quiet hours"] * any(hours.on_breach != "sleep" for hours in config.quiet_hours)
    needs += ["approvals"] * bool(config.approval.rules) + ["declared runs"] * (config.run.unit == "declared")
    return [
        f"{script} never mentions agent_shim or killcord. Unless something that it calls does, nothing "
        f'will feed the {", ".join(needs)}. Call agent_shim.act("reply") before each action, for example.'
        for script, source in _sources(config).items()
        if needs and not re.search(rb"(?i)agent_shim|killcord", source)
    ]


def _sources(config: Config) -> dict[str, bytes]:
    found = {}
    for script in filter(os.path.isfile, (_script(lane.command, config.workdir) for lane in config.lanes)):
        with contextlib.suppress(OSError), open(script, "rb") as source:
            found[script] = source.read(_MAX_SCRIPT_BYTES)
    return found


def _script(command: tuple[str, ...], workdir: str) -> str:
    """The path of the file in `python bot.py`, or "" for another shape of command."""
    is_script = (
        len(command) > 1 and _INTERPRETER.fullmatch(os.path.basename(command[0])) and _SCRIPT.fullmatch(command[1])
    )
    return os.path.join(workdir, command[1]) if is_script else ""
