"""Computes every table and figure of the study from its stored sums alone.

python experiments/study/publish.py [FOLDER_OF_SUMS]
"""

import itertools
import math
import sys
from pathlib import Path

import drawings
import sums

from posemb.report.plots import canvas
from posemb.report.verdicts import TOLERANCE, saved, unlearned_seeds, verdict

RESULTS = Path(__file__).parent / "results"
CORPORA, BASELINE = ("novels", "code"), "fox"


def table(title, header, rows):
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def nats(estimate):
    return "{:+z.3f} [{:+z.3f}, {:+z.3f}]".format(*estimate) if estimate else ""


def share(estimate):
    return "{:.0%} [{:z.0%}, {:z.0%}]".format(*estimate) if estimate and estimate.value > 0 else ""


SIZES = {
    "gain": ("gain by length", nats),
    "headroom": ("headroom by length", nats),
    "share": ("share by length", share),
    "over_swapped": ("gain over the input with its oldest quarter swapped", nats),
}


def perplexity(curve, length):
    return (
        f"{math.exp(curve.points[length]):.1f}"
        if length in curve.by_seed
        else curve.why_not(length)
    )


def multiple(bounds, curve):
    return bounds if isinstance(bounds, str) else f"{bounds.shown // curve.train_length}x"


def main_table(name, ranked, judged):
    short, *_, long = ranked[0].points
    header = ["model", f"perplexity at {short}", f"at {long:,}", "gain, in nats"]
    header += ["share of headroom", "stable to", "uses context to"]
    rows = []
    for curve in ranked:
        row = [curve.title, perplexity(curve, short), perplexity(curve, long)]
        row.append(nats(saved(curve.sample(short), curve.sample(long))))
        if one := judged[curve.title]:
            row.append(share(one.gains[long].share) if one.gains else "")
            row += [multiple(one.stable, curve), multiple(one.uses_context, curve)]
        rows.append(row if one else [*row, "", "", ""])
    if len(ranked[0].seeds) == 1:  # a lead, which gets no verdicts
        header, *rows = (line[:-2] for line in (header, *rows))
    return table(name, header, rows)


def tables_by_length(name, ranked, judged):
    header = ["model", *(f"{n:,}" for n in list(ranked[0].points)[1:])]
    gains = {title: one.gains.values() for title, one in judged.items() if one and one.gains}
    for size, (words, shown) in SIZES.items():
        rows = [[title, *(shown(getattr(g, size)) for g in each)] for title, each in gains.items()]
        yield table(f"{name}: {words}", header, rows)
    rows = [
        [c.title, *(nats(saved(c.sample(a), c.sample(b))) for a, b in itertools.pairwise(c.points))]
        for c in ranked
    ]
    yield table(f"{name}: gain over the length before", header, rows)


def differences_table(name, ranked, base):
    short, *_, long = base.points
    rows = []
    for curve in ranked:
        gaps = (nats(saved(curve.sample(n), base.sample(n))) for n in (short, long))
        run = curve.rows[0]
        rows.append(
            [curve.title, *gaps, f"{run['parameters']:,}", run["rate"], str(len(curve.seeds))]
        )
    header = ["model", f"at {short}", f"at {long:,}", "parameters", "rate", "seeds"]
    return table(f"{name}: loss minus that of {base.title}", header, rows)


def by_rank(curves):
    long = max(next(iter(curves.values())).points)
    return sorted(curves.values(), key=lambda c: c.points[long] if long in c.by_seed else math.inf)


def overview_cells(curve):
    if curve is None:
        return ["not run", "", ""]
    short, *_, long = curve.points
    one = verdict(curve, None, TOLERANCE)
    return [
        f"{perplexity(curve, short)} → {perplexity(curve, long)}",
        nats(saved(curve.sample(short), curve.sample(long))),
        multiple(one.uses_context, curve) if one else "",
    ]


def overview(by_corpus):
    """The corpora side by side, with the models in their order on the first."""
    header = ["model"]
    for corpus in by_corpus:
        header += [f"perplexity on {corpus}", "gain, in nats", "uses context to"]
    rows = {c.title: [c.title] for curves in by_corpus.values() for c in by_rank(curves)}
    for curves in by_corpus.values():
        for title, row in rows.items():
            row += overview_cells(curves.get(title))
    return table("From the shortest input to the longest", header, rows.values())


def decoder_tables(name, curves):
    ranked = by_rank(curves)
    judged = {c.title: verdict(c, None, TOLERANCE) for c in ranked}
    yield main_table(name, ranked, judged)
    yield from tables_by_length(name, ranked, judged)
    if len(ranked) > 1:
        yield differences_table(name, ranked, curves.get(BASELINE, ranked[0]))


def source_table(name, curves):
    """What the true source saves over a shuffled one, and how far each model is stable."""
    rows = []
    for curve in (curve for curve in curves.values() if not curve.control):
        shuffled, trained = curves[f"{curve.title}, shuffled source"], curve.train_length
        by_seed = shuffled.sample(trained).by_seed - curve.sample(trained).by_seed
        reading = len(curve.seeds) - unlearned_seeds(curve, shuffled)
        row = [curve.title, ", ".join(f"{x:.2f}" for x in by_seed), f"{reading} of {len(by_seed)}"]
        if one := verdict(curve, shuffled, TOLERANCE):
            longest = max(curve.points)
            row += [perplexity(curve, n) for n in (trained, longest)]
            row += [nats(saved(shuffled.sample(longest), curve.sample(longest)))]
            row += [multiple(one.stable, curve)]
        rows.append(row)
    header = ["model", "nats that the source saves, by seed", "seeds that read it"]
    if len(rows[0]) > len(header):
        header += [
            "perplexity as trained",
            f"with a source of {longest}",
            "saved there",
            "stable to",
        ]
    return table(name, header, rows)


def products(folder):
    """Returns the text of tables.md, and a function that draws each figure, by its name."""

    def curves(*parts):
        paths = [path for part in parts if (path := folder / f"{part}.csv").exists()]
        return sums.curves(*paths) if paths else {}

    tables, figures, compared = [], {}, {}
    for corpus in CORPORA:
        groups = {"": ("methods", "copying", "long"), ", search": ("search",), ", best": ("best",)}
        for suffix, parts in groups.items():
            if scored := curves(*(f"{corpus}_{part}" for part in parts)).get("fixed_targets"):
                tables += decoder_tables(corpus.capitalize() + suffix, scored)
                if not suffix:
                    compared[corpus] = scored
                if drawings.can_draw(scored):
                    figures[corpus] = lambda scored=scored: drawings.headline(scored)
    if len(compared) > 1:
        tables.insert(0, overview(compared))
    for part in ("causes", "sources"):
        if scored := curves(f"encoder_decoder_{part}"):
            tables.append(source_table(f"Encoder-decoders: {part}", scored["source_length"]))
            if part == "sources":
                figures["encoder_decoder"] = lambda scored=scored: drawings.both_axes(scored)
    heading = "# All tables\n\n`publish.py` computes these from the sums in this folder.\n"
    return "\n".join([heading, *tables]), figures


def publish(folder):
    text, figures = products(folder)
    (folder / "tables.md").write_text(text, encoding="utf-8")
    with canvas.styled():
        for name, draw in figures.items():
            draw().savefig(folder / f"{name}.png", dpi=drawings.DPI)


if __name__ == "__main__":
    publish(Path(sys.argv[1]) if sys.argv[1:] else RESULTS)
