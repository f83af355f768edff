"""Turns one run's results into wandb's history and summary, for a live run or a later upload."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from posemb.report import csv_rows
from posemb.report.curves import grouped
from posemb.report.findings import findings_of
from posemb.report.plots.pictures import IN_A_RUN, drawn_in
from posemb.report.scores import measured, own_metrics
from posemb.report.verdicts import TOLERANCE
from posemb.runs.results import POSITIONS, RESULTS, Row, storable
from posemb.tracking import client
from posemb.tracking.tracker import History, Line, Tracker

CURVE_METRICS = ("loss", "perplexity", "bits_per_byte", "accuracy", "exact_match", "gain")
VERDICTS = [
    f"{question}_{part}"
    for question in ("stable", "uses_context")
    for part in ("to", "at_most", "status")
] + ["evidence"]
SIZES = [f"{size}{end}" for size in ("gain", "headroom", "share") for end in ("", "_low", "_high")]


def log_results(tracker: Tracker, rows: Sequence[Row], positions: bool) -> None:
    """Logs these rows, the run's figures and, if `positions` is set, the loss by position."""

    def log(history: History) -> None:
        lines, summary = results_of(tracker.folder, rows, tracker.variant)
        for line in lines:
            if positions or line.axis != "position":
                history.log(line)
        history.run.summary.update(summary)
        log_media(history.run, figures_of(tracker.folder))

    tracker.send(log)


def results_of(
    run: epath.Path, rows: Sequence[Row], unnamed: str = "", tolerance: float = TOLERANCE
) -> tuple[list[Line], dict[str, Any]]:
    """Returns the history and the summary for these rows. Names omit the variant `unnamed`."""
    findings = findings_of([run], tolerance=tolerance)
    wanted = set(map(RESULTS.identity, rows))
    rows = [row for row in findings.rows if RESULTS.identity(row) in wanted]

    def name(protocol: str, row: Row, metric: str) -> str:
        """One wandb run may hold several variants, which must not run into one curve."""
        variant = "" if row["variant"] == storable(unnamed) else row["variant"]
        return "/".join(filter(None, [protocol, variant, metric]))

    scores: dict[int, dict[str, float | None]] = {n: {} for n in sorted(r["length"] for r in rows)}
    for curve in grouped(rows, "variant", "protocol"):
        for row, metric, value in _scores(curve):
            scores[row["length"]][name(row["protocol"], row, metric)] = value
    curves = {(row["variant"], row["protocol"], row["targets"]) for row in rows}

    def is_wanted(row: Row) -> bool:
        return (row["variant"], row["protocol"], row["targets"].partition(", ")[0]) in curves

    for row in filter(is_wanted, csv_rows.scores([c for c in findings.comparisons if c.verdicts])):
        if row["length"] in scores and row["length"] > row["train_length"]:
            scores[row["length"]] |= {name(row["protocol"], row, size): row[size] for size in SIZES}
    lines = [
        Line("length", length, numbers)
        for length, some in scores.items()
        if (numbers := {key: value for key, value in some.items() if value is not None})
    ]
    variants = {row["variant"] for row in rows}
    lines += [
        Line("position", row["last"], {name("by_position", row, "loss"): row["loss"]})
        for row in latest_targets(findings.tables[POSITIONS.name], "variant")
        if row["variant"] in variants and row["status"] == "ok"
    ]
    # None replaces the number that an extended run had at that length before.
    summary: dict[str, Any] = {
        f"{key}/{length}": value for length, some in scores.items() for key, value in some.items()
    }
    for row in filter(is_wanted, csv_rows.verdicts(findings.comparisons, tolerance)):
        summary |= {name(row["protocol"], row, column): row[column] for column in VERDICTS}
    return lines, summary


def _scores(curve: list[Row]) -> Iterator[tuple[Row, str, float | None]]:
    """Yields each of the curve's metrics at each length, with None where it has no number."""
    names = [name for name in CURVE_METRICS if any(row[name] is not None for row in curve)]
    for row in curve:
        for name in names:
            yield row, name, row[name] if row["status"] == "ok" else None
        for metric in own_metrics(curve):
            value = measured(row, metric)
            yield row, metric.name, None if isinstance(value, str) else value


def latest_targets(rows: list[Row], *curve: str) -> list[Row]:
    """Keeps each curve's latest set of targets, since wandb's history has one curve per name."""
    latest = {tuple(row[c] for c in curve): row["targets"] for row in rows}
    return [row for row in rows if latest[tuple(row[c] for c in curve)] == row["targets"]]


def figures_of(run: epath.Path) -> dict[str, epath.Path]:
    return {f"figures/{path.stem}": path for path in drawn_in(run, IN_A_RUN)}


def log_media(run: Any, figures: Mapping[str, epath.Path], others: Mapping[str, Any] = {}) -> None:
    """Logs the figures and any other media as one line of the history."""
    wandb, media = client.imported(), dict(others)
    with tempfile.TemporaryDirectory() as scratch:  # the figures may be on an object store
        for key, path in figures.items():
            copy = epath.Path(scratch, path.name)
            copy.write_bytes(path.read_bytes())
            media[key] = wandb.Image(os.fspath(copy))
        if media:
            run.log(media)
