"""Set-up shared by the side-by-side benchmarks."""

import contextlib
import csv
import ctypes
import importlib.metadata
import os
import platform
from pathlib import Path

import jax

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Spare every side glibc's page faults, which would punish the ones with large arrays."""
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        for setting, value in ((M_ARENA_MAX, 1), (M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, -1)):
            mallopt(setting, value)


def save(name: str, rows: list[dict[str, object]], packages: tuple[str, ...]) -> None:
    """Print the rows, and write them to results/NAME.csv with the machine and versions."""
    versions = " ".join(f"{p}={importlib.metadata.version(p)}" for p in packages)
    machine = f"{os.cpu_count()} cores {platform.machine()} python={platform.python_version()}"
    if jax.default_backend() != "cpu":
        machine = f"{jax.devices()[0].device_kind} {machine}"
    path = Path(__file__).parent / "results" / f"{name}.csv"
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0], "setup"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(row | {"setup": f"{machine} {versions}"} for row in rows)
    show(name, rows, packages)


def show(name: str, rows: list[dict[str, object]], packages: tuple[str, ...]) -> None:
    """As `save`, but writing nothing."""
    for row in rows:
        print(*(f"{key}={value}" for key, value in row.items()))
