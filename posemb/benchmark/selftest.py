"""`posemb bench --check`: runs the checks in another process, and writes each result at once.

A faulty kernel can leave the GPU unusable to its process, so a new process starts after a failure.
"""

import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from etils import epath

from posemb.benchmark import checks
from posemb.benchmark.checks import Check
from posemb.benchmark.timing import check_repeats
from posemb.config.method_options import find_method
from posemb.config.schema import LONGEST
from posemb.config.values import fit
from posemb.errors import RunError, UsageError, require, require_at_most
from posemb.runs.results import Row
from posemb.system import console, storage

METHODS, LENGTHS = ("nope", "alibi", "kerple", "fox"), (256, 1024, 4096, 16384)
MOST_SECONDS = 600  # for one check


class ChildProcess:
    """Calls functions in a child process. The parent must not initialise the devices."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return self._pool.submit(function, *arguments).result(MOST_SECONDS)

    def end(self) -> None:
        if self._pool:
            for process in multiprocessing.active_children():
                process.kill()
            self._pool.shutdown()
        self._pool = None


def prove(out: str, methods: str | None, lengths: str | None, repeats: int) -> None:
    path, child = storage.locate(out), ChildProcess()
    names = METHODS if methods is None else fit("--methods", methods, tuple[str, ...])
    sizes = LENGTHS if lengths is None else fit("--lengths", lengths, tuple[int, ...])
    require(names and sizes and min(sizes) > 0, "Give at least one method, and lengths above 0.")
    require_at_most("A length", max(sizes), LONGEST)
    check_repeats(repeats)
    for name in names:
        find_method(name)
    _check_destination(path)
    try:
        machine, listed = child(checks.listed, names, sizes, repeats)
        console.note(f"Devices: {machine.pop('summary')}.")
        for name, reason in machine["unsupported"].items():
            print(f"{name} is not supported here, so it is neither used nor checked: {reason}.")
        rows = record(path, machine, results(listed, child))
    finally:
        child.end()
    failed = sum(row["status"] != "ok" for row in rows)
    print(f"\n{len(rows) - failed} of {len(rows)} checks passed. Results: {path}")
    if failed:
        raise RunError(
            f"{failed} check(s) failed. Avoid those backends with model.attention_backend."
        )


def _check_destination(path: epath.Path) -> None:
    try:
        free = not path.exists() or "checks" in storage.read_json(path)
    except (UsageError, OSError, TypeError):
        free = False
    require(free, f"{path} is not an earlier check's result. Choose another --out.")


def results(listed: Sequence[Check], child: ChildProcess) -> Iterator[Row]:
    for check in listed:
        try:
            rows = child(check.run)
        except Exception as error:  # this includes a child process that died or hung
            rows = [checks.failure(error)]
        if any(row["status"] != "ok" for row in rows):
            child.end()
        yield from ({"part": check.part, "name": check.name} | row for row in rows)


def record(path: epath.Path, machine: Row, rows: Iterator[Row]) -> list[Row]:
    began = time.monotonic()
    checks: list[Row] = []

    def write(finished: bool) -> None:
        progress = {"finished": finished, "seconds": round(time.monotonic() - began)}
        storage.write_json(path, machine | progress | {"checks": checks})

    write(finished=False)
    for row in rows:
        checks.append(row)
        write(finished=False)
        said = row["detail"].partition("\n")[0]
        print(f"{row['status']:6}  {row['part']:9}  {row['name']}: {said}", flush=True)
    write(finished=True)
    return checks
