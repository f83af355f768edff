"""All that a report says, worked out from the runs' files."""

import dataclasses
import math
from collections.abc import Sequence

from etils.epath import Path

from posemb.errors import require, suggest
from posemb.report.cautions import cautions
from posemb.report.comparison import Comparison, choose_baseline, compare
from posemb.report.curves import METRICS, grouped, panels
from posemb.report.facts import facts_of, unequal_settings
from posemb.report.samples import Samples
from posemb.report.sheets import Sheet, models_sheet, sheets_of
from posemb.report.verdicts import TOLERANCE
from posemb.runs.results import (
    DISTANCES,
    DOCUMENTS,
    FIGURES,
    POSITIONS,
    RESULTS,
    TABLES,
    Row,
    Table,
)


@dataclasses.dataclass(frozen=True)
class Findings:
    tables: dict[str, list[Row]]  # the runs' own, merged, by file name
    comparisons: list[Comparison]
    cautions: list[str]
    tolerance: float

    @property
    def rows(self) -> list[Row]:
        return self.tables[RESULTS.name]

    @property
    def sections(self) -> list[tuple[str, list[Sheet]]]:
        """One for each comparison, then the models."""
        found = [
            (
                f"{one.panel.protocol}, {METRICS[one.panel.metric]}, {one.panel.caption}",
                sheets_of(one, self.tolerance),
            )
            for one in self.comparisons
        ]
        return [*found, ("Models", [models_sheet(self.comparisons)])]


def _rows_for_diverged(table: Table, rows: list[Row], diverged: list[Row]) -> list[Row]:
    """A diverged seed cannot be evaluated again, and must count wherever its siblings were."""
    added = []
    for same in grouped(rows, "label", "last", *table.key):
        for run in diverged:
            if run["label"] == same[0]["label"] and all(r["seed"] != run["seed"] for r in same):
                blank = dict.fromkeys(FIGURES.intersection(table.columns) - {"stride"})
                who = {name: run[name] for name in ("run", "seed", "unequal")}
                added.append(same[0] | blank | who | {"tokens": 0, "status": "non_finite"})
    return added


def findings_of(
    runs: Sequence[Path],
    baseline: str | None = None,
    tolerance: float = TOLERANCE,
    missing: Sequence[str] = (),
) -> Findings:
    """`missing` names runs that should be here and have no folder."""
    require(
        math.isfinite(tolerance) and 0 < tolerance < 1,
        f"The tolerance is a share of the loss, such as {TOLERANCE}; {tolerance} is not.",
    )
    unequal, results = unequal_settings(runs), {run: RESULTS.read(run) for run in runs}
    require(
        any(results.values()), "None of these runs has results. Finish one with `posemb train`."
    )
    tables = {
        table.name: [
            row | {"run": run.name, "unequal": unequal[run]}
            for run in runs
            for row in table.read(run)
        ]
        for table in TABLES
    }
    for same in grouped(tables[RESULTS.name], "label", "seed", *RESULTS.key):
        require(
            len(same) == 1,
            f"{' and '.join(row['run'] for row in same)} are the same run with the same seed, "
            "which would count twice. Leave one out.",
        )
    facts = {
        (rows[0]["label"], rows[0]["seed"]): facts_of(run) for run, rows in results.items() if rows
    }
    diverged = [
        rows[0] | {"run": run.name, "unequal": unequal[run]}
        for run, rows in results.items()
        if rows and facts[rows[0]["label"], rows[0]["seed"]].diverged
    ]
    for table in (RESULTS, POSITIONS, DISTANCES):
        tables[table.name] += _rows_for_diverged(table, tables[table.name], diverged)
    samples = Samples(tables[DOCUMENTS.name])
    comparisons = [
        compare(panel, samples, facts, baseline, tolerance)
        for panel in panels(tables[RESULTS.name])
    ]
    names = sorted({entry.curve.title for one in comparisons for entry in one.entries})
    require(
        any(choose_baseline(one.panel, baseline) for one in comparisons),
        f"No model here is called {baseline!r}. {suggest(baseline or '', names)}",
    )
    absent = [*missing, *(run.name for run, rows in results.items() if not rows)]
    return Findings(tables, comparisons, cautions(comparisons, absent, tolerance), tolerance)
