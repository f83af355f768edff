"""Scores against length, position or distance."""

import dataclasses
import itertools
import math
import textwrap
from typing import Any, NamedTuple

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from posemb.report.curves import Curve, Panel
from posemb.report.metrics import LOSS
from posemb.report.plots.canvas import mark_training, plain_numbers
from posemb.report.plots.style import Look

# For each protocol: its title, and what its x-axis counts.
TITLES = {
    "fixed_targets": ("The same targets, under growing context", "evaluation length"),
    "nonoverlapping": ("Non-overlapping windows", "evaluation length"),
    "sliding": ("Sliding windows", "evaluation length"),
    "passkey": ("Passkey retrieval", "evaluation length"),
    "multi_key": ("Retrieval among four keys", "evaluation length"),
    "forgetting_curve": ("The forgetting curve", "length of the whole input"),
    "longppl": ("LongPPL: key tokens only", "evaluation length"),
    "ruler": ("RULER's tasks", "length of the prompt and the answer"),
    "source_length": ("Growing source", "source length"),
    "target_length": ("Growing target", "target length"),
    "by_length": ("Unseen problems", "prompt length"),
    "by_position": ("By position in the window", "context"),
    "by_distance": ("By the answer's distance", "distance"),
}
COLUMNS = 2
MOST_CURVES = 8  # in one plot; more are split by rank over several plots, each with its own scale
# One model's huge perplexity flattens the curves near the best, which then get a second plot.
NEAR, COLLAPSE = 2, 4  # times the best perplexity
LEGEND_WIDTH = 44  # characters
GAP_ROW = 0.09  # of a panel's height, for each curve that has points with no number

Looks = dict[str, Look]  # by the curve's name


def looks_of(found: list[Panel]) -> Looks:
    return {curve.name: dict(curve.look) for panel in found for curve in panel.curves}


class Plot(NamedTuple):
    panel: Panel
    part: str = ""  # words for its title
    ceiling: float = math.inf  # higher values run off the top


def _plots(panel: Panel) -> list[Plot]:
    """Splits a crowded panel into several plots, or adds an enlargement of its best curves."""
    order, parts = panel.in_order(), math.ceil(len(panel.curves) / MOST_CURVES)
    if parts > 1:
        edges = [len(order) * n // parts for n in range(parts + 1)]
        return [
            Plot(dataclasses.replace(panel, curves=order[a:b]), f"; {a + 1} to {b} of {len(order)}")
            for a, b in itertools.pairwise(edges)
        ]
    values = [[panel.metric.shown(max(v)) for v in curve.by_seed.values()] for curve in order]
    worst = [max(some) for some in values if some]
    best = min((min(some) for some in values if some), default=0)
    near = [value for value in worst if value < NEAR * best]
    if panel.metric == LOSS and len(near) > 1 and max(worst) > COLLAPSE * best:
        return [Plot(panel), Plot(panel, "; enlarged", max(near))]
    return [Plot(panel)]


def _legend(looks: Looks) -> tuple[list[Line2D], list[str]]:
    handles = [Line2D([], [], **look) for look in looks.values()]
    handles.append(Line2D([], [], color="grey", linestyle=":"))
    return handles, [textwrap.fill(name, LEGEND_WIDTH) for name in (*looks, "training length")]


def figure(found: list[Panel]) -> Figure:
    plots, shared = [plot for panel in found for plot in _plots(panel)], looks_of(found)
    apart = len(shared) > MOST_CURVES  # each plot then has its own legend
    columns = min(len(plots), COLUMNS)
    rows = math.ceil(len(plots) / columns)
    legend_width = 1 + 0.075 * min(max(map(len, [*shared, "training length"])), LEGEND_WIDTH)
    width = 5.2 * columns + legend_width * (0.8 * columns if apart else 1)
    canvas = Figure(figsize=(width, 4.4 * rows), layout="constrained")
    for number, (panel, part, ceiling) in enumerate(plots, 1):
        axes = canvas.add_subplot(rows, columns, number)
        looks = looks_of([panel]) if apart else shared
        draw_panel(axes, panel, looks, ceiling)
        axes.set_title(axes.get_title() + part, fontsize=10)
        if apart:
            place: Any = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
            axes.legend(*_legend(looks), frameon=False, fontsize=8, handlelength=3.5, **place)
    if not apart:
        canvas.legend(*_legend(shared), loc="outside right center", frameon=False)
    return canvas


def draw_panel(axes: Axes, panel: Panel, looks: Looks, ceiling: float = math.inf) -> None:
    seen = []
    for curve in panel.curves:
        look, shown = looks[curve.name], panel.metric.shown
        values = [math.nan if isinstance(v, str) else shown(v) for v in curve.points.values()]
        axes.plot(list(curve.points), values, markersize=6 if len(values) <= 8 else 4, **look)
        lows, highs = ([shown(f(v)) for v in curve.by_seed.values()] for f in (min, max))
        if len(curve.seeds) > 1:
            axes.vlines(list(curve.by_seed), lows, highs, look["color"], linewidth=1, alpha=0.7)
        seen += lows + highs
    for length in panel.train_lengths:
        mark_training(axes, length)
    gaps = [c for c in panel.curves if any(isinstance(v, str) for v in c.points.values())]
    spacing = min(GAP_ROW, 0.6 / (len(gaps) + 0.3))
    for row, curve in enumerate(gaps):
        _draw_gap(axes, curve, 1 - spacing * (row + 0.9), looks[curve.name]["color"])
    stretch = 1 / (1 - spacing * (len(gaps) + 0.3)) if gaps else 1  # leaves room for those rows
    axes.set_ylabel(textwrap.fill(panel.metric.title, LEGEND_WIDTH))
    if panel.metric.is_own and not panel.metric.is_rate:
        low, high = axes.get_ylim()
        axes.set_ylim(low, low + (high - low) * stretch)
    elif not panel.metric.is_rate:
        low, high = min(seen, default=1), min(max(seen, default=10), ceiling, 1e100)
        log_axis(axes, low, high, stretch)
    else:
        axes.set(ylim=(-0.04, 1.08 * stretch - 0.04), yticks=[0, 0.25, 0.5, 0.75, 1])
    ends = [*panel.axis, *panel.train_lengths]
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(ends) / 1.2, max(ends) * 1.2)
    if len(panel.axis) <= 8 and panel.protocol != "by_distance":
        axes.set_xticks(panel.axis)
    plain_numbers(axes.xaxis, axes.yaxis)
    title, counted = TITLES.get(panel.protocol, (panel.protocol, "length"))
    axes.set_title(f"{title}\n{panel.caption}", fontsize=10)
    axes.set_xlabel(f"{counted}, in tokens")
    axes.grid(alpha=0.25)


def log_axis(axes: Axes, low: float, high: float, stretch: float = 1) -> None:
    """Sets a log y-axis for these values, with readable ticks however narrow their range is."""
    room = max((high / low) ** 0.04, 1.005)
    low, high = low / room, high * room
    axes.set(yscale="log", ylim=(low, low * (high / low) ** stretch))
    ratio = high / low
    steps = (1, 1.5, 2, 3, 5, 7) if ratio < 30 else (1, 3) if ratio < 1e4 else (1,)
    locator = ticker.MaxNLocator(6) if ratio < 4 else ticker.LogLocator(subs=steps)
    axes.yaxis.set_major_locator(locator)
    plain_numbers(axes.yaxis)


def _draw_gap(axes: Axes, curve: Curve, height: float, colour: str) -> None:
    """Draws crosses above the curves where a method gave no number, and writes the reason."""
    missing = {x: status for x, status in curve.points.items() if isinstance(status, str)}
    place = axes.get_xaxis_transform()
    axes.plot(list(missing), [height] * len(missing), "x", color=colour, transform=place)
    text = f"{curve.name}: {', '.join(dict.fromkeys(missing.values())).replace('_', ' ')}"
    where: Any = {"transform": place, "ha": "right", "va": "bottom"}
    axes.text(max(missing), height + 0.02, text, size=8, color=colour, **where)
