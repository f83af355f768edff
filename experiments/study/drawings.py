"""The study's figures."""

import numpy as np
from matplotlib.figure import Figure

from posemb.report.plots import canvas
from posemb.report.verdicts import TOLERANCE, verdict

DPI = 200
BEST = "fox"
# The headline's models, with their names and colours there.
SHOWN = {
    "rope": ("RoPE", "#332288"),
    "alibi": ("ALiBi", "#117733"),
    "kerple": ("KERPLE", "#44AA99"),
    "stick_breaking": ("stick-breaking", "#CC6677"),
    "shifted keys": ("FoX with no copy head", "#777777"),
    BEST: ("FoX", "#882255"),
}


def can_draw(curves):
    return SHOWN.keys() <= curves.keys()


def _draw(axes, curve, colour, width=1.2, label=None):
    """A line for the mean, and a dot for each seed."""
    lengths = list(curve.by_seed)
    means = np.exp([curve.points[n] for n in lengths])
    marker = "_" if len(lengths) == 1 else None
    axes.plot(lengths, means, color=colour, linewidth=width, label=label, marker=marker, ms=12)
    axes.plot(lengths, np.exp(list(curve.by_seed.values())), ".", color=colour, ms=3, alpha=0.6)
    return lengths, means


def _length_axis(axes, lengths, trained, name):
    axes.set_xscale("log", base=2)
    axes.set_xticks(lengths, [f"{n:,}\n{n // trained}x" for n in lengths])
    axes.minorticks_off()
    axes.set_xlabel(f"{name}, in tokens")


def headline(curves):
    figure = Figure(figsize=(canvas.PAGE, 3.4), layout="constrained")
    axes, best = figure.subplots(), curves[BEST]
    gains = verdict(best, None, TOLERANCE).gains
    headroom = [0, *(one.headroom.value for one in gains.values())]
    offered = np.exp(best.points[best.train_length] - np.array(headroom))
    top = 1.06 * max(np.exp(curves[name].points[best.train_length]) for name in SHOWN)
    axes.plot(list(best.points), offered, "--", color="black", linewidth=0.9)
    ends = [(offered[-1], "FoX's headroom: what it would\ngain from an n-gram cache", "black")]
    for name, (title, colour) in SHOWN.items():
        lengths, means = _draw(axes, curves[name], colour, 2.2 if name == BEST else 1.2)
        if means[-1] <= top:
            ends.append((means[-1], title, colour))
        else:  # it leaves the plot, and is named where it does
            leaves = np.exp(np.interp(top, np.maximum.accumulate(means), np.log(lengths)))
            words = f" {title} rises to {means[-1]:.0f}"
            axes.annotate(
                words, (leaves, top), (2, -4), "data", "offset points", color=colour, va="top"
            )
    line = 0.05 * (top - min(ends)[0])  # a line of text, in perplexity
    free = top
    for height, title, colour in sorted(ends, reverse=True):
        free = min(height + 0.4 * line, free)
        axes.text(1.06 * lengths[-1], free, title, color=colour, va="top", clip_on=False)
        free -= line * len(title.splitlines())
    _length_axis(axes, lengths, best.train_length, "length of the input")
    axes.set(ylim=(free, top), xlim=(0.95 * lengths[0], 1.03 * lengths[-1]))
    axes.set_ylabel("perplexity of the same targets")
    return figure


def both_axes(by_protocol):
    """An encoder-decoder's perplexity along its source and along its target."""
    figure = Figure(figsize=(canvas.PAGE, 2.8), layout="constrained")
    for axes, side in zip(figure.subplots(1, 2), ("source", "target"), strict=True):
        curves = [c for c in by_protocol[f"{side}_length"].values() if not c.control]
        for curve in curves:
            _draw(axes, curve, curve.look["color"], label=curve.title if side == "source" else None)
        _length_axis(axes, list(curve.points), curve.train_length, f"length of the {side}")
        axes.set_ylabel("perplexity")
    figure.legend(loc="outside upper center", ncols=len(curves))
    return figure
