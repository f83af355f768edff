"""The study's own figures."""

import dataclasses

from claims import latest
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from posemb.report.plots import figures


def headline(decoders):
    """The methods with no mask, under their own names."""
    panel = latest(decoders).panel
    curves = [dataclasses.replace(c, title=c.method) for c in panel.curves if not c.rows[0]["mask"]]
    return figures.figure([dataclasses.replace(panel, curves=curves)])


def curves_alone(findings):
    """Each in a small plot, if they are too many for one."""
    return figures.figure([latest(findings).panel])


def both_axes(findings):
    """An encoder-decoder's two curves, and what its true source saves."""
    by_protocol = {one.panel.protocol: one for one in findings.comparisons}
    figure = Figure(figsize=(14, 4.4), layout="constrained")
    *plots, saved = figure.subplots(1, 3)
    entries = by_protocol["source_length"].entries
    for axes, protocol in zip(plots, ("source_length", "target_length"), strict=True):
        panel = by_protocol[protocol].panel
        curves = [curve for curve in panel.curves if not curve.control]
        figures.draw_panel(axes, dataclasses.replace(panel, curves=curves))
    for number, entry in enumerate(entries):
        curve, look = entry.curve, entry.curve.look
        aside = 2 ** (0.1 * (number - (len(entries) - 1) / 2))  # so that no method hides another
        name = curve.method + ", not in\ncross-attention" * ("cross_position" not in curve.title)
        name += ", shifted keys" * ("kv_shift" in curve.title)
        means = {aside * length: gain.value for length, gain in entry.source_gains.items()}
        saved.plot(list(means), list(means.values()), label=name, **look)
        rows = [r for r in findings.rows if r["label"] == curve.key.label and r["gain"] is not None]
        seeds = [aside * row["length"] for row in rows], [row["gain"] for row in rows]
        saved.scatter(*seeds, s=9, color=look["color"])
    axis = by_protocol["source_length"].panel.axis
    saved.axhline(0, color="black", linewidth=0.8)
    saved.set_xscale("log", base=2)
    saved.set_xticks(axis, map(str, axis))
    saved.set(xlabel="source length, in tokens", ylabel="nats per target")
    saved.set_title("What the true source saves over a shuffled one\nDots are seeds", fontsize=10)
    saved.grid(alpha=0.25)
    figure.legend(loc="outside right center", frameon=False)
    return figure


def exact_matches(tasks):
    figure = Figure(figsize=(4.2 * len(tasks) + 1.4, 4.2), layout="constrained")
    panels = {name: latest(findings).panel for name, findings in tasks.items()}
    plots = figure.subplots(1, len(tasks), squeeze=False)[0]
    for axes, (name, panel) in zip(plots, panels.items(), strict=True):
        figures.draw_panel(axes, panel)
        axes.set_title(name, fontsize=10)
    looks = {curve.method: curve.look for panel in panels.values() for curve in panel.curves}
    keys = [Line2D([], [], **look) for look in looks.values()]
    figure.legend(keys, looks, loc="outside right center", frameon=False)
    return figure
