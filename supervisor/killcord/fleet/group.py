"""Folds a group's log. It is pure, and every member folds the same entries, so all reach the same verdicts."""

from collections.abc import Iterable, Sequence

import msgspec

from killcord.config.schema import Ceilings, Config
from killcord.engine import records
from killcord.engine.rules.limits import Limits, window_key
from killcord.engine.state import Run
from killcord.engine.verdicts import Breach
from killcord.engine.window import Window
from killcord.fleet import entries, mending
from killcord.fleet.entries import KEPT_KEYS, Claim, Entry, GroupState, Intent, Join, Member
from killcord.text import digest

NOT_YET = Breach(
    "fleet", "the fleet has yet to agree", "wait", "The shared limits cannot be checked just now. Try again later."
)

SILENT_AFTER_S = 15.0
_ROLL_CALL_S = 5.0
_MAX_MEMBERS = 2000
_KEPT_LIFTS = 1000
_OUTSIDE_RUNS = Run("", "", "", True, False, 0.0, 0.0)


class Group:
    def __init__(self, state: GroupState | None = None) -> None:
        self.state = state or GroupState()
        self._follow_bounds()

    def apply(self, entry_id: str, entry: Entry) -> Sequence[Breach]:
        """Returns what the entry's limits found. A claim is granted if that is only warnings."""
        state = self.state
        state.last, state.folded = entry_id, state.folded + 1
        member = state.members.get(entry.member)
        if member and entry.n <= member.n:
            return (NOT_YET,)  # From a connection that its sender has given up on.
        if type(entry) is Join:
            member = self._join(entry)
        elif not (member and member.joined):
            return (NOT_YET,)  # Its sender has yet to say what it remembers.
        if member.left and isinstance(entry, Claim | entries.Beat):
            member.left = False  # The join that seemed to replace it came from a copy of its state folder.
        member.n, member.present = entry.n, not member.left
        member.seen_at = state.at = max(state.at, entry.at)
        if state.awaited:
            self._call_roll(entry)
        if type(entry) is Claim:
            return self._claim(entry, member)
        if isinstance(entry, entries.Spend):
            self._release(entry.claim)
            self._charge(entry.done, member)
            return list(self.judges[member.bounds].judge_done(entry.done, None, state.at))
        self._note(entry, member)
        return ()

    def _claim(self, claim: Claim, member: Member) -> Sequence[Breach]:
        state, step, judge = self.state, claim.step, self.judges[member.bounds]
        if state.awaited or state.locks or (claim.paced and claim.paced != state.paced + 1):
            return (NOT_YET,)
        if isinstance(step, records.Begin):
            found = list(judge.judge_begin(step, state.at))
        elif step.key and not self._is_free(step.key, claim):
            return (NOT_YET,)
        else:
            found = judge.judge_step(step, _OUTSIDE_RUNS if claim.outside_runs else None, state.at)
        if found and not is_granted(found):
            return found
        self._charge(step, member)
        state.paced += bool(claim.paced)
        if isinstance(step, records.Act) and step.key:
            step.at = state.at
            state.intents[step.key] = Intent(claim.token, claim.member, member.host, step)
        elif isinstance(step, records.Turn) and (step.reserve_tokens or step.reserve_usd):
            step.run, step.call = claim.member, claim.token
            state.counters.reserved[state.folded] = step
        return found

    def _is_free(self, key: str, claim: Claim) -> bool:
        state = self.state
        may_have_finished = key in state.finished or state.finishes - claim.finishes >= KEPT_KEYS
        return not may_have_finished and (key not in state.intents or state.intents[key].token == claim.retry)

    def _charges(self, record: records.Record, member: Member) -> Iterable[tuple[str, int]]:
        is_free = type(record) is records.Begin and not self.judges[member.bounds].is_run(record)
        return () if is_free else self.all.charges(record)

    def _charge(self, record: records.Record, member: Member) -> None:
        windows, tally = self.state.counters.windows, member.tally
        for key, amount in self._charges(record, member):
            windows[key].charge(amount, self.state.at)
            tally[key] = tally.get(key, 0) + amount

    def _release(self, token: str) -> None:
        """Drops the reservation of one claim, or all of one member."""
        reserved = self.state.counters.reserved
        for number in [number for number, turn in reserved.items() if token in (turn.call, turn.run)]:
            del reserved[number]

    def _note(self, entry: Entry, member: Member) -> None:
        state = self.state
        if isinstance(entry, entries.Void):
            claim = entry.claim
            if not entry.still_reserved:
                self._release(claim.token)
            for key, amount in self._charges(claim.step, member):
                mending.set_tally(state, member, key, max(0, member.tally.get(key, 0) - amount), claim.at)
        elif isinstance(entry, entries.Outcome):
            self._note_outcome(entry)
        elif isinstance(entry, entries.Lock) and entry.id not in state.lifted and entry.id not in state.locks:
            state.locks[entry.id] = entry
            self.all.note_other(records.Trip(at=state.at, window=entry.window))
        elif isinstance(entry, entries.Lift):
            state.lifted = list(dict.fromkeys(state.lifted + entry.ids))[-_KEPT_LIFTS:]
            state.locks = {name: lock for name, lock in state.locks.items() if name not in entry.ids}
            if entry.reset:  # The clock moves on, so that mending can tell the charges before from those after.
                state.reset_at, state.at = state.at + 0.001, state.at + 0.002
            self.all.note_other(records.Resume(reset=entry.reset))
        elif isinstance(entry, entries.Leave):
            member.present, member.left = False, True
            self._release(entry.member)
        elif isinstance(entry, entries.Snapshot):
            state.snapshot = entry.last
        elif isinstance(entry, entries.Beat):
            for name in {turn.run for turn in state.counters.reserved.values()}:
                if name not in state.members or state.members[name].seen_at < state.at - SILENT_AFTER_S:
                    self._release(name)

    def _note_outcome(self, outcome: entries.Outcome) -> None:
        state = self.state
        intent = state.intents.get(outcome.key)
        if outcome.status == "done":
            state.intents.pop(outcome.key, None)
            state.finished = dict.fromkeys([*state.finished, outcome.key][-KEPT_KEYS:])
            state.finishes += 1
        elif intent and intent.token == outcome.intent:
            intent.running = False
            if outcome.status == "not done":
                del state.intents[outcome.key]

    def _join(self, join: Join) -> Member:
        state = self.state
        if join.memory:
            mending.merge(state, join.memory)
        deadline = max(state.at, join.at) + (join.outage / 2 if join.memory else _ROLL_CALL_S)
        contact = (join.memory or state).at
        for name, other in state.members.items():
            other.left |= other.host == join.host  # A state folder has one supervisor at a time.
            other.present &= not other.left and (name in state.awaited or other.seen_at > contact - SILENT_AFTER_S)
            if not other.present:
                state.awaited.pop(name, None)
            elif join.memory or name not in state.awaited:
                state.awaited[name] = deadline
        if join.founding:  # An empty store may be one that lost everything. Those who remember need time to notice.
            state.awaited[""] = join.at + max(1.0, join.outage / 20)
        state.roll = join.token
        state.roll_at = state.at = max(state.at, join.at)
        if join.member not in state.members:
            was_forgotten = join.since <= state.forgotten_before  # Then all that it used has been counted.
            state.members[join.member] = Member(join.host, "", 0.0, tally=dict(join.tally) if was_forgotten else {})
        member = state.members[join.member]
        member.bounds, member.outage = digest(entries.encode(join.bounds)), join.outage
        member.joined, member.present, member.left, member.seen_at = True, True, False, state.at
        state.bounds[member.bounds] = join.bounds
        self._forget_members()
        self._follow_bounds()
        self._release(join.member)
        for key in join.tally.keys() & state.counters.windows.keys():
            mending.set_tally(state, member, key, join.tally[key], join.since)
        return member

    def _call_roll(self, entry: Entry) -> None:
        state = self.state
        if isinstance(entry, entries.Leave) or (isinstance(entry, entries.Beat) and entry.roll == state.roll):
            state.awaited.pop(entry.member, None)
        for name in [name for name, deadline in state.awaited.items() if deadline <= state.at]:
            del state.awaited[name]
            if name in state.members and name != entry.member:
                state.members[name].present = False

    def _forget_members(self) -> None:
        state = self.state
        longest = max((window.per for window in state.counters.windows.values()), default=0.0)
        gone = sorted((member.seen_at, name) for name, member in state.members.items() if not member.present)
        for seen_at, name in gone:
            if seen_at < state.at - longest or len(state.members) > _MAX_MEMBERS:
                state.forgotten_before = max(state.forgotten_before, seen_at)
                del state.members[name]
        in_use = {member.bounds for member in state.members.values()}
        state.bounds = {name: bounds for name, bounds in state.bounds.items() if name in in_use}

    def _follow_bounds(self) -> None:
        """Every member's windows are charged for every step, but each claim is judged by its own member's limits."""
        state, counters = self.state, self.state.counters
        limits = {window_key(limit): limit for bounds in state.bounds.values() for limit in bounds.limits}
        for key, limit in limits.items():
            if key not in counters.windows:
                self._seed(key, limit.per)
        counters.windows = {key: counters.windows[key] for key in limits}
        self.all = Limits(Config(), counters, limits.values())
        self.judges = {
            name: Limits(Config(run=Ceilings(bounds.unit)), counters, bounds.limits)
            for name, bounds in state.bounds.items()
        }

    def _seed(self, key: str, per: float) -> None:
        """A limit whose length was changed starts from the longest window that counted the same things."""
        windows = self.state.counters.windows
        alike = [other for other in windows if other.split(" ", 2)[::2] == key.split(" ", 2)[::2]]
        windows[key] = Window(per)
        if source := max(alike, key=lambda other: windows[other].per, default=None):
            windows[key].insert(zip(windows[source].times, windows[source].amounts, strict=True))
            for member in self.state.members.values():
                member.tally[key] = member.tally.get(source, 0)


def replay(log: Sequence[tuple[str, Entry]]) -> Group | None:
    """From the last snapshot, or else from the founding. None if the log has neither."""
    places = {entry_id: place for place, (entry_id, _) in enumerate(log)}
    snapshots = (entry for _, entry in reversed(log) if isinstance(entry, entries.Snapshot) and entry.last in places)
    if snapshot := next(snapshots, None):
        group, start = Group(msgspec.json.decode(snapshot.state, type=GroupState)), places[snapshot.last] + 1
    elif not log or getattr(log[0][1], "founding", False):
        group, start = Group(), 0
    else:
        return None
    for entry_id, entry in log[start:]:
        group.apply(entry_id, entry)
    return group


def is_granted(found: Sequence[Breach]) -> bool:
    return all(breach.effect == "warn" for breach in found)
