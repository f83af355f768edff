"""Results as tables in the terminal."""

import math
import textwrap
from collections.abc import Container, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from posemb.intervals import Estimate
from posemb.report.answer import headlines
from posemb.report.convergence import LEARNED, unlearned
from posemb.report.curves import Curve, grouped, panels
from posemb.report.findings import Findings
from posemb.report.keys import keyed, parse
from posemb.report.metrics import with_own_metrics
from posemb.report.tables import Number, score, signed
from posemb.report.verdicts import Reach
from posemb.runs.results import RESULTS, Row
from posemb.system.text import printable

UNLIMITED, WIDTH, NAME_WIDTH, WORDS_WIDTH = 10_000, 100, 32, 13
GAP = 3  # between two columns


def print_table(
    title: str, header: Sequence[str], rows: Sequence[Sequence[str]], words: Container[int] = (0,)
) -> None:
    """The columns in `words` align left. No cell is cut to fit, or read as markup."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for number, name in enumerate(header):
        table.add_column(Text(printable(name)), justify="left" if number in words else "right")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    print(f"\n{printable(title)}")
    Console(width=UNLIMITED).print(table)


def _print_within_width(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Wraps long names, and moves the columns that do not fit into a second table."""
    rows = [[textwrap.fill(printable(name), NAME_WIDTH), *cells] for name, *cells in rows]
    title, parts = textwrap.fill(title, WIDTH), [[0]]
    for column in range(1, len(header)):
        if len(parts[-1]) > 1 and _width([header, *rows], [*parts[-1], column]) > WIDTH:
            parts.append([0])
        parts[-1].append(column)
    for part in parts:
        print_table(title, [header[n] for n in part], [[row[n] for n in part] for row in rows])
        title = "(continued)"


def _width(rows: Sequence[Sequence[str]], columns: Sequence[int]) -> int:
    widths = (max(cell_len(line) for row in rows for line in row[n].split("\n")) for n in columns)
    return sum(width + GAP for width in widths) - GAP


def print_findings(findings: Findings) -> None:
    """Prints the cautions, the answer and the main table. report.html has the rest."""
    for caution in findings.cautions:
        print(textwrap.fill(caution, WIDTH, initial_indent="- ", subsequent_indent="  "))
    for paragraph in findings.answer:
        print("\n" + textwrap.fill(paragraph, WIDTH))
    comparison = headlines(findings.comparisons)[0]
    panel, entries = comparison.panel, comparison.entries
    columns = {"model": [textwrap.fill(entry.curve.title, NAME_WIDTH) for entry in entries]}
    columns["seeds"] = [str(len(entry.runs)) for entry in entries]
    for length in panel.axis:
        mark = "*" * (length in panel.train_lengths)
        columns[f"{length:,}{mark}"] = [_score(entry.curve, length) for entry in entries]
    # If the table is too wide, lengths are dropped, but never the trained or the longest one.
    spare = [name for name in list(columns)[2:-1] if not name.endswith("*")]
    spare = spare[::2] + spare[1::2]
    for name, reach in (("stable\nto", "stable"), ("uses\ncontext to", "uses_context")):
        if comparison.verdicts and (reach == "stable" or panel.protocol == "fixed_targets"):
            columns[name] = [_reach(getattr(e.verdict, reach, ""), e.curve) for e in entries]

    def rows() -> list[Sequence[str]]:
        return [list(columns), *zip(*columns.values(), strict=True)]

    while spare and _width(rows(), range(len(columns))) > WIDTH:
        del columns[spare.pop(0)]
    title = f"{panel.metric.heading} by length, {panel.protocol}, {panel.caption}"
    title += " (* training length)" * any(name.endswith("*") for name in columns)
    print_table(textwrap.fill(title, WIDTH), rows()[0], rows()[1:])


def _reach(reach: Reach | str, curve: Curve) -> str:
    if isinstance(reach, str):
        return textwrap.fill(reach, WORDS_WIDTH)
    shown, possible = (f"{n / curve.train_length:.3g}x" for n in (reach.shown, reach.possible))
    return shown if shown == possible else f"{shown} (at most {possible})"


def _score(curve: Curve, length: int) -> str:
    value = curve.points.get(length, "")
    return value if isinstance(value, str) else str(score(curve.metric, value))


def with_unchanged(rows: list[Row], stored: Sequence[Row]) -> list[Row]:
    """Adds the unchanged model's stored scores on the same targets, to compare a variant with."""
    lacking = set()
    for row in rows:
        variant = row["variant"].removeprefix(parse(row["label"], row["variant"]).changes)
        lacking.add(RESULTS.identity(row | {"variant": variant.lstrip()}))
    lacking -= set(map(RESULTS.identity, rows))
    return [row for row in stored if RESULTS.identity(row) in lacking] + rows


def print_results(rows: list[Row], evaluator_metrics: Sequence[Row] = ()) -> None:
    """Prints one run's scores, what its variants cost, and what its true source saves."""
    unknown = {
        some[0]["targets"]: max(row.get("unknown_rate") or 0 for row in some)
        for some in grouped(rows, "targets")
    }
    for panel in panels(with_own_metrics(keyed(rows), evaluator_metrics)):
        bits = any(curve.bits for curve in panel.curves)
        _print_within_width(
            f"{panel.metric.heading}{' (bits per byte)' * bits}, {panel.protocol}, {panel.caption}",
            ["length", *(f"{x}{'*' if x in panel.train_lengths else ''}" for x in panel.axis)],
            [[c.name, *(_cell(c, x) for x in panel.axis)] for c in panel.curves],
        )
        if rate := unknown.get(panel.targets.removesuffix(panel.conditions)):
            print(f"Up to {100 * rate:.2g}% of these targets are the unknown token.")
    if any(row["length"] == row["train_length"] for row in rows):
        print("* training length")
    if unlearned(keyed(rows)):
        print(f"Warning: the task was not learned (under {LEARNED:.0%} at the training length).")
    _print_costs(rows)
    _print_gains(rows)


def _gain(row: Row) -> Estimate:
    if row["gain_high"] is None:
        return Estimate(row["gain"], -math.inf, math.inf)
    return Estimate(row["gain"], row["gain_low"], row["gain_high"])


def _print_gains(rows: list[Row]) -> None:
    title = "Nats per target that the true source saves over a shuffled one [paired 95% interval]"
    for group in grouped([row for row in rows if row["gain"] is not None], "targets"):
        lengths = sorted({row["length"] for row in group})
        table = []
        for run in grouped(group, "run", "label", "seed", "variant"):
            cells = {row["length"]: str(Number(_gain(row), signed)) for row in run}
            name = f"{parse(run[0]['label']).name} {run[0]['variant']}"
            table.append([name, *(cells.get(n, "") for n in lengths)])
        _print_within_width(title, ["length", *map(str, lengths)], table)


def _print_costs(rows: list[Row]) -> None:
    """Prints how much each variant raises the loss at lengths up to the training length."""
    within = [r for r in rows if r["length"] <= r["train_length"] and r["status"] == "ok"]
    within = [row | {"step": parse(row["label"], row["variant"]).step} for row in within]
    for group in grouped(within, "run", "label", "step", "seed", "protocol", "targets"):
        plain, *others = sorted(grouped(group, "variant"), key=lambda some: len(some[0]["variant"]))
        base = {row["length"]: row["loss"] for row in plain}
        table = []
        for some in others:
            own = {row["length"]: row["loss"] for row in some}
            costs = [signed(own[n] - base[n]) if n in own else "" for n in base]
            table.append([some[0]["variant"], *costs])
        if table:
            first = plain[0]
            _print_within_width(
                f"Cost within the training length, in nats per target, {first['protocol']}: "
                f"against {first['run']} {first['variant']}".rstrip(),
                ["length", *map(str, base)],
                table,
            )


def _cell(curve: Curve, length: int) -> str:
    bits = f" ({curve.bits[length]:.2f})" if length in curve.bits else ""
    return _score(curve, length) + bits
