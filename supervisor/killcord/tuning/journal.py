"""Finds a journal and reads it through, with a progress bar when a person is watching."""

import os
import sys
from collections.abc import Iterator

import click

from killcord.engine.records import Record
from killcord.errors import KillcordError
from killcord.store.reader import Cursor, segment_path, segments


class PastJournal:
    def __init__(self, path: str) -> None:
        """`path` is a state folder, its journal folder, or one file of that."""
        stem = os.path.basename(path).removesuffix(".jsonl")
        if os.path.isfile(path):
            self.path = os.path.dirname(os.path.abspath(path))
            self.segments = [n for n in segments(self.path) if f"{n:08}" == stem]
        else:
            self.path = path if segments(path) else os.path.join(path, "journal")
            self.segments = segments(self.path)
        if not self.segments:
            raise KillcordError(
                f"there is no journal at {path}: no file named like journal/00000001.jsonl. Run the agent under "
                "killcord first, or choose another agent with -c, --name or --state-dir."
            )
        self._cursor = Cursor(self.path, self.segments[0])

    @property
    def damage(self) -> str:
        return self._cursor.damage

    def batches(self, label: str) -> Iterator[list[Record]]:
        size = sum(os.path.getsize(segment_path(self.path, n)) for n in self.segments)
        with click.progressbar(length=size, label=label, file=sys.stderr, hidden=not sys.stderr.isatty()) as bar:
            for batch in self._cursor.batches():
                yield batch
                bar.update(self._cursor.offset)
                if self._cursor.segment >= self.segments[-1]:
                    return
