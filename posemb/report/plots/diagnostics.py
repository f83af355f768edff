"""Pictures of the diagnostics: attention by distance, its entropy, decay, and receptive fields."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, PowerNorm
from matplotlib.figure import Figure

from posemb.report.curves import grouped
from posemb.report.keys import titles_of
from posemb.report.plots.canvas import mark_training, plain_numbers, small_plots
from posemb.runs.results import Row

DISTANCE = "distance + 1, in tokens"
DEPTH = matplotlib.colormaps["viridis"]


def _models(rows: list[Row]) -> dict[str, list[Row]]:
    """Heads do not correspond across seeds, so each model shows its first seed's latest rows."""
    rows = [row for row in rows if row["status"] == "ok"]
    titles, models = titles_of(rows), {}
    for group in grouped(rows, "run_key"):
        own = min(grouped(group, "lineage"), key=lambda some: some[0]["lineage"])
        latest = [row for row in own if row["targets"] == own[-1]["targets"]]
        models[titles[own[0]["run_key"]].short] = latest
    return models


def _longest(rows: list[Row]) -> list[Row]:
    length = max(row["length"] for row in rows)
    return [row for row in rows if row["length"] == length]


def _distances(axes: Axes, rows: list[Row]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks([4**n for n in range(16) if 4**n <= rows[-1]["length"]][-5:])
    plain_numbers(axes.xaxis)
    mark_training(axes, rows[0]["train_length"])


def _by_depth(rows: list[Row], layer: int) -> Any:
    return DEPTH(0.9 * layer / max(rows[-1]["layer"], 1))


def _depth_key(figure: Figure, grid: Sequence[Axes]) -> None:
    colours = matplotlib.colors.ListedColormap(DEPTH(np.linspace(0, 0.9, 64)))
    bar = figure.colorbar(ScalarMappable(Normalize(), colours), ax=grid, aspect=40, fraction=0.02)
    bar.set_ticks([0, 1], labels=["first\nlayer", "last\nlayer"], fontsize=8)


def mass(attention: list[Row]) -> Figure | None:
    if not (models := _models(attention)):
        return None
    figure, grid = small_plots(list(models), DISTANCE, "layer, one row per head")
    for axes, rows in zip(grid, map(_longest, models.values()), strict=True):
        heads = grouped(rows, "layer", "head")
        numbers = sorted({row["layer"] for row in rows})  # a mixer's layer has no rows
        layers, step = len(numbers), math.ceil(len(numbers) / 8)
        edges = [0.5, *(row["last"] + 1 for row in heads[0])]
        shares = [[row["mass"] for row in head] for head in heads]
        places = np.linspace(0, layers, len(heads) + 1) - 0.5
        mesh = axes.pcolormesh(edges, places, shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1))
        axes.hlines(np.arange(1, layers) - 0.5, edges[0], edges[-1], "white", linewidth=1)
        axes.set_yticks(range(0, layers, step), map(str, numbers[::step]))
        axes.grid(False)
        _distances(axes, rows)
    figure.colorbar(mesh, ax=grid, aspect=40, fraction=0.02, label="share of attention")
    return figure


def entropy(attention: list[Row]) -> Figure | None:
    models = {n: r for n, r in _models(attention).items() if len(grouped(r, "length")) > 1}
    if not models:
        return None
    figure, grid = small_plots(
        list(models),
        "entropy, within the training length",
        "entropy, at the longest length",
    )
    for axes, rows in zip(grid, models.values(), strict=True):
        short, long = (pick(row["length"] for row in rows) for pick in (min, max))
        for head in grouped([row for row in rows if not row["first"]], "layer", "head"):
            at = {row["length"]: row["entropy"] for row in head}
            axes.plot(at[short], at[long], "o", color=_by_depth(rows, head[0]["layer"]), ms=4)
        axes.axline((0, 0), slope=1, color="grey", linewidth=0.8)
        axes.axhline(math.log(long), color="grey", linestyle=":")
        axes.set(xlim=(0, 1.05 * math.log(short)), ylim=(0, 1.05 * math.log(long)))
    _depth_key(figure, grid)
    return figure


def _against_distance(attention: list[Row], column: str) -> Figure | None:
    models = {
        name: known
        for name, rows in _models(attention).items()
        if (known := [row for row in _longest(rows) if row[column] is not None])
    }
    if not models:
        return None
    figure, grid = small_plots(list(models), DISTANCE, f"{column}, less that at distance 0")
    for axes, rows in zip(grid, models.values(), strict=True):
        for head in grouped(rows, "layer", "head"):
            middles = [(row["first"] + row["last"]) / 2 + 1 for row in head]
            colour = _by_depth(rows, head[0]["layer"])
            axes.plot(middles, [row[column] for row in head], color=colour, linewidth=0.9)
        if max(abs(row[column]) for row in rows) > 50:
            axes.set_yscale("symlog", linthresh=10)
            plain_numbers(axes.yaxis)
        _distances(axes, rows)
    _depth_key(figure, grid)
    return figure


def bias(attention: list[Row]) -> Figure | None:
    return _against_distance(attention, "bias")


def decay(attention: list[Row]) -> Figure | None:
    return _against_distance(attention, "score")


def receptive_field(rows: list[Row]) -> Figure | None:
    if not (models := _models(rows)):
        return None
    figure, grid = small_plots(list(models), DISTANCE, "share of the gradient's norm")
    for axes, own in zip(grid, models.values(), strict=True):
        passes = sorted(grouped(own, "length"), key=lambda bins: -bins[0]["length"])
        for bins, colour in zip(passes, ("#332288", "#88CCEE"), strict=False):
            within = np.cumsum([row["share"] for row in bins])
            name = f"at {bins[0]['length']:,}: 99% in {bins[0]['reach']:,}"
            axes.plot([row["last"] + 1 for row in bins], within, ".-", color=colour, label=name)
        axes.set_ylim(0, 1.04)
        axes.legend(fontsize=7, frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.14))
        _distances(axes, passes[0])
    return figure
