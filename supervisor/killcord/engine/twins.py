"""An agent may report a model call with `turn` and then make it through the proxy. It counts once.

The proxy takes the agent's turn over: it adds a reservation and sends the bill. The agent's figures are dropped.
"""

from collections import deque

from killcord.engine.records import Reserve, Step, Turn
from killcord.engine.state import State
from killcord.engine.verdicts import Breach

_REMEMBERED = 10_000
_CALL_FOLLOWS_WITHIN_S = 300.0


class Twins:
    """A restart ends the agent and its calls, so none of this is checkpointed."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._reported: deque[Turn] = deque(maxlen=_REMEMBERED)
        self._taken_over: dict[int, None] = {}

    def note(self, turn: Turn) -> None:
        if not turn.source:
            self._reported.append(turn)

    def find(self, seen: Step, now: float) -> Turn | None:
        """The turn that a call through the proxy names, or else the oldest open one that it could be."""
        reported, state = self._reported, self.state
        while reported and (reported[0].n not in state.open or now - reported[0].at > _CALL_FOLLOWS_WITHIN_S):
            reported.popleft()
        if seen.call:
            named = state.open.get(int(seen.call)) if seen.call.isdecimal() else None
            return named if isinstance(named, Turn) and self._is_free(named, seen) else None
        for turn in reported:
            is_same_model = turn.kind in seen.kind or seen.kind in turn.kind  # One may be `openai/gpt-4o`, or empty.
            if is_same_model and self._is_free(turn, seen) and self._may_share_run(turn, seen):
                return turn
        return None

    def _is_free(self, turn: Turn, seen: Step) -> bool:
        is_open = turn.n in self.state.open and turn.run in self.state.runs
        return is_open and not turn.source and turn.lane == seen.lane and turn.n not in self._taken_over

    def _may_share_run(self, turn: Turn, seen: Step) -> bool:
        """A request that has been held already carries its process's run, which names nothing."""
        return seen.run in ("", turn.run, self.state.processes.get(seen.lane))

    def still_binding(self, found: list[Breach], own: Turn) -> list[Breach]:
        """The turn has been counted already, and must not wait for its own reservation."""
        if own.n in self.state.reserved:
            return []
        return [it for it in found if it.rule != "run:turns" and not it.window.startswith("turns ")]

    def take_over(self, own: Turn, seen: Step) -> Reserve:
        self._taken_over[own.n] = None
        if len(self._taken_over) > _REMEMBERED:
            del self._taken_over[next(iter(self._taken_over))]
        return Reserve(0, 0.0, own.n, seen.kind, own.run, own.lane, seen.reserve_tokens, seen.reserve_usd)

    def is_taken_over(self, step: int) -> bool:
        return step in self._taken_over
