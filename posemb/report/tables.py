"""Results as tables in the terminal."""

import math
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from posemb.report.curves import METRICS, Curve, grouped, panels
from posemb.runs.results import Row

UNLIMITED = 10_000


def print_table(
    title: str, header: Sequence[str], rows: Sequence[Sequence[str]], text: int = 1
) -> None:
    """The first `text` columns align left. No cell is cut to fit, or read as markup."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for number, name in enumerate(header):
        table.add_column(Text(name), justify="left" if number < text else "right")
    for row in rows:
        table.add_row(*map(Text, row))
    print(f"\n{title}")
    Console(width=UNLIMITED).print(table)


def print_results(rows: list[Row]) -> None:
    for panel in panels(rows):
        bits = any(curve.bits for curve in panel.curves)
        print_table(
            f"{METRICS[panel.metric].capitalize()}{' (bits per byte)' * bits}, "
            f"{panel.protocol}, {panel.caption}",
            ["length", *(f"{x}{'*' if x in panel.train_lengths else ''}" for x in panel.axis)],
            [[c.name, *(_cell(c, x, panel.metric) for x in panel.axis)] for c in panel.curves],
        )
        rates = [r.get("unknown_rate") or 0 for r in rows if r["targets"] == panel.targets]
        if any(rates):
            print(f"Up to {100 * max(rates):.2g}% of these targets are the unknown token.")
    if any(row["length"] == row["train_length"] for row in rows):
        print("* training length")
    _print_costs(rows)
    for group in grouped([row for row in rows if row["gain"] is not None], "targets"):
        lengths = sorted({row["length"] for row in group})
        table = []
        for run in grouped(group, "run", "label", "seed", "variant"):
            cells = {
                r["length"]: "{gain:.3f} [{gain_low:.3f}, {gain_high:.3f}]".format(**r) for r in run
            }
            table.append(
                [f"{run[0]['run']} {run[0]['variant']}", *(cells.get(n, "") for n in lengths)]
            )
        title = (
            "Nats per target that the true source saves over a shuffled one [paired 95% interval]"
        )
        print_table(title, ["length", *map(str, lengths)], table)


def _print_costs(rows: list[Row]) -> None:
    """What each variant adds to the loss of the same weights, where they needed no help."""
    within = [r for r in rows if r["length"] <= r["train_length"] and r["status"] == "ok"]
    for group in grouped(within, "run", "label", "seed", "protocol", "targets"):
        plain, *others = sorted(grouped(group, "variant"), key=lambda some: len(some[0]["variant"]))
        base = {row["length"]: row["loss"] for row in plain}
        table = []
        for some in others:
            added = {
                r["length"]: r["loss"] - base[r["length"]] for r in some if r["length"] in base
            }
            table.append(
                [some[0]["variant"], *(f"{added[n]:+.3f}" if n in added else "" for n in base)]
            )
        if table:
            first = plain[0]
            print_table(
                f"Cost within the training length, in nats per target, {first['protocol']}: "
                f"against {first['run']} {first['variant']}".rstrip(),
                ["length", *map(str, base)],
                table,
            )


def _cell(curve: Curve, length: int, metric: str) -> str:
    value = curve.points.get(length, "")
    if isinstance(value, str):
        return value
    if metric != "loss":
        return f"{math.floor(1000 * value + 1e-9) / 10}%"  # only a perfect score reads 100
    perplexity = math.exp(value)
    bits = f" ({curve.bits[length]:.2f})" if length in curve.bits else ""
    return f"{perplexity:{'.2f' if perplexity < 1e6 else '.2e'}}{bits}"
