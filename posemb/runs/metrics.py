"""metrics.jsonl: one line per logged training step."""

import json
from pathlib import Path
from typing import Any

from posemb.errors import UsageError
from posemb.runs.storage import write_bytes


class Metrics:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "metrics.jsonl"

    def read(self) -> list[dict[str, Any]]:
        """Every whole line. A process killed while writing leaves a last one with no newline."""
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except json.JSONDecodeError as error:
            raise UsageError(f"{self.path} has a damaged line: {error.doc!r}. Remove it.") from None

    def rewind(self, step: int) -> None:
        """Forget the steps after a checkpoint, which are about to be taken again."""
        kept = [_line(record) for record in self.read() if record["step"] <= step]
        write_bytes(self.path, "".join(kept).encode())

    def append(self, record: dict[str, Any]) -> None:
        with self.path.open("a") as file:
            file.write(_line(record))


def _line(record: dict[str, Any]) -> str:
    return json.dumps(record, allow_nan=False) + "\n"
