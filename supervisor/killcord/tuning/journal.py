"""Finds a journal and reads it through, with a progress bar when a person is watching."""

import os
import sys
import tempfile
from collections.abc import Iterator

import click

from killcord.engine.records import Record
from killcord.errors import KillcordError
from killcord.store.reader import Cursor, segment_path, segments


class PastJournal:
    def __init__(self, path: str) -> None:
        """`path` is a state folder, its journal folder, or one file of records."""
        self._file = path if os.path.isfile(path) else ""
        if self._file:
            self._stand_in = tempfile.TemporaryDirectory()  # The reader takes only folders.
            os.symlink(os.path.abspath(path), segment_path(self._stand_in.name, 1))
            self.path = self._stand_in.name
        else:
            self.path = path if segments(path) else os.path.join(path, "journal")
        if not segments(self.path):
            raise KillcordError(f"there is no journal at {path}. Start the agent with `killcord run` first.")
        self._cursor = Cursor(self.path)

    @property
    def damage(self) -> str:
        return (
            self._cursor.damage.replace(segment_path(self.path, 1), self._file) if self._file else self._cursor.damage
        )

    def batches(self, label: str) -> Iterator[list[Record]]:
        size = sum(os.path.getsize(segment_path(self.path, n)) for n in segments(self.path))
        with click.progressbar(length=size, label=label, file=sys.stderr, hidden=not sys.stderr.isatty()) as bar:
            for batch in self._cursor.batches():
                yield batch
                bar.update(self._cursor.offset)
