"""curves.png and positions.png."""

import io
import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from posemb.report.curves import Curve, Panel, panels
from posemb.report.style import DASHES, style
from posemb.runs.results import POSITIONS, RESULTS, Row
from posemb.runs.storage import write_bytes

TITLES = {
    "fixed_targets": "The same targets, under growing context",
    "nonoverlapping": "Non-overlapping windows",
    "by_position": "By position in the window",
}
COLUMNS = 2
GAP_ROW = 0.045  # of a panel's height, for each curve that has points with no number


def draw_run(folder: Path) -> None:
    draw_all(folder, RESULTS.read(folder), POSITIONS.read(folder))


def draw_all(folder: Path, results: list[Row], positions: list[Row]) -> None:
    for name, found in (
        ("curves.png", panels(results)),
        ("positions.png", panels(positions, "last")),
    ):
        if found:
            image = io.BytesIO()
            with matplotlib.rc_context({"text.parse_math": False}):  # names are text, $ included
                figure(found).savefig(image, format="png", dpi=130)
            write_bytes(folder / name, image.getvalue())


def figure(found: list[Panel]) -> Figure:
    looks: dict[str, dict[str, Any]] = {}
    for curve in (curve for panel in found for curve in panel.curves):
        colour, marker = style(curve.method)
        alike = sum(look["color"] == colour for look in looks.values())
        looks.setdefault(
            curve.name,
            {"color": colour, "marker": marker, "linestyle": DASHES[alike % len(DASHES)]},
        )
    columns = min(len(found), COLUMNS)
    rows = math.ceil(len(found) / columns)
    legend_width = 1 + 0.075 * max(map(len, [*looks, "training length"]))
    height = max(4.4 * rows, 0.24 * len(looks) + 1)
    canvas = Figure(figsize=(5.2 * columns + legend_width, height), layout="constrained")
    for number, panel in enumerate(found, 1):
        _draw(canvas.add_subplot(rows, columns, number), panel, looks)
    handles = [Line2D([], [], **look) for look in looks.values()]
    handles.append(Line2D([], [], color="grey", linestyle=":"))
    canvas.legend(handles, [*looks, "training length"], loc="outside right center", frameon=False)
    return canvas


def _draw(axes: Axes, panel: Panel, looks: dict[str, dict[str, Any]]) -> None:
    by_position = panel.protocol == "by_position"
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    seen = []
    for curve in panel.curves:
        values = [math.nan if isinstance(v, str) else math.exp(v) for v in curve.points.values()]
        axes.plot(
            list(curve.points), values, markersize=4 if by_position else 6, **looks[curve.name]
        )
        seen += [value for value in values if not math.isnan(value)]
    for length in panel.train_lengths:
        axes.axvline(length, color="grey", linestyle=":", zorder=0)
    gaps = [c for c in panel.curves if any(isinstance(v, str) for v in c.points.values())]
    for row, curve in enumerate(gaps):
        _draw_gap(axes, curve, 1 - 2 * GAP_ROW * (row + 0.9), looks[curve.name]["color"])
    low, high = min(seen, default=1) / 1.08, max(seen, default=10) * 1.08
    room = min(2 * GAP_ROW * (len(gaps) + 0.3), 0.6) if gaps else 0
    axes.set_ylim(low, low * (high / low) ** (1 / (1 - room)))
    ends = [*panel.axis, *panel.train_lengths]
    axes.set_xlim(min(ends) / 1.2, max(ends) * 1.2)
    if not by_position and len(panel.axis) <= 8:
        axes.set_xticks(panel.axis)
    axes.yaxis.set_major_locator(_locator(high / low))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.7g}"))
        axis.set_minor_locator(ticker.NullLocator())
    count = "" if by_position else f"{panel.tokens:,} "
    axes.set_title(
        f"{TITLES.get(panel.protocol, panel.protocol)}\n{count}targets {panel.targets}", fontsize=10
    )
    axes.set_xlabel("context, in tokens" if by_position else "evaluation length, in tokens")
    axes.set_ylabel("perplexity")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _locator(ratio: float) -> ticker.Locator:
    if ratio < 4:
        return ticker.MaxNLocator(6)
    return ticker.LogLocator(
        subs=(1, 1.5, 2, 3, 5, 7) if ratio < 30 else (1, 3) if ratio < 1e4 else (1,)
    )


def _draw_gap(axes: Axes, curve: Curve, height: float, colour: str) -> None:
    """Crosses above the curves, where a method gave no number, and the reason."""
    missing = {x: status for x, status in curve.points.items() if isinstance(status, str)}
    place = axes.get_xaxis_transform()
    axes.plot(list(missing), [height] * len(missing), "x", color=colour, transform=place)
    text = f"{curve.name}: {', '.join(dict.fromkeys(missing.values())).replace('_', ' ')}"
    axes.text(
        max(missing),
        height + 0.02,
        text,
        ha="right",
        va="bottom",
        size=8,
        color=colour,
        transform=place,
    )
