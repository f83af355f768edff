"""All that a report says, worked out from the runs' files."""

import dataclasses
import math
from collections.abc import Sequence

from etils.epath import Path

from posemb.errors import UsageError, require, suggest
from posemb.report.about import fingerprints_table, models_table, setup_table
from posemb.report.answer import answer, headlines
from posemb.report.cautions import cautions
from posemb.report.comparison import Comparison, choose_baseline, compare
from posemb.report.curves import panels
from posemb.report.ladder import Ladder
from posemb.report.load import load
from posemb.report.tables import Table, main_table, tables_of
from posemb.report.verdicts import TOLERANCE
from posemb.runs.results import RESULTS, Row
from posemb.system.text import printable


@dataclasses.dataclass(frozen=True)
class Findings:
    tables: dict[str, list[Row]]  # the runs' tables by file name, merged, with `keyed` rows
    comparisons: list[Comparison]
    by_size: list[Comparison]  # the same, or for a ladder each of them once for each size
    ladder: Ladder | None
    cautions: list[str]
    tolerance: float

    @property
    def rows(self) -> list[Row]:
        return self.tables[RESULTS.name]

    @property  # not cached, since findings are pickled and a table's formatters cannot be
    def sections(self) -> list[tuple[str, list[Table]]]:
        """Returns a section for each comparison, then "What was run", then the fingerprints."""
        sections = [
            (f"{one.panel.title}, {one.panel.caption}", tables_of(one, self.tolerance))
            for one in self.by_size
        ]
        setup = [table(self.comparisons) for table in (setup_table, models_table)]
        sections.append(("What was run", [table for table in setup if table.rows]))
        return [*sections, ("Fingerprints", [fingerprints_table(self.comparisons)])]

    @property
    def main_table(self) -> Table:
        return main_table(headlines(self.comparisons)[0], self.tolerance)

    @property
    def answer(self) -> list[str]:
        return answer(self.comparisons, self.by_size if self.ladder else ())


def findings_of(
    runs: Sequence[Path],
    baseline: str | None = None,
    tolerance: float = TOLERANCE,
    missing: Sequence[str] = (),
    x: str | None = None,
) -> Findings:
    """`missing` names runs that should be here and have no folder. `x` is a ladder's key."""
    require(
        math.isfinite(tolerance) and 0 < tolerance < 1,
        f"The tolerance is a share of the loss, such as {TOLERANCE}; {tolerance} is not.",
    )
    (tables, metadata, absent), baseline = load(runs), baseline and printable(baseline)
    every = panels(tables[RESULTS.name])
    comparisons = [compare(panel, metadata, None if x else baseline, tolerance) for panel in every]
    by_size, ladder = comparisons, Ladder(x, headlines(comparisons)[0]) if x else None
    if ladder:
        every = [panel for one in comparisons for panel in ladder.panels(one)]
        by_size = [compare(panel, metadata, baseline, tolerance) for panel in every]
    if not any(choose_baseline(panel, baseline) for panel in every):
        names = sorted({entry.curve.title for one in comparisons for entry in one.entries})
        raise UsageError(f"No model here is called {baseline!r}. {suggest(baseline or '', names)}")
    absent = [*map(printable, missing), *absent]
    return Findings(
        tables, comparisons, by_size, ladder, cautions(comparisons, by_size, absent), tolerance
    )
