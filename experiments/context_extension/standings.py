"""The leaderboard's figures with their intervals, as a table, a page and a picture."""

import csv
import io
import math

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from posemb.intervals import Sample, difference, estimate
from posemb.report.plots import canvas
from posemb.report.scores import LOSS
from posemb.runs.results import DOCUMENTS, EVALUATOR_METRICS, RESULTS
from posemb.system import storage

UNCHANGED, WINDOW = "unchanged", "streaming"  # which every other is paired with
TABLE, PAGE, PICTURE = "leaderboard.csv", "leaderboard.md", "leaderboard.png"
LOSSES = ("perplexity", "longppl")
TITLES = {
    "perplexity": "Perplexity of the last half",
    "longppl": "LongPPL",
    "copy_accuracy": "Forgetting curve: copy accuracy, %",
    "gap": "Forgetting curve: lead over unseen text, points",
    "passkey": "Passkeys retrieved, %",
}
LOOKS = (("#44AA99", "o"), ("#CC6677", "s"), ("#332288", "D"), ("#999933", "^"))  # by length
COLLAPSE = 5  # times the best perplexity; what is higher is named at the plot's edge


def samples(folder, rows, lengths, has_longppl):
    """One extension's sums by document, or a status, for each figure and length."""

    def sample(row, metric=None):
        if row["status"] != "ok":
            return row["status"]
        units = [
            unit
            for unit in (EVALUATOR_METRICS if metric else DOCUMENTS).read(folder / row["protocol"])
            if RESULTS.identity(unit) == RESULTS.identity(row) and unit.get("metric") == metric
        ]
        if units[0]["status"] != "ok":
            return units[0]["status"].replace("no_examples", "no_key_tokens")
        columns = ("total", "count") if metric else ("exact", "examples")
        totals, weights = np.array([[unit[c] for unit in units] for c in columns], float)
        return Sample(((0,),), totals[None], weights, is_rate=not metric, signed=metric == "gap")

    found = {}
    for n in lengths:
        # The shortest pass that reaches this length.
        reaching = {row["protocol"]: row for row in reversed(rows) if row["length"] >= n}
        for name in LOSSES[: 1 + has_longppl]:
            found[name, n] = sample(reaching["Openings"], f"{name} {n}")
        if row := reaching.get("forgetting_curve"):
            found |= {(m, n): sample(row, m) for m in ("copy_accuracy", "lm_accuracy", "gap")}
        if row := reaching.get("passkey"):
            found["passkey", n] = sample(row)
    return found


def _record(found, name, figure, length):
    """A perplexity's differences are in nats."""
    own = found[name][figure, length]
    row = {"extension": name, "figure": figure, "length": length}
    if isinstance(own, str):
        return row | {"status": own}
    row |= {"status": "ok", "count": int(own.weights.sum()), "units": int(own.counted.sum())}
    shown = (LOSS.shown(x) if figure in LOSSES else min(x, 1) for x in estimate(own))
    row |= dict(zip(("value", "low", "high"), shown, strict=True))
    for other in (other for other in (UNCHANGED, WINDOW) if other in found and other != name):
        if not isinstance(theirs := found[other][figure, length], str):
            columns = (f"minus_{other}{end}" for end in ("", "_low", "_high"))
            row |= dict(zip(columns, difference(own, theirs), strict=True))
    return row


def write(folder, model, found):
    """`found` has the samples of each extension."""
    rows = {(name, *at): _record(found, name, *at) for name in found for at in found[name]}
    lengths = sorted({length for _, _, length in rows})
    figures = [figure for figure in TITLES if (UNCHANGED, figure, lengths[0]) in rows]
    has_keys = any("value" in rows.get((name, "longppl", lengths[-1]), {}) for name in found)
    ranked_by = "longppl" if has_keys else "perplexity"
    names = sorted(found, key=lambda n: rows[n, ranked_by, lengths[-1]].get("value", math.inf))

    table = io.StringIO()
    columns = dict.fromkeys(column for row in rows.values() for column in row)
    writer = csv.DictWriter(table, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows.values())
    heading = f"{model}, in order of {ranked_by} at {lengths[-1]:,} tokens, with 95% intervals"
    with canvas.styled():
        picture = canvas.content(_picture(heading, rows, names, figures, lengths), "png")
    storage.write_bytes(folder / TABLE, table.getvalue().encode())
    storage.write_bytes(folder / PAGE, _page(heading, rows, names, figures, lengths).encode())
    storage.write_bytes(folder / PICTURE, picture)


def _interval(row, column="value"):
    """In the units that are shown, or None."""
    ends = ("low", "high") if column == "value" else (f"{column}_low", f"{column}_high")
    scale = 1 if row["figure"] in LOSSES else 100
    return [scale * row[c] for c in (column, *ends)] if column in row else None


def _cell(row, column="value"):
    if not (numbers := _interval(row, column)):
        return row["status"].replace("_", " ") * (row["status"] != "ok")
    digits = 0 if numbers[0] >= 100 or row["figure"] == "passkey" else 1 + (row["figure"] in LOSSES)
    form = f",.{digits}f" if column == "value" else "+z.3f"
    if not numbers[2] < 1e9:  # one document holds nearly all that is counted
        return f"{numbers[0]:{form}} [no interval]"
    return "{} [{}, {}]".format(*(format(number, form) for number in numbers))


def _page(heading, rows, names, figures, lengths):
    lines = [f"# {heading}"]
    for figure in figures:
        columns = {f"{n:,}": (n, "value") for n in lengths}
        if figure in LOSSES:
            columns[f"cost at {lengths[0]:,}, nats"] = lengths[0], f"minus_{UNCHANGED}"
        if figure in LOSSES and WINDOW in names:
            columns[f"minus {WINDOW} at {lengths[-1]:,}, nats"] = lengths[-1], f"minus_{WINDOW}"
        counts = (max(rows[name, figure, n].get("count", 0) for name in names) for n in lengths)
        units = max(rows[name, figure, lengths[-1]].get("units", 0) for name in names)
        basis = (
            f"Targets at each length: {'; '.join(f'{n:,}' for n in counts)}. Documents: {units}."
        )
        lines += ["", f"## {TITLES[figure]}", ""]
        lines += [f"Passkeys at each length: {units}." if figure == "passkey" else basis, ""]
        lines += [f"| extension | {' | '.join(columns)} |", "|---|" + "--:|" * len(columns)]
        for name in names:
            cells = (_cell(rows[name, figure, n], column) for n, column in columns.values())
            lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _picture(heading, rows, names, figures, lengths):
    """A line for each extension, and on it a mark for each length."""
    plots = [("perplexity", lengths[:1], f"minus_{UNCHANGED}")]
    plots += [(figure, lengths, "value") for figure in figures]
    lines = math.ceil(len(plots) / 3)
    picture = Figure(figsize=(13, lines * (1 + 0.36 * len(names)) + 0.8), layout="constrained")
    for number, (figure, some, column) in enumerate(plots):
        axes = picture.add_subplot(lines, min(len(plots), 3), number + 1)
        _draw(axes, [[rows[name, figure, n] for name in names] for n in some], column)
        axes.set_yticks(range(len(names)), names if number % 3 == 0 else [""] * len(names))
        cost = f"Cost at {lengths[0]:,} tokens, nats (paired)"
        axes.set_title(TITLES[figure] if number else cost, fontsize=10)
    labels = [f"{n // lengths[0]}x: {n:,} tokens" for n in lengths]
    marks = [axes.plot([], [], marker, color=colour)[0] for colour, marker in LOOKS[: len(lengths)]]
    picture.legend(marks, labels, loc="outside lower center", ncols=len(lengths), frameon=False)
    picture.suptitle(heading)
    return picture


def _draw(axes, by_length, column):
    count, is_log = len(by_length[0]), by_length[0][0]["figure"] in LOSSES and column == "value"
    best = [min((row["value"] for row in some if "value" in row), default=0) for some in by_length]
    ceiling = COLLAPSE * max(best) if is_log else math.inf
    for step, (some, (colour, marker)) in enumerate(zip(by_length, LOOKS, strict=False)):
        for line, row in enumerate(some):
            y, numbers = line + 0.27 * (step - (len(by_length) - 1) / 2), _interval(row, column)
            if numbers and numbers[0] <= ceiling:
                axes.hlines(y, numbers[1], min(numbers[2], 2 * ceiling), colour, linewidth=1.2)
                axes.plot(numbers[0], y, marker, color=colour, markersize=4)
            else:
                words = f"{numbers[0]:,.0f} →" if numbers else _cell(row, column)
                place = {"transform": axes.get_yaxis_transform(), "ha": "right", "va": "center"}
                axes.text(1, y, words, color=colour, size=7, **place)
    if is_log and max(best):
        axes.set_xscale("log")
        axes.set_xlim(right=min(axes.get_xlim()[1], 2 * ceiling))
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
        canvas.plain_numbers(axes.xaxis)
    elif is_log:
        axes.set_xticks([])
    else:
        axes.axvline(0, color="grey", linewidth=0.8)
    for line in range(0, count, 2):
        axes.axhspan(line - 0.5, line + 0.5, color="0.95", zorder=0)
    axes.set_ylim(count - 0.5, -0.5)
    axes.tick_params(labelsize=9, left=False)
