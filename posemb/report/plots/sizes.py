"""The score and the gain at the longest length, against a model's size."""

import itertools
import math

from matplotlib import ticker
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from posemb.report.ladder import BUDGETS, Ladder, rounded
from posemb.report.plots.canvas import PAGE, Legend
from posemb.report.plots.figures import PLOT_INCHES, log_axis
from posemb.report.plots.style import DASHES, Look
from posemb.report.scores import LOSS


def figure(ladder: Ladder, width: float = PAGE) -> Figure:
    """Whiskers are 95% intervals."""
    panel, points = ladder.comparison.panel, ladder.points()
    xs = list(dict.fromkeys(point.x for point in points))
    is_numeric = all(type(x) in (int, float) and x > 0 for x in xs)
    looks: dict[str, Look] = {}
    lines_of = {point.entry.curve.method: itertools.cycle(DASHES) for point in points}
    for point in points:
        if point.line not in looks:
            dashes = {"linestyle": next(lines_of[point.entry.curve.method]), "fillstyle": "full"}
            looks[point.line] = point.entry.curve.look | dashes
    at = f"at {panel.deciding_length:,}"
    labels = {"score": f"{panel.metric.title} {at}"}
    labels |= {"gain": f"gain {at}, in nats"} if any(point.gain for point in points) else {}
    legend = Legend({line: Line2D([], [], **look) for line, look in looks.items()}, width)
    columns = min(int(width // PLOT_INCHES[0]), len(labels))
    rows = len(labels) // columns
    canvas = Figure(figsize=(width, PLOT_INCHES[1] * rows + legend.height), layout="constrained")
    for number, (name, label) in enumerate(labels.items(), 1):
        axes, shown = canvas.add_subplot(rows, columns, number), panel.metric.shown
        seen: list[float] = []
        for line, look in looks.items():
            own = [point for point in points if point.line == line]
            places = [point.x if is_numeric else xs.index(point.x) for point in own]
            estimates = [getattr(point, name) or [math.nan] * 3 for point in own]
            scaled = [[shown(v) if name == "score" else v for v in one] for one in estimates]
            values, lows, highs = zip(*scaled, strict=True)
            axes.plot(places, values, **look)
            axes.vlines(places, lows, highs, look["color"], linewidth=0.8)
            seen += filter(math.isfinite, [*values, *lows, *highs])
        if name == "gain":
            axes.axhline(0, color="black", linewidth=0.5)
            if min(seen) < -0.3:  # a collapse would hide the gains
                axes.set_yscale("symlog", linthresh=0.1)
                axes.yaxis.set_major_formatter("{x:g}")
                label += "\n(log scale beyond 0.1)"
        elif panel.metric == LOSS and seen:
            log_axis(axes, min(seen), max(seen))
        axes.set(xlabel=ladder.key, ylabel=label, xscale="log" if is_numeric else "linear")
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        if ladder.key in BUDGETS:
            firsts = [ladder.x(size[0]) for size in ladder.sizes(ladder.comparison.entries)]
            axes.set_xticks(firsts, [rounded(x) for x in firsts])
        else:
            axes.set_xticks(xs if is_numeric else range(len(xs)), [str(x) for x in xs])
    legend.draw(canvas)
    return canvas
