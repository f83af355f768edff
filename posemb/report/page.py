"""report.html: one file, with no script and nothing to fetch."""

import base64
from collections.abc import Sequence
from typing import Any

import jinja2

from posemb.report.findings import Findings
from posemb.report.plots.pictures import OF_ATTENTION, Picture

CAPTIONS = {
    "headline": "Results against length. The dotted line is the training length. On a score, "
    "whiskers span the seeds; on a gain, bands are 95% intervals.",
    "learning": "Loss at the training length as training went, with one line for each seed. A "
    "dashed grey line marks where a fine-tuning began.",
    "curves": "Scores against length, by every protocol. Whiskers span the seeds.",
    "positions": "Loss by position in the longest windows. Each point scores the positions since "
    "the last. Those are different tokens, so the curves share their small wiggles.",
    "distances": "Exact match by how far back the answer lies.",
    "training": "Loss at each length against tokens seen. The training length is dotted, and "
    "bands span the seeds.",
    "attention": "Where each head looks from the end of the longest window, for each model's "
    "first seed. The dotted line is the training length.",
    "entropy": "Each head's entropy. Above the diagonal, attention spreads with length. The dotted "
    "line is uniform attention.",
    "bias": "Each head's bias against distance, for the methods that have one.",
    "decay": "Each head's mean logit on text, with any bias, which shows decay of any origin.",
    "receptive_field": "How much of the last prediction's gradient lies within each distance. "
    "Sensitivity to a token is not benefit.",
}
OF_A_LADDER = "Results at the longest length, against size. Whiskers are 95% intervals."


def page(title: str, findings: Findings, pictures: Sequence[Picture]) -> str:
    svgs = {one.name: base64.b64encode(one.files["svg"]).decode() for one in pictures}

    captions = CAPTIONS | ({"headline": OF_A_LADDER} if findings.ladder else {})

    def images(*names: str) -> list[dict[str, str | None]]:
        return [
            {"caption": captions[name], "data": svgs[name], "narrow": svgs.get(f"{name}_column")}
            for name in names
            if name in svgs
        ]

    *compared, (_, setup), (_, fingerprints) = findings.sections
    sections: list[dict[str, Any]] = [{"title": name, "tables": some} for name, some in compared]
    sections += [
        {
            "title": "Every protocol",
            "images": images("curves") if compared[1:] or findings.ladder else [],
        },
        {"title": "Within a window", "images": images("positions", "distances")},
        {"title": "Inside the models", "images": images(*OF_ATTENTION, "receptive_field")},
        {"title": "Training", "images": images("learning", "training")},
        {"title": "What was run", "tables": [*setup, *fingerprints]},
    ]
    loader = jinja2.PackageLoader("posemb.report", ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return templates.get_template("page.html").render(
        title=title,
        answer=findings.answer,
        main_table=findings.main_table,
        headline=images("headline"),
        cautions=findings.cautions,
        sections=[one for one in sections if one.get("tables") or one.get("images")],
    )
