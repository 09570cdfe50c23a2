"""Puts back what a store lost, from what a member remembers, and counts nothing twice."""

from msgspec.structs import replace

from killcord.engine.window import Window
from killcord.fleet.entries import KEPT_KEYS, GroupState, Join, Member

_GIVEN_BACK_WITHIN_S = 5.0


def knows_more(memory: GroupState, state: GroupState) -> bool:
    return bool(_ahead(memory, state))


def testify(join: Join, member: str, memory: GroupState, state: GroupState) -> Join:
    """Adds to a member's join what it remembers and the log, which folded to `state`, may lack."""
    join.founding, join.memory = not state.last, memory if knows_more(memory, state) else None
    if own := memory.members.get(member):
        join.tally, join.since = dict.fromkeys(memory.counters.windows, 0) | own.tally, own.seen_at
    return join


def merge(state: GroupState, memory: GroupState) -> None:
    ahead = _ahead(memory, state)
    state.at, state.reset_at = max(state.at, memory.at), max(state.reset_at, memory.reset_at)
    for key, remembered in memory.counters.windows.items():
        window = state.counters.windows.setdefault(key, Window(remembered.per))
        if not window.charges and not any(key in member.tally for member in state.members.values()):
            missing = remembered.total
        else:
            missing = sum(_catch_up(state, name, key, member.tally.get(key, 0)) for name, member in ahead.items())
        # Which charges are missing is not known, so the newest are taken: room opens late, never early.
        window.insert(remembered.newest(missing))
        window.used(state.reset_at + window.per)
        window.charges = max(window.charges, remembered.charges)
        window.tripped_until = max(window.tripped_until, remembered.tripped_until)
    for name, member in ahead.items():
        state.members[name] = replace(member, joined=False, left=member.left or state.members.get(name, member).left)
    state.forgotten_before = max(state.forgotten_before, memory.forgotten_before)
    state.bounds = memory.bounds | state.bounds
    state.lifted = list(dict.fromkeys(memory.lifted + state.lifted))
    state.locks = {name: lock for name, lock in (memory.locks | state.locks).items() if name not in state.lifted}
    state.finished = memory.finished | state.finished
    state.finishes += KEPT_KEYS  # Results were put back too, so any key that was looked up must be looked up again.
    for key, intent in memory.intents.items():
        if key not in state.intents or state.intents[key].act.at < intent.act.at:
            state.intents[key] = intent
    state.intents = {key: intent for key, intent in state.intents.items() if key not in state.finished}


def set_tally(state: GroupState, member: Member, key: str, amount: int, since: float) -> None:
    """Corrects what a member has charged a window. Whatever is taken back was charged no earlier than `since`."""
    window, extra = state.counters.windows[key], member.tally.get(key, 0) - amount
    member.tally[key] = amount
    if extra < 0:
        window.charge(-extra, state.at)
    elif since > max(state.reset_at, state.at - window.per):
        window.take_back(extra, since)


def _catch_up(state: GroupState, name: str, key: str, amount: int) -> int:
    """How much of a member's tally the log lacks. If it holds too much, it lost word that a last grant went unused."""
    known = state.members.get(name)
    if known and known.tally.get(key, 0) > amount:
        set_tally(state, known, key, amount, known.seen_at - _GIVEN_BACK_WITHIN_S)
    return amount - (known.tally.get(key, 0) if known else 0)


def _ahead(memory: GroupState, state: GroupState) -> dict[str, Member]:
    """The members of whom the memory has later word."""
    return {
        name: member
        for name, member in memory.members.items()
        if (member.n > state.members[name].n if name in state.members else member.seen_at > state.forgotten_before)
    }
