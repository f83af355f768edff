"""The built-in methods, described from their own code."""

import inspect
from typing import Any

from posemb import methods
from posemb.config.method_options import declared_options, find_method, wraps
from posemb.methods._rotary import Rotary
from posemb.position import Position

INPUT, BIAS, ROPE, OTHER, WRAPPER = GROUPS = (
    "Added to the input",
    "Biases of the distance",
    "RoPE, and what can replace it in a trained model",
    "Other changes to attention",
    "Wrappers of an inner method",
)


def catalogue() -> list[dict[str, Any]]:
    return [_entry(name) for name in methods.__all__]


def _entry(name: str) -> dict[str, Any]:
    cls = find_method(name).factory
    summary, paper, *details = (inspect.getdoc(getattr(methods, name)) or "").split("\n\n")
    text, _, checked = "\n\n".join(details).partition("Checked against: ")
    return {
        "name": name,
        "group": _group(cls),
        "summary": summary,
        "paper": paper.removeprefix("Paper: "),
        "details": text.strip(),
        "checked_against": checked.replace("\n", " "),
        "options": {option: p.default for option, p in declared_options(cls).items()},
        "masks": ["causal", "bidirectional"] if cls.bidirectional else ["causal"],
    }


def _group(cls: type[Position]) -> str:
    if wraps(cls):
        return WRAPPER
    if issubclass(cls, Rotary):
        return ROPE
    if cls.embed is not Position.embed:
        return INPUT
    return OTHER if cls.bias is Position.bias else BIAS
