"""report.html: one file, with no script and nothing to fetch."""

import base64
from collections.abc import Sequence

import jinja2

from posemb.report.findings import Findings
from posemb.report.pictures import OF_ATTENTION, Picture

LONGEST_OPEN = 40  # rows; a longer table starts folded
CAPTIONS = {
    "curves": "Scores against length. Whiskers span the seeds; the tables give the intervals.",
    "positions": "Loss by position in one long window. Each bin holds other tokens.",
    "distances": "Exact match by how far back the answer lies.",
    "verdicts": "Bars are what the intervals show; lines are what they do not rule out.",
    "differences": "Every length's paired difference from the baseline.",
    "context": "What each length saves against each control, with 95% intervals.",
    "attention": "Attention mass by distance, in octaves, for each model's first seed.",
    "entropy": "Attention entropy within and past the training length.",
    "bias": "The bias against distance, for the methods that have one.",
    "decay": "The whole logit against distance, which shows decay of any origin.",
    "receptive_field": "The empirical receptive field. Sensitivity to a token is not benefit.",
}


def page(title: str, findings: Findings, pictures: Sequence[Picture]) -> str:
    def images(some: Sequence[Picture]) -> list[dict[str, str]]:
        return [
            {
                "caption": CAPTIONS[picture.name.rstrip("_0123456789")],
                "data": base64.b64encode(picture.files["png"]).decode(),
            }
            for picture in some
        ]

    inner = [p for p in pictures if p.name in (*OF_ATTENTION, "receptive_field")]
    outer = [p for p in pictures if p.comparison is None and p not in inner]
    own = [[p for p in pictures if p.comparison is one] for one in findings.comparisons]
    sections = [
        {"title": name, "sheets": sheets, "images": images(some)}
        for (name, sheets), some in zip(findings.sections, [*own, []], strict=True)
    ]
    sections.insert(0, {"title": "Curves", "images": images(outer[:1])})
    sections += [
        {"title": name, "images": images(some)}
        for name, some in (("Within a window", outer[1:]), ("Inside the models", inner))
        if some
    ]
    loader = jinja2.PackageLoader("posemb.report", ".")
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return templates.get_template("page.html").render(
        title=title,
        cautions=findings.cautions,
        sections=sections,
        diagnosed=bool(inner),
        longest_open=LONGEST_OPEN,
    )
