"""Plots the loss against the number of tokens seen in training."""

import math
from collections.abc import Iterable, Sequence

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from posemb.report.comparison import Comparison, Entry
from posemb.report.curves import grouped
from posemb.report.plots.canvas import PAGE, Legend, small_plots
from posemb.report.plots.figures import MOST_CURVES, log_axis
from posemb.runs.results import Row

WARM_UP = 0.05  # the y-axis ignores this first share of training, whose loss is very high
MARKERS = 6  # on each line of the training loss, since colour alone does not identify a method


def figure(rows: list[Row]) -> Figure | None:
    """Plots training.csv: the loss at each length, in one plot for each model and text."""
    rows = [row for row in rows if row["tokens"] is not None]
    if not (plots := grouped(rows, "label", "variant", "protocol", "targets")):
        return None
    lengths = sorted({row["length"] for row in rows})
    shades = matplotlib.colormaps["viridis"](np.linspace(0, 0.85, len(lengths)))
    colours = dict(zip(lengths, shades, strict=True))
    sets = list(dict.fromkeys(row["targets"] for row in rows if row["targets"]))
    numbers = {targets: f", set {n}" for n, targets in enumerate(sets, 1) if len(sets) > 1}
    titles = [
        first["model"]
        + (f" ({first['seeds']} seeds)" if first["seeds"] > 1 else "")
        + f": {first['protocol']}{numbers.get(first['targets'], '')}"
        for first, *_ in plots
    ]
    canvas, grid = small_plots(titles, "tokens seen", "loss, in nats per target")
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
        axes.set_xlim(0, 1.04 * max(row["tokens"] for row in plot))
        axes.set_ylim(bottom, top + 0.09 * gaps * (top - bottom))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(4))
        _tokens_axis(axes, [plot[0]["parent_tokens"]])
    keys = {f"{length:,} tokens": Line2D([], [], color=colours[length]) for length in lengths}
    if any(row["loss"] is None for row in rows):
        keys["no number"] = Line2D([], [], color="grey", marker="x", linestyle="")
    Legend(keys, PAGE).draw(canvas)
    return canvas


def learning(comparisons: Sequence[Comparison]) -> Figure | None:
    """Plots each seed's training and validation loss, in one row for each corpus and tokenizer."""
    by_data: dict[str, dict[str, Entry]] = {}
    entries = [entry for one in comparisons for entry in one.entries if entry.runs[0].training]
    for entry in sorted(entries, key=lambda entry: bool(entry.curve.key.variant)):
        by_data.setdefault(entry.runs[0].corpus, {}).setdefault(entry.curve.key.label, entry)
    rows = [
        list(some.values())[first : first + MOST_CURVES]
        for some in by_data.values()
        for first in range(0, len(some), MOST_CURVES)
    ]
    if not rows:
        return None
    keys = [{e.curve.name: Line2D([], [], **e.curve.look) for e in some} for some in rows]
    legends = [Legend(some, PAGE) for some in keys]
    heights = [2 + legend.height for legend in legends]
    canvas = Figure(figsize=(PAGE, sum(heights)), layout="constrained")
    parts = canvas.subfigures(len(rows), 1, False, height_ratios=heights).ravel()
    for part, legend, some in zip(parts, legends, rows, strict=True):
        left, right = part.subplots(1, 2, sharex=True, sharey=True)
        seen = []
        for entry in some:
            look = entry.curve.look | {"linewidth": 0.8}
            for run in entry.runs:
                every = max(len(run.training) // MARKERS, 1)
                left.plot(*zip(*run.training, strict=True), **look, markevery=every)
                right.plot(*zip(*run.validation, strict=True), **look)
                late = WARM_UP * max((point.tokens for point in run.training), default=0)
                seen += [p.loss for p in (*run.training, *run.validation) if p.tokens >= late]
        log_axis(left, max(min(seen), 1e-6), max(*seen, 1e-6))
        for axes, name in ((left, "training"), (right, "validation")):
            axes.set(xlabel="tokens seen", ylabel=f"{name} loss (log scale)", xlim=(0, None))
            _tokens_axis(axes, [end for e in some for end in e.runs[0].provenance.stage_ends])
        legend.draw(part)
    return canvas


def _tokens_axis(axes: Axes, parents_tokens: Iterable[int | None]) -> None:
    """Marks where each fine-tuning began."""
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    for tokens in filter(None, set(parents_tokens)):
        axes.axvline(tokens, color="grey", linestyle="--", linewidth=0.8)
