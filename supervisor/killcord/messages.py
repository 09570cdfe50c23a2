"""How a trip and a run's report read to a person. The terminal, `status` and alerts all use these words."""

from killcord.engine.records import Report, StepSummary
from killcord.text import plain
from killcord.units import dollars, quantity, span

_LISTED = 5


def report_lines(report: Report) -> list[str]:
    """Safe to print: whatever came from the agent is escaped."""
    totals = [quantity("actions", report.actions)]
    totals += [quantity(count, getattr(report, count)) for count in ("turns", "tokens") if getattr(report, count)]
    totals += [dollars(round(report.usd, 2) if report.usd >= 1 else report.usd)] if report.usd else []
    busiest = sorted(report.kinds.items(), key=lambda item: -item[1])
    kinds = ", ".join(f"{kind} x{count:,}" for kind, count in busiest[:_LISTED]) + ", …" * (len(busiest) > _LISTED)
    name = f" ({report.name})" if report.name else ""
    lines = [f"run {report.run}{name}: {report.outcome} after {span(report.seconds)}, with {', '.join(totals)}"]
    lines += [f"actions: {kinds}"] if kinds else []
    # An agent that never reports results has not left every one of its actions unfinished.
    if report.last_completed or report.unfinished_count <= 1 or (report.rule or "").startswith("run"):
        lines.append(f"last completed: {_step(report.last_completed) if report.last_completed else 'nothing'}")
        lines += [f"begun, not finished: {_step(step)}" for step in report.unfinished[-_LISTED:]]
        if report.unfinished_count > _LISTED:
            lines.append(f"and {report.unfinished_count - _LISTED:,} more unfinished before those")
    else:
        lines.append(f"last begun: {_step(report.unfinished[-1])} (the agent reports no results)")
    return [plain(line) for line in lines]


def lock_lines(rule: str, reason: str, report: Report | None, resume: str) -> list[str]:
    lines = [plain(f"LOCKED ({rule.partition(':')[0]}): {reason}")]
    return [*lines, *(report_lines(report) if report else ()), f"It stays down until a person runs: {resume}"]


def _step(step: StepSummary) -> str:
    result = f" -> {'error ' * step.error}{step.result}" if step.result or step.error else ""
    return f"{'model call ' * step.turn}{step.kind} {step.preview}".strip() + result
