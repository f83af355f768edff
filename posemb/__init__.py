"""A laboratory for position embeddings and length extrapolation."""

import os

from etils import epy

# If TensorFlow is installed, etils would use it for remote paths in place of fsspec. It knows no
# s3://, az:// or hf://, and its errors are not OSError. etils decides at its first file operation.
os.environ.setdefault("EPATH_USE_TF", "false")

# Imported on first use, so that `posemb --help` does not wait for JAX.
with epy.lazy_api_imports(globals()):
    from posemb import linen, methods, testing
    from posemb.attention.masks import Mask
    from posemb.attention.standalone import Cache, attend, decode, embed
    from posemb.config.config_dict import default_config
    from posemb.config.method_options import build_method
    from posemb.config.resolve import build
    from posemb.data.tasks import Problem, Task
    from posemb.errors import RunError, UsageError
    from posemb.evaluation.evaluator import Evaluator
    from posemb.experiment.evaluate import evaluate
    from posemb.experiment.outside import evaluate_model
    from posemb.experiment.train import train
    from posemb.mixers import Mixer
    from posemb.mixers._scan import recurrence
    from posemb.position import At, Dims, Position, Strip
    from posemb.runs.loading import load
    from posemb.sequence import convolve, cumsum, shift

__all__ = [
    "At",
    "Cache",
    "Dims",
    "Evaluator",
    "Mask",
    "Mixer",
    "Position",
    "Problem",
    "RunError",
    "Strip",
    "Task",
    "UsageError",
    "attend",
    "build",
    "build_method",
    "convolve",
    "cumsum",
    "decode",
    "default_config",
    "embed",
    "evaluate",
    "evaluate_model",
    "linen",
    "load",
    "methods",
    "recurrence",
    "shift",
    "testing",
    "train",
]
