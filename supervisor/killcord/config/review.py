"""What is legal in a config but will not do what its author hopes, as far as can be told before a start."""

import os
import re
import shutil

from killcord.config.describe import bounds
from killcord.config.schema import Config
from killcord.patterns import matcher

_SCRIPT = re.compile(r"[^-\s]\S*\.(py|sh|js|mjs|ts|rb)")
_PLAIN_GROUP = re.compile(r"(?<!\\)\([\w ]+\)(?![*+?{])")


def missing_commands(config: Config) -> list[str]:
    found = []
    for program, *args in filter(None, (lane.command for lane in config.lanes)):
        path = os.path.join(config.workdir, program)
        if "/" not in program and not shutil.which(program):
            fix = "Put each word in its own quotes." if " " in program else "Install it, or give its full path."
            found.append(f"the command {program!r} is not on your PATH. {fix}")
        elif "/" in program and not shutil.which(path):
            fix = "Make it executable with chmod +x." if os.path.isfile(path) else "Check `command`."
            found.append(f"the command {path} cannot be run. {fix}")
        elif args and _is_interpreter(program) and _SCRIPT.fullmatch(args[0]):
            script = os.path.join(config.workdir, args[0])
            found += [] if os.path.exists(script) else [f"the script {script} does not exist. Check `command`."]
    return found


def idle_bounds(config: Config) -> list[str]:
    """Bounds that the rest of the config leaves with nothing to act on."""
    found = []
    if config.observe_only:
        found.append("observe_only is on, so your limits, quiet hours, ceilings and loop rules only warn.")
    if config.file and bounds(config) == bounds(Config()):
        found.append("the file sets no bound, so only the built-in ones apply. `killcord init` writes examples.")
    counts = {limit.count for limit in config.limits}
    metered = [count for count in ("turns", "tokens", "usd") if count in counts or getattr(config.run, count)]
    if metered and config.proxy is False:
        found.append(
            f"proxy = false, so nothing feeds the bounds on {', '.join(metered)} "
            "unless the agent reports each model call with agent_shim.turn."
        )
    for lockout in config.lockout:
        if lockout.file and not os.path.isfile(lockout.file):
            found.append(f"the lockout's file {lockout.file} is not there. It is watched once it is; check the path.")
        if _PLAIN_GROUP.search(lockout.match) and not matcher(lockout.match)(lockout.match.encode()):
            found.append(f"in /{lockout.match}/, ( and ) only group. If the agent prints them, write \\( and \\).")
    return found


def _is_interpreter(program: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*|(ba|z)?sh|node|ruby", os.path.basename(program)))
