"""Finds runs, and writes their report's folder."""

import contextlib
from collections.abc import Iterator, Sequence

from etils.epath import Path

from posemb.errors import UsageError, require
from posemb.report import csv_rows, markup
from posemb.report.findings import Findings, findings_of
from posemb.report.keys import stored
from posemb.report.page import page
from posemb.report.plots import pictures
from posemb.report.training import TRAINING
from posemb.report.verdicts import TOLERANCE
from posemb.runs.results import RESULTS, STAGES, TABLES, Table
from posemb.system import storage
from posemb.system.text import printable

PAGE = "report.html"
SCORES, VERDICTS = Table("scores.csv", {}, ()), Table("verdicts.csv", {}, ())
FILES = (PAGE, "tables.md", "tables.tex", *(t.name for t in (*TABLES, TRAINING, SCORES, VERDICTS)))
SWEEP_FILE, TUNING = "sweep.json", "tuning"


def _is_run(folder: Path) -> bool:
    return (folder / "config.json").is_file() and (folder / "provenance.json").is_file()


def _runs_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """A sweep's trials and earlier stages have no results, and are left out unless named."""
    if _is_run(folder):
        yield folder
        return
    for child in storage.children(folder):
        is_unscored = child.name in (TUNING, STAGES) and (folder / SWEEP_FILE).exists()
        if child.is_dir() and not is_unscored and (child := storage.locate(child)) not in above:
            yield from _runs_under(child, above | {folder})


def find_runs(folders: Sequence[Path]) -> list[Path]:
    runs: dict[Path, None] = {}
    for folder in folders:
        inside = list(_runs_under(storage.locate(folder)))
        require(inside, f"There is no run in {folder}. Name runs' folders, or folders of them.")
        runs |= dict.fromkeys(inside)
    return list(runs)


def report_files(out: Path) -> list[Path]:
    texts = [path for path in storage.children(out) if path.name in FILES]
    return texts + pictures.drawn_in(out, pictures.IN_A_REPORT)


def check_destination(out: Path) -> None:
    """A report may replace an earlier report, and nothing else."""
    names = [path.name for path in storage.children(out)]
    free = not any(name in FILES or pictures.IN_A_REPORT.fullmatch(name) for name in names)
    with contextlib.suppress(UsageError):
        free = free or any("unequal" in row for row in RESULTS.read(out))  # only a report has it
    require(
        free and not _is_run(out) and not out.is_file(),
        f"The report would overwrite files at {out}. Choose another folder for it.",
    )


def report(
    runs: Sequence[Path],
    out: Path,
    baseline: str | None = None,
    tolerance: float = TOLERANCE,
    missing: Sequence[str] = (),
    x: str | None = None,
) -> Findings:
    """Write the tables, the figures and the page to `out`."""
    check_destination(out)
    findings = findings_of(runs, baseline, tolerance, missing, x)
    drawn = pictures.pictures(
        findings.tables, findings.comparisons, ("png", "pdf", "svg"), findings.ladder
    )
    tables = [(table, stored(findings.tables[table.name])) for table in (*TABLES, TRAINING)]
    tables.append((SCORES, list(csv_rows.scores(findings.by_size))))
    tables.append((VERDICTS, list(csv_rows.verdicts(findings.by_size, tolerance))))
    texts = {
        PAGE: page(printable(out.name), findings, drawn),
        "tables.md": markup.markdown(
            findings.cautions, [("Result", [findings.main_table]), *findings.sections]
        ),
        "tables.tex": markup.latex(findings.cautions, findings.main_table),
    }
    for earlier in report_files(out):  # a stale file would look like part of this report
        if earlier.name != RESULTS.name:
            earlier.unlink()
    for table, rows in tables:
        if rows:
            table.write(out, rows)
    for name, text in texts.items():
        storage.write_bytes(out / name, text.encode())
    pictures.write_pictures(out, drawn)
    return findings
