"""Puts several runs in one table and one figure."""

from collections.abc import Sequence
from pathlib import Path

from posemb import console
from posemb.errors import require
from posemb.report.curves import grouped
from posemb.report.figures import draw_all
from posemb.runs.metrics import Metrics
from posemb.runs.results import RESULTS, TABLES, Row


def _is_run(folder: Path) -> bool:
    return (folder / "config.json").is_file() and (folder / "provenance.json").is_file()


def find_runs(folders: Sequence[Path]) -> list[Path]:
    runs: dict[Path, None] = {}
    for folder in folders:
        found = sorted(
            p.parent.resolve() for p in folder.glob("**/config.json") if _is_run(p.parent)
        )
        require(found, f"There is no run in {folder}. Name runs' folders, or folders of them.")
        runs |= dict.fromkeys(found)
    return list(runs)


def report(runs: Sequence[Path], out: Path) -> list[Row]:
    """Write the merged tables and figures to `out`, and return the merged results."""
    require(
        not _is_run(out) and not out.is_file(),
        f"The report would overwrite {out}. Choose another folder for it.",
    )
    tables = [
        [row | {"run": run.name} for run in runs for row in table.read(run)] for table in TABLES
    ]
    results = tables[0]
    for run in runs:
        if not RESULTS.read(run):
            last = [{}, *Metrics(run).read()][-1]
            why = f"diverged at step {last['step']}" if "status" in last else "has no results yet"
            console.note(f"{run} {why}, and is missing from this report.")
    require(results, "None of these runs has results. Finish one with `posemb train`.")
    for same in grouped(results, "label", "seed", *RESULTS.key):
        require(
            len(same) == 1,
            f"{' and '.join(row['run'] for row in same)} are the same run with the same seed, "
            "which would count twice. Leave one out.",
        )
    for table, rows in zip(TABLES, tables, strict=True):
        if rows:
            table.write(out, rows)
    draw_all(out, *tables)
    return results
