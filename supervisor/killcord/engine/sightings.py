"""One tool call may be reported by a hook, the shim, the MCP wrapper and the proxy. It counts once.

The first three report it before it happens, so a wrong match would let an action through unjudged: they must agree
on the tool and its arguments. The proxy reports it afterwards, even if it was refused, and under whatever name the
model knows it by.
"""

import re
from collections import OrderedDict
from functools import lru_cache
from itertools import islice
from typing import Any

from msgspec import Struct

from killcord.config.schema import Config, matches
from killcord.engine.records import Step
from killcord.engine.state import State
from killcord.hooks.gate import ABANDONED, UNNAMED

_NAMED_KEPT = 20_000  # Calls with an id, which are looked up.
_RECENT_KEPT = 512  # All calls, which are searched.


class _Sighting(Struct, gc=False):
    step: Step  # Its `n` is 0 unless it was allowed.
    sources: tuple[str, ...]  # Each can claim it once.
    first: Step | None = None  # What this is a second report of.


class Sightings:
    """A restart ends the agent and its calls, so none of this is checkpointed."""

    def __init__(self) -> None:
        self._recent: OrderedDict[int, _Sighting] = OrderedDict()
        self._named: OrderedDict[tuple[str, str], list[_Sighting]] = OrderedDict()
        self._sources: set[str] = set()

    def first_report(self, step: Step, config: Config, state: State) -> Step | None:
        """The step that already stands for this call, if any. Asking again about one step gives the same answer."""
        if seen := self._recent.get(id(step)):
            return seen.first
        self._sources.add(step.source)
        found = None
        if len(self._sources) > 1:
            found = self._afterwards(step) if step.source == "proxy" else self._beforehand(step, config, state)
        if found:
            found.sources += (step.source,)
        sighting = self._recent[id(step)] = _Sighting(step, (step.source,), found.step if found else None)
        if len(self._recent) > _RECENT_KEPT:
            self._recent.popitem(last=False)
        if step.call and not found and step.source != "proxy":
            same_id = self._named.setdefault((step.lane, step.call), [])
            same_id[:] = [*same_id[1 - _RECENT_KEPT :], sighting]
            self._named.move_to_end((step.lane, step.call))
            if len(self._named) > _NAMED_KEPT:
                self._named.popitem(last=False)
        return sighting.first

    def open_step(self, call: str, lane: str, state: State) -> Step | None:
        """What a `done` that gives a call id is about. The newest, since an older one may have been declined."""
        steps = (seen.step for seen in reversed(self._named.get((lane, call), ())))
        if step := next((step for step in steps if step.n in state.open), None):
            return step
        if call == ABANDONED:
            timed = (state.open[n] for run in state.runs.values() if run.lane == lane for n in run.awaited)
            return next((step for step in timed if step.source == "hook"), None)
        # A made-up id is the tool's name and a digest of the arguments, which another hook may have changed since.
        stem = call.rpartition(" ")[0] + " " if call.startswith(UNNAMED) else None
        latest = islice(reversed(state.open.values()), _RECENT_KEPT)
        alike = (step for step in latest if (step.call.startswith(stem) if stem else step.call == call))
        return next((step for step in alike if step.lane == lane), None)

    def _unclaimed(self, step: Step) -> list[_Sighting]:
        return [
            seen
            for seen in self._recent.values()
            if step.source not in seen.sources
            and not seen.first
            and seen.step.lane == step.lane
            and seen.step.source != "proxy"
        ]

    def _beforehand(self, step: Step, config: Config, state: State) -> _Sighting | None:
        if step.key or step.paced or not self._sources - {step.source, "proxy"}:
            return None
        for seen in reversed(self._unclaimed(step)):
            first = seen.step
            is_same = first.args == step.args and _is_same_tool(first.kind, step.kind) and not _ids_differ(first, step)
            if is_same and first.n in state.open and _was_judged_as(step.kind, first.kind, config):
                return seen
        return None

    def _afterwards(self, step: Step) -> _Sighting | None:
        for seen in self._named.get((step.lane, step.call), ()):
            if step.source not in seen.sources:
                return seen

        def likeness(seen: _Sighting) -> int:
            """Clients reshape arguments, and an agent may give a tool another name, so either sign will do."""
            same_args = bool(step.args) and step.args == seen.step.args
            return 0 if _ids_differ(seen.step, step) else same_args + 2 * _is_same_tool(seen.step.kind, step.kind)

        best = max(self._unclaimed(step), key=likeness, default=None)
        return best if best and likeness(best) else None

    def earlier(self, step: Step) -> Step | None:
        return None

    def note(self, step: Step) -> None:
        pass

    def by_call(self, call: str, lane: str, still_open: dict[int, Any]) -> Step | None:
        return next((it for it in reversed(still_open.values()) if it.call == call and it.lane == lane), None)


def _ids_differ(one: Step, other: Step) -> bool:
    return one.call != other.call and all(step.call and not step.call.startswith(UNNAMED) for step in (one, other))


@lru_cache(maxsize=4096)
def _is_same_tool(one: str, other: str) -> bool:
    """Clients put the server's name before an MCP tool's, as in `mcp__mail__send`, and replace its punctuation."""
    short, long = sorted((re.sub(r"\W", "_", kind) for kind in (one, other)), key=len)
    return long == short or long.endswith("_" + short)


def _was_judged_as(kind: str, first_kind: str, config: Config) -> bool:
    """A limit or an approval that names the tool as only the second reporter does has yet to see the call."""
    named = [limit.kind for limit in config.limits] + [rule.kind for rule in config.approval.rules]
    return all(matches(globs, first_kind) for globs in named if matches(globs, kind))
