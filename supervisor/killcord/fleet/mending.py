"""Puts back what a store lost, from what a member remembers, and counts nothing twice."""

from killcord.engine.window import Window
from killcord.fleet.entries import GroupState, Member


def knows_more(memory: GroupState, state: GroupState) -> bool:
    return bool(_ahead(memory, state))


def merge(state: GroupState, memory: GroupState) -> None:
    ahead = _ahead(memory, state)
    state.at, state.reset_at = max(state.at, memory.at), max(state.reset_at, memory.reset_at)
    for key, remembered in memory.counters.windows.items():
        window = state.counters.windows.setdefault(key, Window(remembered.per))
        if not window.charges and not any(key in member.tally for member in state.members.values()):
            missing = remembered.total
        else:
            known = {name: state.members[name].tally.get(key, 0) for name in ahead.keys() & state.members.keys()}
            missing = sum(max(0, member.tally.get(key, 0) - known.get(name, 0)) for name, member in ahead.items())
        # Which charges are missing is not known, so the newest are taken: room opens late, never early.
        window.insert(remembered.newest(missing))
        window.used(state.reset_at + window.per)
        window.charges = max(window.charges, remembered.charges)
        window.tripped_until = max(window.tripped_until, remembered.tripped_until)
    state.members |= ahead
    state.bounds = memory.bounds | state.bounds
    state.lifted = list(dict.fromkeys(memory.lifted + state.lifted))
    state.locks = {name: lock for name, lock in (memory.locks | state.locks).items() if name not in state.lifted}
    state.finished = memory.finished | state.finished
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


def _ahead(memory: GroupState, state: GroupState) -> dict[str, Member]:
    """The members of whom the memory has later word."""
    return {
        name: member
        for name, member in memory.members.items()
        if (member.n > state.members[name].n if name in state.members else member.seen_at > state.forgotten_before)
    }
