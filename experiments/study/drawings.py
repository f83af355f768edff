"""The study's own figures."""

import dataclasses

from claims import latest
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from posemb.report.plots import charts, figures


def headline(decoders):
    """The methods with no mask, under their own names."""
    comparison = latest(decoders)
    verdicts = [one for one in comparison.verdicts if not one.curve.rows[0]["mask"]]
    panel = dataclasses.replace(comparison.panel, curves=[one.curve for one in verdicts])
    names, looks = [curve.method for curve in panel.curves], figures.looks_of([panel])
    figure = Figure(figsize=(13, 5.4), layout="constrained")
    whole, close, bars = figure.subplots(1, 3)
    best = min(panel.metric.shown(min(v)) for c in panel.curves for v in c.by_seed.values())
    figures.draw_panel(whole, panel, looks)
    figures.draw_panel(close, panel, looks, ceiling=1.3 * best)
    whole.set_title("The same targets, under growing context", fontsize=10)
    close.set_title("Enlarged", fontsize=10)
    keys = [Line2D([], [], **looks[curve.name]) for curve in panel.curves]
    figure.legend(keys, names, loc="outside lower center", ncols=6, frameon=False, handlelength=3)
    charts.draw_verdicts(bars, verdicts, names)
    return figure


def curves_alone(findings):
    """Split by rank if they are too many for one plot."""
    return figures.figure([latest(findings).panel])


def both_axes(findings):
    """An encoder-decoder's two curves, and what its true source saves."""
    by_protocol = {one.panel.protocol: one for one in findings.comparisons}
    figure = Figure(figsize=(14, 4.4), layout="constrained")
    *plots, saved = figure.subplots(1, 3)
    entries = by_protocol["source_length"].entries
    looks = figures.looks_of([by_protocol["target_length"].panel])
    for axes, protocol in zip(plots, ("source_length", "target_length"), strict=True):
        panel = by_protocol[protocol].panel
        curves = [curve for curve in panel.curves if not curve.control]
        figures.draw_panel(axes, dataclasses.replace(panel, curves=curves), looks)
    for number, entry in enumerate(entries):
        curve, look = entry.curve, looks[entry.curve.name]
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
    looks = figures.looks_of(list(panels.values()))
    plots = figure.subplots(1, len(tasks), squeeze=False)[0]
    for axes, (name, panel) in zip(plots, panels.items(), strict=True):
        figures.draw_panel(axes, panel, looks)
        axes.set_title(name, fontsize=10)
    shown = {curve.name: curve.method for panel in panels.values() for curve in panel.curves}
    keys = [Line2D([], [], **looks[name]) for name in shown]
    figure.legend(keys, shown.values(), loc="outside right center", frameon=False)
    return figure
