"""A config's bounds in plain words: for the start line, `check`, `status` and `reload`."""

from killcord.config.schema import Ceilings, Config, Limit, QuietHours
from killcord.config.values import WEEKDAYS
from killcord.units import quantity, span, to_amount

_EFFECTS = {
    "trip": "kill and lock",
    "wait": "hold until it is allowed",
    "deny": "refuse",
    "pause": "start no new run",
    "sleep": "stop the agent until they end",
    "stop": "stop the run",
    "warn": "only warn",
}


def limit_scope(limit: Limit) -> str:
    kinds = f" of kind {', '.join(limit.kind)}" if limit.kind else ""
    return f"{kinds} in {span(limit.per)}" + (f" in lane {limit.lane}" if limit.lane else "")


def limit_words(limit: Limit) -> str:
    """`150 actions of kind reply in 24h`."""
    return quantity(limit.count, to_amount(limit.count, limit.max)) + limit_scope(limit)


def quiet_words(hours: QuietHours) -> str:
    """`18:00 to 01:00 UTC on Sat, Sun`."""

    def clock(seconds: int) -> str:
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}" + (f":{seconds % 60:02}" if seconds % 60 else "")

    days = " on " + ", ".join(WEEKDAYS[day][:3].title() for day in hours.days) if hours.days else ""
    return f"{clock(hours.start)} to {clock(hours.end)} {hours.timezone or 'local time'}{days}"


def ceiling_words(run: Ceilings) -> list[str]:
    words = [quantity(count, to_amount(count, value)) for count, value in run.counted.items()]
    words += [span(run.time)] if run.time else []
    words += [f"{span(run.call_time)} a call"] if run.call_time else []
    return words + [f"{span(seconds)} a call of kind {kind}" for kind, seconds in run.call_time_by_kind.items()]


def bounds(config: Config) -> list[str]:
    """One line for each bound in force."""
    lines = [
        f"at most {limit_words(limit)}{' (built in)' * limit.built_in}, then {_EFFECTS[limit.on_breach]}"
        for limit in config.limits
    ]
    lines += [f"quiet hours {quiet_words(hours)}: {_EFFECTS[hours.on_breach]}" for hours in config.quiet_hours]
    for lockout in config.lockout:
        unless = f" but not /{lockout.unless}/" if lockout.unless else ""
        source = lockout.file or "the agent's output"
        lines.append(f"lockout when {source} shows /{lockout.match}/{unless}: {_EFFECTS[lockout.on_breach]}")
    usual = config.run.usual_effect
    if ceilings := ceiling_words(config.run):
        unit = "each declared run" if config.run.unit == "declared" else "each start of the agent"
        lines.append(f"{unit}: at most {', '.join(ceilings)}, then {_EFFECTS[config.run.on_breach or usual]}")
    loops = config.loops
    if loops.enabled:
        polling = f" ({', '.join(loops.polling)} may poll)" if loops.polling else ""
        manner = {"off": "refuse the call, then", "third_repeat": "at the third repeat", "any_repeat": "at any repeat"}
        lead = "" if loops.on_breach == "warn" else manner[loops.strict] + " "
        lines.append(f"loops{polling}: {lead}{_EFFECTS[loops.on_breach or usual]}")
    for rule in config.approval.rules:
        match = f" when the arguments show /{rule.match}/" if rule.match else ""
        unless = f" unless they show /{rule.unless}/" if rule.unless else ""
        lines.append(f"a person approves {', '.join(rule.kind) or 'any action'}{match}{unless}")
    if config.fleet:
        lines.append(f"limits, keys and the lock are shared with the fleet {config.fleet.group}")
    return lines


def changes(old: Config, new: Config) -> list[str]:
    before, after = bounds(old), bounds(new)
    lines = [f"- {line}" for line in before if line not in after] + [f"+ {ln}" for ln in after if ln not in before]
    described = {"limit", "quiet_hours", "lockout", "file", "file_digest", "flags"} | (
        {"run", "loops", "approval"} if lines else set()
    )
    others = (name for name in Config.__struct_fields__ if name not in described)
    return lines + [f"~ {name} changed" for name in others if getattr(old, name) != getattr(new, name)]
