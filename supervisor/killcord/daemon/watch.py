"""File events, as cues to look. The supervisor also looks every second, so a lost event only costs time."""

import contextlib
import os
from collections.abc import Callable, Iterable

from watchdog import events
from watchdog.observers import Observer

from killcord.loop import Loop

_COMINGS_AND_GOINGS: list[type[events.FileSystemEvent]] = [
    events.FileCreatedEvent,
    events.FileDeletedEvent,
    events.FileMovedEvent,
    events.DirCreatedEvent,
    events.DirDeletedEvent,
]


class Watch(events.FileSystemEventHandler):
    def __init__(self, loop: Loop, look: Callable[[], None]) -> None:
        self.loop, self.look = loop, look
        self._observer = Observer()
        self._observer.start()
        self._watched: dict[tuple[str, bool], int] = {}
        self._is_cued = False

    def cover(self, folders: Iterable[str], files: Iterable[str]) -> None:
        """Watches what comes and goes in `folders`, and writes to `files`. Call again: a folder may be new."""
        wanted = {(folder, False) for folder in folders} | {(os.path.dirname(os.path.realpath(f)), True) for f in files}
        present = {}
        for place in wanted:
            with contextlib.suppress(OSError):
                present[place] = os.stat(place[0]).st_ino
        if present == self._watched:
            return
        self._watched = present
        self._observer.unschedule_all()
        for folder, writes in present:
            kinds = [*_COMINGS_AND_GOINGS, *([events.FileModifiedEvent] if writes else [])]
            with contextlib.suppress(OSError):  # Out of inotify watches, say.
                self._observer.schedule(self, folder, event_filter=kinds)
        self._cue()

    def on_any_event(self, event: events.FileSystemEvent) -> None:
        self._cue()

    def _cue(self) -> None:
        if not self._is_cued:
            self._is_cued = True
            self.loop.call_from_thread(self._on_cue)

    def _on_cue(self) -> None:
        self._is_cued = False
        self.look()
