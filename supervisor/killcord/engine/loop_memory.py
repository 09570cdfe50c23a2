"""What the loop rule remembers of one run. Its size does not grow with the run, except under `any_repeat`."""

from msgspec import Struct


class Call(Struct, array_like=True, gc=False):
    """One kind with one set of arguments."""

    answered: int = 0  # The record of the last answer that counted.
    result: int = -1  # A checksum of that answer.
    gist: int = -1  # The same, with its ids left out.
    same: int = 0  # How often it has had that answer since anything was new.
    asked: int = 0  # The record of its last start.
    unanswered: int = 0  # Its starts since it was answered, or since anything was new.


class LoopMemory(Struct, omit_defaults=True):
    calls: dict[int, Call] = {}  # The latest few, by checksum.
    ever: set[int] | None = None  # Every call, under `any_repeat`.
    answering: tuple[str, ...] = ()  # Kinds for which the agent reports results.
    news: int = 0  # The record of the last new call, changed result or wait.
    polled: int = 0  # The record of the last call of a kind listed in `polling`.
    busy_at: float = 0.0  # The awake time since which the run has been idle.
    pause: float = 0.0  # Its last pause of a second or more.
    longest_dry: int = 0  # The longest dry spell that it has come through.
    # The rest is since the last progress.
    dry: int = 0  # Empty or failed results.
    dry_kinds: tuple[str, ...] = ()
    dry_counted: int = 0  # The record of the last of them.
    errors: tuple[int, ...] = ()  # The latest few error texts.
    known_errors: int = 0  # Failures in a row with one of those texts.
    last_failed: bool = False
    waits: int = 0
    refusals: int = 0
    refused_in_turn: int = 0
    may_retry: bool = False
