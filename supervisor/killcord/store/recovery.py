"""Rebuilds the engine from the checkpoint and the journal after it. It only reads, so `status` uses it too."""

import os
from binascii import crc32

import msgspec
from msgspec import Struct

from killcord.config.schema import Config
from killcord.engine.engine import Engine
from killcord.engine.records import Clock, Done, Step
from killcord.engine.rules.limits import Limits, window_key
from killcord.engine.state import State
from killcord.store import disk
from killcord.store.folder import StateFolder
from killcord.store.reader import Cursor, check_version, segment_path, segments


class Checkpoint(Struct):
    """`offset` is where the last write began, so that a torn last record is not taken for damage."""

    version: int
    segment: int
    offset: int
    crc: int
    state: msgspec.Raw
    state_crc: int


class Recovered(Struct):
    engine: Engine
    cursor: Cursor  # At the end of the last whole record.
    damage: str  # Empty if nothing can have been lost.
    appendable: bool


def recover(folder: StateFolder, config: Config, boot: str = "") -> Recovered:
    state, cursor, damage = _load_checkpoint(folder)
    checkpointed, same_boot = state.n, state.boot == boot
    backfill = Backfill(folder, config, state) if checkpointed else None
    engine = Engine(config, state)
    gap = ""
    for batch in cursor.batches():
        for record in batch:
            if record.n > state.n + 1 and not gap:
                path = segment_path(folder.journal, cursor.segment)
                gap = f"records {state.n + 1} to {record.n - 1} are missing before or in {path}"
            if record.n > state.n:
                engine.apply(record)
            elif record.n > checkpointed:
                gap = gap or f"record {record.n} is out of order in {segment_path(folder.journal, cursor.segment)}"
    if backfill and backfill.advance(state.n):
        backfill.finish(state)
        engine = Engine(config, state)
    power_cut = bool(cursor.damage) and cursor.only_holes and not (same_boot or state.boot == boot)
    found = damage or ("" if power_cut else cursor.damage or gap)
    return Recovered(engine, cursor, found, not (found or power_cut))


def _load_checkpoint(folder: StateFolder) -> tuple[State, Cursor, str]:
    """Without a usable checkpoint, the whole journal is folded instead."""
    data = disk.read(folder.checkpoint)
    try:
        checkpoint = msgspec.json.decode(data or b"", type=Checkpoint)
        check_version(checkpoint.version, folder.checkpoint)
        if crc32(checkpoint.state) != checkpoint.state_crc:
            raise ValueError("its checksum is wrong")
        state = msgspec.json.decode(checkpoint.state, type=State)
    except (ValueError, RecursionError):
        was_used = data is not None or os.path.exists(folder.enforced)
        lost = was_used and not any(Cursor(folder.journal).batches())
        return State(), Cursor(folder.journal), "the journal and its checkpoint are gone" if lost else ""
    path = segment_path(folder.journal, checkpoint.segment)
    content = disk.read(path) or b""
    if len(content) >= checkpoint.offset and crc32(content[: checkpoint.offset]) == checkpoint.crc:
        return state, Cursor(folder.journal, checkpoint.segment, checkpoint.offset), ""
    what = "was deleted or cut short" if len(content) < checkpoint.offset else "was altered"
    return state, Cursor(folder.journal, checkpoint.segment), f"{path} {what}"


class Backfill:
    """Fills the windows of limits that are new, from the journal, so that a changed config refills no budget."""

    def __init__(self, folder: StateFolder, config: Config, state: State) -> None:
        self._new = [limit for limit in config.limits if window_key(limit) not in state.windows]
        self._scratch = State()
        self._limits = Limits(config, self._scratch, self._new)
        self._cursor = Cursor(folder.journal)
        if self._new and not state.stepped:
            oldest = state.at - max(limit.per for limit in self._new)
            paths = {segment: segment_path(folder.journal, segment) for segment in segments(folder.journal)}
            self._cursor.segment = next((n for n, path in paths.items() if os.path.getmtime(path) > oldest - 60), 0)

    def advance(self, last: int | None = None) -> bool:
        """Reads on, up to record `last`. False if there is nothing to fill."""
        for record in self._cursor.read() if self._new else ():
            if last is not None and record.n > last:
                break
            if isinstance(record, Step):
                self._limits.note_step(record, None)
            elif isinstance(record, Done):
                self._limits.note_done(record, None)
            elif isinstance(record, Clock):
                self._scratch.stepped += record.step
            else:
                self._limits.note_other(record)
        return bool(self._new)

    def finish(self, state: State) -> None:
        shift = self._scratch.stepped - state.stepped  # Steps in records that were not read.
        for key, window in self._scratch.windows.items():
            window.times = [time + shift for time in window.times]
            state.windows[key] = window
