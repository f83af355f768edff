"""What all figures share: settings, grids of small plots, axes, and files."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D

DPI = 130
COLUMN, PAGE = 3.25, 6.75  # the widths of a two-column paper, in inches
SETTINGS: Any = {
    "text.parse_math": False,  # a $ in a name must not start a formula
    "text.usetex": False,  # whatever a matplotlibrc says
    "axes.formatter.use_mathtext": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "svg.hashsalt": "posemb",  # or else every file differs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.2,
    "lines.markersize": 3.5,
    "font.size": 8,
    "legend.frameon": False,
    **dict.fromkeys(("axes.titlesize", "figure.titlesize", "figure.labelsize"), 8),
    **dict.fromkeys(("xtick.labelsize", "ytick.labelsize"), 7),
}
NO_DATE: Any = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
SMALL_COLUMNS, SMALL_HEIGHT = 3, 1.8
CHARACTER, LINE = 0.068, 0.17  # of a legend, in inches


def styled() -> Any:
    """Returns the Matplotlib context in which all figures must be made and saved."""
    return matplotlib.rc_context(SETTINGS)


def content(figure: Figure, kind: str) -> bytes:
    """Renders a figure with no date, so that the same results give the same file."""
    file = io.BytesIO()
    figure.savefig(file, format=kind, dpi=DPI, metadata=NO_DATE.get(kind))
    figure.set_layout_engine("none")  # other kinds of file reuse this layout, which is slow to find
    return file.getvalue()


def is_ours(file: bytes) -> bool:
    """Whether posemb drew this file, going by a PNG's unusual DPI or another's missing date."""
    if not file.startswith(b"\x89PNG"):
        return b"Matplotlib" in file and b"/CreationDate" not in file and b"<dc:date>" not in file
    per_metre = round(DPI / 0.0254).to_bytes(4)
    return b"Software\0Matplotlib" in file and b"pHYs" + 2 * per_metre in file


def small_plots(titles: Sequence[str], x: str, y: str) -> tuple[Figure, list[Axes]]:
    """Makes a grid with one plot per title. The figure grows, so that each plot stays legible."""
    columns = min(len(titles), SMALL_COLUMNS)
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(PAGE, SMALL_HEIGHT * rows + 0.7), layout="constrained")
    grid = [figure.add_subplot(rows, columns, n + 1) for n in range(len(titles))]
    for axes, title in zip(grid, titles, strict=True):
        axes.set_title(textwrap.fill(title, 96 // columns))
    figure.supxlabel(x)
    figure.supylabel(y)
    return figure, grid


class Legend:
    """Goes above the plots, in as many columns as fit the figure's width."""

    def __init__(self, keys: Mapping[str, Line2D], width: float) -> None:
        self.keys = list(keys.values())
        self.names = [textwrap.fill(name, int((width - 0.6) / CHARACTER)) for name in keys]
        sizes = [0.6 + CHARACTER * len(name) for name in self.names]
        self.columns = len(sizes) if sum(sizes) < width else max(int(width // max(sizes)), 1)
        lines = sum(name.count("\n") + 1 for name in self.names)
        self.height = LINE * math.ceil(lines / max(self.columns, 1)) + 0.1

    def draw(self, figure: Figure | SubFigure) -> None:
        figure.legend(self.keys, self.names, loc="outside upper center", ncols=self.columns)


def plain_numbers(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.7g}"))
        axis.set_minor_locator(ticker.NullLocator())


def mark_training(axes: Axes, length: float) -> None:
    axes.axvline(length, color="grey", linestyle=":", linewidth=0.8, zorder=2.5)
