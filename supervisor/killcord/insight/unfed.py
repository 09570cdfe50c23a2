"""Bounds that nothing is feeding. Each is in force, but would never fire however the agent behaved."""

import os

from killcord.config.describe import limit_words, quiet_words
from killcord.config.schema import matches
from killcord.engine.engine import Engine

_KINDS_LISTED = 8
_NOTHING_OF = {
    "actions": "no action has been reported",
    "turns": "no model call has been reported",
    "tokens": "no tokens have been reported",
    "usd": "no cost has been reported",
    "runs": "no run has been declared",
}


def unfed_bounds(engine: Engine, now: float) -> list[str]:
    """One line for each, saying what has been missing since the agent last started."""
    config, state = engine.config, engine.state
    declared = config.run.unit == "declared"
    kinds = {approval.asked.kind: 0 for approval in state.approvals.values()} | state.kinds
    fed = state.fed | {"actions": len(kinds)} | ({} if declared else {"runs": 1})
    if not state.processes:  # Its last start may have found nothing to do.
        fed |= {meter.limit.count: 1 for meter in engine.limits.meters if meter.window.used(state.steady(now))}
    missing = {count: why for count, why in _NOTHING_OF.items() if not fed.get(count)}

    def missing_kinds(globs: tuple[str, ...]) -> str | None:
        if not globs or not kinds:
            return missing.get("actions")
        if any(matches(globs, kind) for kind in kinds):
            return None
        seen = sorted(kinds, key=lambda kind: -kinds[kind])
        return f"no action has matched. Kinds seen: {', '.join(seen[:_KINDS_LISTED])}" + (
            ", …" if len(seen) > _KINDS_LISTED else ""
        )

    found: dict[str, str | None] = {}
    for meter in engine.limits.meters:
        limit = meter.limit
        if limit.max and not meter.window.used(state.steady(now)):
            why = missing_kinds(limit.kind) if limit.count == "actions" else missing.get(limit.count)
            unmatched = limit.kind and limit.count != "actions" and not meter.window.charges
            found[f"limit of {limit_words(limit)}"] = why or ("nothing of that kind was seen" if unmatched else None)
    for count in config.run.counted:
        found[f"ceiling on {count}"] = missing.get("runs") or missing.get(count)
    if config.run.time:
        found["ceiling on time"] = missing.get("runs")
    if "turns" in missing:
        if config.run.call_time or config.run.call_time_by_kind:
            found["ceiling on call time"] = missing.get("actions")
        for hours in config.quiet_hours:
            if hours.on_breach != "sleep":
                found[f"quiet hours {quiet_words(hours)}"] = missing.get("actions")
    for rule in config.approval.rules:
        found[f"approval of {', '.join(rule.kind) or 'any action'}"] = missing_kinds(rule.kind)
    for lockout in config.lockout:
        if lockout.file and not os.path.exists(lockout.file):
            found[f"lockout on /{lockout.match}/"] = f"{lockout.file} does not exist"
    return [f"{bound}: {why}" for bound, why in found.items() if why]
