"""Tokens and dollars, in the engine's whole units. Limits and ceilings both count them."""

from collections.abc import Iterable

from killcord.engine.records import Done, Step
from killcord.engine.verdicts import Breach
from killcord.units import to_picos

RESERVED = Breach(
    "reserved",
    "model calls in flight may use what is left of the budget",
    "wait",
    "Other model calls are still in flight. Try again when they have finished.",
)


def spent_by(done: Done, count: str) -> int:
    if count == "tokens":
        return done.tokens
    return to_picos(done.usd) if done.usd else 0


def reserved_by(steps: Iterable[Step], count: str) -> int:
    if count == "tokens":
        return sum(step.reserve_tokens for step in steps)
    return sum(to_picos(step.reserve_usd) for step in steps if step.reserve_usd)
