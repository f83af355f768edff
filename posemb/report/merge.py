"""Puts several runs in one table and one figure."""

import contextlib
from collections.abc import Iterator, Sequence

from etils.epath import Path

from posemb import console
from posemb.errors import UsageError, require
from posemb.report.curves import grouped
from posemb.report.figures import FIGURES, draw_all
from posemb.runs import storage
from posemb.runs.provenance import read_provenance
from posemb.runs.results import RESULTS, TABLES, Row

SWEEP_FILE, TUNING = "sweep.json", "tuning"


def _is_run(folder: Path) -> bool:
    return (folder / "config.json").is_file() and (folder / "provenance.json").is_file()


def _runs_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """A sweep's tuning trials have no results, so they are left out unless they are named."""
    if _is_run(folder):
        yield folder
        return
    for child in storage.children(folder):
        is_tuning = child.name == TUNING and (folder / SWEEP_FILE).exists()
        if child.is_dir() and not is_tuning and (child := storage.locate(child)) not in above:
            yield from _runs_under(child, above | {folder})


def find_runs(folders: Sequence[Path]) -> list[Path]:
    runs: dict[Path, None] = {}
    for folder in folders:
        found = list(_runs_under(storage.locate(folder)))
        require(found, f"There is no run in {folder}. Name runs' folders, or folders of them.")
        runs |= dict.fromkeys(found)
    return list(runs)


def check_destination(out: Path) -> None:
    """A report may replace an earlier report, and nothing else."""
    names = [*(table.name for table in TABLES), *FIGURES]
    free = not any((out / name).exists() for name in names)
    with contextlib.suppress(UsageError):
        free = free or bool(RESULTS.read(out))
    require(
        free and not _is_run(out) and not out.is_file(),
        f"The report would overwrite files at {out}. Choose another folder for it.",
    )


def _unequal(runs: Sequence[Path]) -> dict[Path, str]:
    """Each run's values of the settings that the runs do not share and labels do not show."""
    found = {run: read_provenance(run) for run in runs}
    recipes = {
        run: p["recipe"]
        | {"corpus": p["corpus_fingerprint"][:8]}
        | ({"parent": p["parent"]["label"]} if p["parent"] else {})
        for run, p in found.items()
    }

    def unequal(run: Path, key: str) -> bool:
        stack, is_option, option = key.partition(".position_options.")
        method = f"{stack}.position_embedding_type"
        if key == "seed" or key.endswith("_type"):
            return False
        peers = [r for r in runs if not is_option or recipes[r].get(method) == recipes[run][method]]
        labelled = is_option and any(f" {option}=" in found[r]["label"] for r in peers)
        return not labelled and any(recipes[r].get(key) != recipes[run][key] for r in peers)

    return {
        run: " ".join(
            f"{key.rpartition('.')[2]}={value}"
            for key, value in recipe.items()
            if unequal(run, key)
        )
        for run, recipe in recipes.items()
    }


def report(runs: Sequence[Path], out: Path) -> list[Row]:
    """Write the merged tables and figures to `out`, and return the merged results."""
    check_destination(out)
    unequal = _unequal(runs)
    tables = [
        [
            row | {"run": run.name, "unequal": unequal[run]}
            for run in runs
            for row in table.read(run)
        ]
        for table in TABLES
    ]
    results = tables[0]
    for run in runs:
        if not RESULTS.read(run):
            console.note(f"{run} has no results yet, and is missing from this report.")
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
