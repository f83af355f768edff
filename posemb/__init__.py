"""A laboratory for position embeddings and length extrapolation."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from posemb import linen, methods, testing
    from posemb.attention.masks import Mask
    from posemb.attention.standalone import Cache, attend, decode, embed
    from posemb.config.experiment import build
    from posemb.config.keys import default_config
    from posemb.config.options import build_method
    from posemb.data.tasks import Problem, Task
    from posemb.errors import RunError, UsageError
    from posemb.evaluation.evaluator import Evaluator
    from posemb.experiment.evaluate import evaluate
    from posemb.experiment.outside import evaluate_model
    from posemb.experiment.train import train
    from posemb.position import At, Dims, Position, Strip
    from posemb.runs.loading import load
    from posemb.sequence import cumsum, shift

__all__ = [
    "At",
    "Cache",
    "Dims",
    "Evaluator",
    "Mask",
    "Position",
    "Problem",
    "RunError",
    "Strip",
    "Task",
    "UsageError",
    "attend",
    "build",
    "build_method",
    "cumsum",
    "decode",
    "default_config",
    "embed",
    "evaluate",
    "evaluate_model",
    "linen",
    "load",
    "methods",
    "shift",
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
    "Mask": "attention.masks",
    "Cache": "attention.standalone",
    "decode": "attention.standalone",
    "attend": "attention.standalone",
    "embed": "attention.standalone",
    "build": "config.experiment",
    "build_method": "config.options",
    "cumsum": "sequence",
    "shift": "sequence",
    "default_config": "config.keys",
    "evaluate": "experiment.evaluate",
    "evaluate_model": "experiment.outside",
    "Evaluator": "evaluation.evaluator",
    "Problem": "data.tasks",
    "Task": "data.tasks",
    "load": "runs.loading",
    "train": "experiment.train",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"posemb.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"posemb.{name}")
    raise AttributeError(f"module 'posemb' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
