"""The built-in methods, described from their own code."""

import inspect
from typing import Any

from posemb import methods
from posemb.config import lookup


def catalogue() -> list[dict[str, Any]]:
    return [_entry(name) for name in methods.__all__]


def _entry(name: str) -> dict[str, Any]:
    cls = lookup.find_method(name).cls
    summary, paper, *details = (inspect.getdoc(getattr(methods, name)) or "").split("\n\n")
    return {
        "name": name,
        "summary": summary,
        "paper": paper.removeprefix("Paper: "),
        "details": "\n\n".join(details),
        "options": {option: p.default for option, p in lookup.options(cls).items()},
        "masks": ["causal", "bidirectional"] if cls.bidirectional else ["causal"],
    }
