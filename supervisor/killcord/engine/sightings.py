"""One tool call may be reported by a hook, the MCP wrapper, the shim and the proxy. It counts once."""

from collections import deque
from collections.abc import Container

from killcord.engine.records import Step

_REMEMBERED = 512


class Sightings:
    """A restart ends the agent and its calls, so none of this is checkpointed."""

    def __init__(self) -> None:
        self._recent: deque[tuple[Step, list[str]]] = deque(maxlen=_REMEMBERED)
        self._sources: set[str] = set()

    def note(self, step: Step) -> None:
        self._recent.append((step, [step.source]))
        self._sources.add(step.source)

    def earlier(self, step: Step) -> Step | None:
        """The step that already stands for this call. Each source can claim a step once."""
        if step.source not in ("proxy", "mcp") or not self._sources - {step.source}:
            return None
        others = [entry for entry in self._recent if step.source not in entry[1] and entry[0].lane == step.lane]
        entry = max(reversed(others), key=lambda entry: _likeness(step, entry[0]), default=None)
        if not entry or not _likeness(step, entry[0]):
            return None
        entry[1].append(step.source)
        return entry[0]

    def by_call(self, call: str, lane: str, still_open: Container[int]) -> Step | None:
        steps = (step for step, _ in self._recent)
        return next((step for step in steps if step.call == call and step.lane == lane and step.n in still_open), None)


def _likeness(new: Step, old: Step) -> int:
    """Clients rename tools (`mcp__files__read`) and reshape arguments, so any one sign is accepted from the proxy."""
    if new.call and new.call == old.call:
        return 4
    same_args = bool(new.args) and new.args == old.args
    same_kind = new.kind.endswith(old.kind) or old.kind.endswith(new.kind)
    if new.source == "mcp":  # It has yet to happen, so a wrong match would let an action through unjudged.
        return int(old.source == "hook" and same_args and same_kind)
    return 2 * same_args + same_kind
