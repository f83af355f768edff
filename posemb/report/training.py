"""Extrapolation over training: the loss at each length against tokens seen."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from posemb.report.curves import grouped, targets_of
from posemb.report.keys import parse, titles_of
from posemb.report.metadata import MetadataOfRuns
from posemb.runs.results import Row, Table

TRAINING = Table("training.csv", {}, ())
VALIDATION = "validation"
OVER_SEEDS: dict[str, Any] = {"loss": statistics.fmean, "loss_min": min, "loss_max": max}


def validations(run: Row, records: Sequence[Mapping[str, Any]]) -> Iterator[Row]:
    """Turns the validation losses in metrics.jsonl into copies of `run`, any of its result rows."""
    who = run | {"run_key": parse(run["label"]), "protocol": VALIDATION}
    who |= {"targets": "", "start_token": ""}
    for record in records:
        for key, loss in record.items():
            name, _, length = key.partition("/")
            if name == "validation_loss" and length.isdecimal():
                point = {"step": record["step"], "length": int(length), "loss": loss}
                yield who | point | {"status": "no_number" if loss is None else "ok"}


def _checkpoints(results: list[Row], metadata: MetadataOfRuns) -> Iterator[Row]:
    """Yields the results by step, for each series in which an earlier checkpoint was evaluated."""
    rows = []
    for row in results:
        key = row["run_key"]
        step = metadata[key.label][row["lineage"]].steps if key.step is None else key.step
        final_key = parse(key.label, key.without_step)
        rows.append(row | {"run_key": final_key, "step": step, "earlier": key.step is not None})
    for series in grouped(rows, "run_key", "lineage", "protocol", "targets", "start_token"):
        if any(row["earlier"] for row in series):
            yield from series


def pooled(results: list[Row], logged: list[Row], metadata: MetadataOfRuns) -> list[Row]:
    """Builds training.csv. A point that some seed lacks gets no mean, which would be biased."""
    rows = [*logged, *_checkpoints(results, metadata)]
    titles, points = titles_of([*results, *rows]), []
    for series in grouped(rows, "run_key", "protocol", "targets", "start_token"):
        first, key = series[0], series[0]["run_key"]
        runs = metadata[key.label]
        diverged = {lineage for lineage, run in runs.items() if run.diverged}
        seeds = {row["lineage"] for row in series} | diverged
        timed = next((run for run in runs.values() if run.tokens), None)
        who = {"model": titles[key].full, "label": key.label, "method": first["method"]}
        who |= {"variant": key.variant, "train_length": first["train_length"], "seeds": len(seeds)}
        who |= {"protocol": first["protocol"], "targets": targets_of(first)}
        who |= {"parent_tokens": timed and timed.at_step(0).tokens}
        series.sort(key=lambda row: (row["length"], row["step"]))
        for point in grouped(series, "length", "step"):
            by_seed, step = {row["lineage"]: row for row in point}, point[0]["step"]
            failures = [row["status"] for row in point if row["status"] != "ok"]
            failures += ["non_finite"] if diverged - set(by_seed) else []
            failures += ["seeds_missing"] if len(by_seed) < len(seeds) else []
            losses = [row["loss"] for row in by_seed.values()]
            row = who | {"length": point[0]["length"], "step": step}
            row |= {"tokens": timed and timed.at_step(step).tokens, "status": [*failures, "ok"][0]}
            points.append(row | {n: None if failures else f(losses) for n, f in OVER_SEEDS.items()})
    return points
