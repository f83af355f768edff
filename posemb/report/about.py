"""The tables that say what was compared: the settings, the models and their fingerprints."""

import collections
from collections.abc import Sequence

from posemb.report.cautions import named
from posemb.report.comparison import Comparison, Entry
from posemb.report.keys import RunKey
from posemb.report.tables import UNKNOWN, Cell, Number, Table
from posemb.system.text import printable

SPEED_NOTE = (
    "Tokens/s is the median seen in training, whatever else the hardware was doing. "
    "For a fair comparison of speeds, run posemb bench."
)


def models_table(comparisons: Sequence[Comparison]) -> Table:
    rows: dict[RunKey, list[Cell]] = {}
    for entry in (entry for one in comparisons for entry in one.entries):
        runs, curve, outside = entry.runs, entry.curve, entry.runs[0].outside
        rows[curve.key] = rows.get(curve.key) or [
            curve.title,
            Number(len(runs)),
            Number(sum(run.diverged for run in runs) or None),
            UNKNOWN if outside else Number(runs[0].parameters),
            Number(curve.train_length),
            UNKNOWN if outside else Number(entry.tokens),
            Number(entry.flops, "{:.2e}".format),
            Number(entry.tokens_per_second),
            UNKNOWN if outside else curve.rows[0]["mask"],
            printable(curve.key.changes.partition(": ")[2]) if curve.key.variant_name else "",
        ]
    header = ["model", "seeds", "diverged", "parameters", "training length", "tokens trained"]
    is_timed = any(entry.tokens_per_second for one in comparisons for entry in one.entries)
    return Table(
        "Models",
        SPEED_NOTE if is_timed else "",
        [*header, "FLOPs", "tokens/s", "mask", "what the variant changes"],
        list(rows.values()),
        words=(0, 8, 9),
        key="models",
    ).without_empty_columns()


def setup_table(comparisons: Sequence[Comparison]) -> Table:
    """The table has one row for each topic, or several if the models differ in that topic."""
    entries = {entry.curve.key: entry for one in comparisons for entry in one.entries}
    topics: dict[str, dict[str, list[Entry]]] = collections.defaultdict(dict)
    for key, entry in entries.items():
        split = "validation" if key.on_validation else "test"
        text = printable(key.text.removeprefix("eval_source=")) or f"the {split} split"
        for run in entry.runs:
            for topic, words in (run.setup | {"Devices": run.hardware, "Scored on": text}).items():
                if words and entry not in (users := topics[topic].setdefault(words, [])):
                    users.append(entry)
    rows = [
        ["" if n else topic, words, "" if len(users) == len(entries) else named(users)]
        for topic in sorted(topics, key=lambda topic: topic == "Command")
        for n, (words, users) in enumerate(topics[topic].items())
    ]
    table = Table("What was run", "", ["topic", "setting", "models"], rows, (0, 1, 2), "setup")
    return table.without_empty_columns()


def fingerprints_table(comparisons: Sequence[Comparison]) -> Table:
    panels, entries = [c.panel for c in comparisons], [e for c in comparisons for e in c.entries]
    targets = {f"{p.protocol}, {p.caption}": p.targets.removesuffix(p.conditions) for p in panels}
    labels = {entry.curve.title: printable(entry.curve.key.label) for entry in entries}
    return Table(
        "Fingerprints",
        "Scores can be compared with another report's only if their targets have the same "
        "fingerprint. Runs with the same label differ by seed alone.",
        ["targets or model", "fingerprint or label"],
        [*targets.items(), *labels.items()],
        words=(0, 1),
        key="fingerprints",
    )
