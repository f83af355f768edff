"""Results as tables in the terminal."""

import textwrap
from collections.abc import Container, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from posemb.report.convergence import LEARNED, unlearned
from posemb.report.curves import Curve, Panel, grouped, panels
from posemb.report.findings import Findings
from posemb.report.keys import keyed, parse
from posemb.report.scores import EXACT_MATCH, LOSS
from posemb.report.tables import Cell, Number, nats, score, signed, size_cells
from posemb.report.verdicts import TOLERANCE, saved, verdict
from posemb.runs.results import RESULTS, Row
from posemb.system.text import printable

UNLIMITED, WIDTH, NAME_WIDTH, WORDS_WIDTH = 10_000, 100, 32, 8
GAP = 2  # between two columns


def print_table(
    title: str, header: Sequence[str], rows: Sequence[Sequence[str]], words: Container[int] = (0,)
) -> None:
    """The columns in `words` align left. No cell is cut to fit, or read as markup."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, GAP - 1))
    for number, name in enumerate(header):
        table.add_column(Text(printable(name)), justify="left" if number in words else "right")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    print(f"\n{printable(title)}")
    Console(width=UNLIMITED).print(table)


def _print_within_width(title: str, header: Sequence[str], rows: Sequence[Sequence[Cell]]) -> None:
    """Wraps long words, and moves the columns that do not fit into a second table."""
    header = [textwrap.fill(name, WORDS_WIDTH, break_long_words=False) for name in header]
    for width in (NAME_WIDTH, NAME_WIDTH // 2):
        texts = [
            [textwrap.fill(printable(str(name)), width), *map(_narrow, cells)]
            for name, *cells in rows
        ]
        if _width([header, *texts], range(len(header))) <= WIDTH:
            break
    title, parts = textwrap.fill(title, WIDTH), [[0]]
    for column in range(1, len(header)):
        if len(parts[-1]) > 1 and _width([header, *texts], [*parts[-1], column]) > WIDTH:
            parts.append([0])
        parts[-1].append(column)
    for part in parts:
        print_table(title, [header[n] for n in part], [[row[n] for n in part] for row in texts])
        title = "(continued)"


def _narrow(cell: Cell) -> str:
    """An interval goes under its value."""
    if isinstance(cell, Number):
        return "\n".join(filter(None, cell.parts())).replace(", ", ",")
    return cell if cell[:1].isdigit() else textwrap.fill(cell, WORDS_WIDTH, break_long_words=False)


def _width(rows: Sequence[Sequence[str]], columns: Sequence[int]) -> int:
    widths = (max(cell_len(line) for row in rows for line in row[n].split("\n")) for n in columns)
    return sum(width + GAP for width in widths) - GAP


def print_findings(findings: Findings) -> None:
    """Prints the answer, the main table and the cautions. report.html has the rest."""
    for paragraph in findings.answer:
        print("\n" + textwrap.fill(paragraph, WIDTH))
    table = findings.main_table
    _print_within_width(table.title, table.header, table.rows)
    print("\n" + textwrap.fill(table.note, WIDTH))
    for caution in findings.cautions:
        print(textwrap.fill(caution, WIDTH, initial_indent="- ", subsequent_indent="  "))


def with_unchanged(rows: Sequence[Row], stored: Sequence[Row]) -> list[Row]:
    """These rows as `stored` has them, after the unchanged model's rows for the same targets."""
    unchanged = []
    for row in rows:
        variant = row["variant"].removeprefix(parse(row["label"], row["variant"]).changes)
        unchanged.append(row | {"variant": variant.lstrip()})
    by_place = {RESULTS.identity(row): row for row in stored}
    places = dict.fromkeys(map(RESULTS.identity, [*unchanged, *rows]))
    return [by_place[place] for place in places if place in by_place]


def print_results(rows: list[Row]) -> None:
    """Prints one run's scores and what its variants cost. Rows with sums also get their gains."""
    rows = keyed(rows)
    for panel in panels(rows):
        bits = " (bits per byte)" if any(curve.bits for curve in panel.curves) else ""
        _print_within_width(
            f"{panel.metric.heading}{bits}, {panel.protocol}, {panel.caption}",
            ["length", *(f"{x}{'*' if x in panel.train_lengths else ''}" for x in panel.axis)],
            [[c.name, *(_cell(c, x) for x in panel.axis)] for c in panel.curves],
        )
        if rate := max(row.get("unknown_rate") or 0 for c in panel.curves for row in c.rows):
            print(f"Up to {100 * rate:.2g}% of these targets are the unknown token.")
        if set(panel.axis) & set(panel.train_lengths):
            print("* training length")
        _print_gains(panel)
    if unlearned(rows):
        print(f"Warning: the task was not learned (under {LEARNED:.0%} at the training length).")
    _print_costs(rows)


def _print_gains(panel: Panel) -> None:
    controls = {curve.key: curve for curve in panel.curves if curve.control}
    curves = [curve for curve in panel.curves if not curve.control]
    judged = [one for c in curves if (one := verdict(c, controls.get(c.key), TOLERANCE))]
    rows: list[list[Cell]] = [
        [f"{one.curve.title} at {length}", *size_cells(gains)]
        for one in judged
        for length, gains in one.gains.items()
        if gains.gain and (len(judged) == 1 or length == max(one.curve.by_seed))
    ]
    if rows:
        width = max(n + 1 for row in rows for n, cell in enumerate(row) if str(cell))
        _print_within_width(
            "Nats per target saved against the training length, with 95% intervals for this seed",
            ["", "gain", "headroom", "share"][:width],
            [row[:width] for row in rows],
        )
    rows = [
        [c.title, *(nats(saved(shuffled.sample(n, LOSS), c.sample(n, LOSS))) for n in panel.axis)]
        for c in curves
        if (shuffled := controls.get(c.key)) and panel.metric in (LOSS, EXACT_MATCH)
    ]
    if rows:
        _print_within_width(
            "Nats per target that the true source saves over a shuffled one, with 95% intervals",
            ["length", *map(str, panel.axis)],
            rows,
        )


def _print_costs(rows: list[Row]) -> None:
    """Prints how much each variant raises the loss at lengths up to the training length."""
    within = [r for r in rows if r["length"] <= r["train_length"] and r["status"] == "ok"]
    within = [row | {"step": row["run_key"].step} for row in within]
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
    value = curve.points.get(length, "")
    bits = f" ({curve.bits[length]:.2f})" if length in curve.bits else ""
    return value if isinstance(value, str) else f"{score(curve.metric, value)}{bits}"
