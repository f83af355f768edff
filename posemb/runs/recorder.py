"""Adds an evaluation's rows to a run's tables, and knows which a stopped command has measured."""

import contextlib
import json
import time

from etils import epath

from posemb.runs.results import RESULTS, TABLES, Row, Table
from posemb.system import hosts, storage

SETTLED = ("ok", "unsupported")
# A save rewrites whole tables, so that none is ever half written. Working this many times as long
# between saves keeps their cost linear, however the tables grow.
WORK_PER_SAVE = 10


class Recorder:
    """Use it in a `with` block, under the folder's lock. Leaving the block saves."""

    def __init__(self, folder: epath.Path, reuse: bool = False, request: str | None = None) -> None:
        """With `reuse`, every stored row counts as measured.

        With a `request` fingerprint, a progress file lists the rows measured so far. A later
        launch of that request skips those rows, until `forget` removes the file.
        """
        self.folder = folder
        self._progress = None if request is None else _progress_path(folder, request)
        self._rows = {table.name: table.grouped(table.read(folder)) for table in TABLES}
        self._unsaved: set[str] = set()
        self.has_added = False
        self._due = 0.0
        self._measured = {(n, *key) for n, rows in self._rows.items() for key in rows if reuse}
        if self._progress and self._progress.exists():
            self._measured.update(map(tuple, storage.read_json(self._progress)))

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        if kind is None:
            self.save()
        elif hosts.index() == 0:  # the others may not have failed, and cannot be waited for
            with contextlib.suppress(OSError):  # the first error counts
                self._write()

    def measured(self, table: Table, place: Row) -> list[Row]:
        """The stored rows with the same key as `place`, or none if they must be measured again."""
        key = table.identity(place)
        rows = self._rows[table.name].get(key, []) if (table.name, *key) in self._measured else []
        return rows if _has(rows, *SETTLED) else []

    def add(self, table: Table, rows: list[Row]) -> None:
        """Replaces rows that have the same key, but never a result by an `out_of_memory` row."""
        stored, self.has_added = self._rows[table.name], True
        for key, new in table.grouped(rows).items():
            if not (_has(new, "out_of_memory") and _has(stored.get(key, []), "ok")):
                stored.pop(key, None)  # the newest rows come last
                stored[key] = new
                self._measured.add((table.name, *key))
                self._unsaved.add(table.name)

    def save(self) -> None:
        hosts.on_host_zero(self._write)

    def save_if_due(self) -> None:
        hosts.on_host_zero(lambda: self._write() if time.monotonic() >= self._due else None)

    def _write(self) -> None:
        if not self._unsaved:
            return
        began = time.monotonic()
        # A row of results.csv implies that the other tables have its details, so it comes last.
        for table in sorted(TABLES, key=lambda table: table is RESULTS):
            if table.name in self._unsaved:
                rows = [row for group in self._rows[table.name].values() for row in group]
                storage.write_here(self.folder / table.name, table.content(rows))
        if self._progress:
            storage.write_here(self._progress, json.dumps(list(self._measured)).encode())
        self._unsaved.clear()
        now = time.monotonic()
        self._due = now + WORK_PER_SAVE * (now - began)


def forget(folder: epath.Path, request: str) -> None:
    """Removes a finished request's progress file, so that repeating it measures afresh."""
    hosts.on_host_zero(lambda: _progress_path(folder, request).unlink(missing_ok=True))


def _progress_path(folder: epath.Path, request: str) -> epath.Path:
    return folder / f".evaluation-{request}.json"


def _has(rows: list[Row], *statuses: str) -> bool:
    return any(row["status"] in statuses for row in rows)
