"""Reads the runs' files, checks that they agree, and merges their tables."""

import collections
import math
from collections.abc import Sequence

from etils.epath import Path

from posemb.errors import UsageError, require
from posemb.evaluation.conditions import PLAIN
from posemb.intervals import Lineage
from posemb.report.convergence import unlearned
from posemb.report.curves import grouped
from posemb.report.keys import keyed
from posemb.report.metadata import (
    MetadataOfRuns,
    RunMetadata,
    describe,
    metadata_of,
)
from posemb.report.scores import BUILT_IN, with_sums
from posemb.report.settings import differing_settings
from posemb.report.training import TRAINING, pooled, validations
from posemb.runs.metrics import Metrics
from posemb.runs.provenance import Provenance
from posemb.runs.results import (
    DISTANCES,
    DOCUMENTS,
    EVALUATOR_METRICS,
    FIGURES,
    POSITIONS,
    RESULTS,
    TABLES,
    Row,
    Table,
)
from posemb.system.storage import read_json
from posemb.system.text import printable

ROUNDING = 1e-5  # allows for a spreadsheet's digits, and is far below any difference shown
OF_A_RUN = ("run", "seed", "lineage", "unequal", "parent")


def load(runs: Sequence[Path]) -> tuple[dict[str, list[Row]], MetadataOfRuns, list[str]]:
    """Returns the merged tables by file name, the metadata, and the runs that have no results."""
    provenances = [Provenance.read(run) for run in runs]
    tables: dict[str, list[Row]] = {table.name: [] for table in TABLES}
    metadata: dict[str, dict[Lineage, RunMetadata]] = collections.defaultdict(dict)
    absent, diverged = [], []
    logged: list[Row] = []
    owners: dict[tuple[object, ...], Path] = {}
    respelled = _respelled(provenances)
    configs = [read_json(run / "config.json") for run in runs]
    settings = differing_settings(provenances, configs)
    for run, provenance, config, differing in zip(
        runs, provenances, configs, settings, strict=True
    ):
        before = provenance.ancestry
        names = {"run": run.name, "name": config.get("name") or "", "unequal": differing.words}
        names |= {"parent": provenance.parent.name} if provenance.parent and before else {}
        names = {column: printable(name) for column, name in names.items()}
        # Results first: an evaluation that is under way writes them last.
        names |= respelled.get(provenance.label, {})
        own = {t.name: keyed((row | names for row in t.read(run)), before) for t in TABLES}
        own[DOCUMENTS.name] = _documents_behind(own[RESULTS.name], own[DOCUMENTS.name], run)
        own[RESULTS.name] = results = _with_sums(own)
        for name, rows in own.items():
            tables[name] += rows
        for row in results:
            # A grandparent's path is left out, since a copy of it has another.
            place = (row["label"], row["lineage"][-3:], *RESULTS.identity(row))
            if place in owners:
                raise UsageError(
                    f"{owners[place]} and {run} are the same run with the same seed, "
                    "which would count twice. Leave one out."
                )
            owners[place] = run
        if results:
            first, records = results[0], Metrics(run).read()
            metadata[first["label"]][first["lineage"]] = about = metadata_of(provenance, records)
            about.setup, about.swept = describe(config, provenance), differing.values
            about.unlearned = unlearned(results)
            logged += validations(first, records)
            diverged += [first] if about.diverged else []
        else:
            absent.append(names["run"])
    require(metadata, "None of these runs has results. Finish one with `posemb train`.")
    for table in (RESULTS, POSITIONS, DISTANCES):
        tables[table.name] += _rows_for_diverged(table, tables[table.name], diverged)
    tables[TRAINING.name] = pooled(tables[RESULTS.name], logged, metadata)
    return tables, dict(metadata), absent


def _respelled(provenances: Sequence[Provenance]) -> dict[str, Row]:
    """The label to use in place of each that differs from an earlier one in its options' words.

    A label's hash covers every option, but its words leave out those that are defaults of its day.
    """
    first: dict[tuple[str, str], str] = {}
    respelled = {}
    for label in (provenance.label for provenance in provenances):
        same = first.setdefault((label.partition(" ")[0], label.rpartition(" #")[2]), label)
        if same != label:
            respelled[label] = {"label": same}
    return respelled


def tables_of_run(run: Path) -> dict[str, list[Row]]:
    """Reads one run's tables for its own figures, without checking that they agree."""
    config = run / "config.json"
    name = {"name": read_json(config).get("name") if config.exists() else None}
    tables = {table.name: keyed(row | name for row in table.read(run)) for table in TABLES}
    results = _with_sums(tables)
    if results and (records := Metrics(run).read()):
        first = results[0]
        metadata = {first["label"]: {first["lineage"]: metadata_of(Provenance.read(run), records)}}
        tables[TRAINING.name] = pooled(results, list(validations(first, records)), metadata)
    return tables | {RESULTS.name: results}


def _with_sums(tables: dict[str, list[Row]]) -> list[Row]:
    return with_sums(*(tables[table.name] for table in (RESULTS, DOCUMENTS, EVALUATOR_METRICS)))


def _documents_behind(results: list[Row], documents: list[Row], run: Path) -> list[Row]:
    """Checks documents.csv against results.csv, and drops rows that a stopped evaluation left."""
    totals = {RESULTS.identity(row): row for row in results}
    documents = [row for row in documents if RESULTS.identity(row) in totals]
    for units in grouped(documents, *DOCUMENTS.key):
        first = units[0]
        row = totals[RESULTS.identity(first)]
        if row["status"] == first["status"] == "ok" and (figure := _disagreement(row, units)):
            where = " ".join(filter(None, [row["variant"], row["protocol"], first["condition"]]))
            raise UsageError(
                f"In {run}, {DOCUMENTS.name} does not add up to the {figure} in {RESULTS.name} "
                f"({where}, length {row['length']}). Restore them, or delete both and run "
                "`posemb eval` again."
            )
    return documents


def _disagreement(row: Row, units: list[Row]) -> str | None:
    """Names the first column that the documents do not add up to. Controls match only in tokens."""
    if sum(unit["tokens"] for unit in units) != row["tokens"]:
        return "tokens"
    for metric, (total, weight, scale) in BUILT_IN.items():
        if units[0]["condition"] == PLAIN and row.get(figure := metric.name) is not None:
            totals, weights = (math.fsum(unit[c] for unit in units) for c in (total, weight))
            if abs(totals / scale - row[figure] * weights) > ROUNDING * weights:
                return figure
    return None


def _rows_for_diverged(table: Table, rows: list[Row], diverged: list[Row]) -> list[Row]:
    """Adds a failed row for each diverged seed wherever the model's other seeds were evaluated."""
    by_label = {some[0]["label"]: some for some in grouped(diverged, "label")}
    blank = dict.fromkeys(FIGURES.intersection(table.columns) - {"stride"})
    blank |= {"tokens": 0, "status": "non_finite"}
    added = []
    for same in grouped(rows, "label", "last", *table.key):
        present = {row["lineage"] for row in same}
        for run in by_label.get(same[0]["label"], []):
            if run["lineage"] not in present:
                added.append(same[0] | blank | {c: run[c] for c in OF_A_RUN if c in run})
    return added
