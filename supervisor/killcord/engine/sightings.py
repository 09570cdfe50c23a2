"""One tool call may be reported by a hook, the shim, the MCP wrapper and the proxy. It counts once.

The first three report it before it happens, so a wrong match would let an action through unjudged: they must agree
on the tool and its arguments. The proxy reports it afterwards, even if it was refused, and under whatever name the
model knows it by.
"""

import re
from collections import OrderedDict, deque
from functools import lru_cache
from itertools import islice

from killcord.config.schema import Config, matches
from killcord.engine.records import Step
from killcord.engine.state import State

ABANDONED = "*"  # As the `call` of a `done`: any timed call that its hook left open.
UNNAMED = "~"  # Starts a `call` that a hook made up, because its client gave none.
_UNKNOWN_TO_MODEL = (UNNAMED, "exec-")  # Codex makes up the id of a call from inside a script.
_HOOK_NAMES = {"exec_command": "Bash", "shell_command": "Bash"}  # What Codex's hooks call its shell.

_NAMED_KEPT = 20_000  # Calls with an id, which are looked up.
_RECENT_KEPT = 512  # All calls, which are searched.


class Sightings:
    """A restart ends the agent and its calls, so none of this is checkpointed."""

    def __init__(self) -> None:
        # First reports, allowed or not. A step's `n` is 0 unless it was allowed.
        self._recent: deque[Step] = deque(maxlen=_RECENT_KEPT)
        self._named: OrderedDict[tuple[str, str], list[Step]] = OrderedDict()
        # Each source can report a call a second time once. The first report is kept so that its id() stays its own.
        self._claims: OrderedDict[tuple[int, str], tuple[Step, Step]] = OrderedDict()
        self._gates: set[str] = set()  # The sources so far that report beforehand.

    def first_report(self, step: Step, config: Config, state: State) -> Step | None:
        """The step that already stands for this call, if any. Asking again about one step gives the same answer."""
        if step.source == "proxy":
            first = self._afterwards(step)
        else:
            self._gates.add(step.source)
            first = self._beforehand(step, config, state) if len(self._gates) > 1 else None
            if not first:
                self._recent.append(step)
                if step.call:
                    self._note_id(step)
        if first:
            self._claims[id(first), step.source] = first, step
            if len(self._claims) > _NAMED_KEPT:
                self._claims.popitem(last=False)
        return first

    def open_step(self, call: str, lane: str, state: State) -> Step | None:
        """What a `done` that gives a call id is about. The newest, since an older one may have been declined."""
        steps = reversed(self._named.get((lane, call), ()))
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

    def _note_id(self, step: Step) -> None:
        key = step.lane, step.call
        self._named[key] = [*self._named.pop(key, [])[1 - _RECENT_KEPT :], step]
        if len(self._named) > _NAMED_KEPT:
            self._named.popitem(last=False)

    def _may_claim(self, step: Step, first: Step) -> bool:
        if first.source == step.source or first.lane != step.lane:
            return False
        claim = self._claims.get((id(first), step.source))
        return claim[1] is step if claim else not _ids_differ(first, step)

    def _beforehand(self, step: Step, config: Config, state: State) -> Step | None:
        if step.key or step.paced:
            return None
        for first in reversed(self._recent):
            is_same = first.args == step.args and first.n in state.open and _is_same_tool(first.kind, step.kind)
            if is_same and self._may_claim(step, first) and _was_judged_as(step.kind, first.kind, config):
                return first
        return None

    def _afterwards(self, step: Step) -> Step | None:
        for first in self._named.get((step.lane, step.call), ()):
            if self._may_claim(step, first):
                return first

        def likeness(first: Step) -> int:
            """Clients reshape arguments, and an agent may give a tool another name, so either sign will do."""
            return (bool(step.args) and step.args == first.args) + 2 * _is_same_tool(first.kind, step.kind)

        best = max((first for first in self._recent if self._may_claim(step, first)), key=likeness, default=None)
        return best if best and likeness(best) else None


def _ids_differ(one: Step, other: Step) -> bool:
    return one.call != other.call and all(it.call and not it.call.startswith(_UNKNOWN_TO_MODEL) for it in (one, other))


@lru_cache(maxsize=4096)
def _is_same_tool(one: str, other: str) -> bool:
    """Clients put the server's name before an MCP tool's, as in `mcp__mail__send`, and replace its punctuation."""
    short, long = sorted((re.sub(r"\W", "_", _HOOK_NAMES.get(kind, kind)) for kind in (one, other)), key=len)
    return long == short or long.endswith("_" + short)


def _was_judged_as(kind: str, first_kind: str, config: Config) -> bool:
    """A limit or an approval that names the tool as only the second reporter does has yet to see the call."""
    named = [limit.kind for limit in config.limits] + [rule.kind for rule in config.approval.rules]
    return all(matches(globs, first_kind) for globs in named if matches(globs, kind))
