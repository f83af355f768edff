"""metrics.jsonl: one line per logged training step."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from posemb.errors import UsageError
from posemb.system import hosts
from posemb.system.paths import is_remote
from posemb.system.storage import write_bytes, write_here

UPLOAD_SECONDS = 30  # an object store takes the whole file each time


class Metrics:
    def __init__(self, folder: epath.Path) -> None:
        self.path = folder / "metrics.jsonl"
        self._lines: list[str] = []
        self._uploaded = time.monotonic()

    def read(self) -> list[dict[str, Any]]:
        """Returns the logged steps, skipping a last line that a killed process left unfinished."""
        lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        records = []
        for number, line in enumerate(lines, 1):
            if record := _record(line):
                records.append(record)
            elif line.strip() and line.endswith((b"\n", b"\r")):
                raise UsageError(
                    f"{self.path}, line {number}, is not a step's record as UTF-8 JSON: "
                    f"{line[:80]!r}. Restore the file, or remove that line."
                )
        return records

    def rewind(self, step: int) -> None:
        """Forget the steps after a checkpoint, which are about to be taken again."""
        self._lines = [_line(record) for record in self.read() if record["step"] <= step]
        write_bytes(self.path, "".join(self._lines).encode())

    def append(self, record: dict[str, Any]) -> None:
        self._lines.append(_line(record))
        hosts.on_host_zero(self._append_last)

    def flush(self) -> None:
        """Makes every line durable. Call it before a checkpoint, as resuming will not redo them."""
        hosts.on_host_zero(self._flush)

    def _append_last(self) -> None:
        if not is_remote(self.path):
            with self.path.open("a") as file:
                file.write(self._lines[-1])
        elif time.monotonic() - self._uploaded >= UPLOAD_SECONDS:
            self._flush()

    def _flush(self) -> None:
        if is_remote(self.path):
            write_here(self.path, "".join(self._lines).encode())
            self._uploaded = time.monotonic()
        else:
            with self.path.open("a") as file:
                os.fsync(file.fileno())


def _record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line.decode("utf-8-sig"))
    except ValueError:
        return None
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else None


def _line(record: dict[str, Any]) -> str:
    return json.dumps(record, allow_nan=False) + "\n"


def tokens_per_step(records: Sequence[Mapping[str, Any]]) -> int:
    return next((line["tokens"] // line["step"] for line in records if "tokens" in line), 0)
