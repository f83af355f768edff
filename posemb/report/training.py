"""Extrapolation over training: the loss at each length against tokens seen."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from posemb.report.canvas import small_plots
from posemb.report.curves import grouped, targets_of, titles_of
from posemb.report.keys import parse
from posemb.report.metadata import MetadataOfRuns
from posemb.runs.results import Row, Table

TRAINING = Table("training.csv", {}, ())
VALIDATION = "validation"


def validations(run: Row, records: Sequence[Mapping[str, Any]]) -> Iterator[Row]:
    """The losses in metrics.jsonl, as rows like `run`, which is any of that run's results."""
    who = run | {"run_key": parse(run["label"]), "protocol": VALIDATION}
    who |= {"targets": "", "start_token": ""}
    for record in records:
        for key, loss in record.items():
            name, _, length = key.partition("/")
            if name == "validation_loss" and length.isdecimal():
                status = "no_number" if loss is None else "ok"
                yield who | {
                    "step": record["step"],
                    "length": int(length),
                    "loss": loss,
                    "status": status,
                }


def _checkpoints(results: list[Row], metadata: MetadataOfRuns) -> Iterator[Row]:
    """The results of earlier checkpoints, and with them those of the last."""
    rows = []
    for row in results:
        key = row["run_key"]
        step = metadata[key.label][row["lineage"]].steps if key.step is None else key.step
        rows.append(
            row
            | {
                "run_key": parse(key.label, key.without_step),
                "step": step,
                "earlier": key.step is not None,
            }
        )
    for series in grouped(rows, "run_key", "lineage", "protocol", "targets", "start_token"):
        if any(row["earlier"] for row in series):
            yield from series


def pooled(results: list[Row], logged: list[Row], metadata: MetadataOfRuns) -> list[Row]:
    """The rows of training.csv. A mean over only the seeds that got that far would flatter."""
    rows = [*logged, *_checkpoints(results, metadata)]
    titles, found = titles_of([*results, *rows]), []
    for series in grouped(rows, "run_key", "protocol", "targets", "start_token"):
        first, key = series[0], series[0]["run_key"]
        runs = metadata[key.label]
        diverged = {lineage for lineage, run in runs.items() if run.diverged}
        seeds = {row["lineage"] for row in series} | diverged
        timed = next((run for run in runs.values() if run.tokens), None)
        who = {"model": titles[key], "label": key.label, "method": first["method"]}
        who |= {"variant": key.variant, "train_length": first["train_length"], "seeds": len(seeds)}
        who |= {"protocol": first["protocol"], "targets": targets_of(first)}
        for point in grouped(
            sorted(series, key=lambda r: (r["length"], r["step"])), "length", "step"
        ):
            by_seed, step = {row["lineage"]: row for row in point}, point[0]["step"]
            failures = [row["status"] for row in point if row["status"] != "ok"]
            failures += ["non_finite"] * bool(diverged - set(by_seed))
            failures += ["seeds_missing"] * (len(by_seed) < len(seeds))
            losses = [row["loss"] for row in by_seed.values()]
            row = who | {"length": point[0]["length"], "step": step}
            row |= {"tokens": timed and timed.at_step(step).tokens, "status": [*failures, "ok"][0]}
            for name, over_seeds in (
                ("loss", statistics.fmean),
                ("loss_min", min),
                ("loss_max", max),
            ):
                row[name] = None if failures else over_seeds(losses)
            found.append(row)
    return found


def figure(rows: list[Row]) -> Figure | None:
    """One plot for each model and text, from the rows of training.csv."""
    rows = [row for row in rows if row["tokens"] is not None]
    if not (plots := grouped(rows, "label", "variant", "protocol", "targets")):
        return None
    lengths = sorted({row["length"] for row in rows})
    shades = matplotlib.colormaps["viridis"](np.linspace(0, 0.85, len(lengths)))
    colours = dict(zip(lengths, shades, strict=True))
    titles = [
        first["model"]
        + f" ({first['seeds']} seeds)" * (first["seeds"] > 1)
        + f": {first['protocol']} {first['targets']}"
        for first, *_ in plots
    ]
    x = "tokens seen; dotted: the training length; bands span the seeds"
    canvas, grid = small_plots(titles, "", x, "loss, in nats per target")
    for axes, plot in zip(grid, plots, strict=True):
        gaps = 0
        for line in grouped(plot, "length"):
            length, tokens = line[0]["length"], [row["tokens"] for row in line]
            mean, low, high = (
                [math.nan if row[column] is None else row[column] for row in line]
                for column in ("loss", "loss_min", "loss_max")
            )
            dashes, colour = ":" if length == line[0]["train_length"] else "-", colours[length]
            axes.plot(tokens, mean, color=colour, linestyle=dashes, marker=".", markersize=4)
            axes.fill_between(tokens, low, high, color=colour, alpha=0.2, linewidth=0)
            if missing := [row["tokens"] for row in line if row["loss"] is None]:
                heights, gaps = [0.96 - 0.06 * gaps] * len(missing), gaps + 1
                axes.plot(
                    missing, heights, "x", color=colour, ms=4, transform=axes.get_xaxis_transform()
                )
        bottom, top = axes.get_ylim()
        axes.set(
            xlim=(0, 1.04 * max(row["tokens"] for row in plot)),
            ylim=(bottom, top + 0.09 * gaps * (top - bottom)),
        )
        axes.xaxis.set(
            major_locator=ticker.MaxNLocator(4), major_formatter=ticker.EngFormatter(sep="")
        )
        axes.grid(alpha=0.25)
    keys = {f"{length:,} tokens": Line2D([], [], color=colours[length]) for length in lengths}
    if any(row["loss"] is None for row in rows):
        keys["no number"] = Line2D([], [], color="grey", marker="x", linestyle="")
    canvas.legend(
        keys.values(), keys, loc="outside upper center", ncols=4, frameon=False, fontsize=9
    )
    return canvas
