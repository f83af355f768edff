"""Scores against length, position or distance."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D

from posemb.intervals import Estimate
from posemb.report.comparison import Comparison
from posemb.report.curves import Curve, Panel
from posemb.report.plots.canvas import PAGE, Legend, mark_training, plain_numbers
from posemb.report.plots.style import Look
from posemb.report.scores import LOSS
from posemb.report.tables import score
from posemb.report.verdicts import Verdict

# What the x-axis counts, if it is not the input's length.
COUNTED = {
    "source_length": "source length",
    "target_length": "target length",
    "by_length": "prompt length",
    "by_position": "position",
    "by_distance": "distance",
}
MOST_CURVES = 8  # in one plot; with more, each gets a small plot of its own
PLOT_INCHES, SMALL_INCHES = (3.2, 2.2), (1.55, 1.15)
COLLAPSE = 2  # times the best perplexity; higher values would flatten the curves that matter
HEADROOM: Look = {"color": "#777777", "linestyle": (0, (4, 2)), "linewidth": 1}


def figure(
    panels: Sequence[Panel], width: float = PAGE, gains_of: Comparison | None = None
) -> Figure:
    """A plot for each panel, and then one of the gains. A crowded panel gets small multiples."""
    crowded = [panel for panel in panels if len(panel.curves) > MOST_CURVES]
    plots = [panel for panel in panels if panel not in crowded]
    # With more models, their gains would hide each other.
    gaining = gains_of.verdicts[:MOST_CURVES] if gains_of and _has_gains(gains_of) else []
    count = len(plots) + bool(gaining)
    columns, small_columns = (
        min(int(width // PLOT_INCHES[0]), count or 1),
        int(width // SMALL_INCHES[0]),
    )
    drawn = [*(curve for panel in plots for curve in panel.curves), *(one.curve for one in gaining)]
    keys = {curve.name: Line2D([], [], **curve.look) for curve in drawn}
    if _headroom(gaining):
        keys["n-gram headroom"] = Line2D([], [], **HEADROOM)
    legend, rows = Legend(keys, width), math.ceil(count / columns)
    heights = [PLOT_INCHES[1] * rows + legend.height] if count else []
    heights += [SMALL_INCHES[1] * math.ceil(len(p.curves) / small_columns) + 0.4 for p in crowded]
    canvas = Figure(figsize=(width, sum(heights)), layout="constrained")
    parts = list(canvas.subfigures(len(heights), 1, False, height_ratios=heights).ravel())
    if count:
        part = parts.pop(0)
        for number, panel in enumerate(plots, 1):
            draw_panel(axes := part.add_subplot(rows, columns, number), panel)
            if panels[1:]:
                axes.set_title(textwrap.fill(f"{panel.protocol}, {panel.caption}", 50))
        if gains_of and gaining:
            _draw_gains(axes := part.add_subplot(rows, columns, count), gaining, gains_of.panel)
            if len(gaining) < len(gains_of.verdicts):
                axes.set_title(f"the best {len(gaining)} models")
        legend.draw(part)
    for part, panel in zip(parts, crowded, strict=True):
        _draw_small_multiples(part, panel, small_columns)
        if panels[1:]:
            part.suptitle(f"{panel.protocol}, {panel.caption}")
    return canvas


def _draw_small_multiples(part: SubFigure, panel: Panel, columns: int) -> None:
    """Each curve in front of all the others, best first, on shared axes."""
    curves = panel.in_order()
    grid = part.subplots(math.ceil(len(curves) / columns), columns, squeeze=False).ravel()
    ceiling = _ceiling(panel)
    for number, (axes, curve) in enumerate(zip(grid, curves, strict=False)):
        for other in curves:
            axes.plot(list(other.points), _values(other), color="#D5D5D5", linewidth=0.6)
        _draw_curves(axes, panel, [curve], ceiling, most_ticks=3)
        axes.set_title(textwrap.fill(curve.name, 26), pad=3)
        axes.tick_params(
            labelleft=not number % columns, labelbottom=number + columns >= len(curves)
        )
    for axes in grid[len(curves) :]:
        axes.remove()
    part.supxlabel(_x_label(panel))
    part.supylabel(_y_label(panel))


def draw_panel(axes: Axes, panel: Panel, ceiling: float = math.inf) -> None:
    """Values above `ceiling` run off the top."""
    _draw_curves(axes, panel, panel.curves, ceiling, most_ticks=7)
    axes.set(xlabel=_x_label(panel), ylabel=_y_label(panel))


def _x_label(panel: Panel) -> str:
    return f"{COUNTED.get(panel.protocol, 'length')}, in tokens"


def _y_label(panel: Panel) -> str:
    is_log = not (panel.metric.is_rate or panel.metric.is_own)
    return textwrap.fill(panel.metric.title + (" (log scale)" if is_log else ""), 36)


def _values(curve: Curve) -> list[float]:
    return [
        math.nan if isinstance(v, str) else curve.metric.shown(v) for v in curve.points.values()
    ]


def _extremes(panel: Panel) -> tuple[float, float]:
    seeds = [v for curve in panel.curves for values in curve.by_seed.values() for v in values]
    low, high = (panel.metric.shown(pick(seeds, default=1)) for pick in (min, max))
    return low, min(high, 1e100)


def _ceiling(panel: Panel) -> float:
    """High enough for every curve to start inside the plot."""
    firsts = [max(next(iter(c.by_seed.values()))) for c in panel.curves if c.by_seed]
    if panel.metric != LOSS or not firsts:
        return math.inf
    return max(COLLAPSE * _extremes(panel)[0], 1.1 * LOSS.shown(max(firsts)))


def _draw_curves(
    axes: Axes, panel: Panel, curves: Sequence[Curve], ceiling: float, most_ticks: int
) -> None:
    metric, (low, high) = panel.metric, _extremes(panel)
    for curve in curves:
        axes.plot(list(curve.points), _values(curve), **curve.look)
        if len(curve.seeds) > 1:
            lows, highs = ([metric.shown(f(v)) for v in curve.by_seed.values()] for f in (min, max))
            axes.vlines(list(curve.by_seed), lows, highs, curve.look["color"], linewidth=0.8)
    notes = [(curve, note) for curve in curves if (note := _off_the_plot(curve, ceiling))]
    for row, (curve, note) in enumerate(notes):
        if len(curves) < len(panel.curves):  # in a small plot, whose title names it
            axes.text(0.98, 0.03, note, size=6.5, ha="right", transform=axes.transAxes)
            continue
        text = f"{curve.title}: {note}"
        place: Any = {"xycoords": "axes fraction", "textcoords": "offset points", "va": "top"}
        axes.annotate(
            text, (0, 1), (4, -2 - 8 * row), size=6.5, color=curve.look["color"], **place
        ).set_in_layout(False)
    if metric.is_rate:
        axes.set(ylim=(-0.04, 1.04), yticks=[0, 0.5, 1])
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    elif not metric.is_own:
        log_axis(axes, low, min(high, ceiling), most_ticks)
    _length_axis(axes, panel, most_ticks)


def _off_the_plot(curve: Curve, ceiling: float) -> str:
    """Says where a curve has no number and why, or else where it ends above the plot."""
    if missing := {x: status for x, status in curve.points.items() if isinstance(status, str)}:
        return f"{missing[min(missing)].replace('_', ' ')} at {min(missing):,}"
    last = float(curve.points[max(curve.points)])
    return f"ends at {score(LOSS, last)}" if curve.metric.shown(last) > ceiling else ""


def _length_axis(axes: Axes, panel: Panel, most_ticks: int) -> None:
    for length in panel.train_lengths:
        mark_training(axes, length)
    ends = [*panel.axis, *panel.train_lengths]
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(ends) / 1.15, max(ends) * 1.15)
    ticks = panel.axis
    if panel.protocol in ("by_position", "by_distance"):
        ticks = [2**n for n in range(32) if min(ends) <= 2**n <= max(ends)]
    step = math.ceil(len(ticks) / most_ticks) or 1
    axes.set_xticks(ticks[:-1:step] + ticks[-1:])
    plain_numbers(axes.xaxis)


def log_axis(axes: Axes, low: float, high: float, most_ticks: int = 7) -> None:
    """Sets a log y-axis for these values, with readable ticks however narrow their range is."""
    room = max((high / low) ** 0.04, 1.005)
    axes.set(yscale="log", ylim=(low / room, high * room))
    ratio = high / low
    steps = (
        (1, 1.5, 2, 3, 5, 7)
        if ratio < 1.5 * most_ticks
        else (1, 2, 5)
        if ratio < 30
        else (1, 3)
        if ratio < 1e3
        else (1,)
    )
    linear = ticker.MaxNLocator(most_ticks, steps=[1, 2, 5, 10])
    axes.yaxis.set_major_locator(linear if ratio < 4 else ticker.LogLocator(subs=steps))
    plain_numbers(axes.yaxis)


def _has_gains(comparison: Comparison) -> bool:
    return any(one.gain for verdict in comparison.verdicts for one in verdict.gains.values())


def _headroom(verdicts: Sequence[Verdict]) -> dict[int, Estimate]:
    """The best model's, with 0 at its training length. Other models' differ little from it."""
    for verdict in verdicts:
        if known := {n: one.headroom for n, one in verdict.gains.items() if one.headroom}:
            return {verdict.curve.train_length: Estimate(0, 0, 0)} | known
    return {}


def _draw_gains(axes: Axes, verdicts: Sequence[Verdict], panel: Panel) -> None:
    """The range fits what is gained, so a model that collapses runs off the bottom."""
    lines = [(_headroom(verdicts), HEADROOM)]
    for verdict in verdicts:
        gains = {n: one.gain for n, one in verdict.gains.items() if one.gain}
        lines.append(({verdict.curve.train_length: Estimate(0, 0, 0)} | gains, verdict.curve.look))
    values = [gain.value for gains, _ in lines for gain in gains.values()]
    top = max(*values, 0.02)
    bottom = max(min(values), -0.5 * max(top, 0.2))
    for gains, look in lines:
        own, lows, highs = zip(*gains.values(), strict=True) if gains else ((), (), ())
        axes.plot(list(gains), own, **look)
        if own and min(own) >= bottom:  # the band of a collapse would cover the others
            axes.fill_between(list(gains), lows, highs, color=look["color"], alpha=0.13, lw=0)
    axes.set_ylim(bottom - 0.08 * top, 1.25 * top)
    axes.axhline(0, color="black", linewidth=0.5, zorder=1.5)
    axes.set(xlabel=_x_label(panel), ylabel="gain, in nats per target")
    _length_axis(axes, panel, most_ticks=7)
