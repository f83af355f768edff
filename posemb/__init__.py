"""A laboratory for position embeddings and length extrapolation."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from posemb import methods, testing
    from posemb.attention.standalone import attend, embed
    from posemb.config.experiment import build
    from posemb.config.keys import default_config
    from posemb.errors import RunError, UsageError
    from posemb.evaluation.run import evaluate
    from posemb.position import At, Dims, Position, Strip
    from posemb.runs.loading import load
    from posemb.training.run import train

__all__ = [
    "At",
    "Dims",
    "Position",
    "RunError",
    "Strip",
    "UsageError",
    "attend",
    "build",
    "default_config",
    "embed",
    "evaluate",
    "load",
    "methods",
    "testing",
    "train",
]

# Imported on first use, so that `posemb --help` does not wait for JAX.
_HOMES = {
    "At": "position",
    "Dims": "position",
    "Position": "position",
    "Strip": "position",
    "RunError": "errors",
    "UsageError": "errors",
    "attend": "attention.standalone",
    "embed": "attention.standalone",
    "build": "config.experiment",
    "default_config": "config.keys",
    "evaluate": "evaluation.run",
    "load": "runs.loading",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"posemb.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"posemb.{name}")
    raise AttributeError(f"module 'posemb' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
