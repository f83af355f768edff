"""curves.png, positions.png and distances.png."""

import io
import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from posemb.report.curves import METRICS, Curve, Panel, panels
from posemb.report.style import DASHES, style
from posemb.runs.results import TABLES, Row
from posemb.runs.storage import write_bytes

# For each protocol: its title, and what its x-axis counts.
TITLES = {
    "fixed_targets": ("The same targets, under growing context", "evaluation length"),
    "nonoverlapping": ("Non-overlapping windows", "evaluation length"),
    "sliding": ("Sliding windows", "evaluation length"),
    "passkey": ("Passkey retrieval", "evaluation length"),
    "multi_key": ("Retrieval among four keys", "evaluation length"),
    "source_length": ("Growing source", "source length"),
    "target_length": ("Growing target", "target length"),
    "by_length": ("Unseen problems", "prompt length"),
    "by_position": ("By position in the window", "context"),
    "by_distance": ("By the answer's distance", "distance"),
}
FIGURES = ("curves.png", "positions.png", "distances.png")
COLUMNS = 2
GAP_ROW = 0.09  # of a panel's height, for each curve that has points with no number


def draw_run(folder: Path) -> None:
    draw_all(folder, *(table.read(folder) for table in TABLES))


def draw_all(folder: Path, results: list[Row], positions: list[Row], distances: list[Row]) -> None:
    drawn = panels(results), panels(positions, "by_position"), panels(distances, "by_distance")
    for name, found in zip(FIGURES, drawn, strict=True):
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
            {
                "color": colour,
                "marker": marker,
                "markerfacecolor": "white" if curve.control else colour,
                "linestyle": DASHES[alike % len(DASHES)],
            },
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
    shown = math.exp if panel.metric == "loss" else float
    seen = []
    for curve in panel.curves:
        values = [math.nan if isinstance(v, str) else shown(v) for v in curve.points.values()]
        axes.plot(
            list(curve.points), values, markersize=6 if len(values) <= 8 else 4, **looks[curve.name]
        )
        seen += [value for value in values if not math.isnan(value)]
    for length in panel.train_lengths:
        axes.axvline(length, color="grey", linestyle=":", zorder=0)
    gaps = [c for c in panel.curves if any(isinstance(v, str) for v in c.points.values())]
    spacing = min(GAP_ROW, 0.6 / (len(gaps) + 0.3))
    for row, curve in enumerate(gaps):
        _draw_gap(axes, curve, 1 - spacing * (row + 0.9), looks[curve.name]["color"])
    stretch = 1 / (1 - spacing * (len(gaps) + 0.3)) if gaps else 1  # leaves room for those rows
    if panel.metric == "loss":
        low, high = min(seen, default=1) / 1.08, min(max(seen, default=10) * 1.08, 1e100)
        axes.set(yscale="log", ylim=(low, low * (high / low) ** stretch), ylabel="perplexity")
        axes.yaxis.set_major_locator(_locator(high / low))
    else:
        axes.set(
            ylim=(-0.04, 1.08 * stretch - 0.04),
            yticks=[0, 0.25, 0.5, 0.75, 1],
            ylabel=METRICS[panel.metric],
        )
    ends = [*panel.axis, *panel.train_lengths]
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(ends) / 1.2, max(ends) * 1.2)
    if len(panel.axis) <= 8 and panel.protocol != "by_distance":
        axes.set_xticks(panel.axis)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.7g}"))
        axis.set_minor_locator(ticker.NullLocator())
    title, counted = TITLES.get(panel.protocol, (panel.protocol, "length"))
    axes.set_title(f"{title}\n{panel.caption}", fontsize=10)
    axes.set_xlabel(f"{counted}, in tokens")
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
