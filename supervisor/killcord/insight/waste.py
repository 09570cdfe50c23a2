"""Where attempts go to waste: calls that failed, answered with nothing, or were refused."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from killcord.engine.records import Act, Done, Refused

_LISTED = 10
_MOST_TRACKED = 40_000
_OFTEN_EMPTY_SHARE = 0.2
_OFTEN_EMPTY_CALLS = 5
# The arguments that say whom or what a call is aimed at. The rest, such as a reply's text, differ at each attempt.
_TARGET = re.compile(
    r'"((?:target|url|uri|path|file_path|user|username|handle|account|customer|to|recipient|channel|host|tweet|post'
    r'|thread)(?:_id)?|id)":("(?:[^"\\]|\\.)*"|-?\d+)'
)

EMPTY_ADVICE = (
    "Given an empty result, a model asks again. Have these tools return something that it can act on, such as "
    '"No results. Do not retry; tell the user." In Python, agent_shim.explain_empty(result, advice) does that.'
)


class ToolWaste(Struct):
    kind: str
    attempts: int
    failed: int
    empty: int
    refused: int
    wasted: int
    share: float  # Of all the wasted attempts.


class TargetWaste(Struct):
    kind: str
    target: str
    wasted: int
    share: float
    share_of_attempts: float


class Waste(Struct):
    attempts: int
    wasted: int
    tools: list[ToolWaste]
    targets: list[TargetWaste]
    often_empty: list[ToolWaste]
    advice: str


def _trim(counts: Counter[Any]) -> None:
    """Forgets the rarest keys once there are too many, which leaves the frequent ones all but exact."""
    if len(counts) > _MOST_TRACKED:
        for key, _ in counts.most_common()[_MOST_TRACKED // 4 :]:
            del counts[key]


def target_of(preview: str) -> str:
    return " ".join(f"{name}={value}" for name, value in _TARGET.findall(preview)) or preview


class WasteTally:
    def __init__(self) -> None:
        self._allowed: Counter[str] = Counter()
        self._failed: Counter[str] = Counter()
        self._empty: Counter[str] = Counter()
        self._refused: Counter[str] = Counter()
        self._targets: Counter[tuple[str, str]] = Counter()
        self._attempts = self._wasted = 0
        self._previews: dict[int, str] = {}  # By step, for a `done` in a later batch.
        self._older_previews: dict[int, str] = {}

    def add(self, acts: Sequence[Act], dones: Sequence[Done], refusals: Sequence[Refused]) -> None:
        if len(self._previews) > _MOST_TRACKED:
            self._older_previews, self._previews = self._previews, {}
        previews, older = self._previews, self._older_previews
        previews.update({act.n: act.preview for act in acts})
        bad = [done for done in dones if (done.error or done.empty) and not done.turn]
        refused = [each for each in refusals if each.op == "act"]
        self._allowed.update([act.kind for act in acts])
        self._failed.update([done.kind for done in bad if done.error])
        self._empty.update([done.kind for done in bad if not done.error])
        self._refused.update([each.kind for each in refused])
        self._attempts += len(acts) + len(refused)
        self._wasted += len(bad) + len(refused)
        calls = Counter([(done.kind, previews.get(done.id) or older.get(done.id, "")) for done in bad])
        calls.update([(each.kind, each.preview) for each in refused])
        for (kind, preview), count in calls.items():
            if preview:
                self._targets[kind, target_of(preview)] += count
        for counts in (self._allowed, self._failed, self._empty, self._refused, self._targets):
            _trim(counts)

    def result(self) -> Waste:
        tools = [self._tool(kind, count) for kind, count in (self._failed + self._empty + self._refused).most_common()]
        targets = [
            TargetWaste(kind, target, count, count / self._wasted, count / max(self._attempts, self._wasted))
            for (kind, target), count in self._targets.most_common(_LISTED)
        ]
        often_empty = [
            tool
            for tool in tools
            if tool.empty >= max(_OFTEN_EMPTY_CALLS, _OFTEN_EMPTY_SHARE * (tool.attempts - tool.refused))
        ][:_LISTED]
        advice = EMPTY_ADVICE if often_empty else ""
        return Waste(max(self._attempts, self._wasted), self._wasted, tools[:_LISTED], targets, often_empty, advice)

    def _tool(self, kind: str, wasted: int) -> ToolWaste:
        failed, empty, refused = self._failed[kind], self._empty[kind], self._refused[kind]
        attempts = max(self._allowed[kind] + refused, wasted)  # A call may have begun before the report's start.
        return ToolWaste(kind, attempts, failed, empty, refused, wasted, wasted / self._wasted)
