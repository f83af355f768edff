"""Small models, corpora and independent references that many tests share."""

import dataclasses
import os
import random
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import posemb
from posemb.attention import backends
from posemb.attention.dispatch import self_attention
from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask
from posemb.config.method_options import checked_options, construct, find_method
from posemb.config.resolve import resolve
from posemb.experiment.train import checked_stages
from posemb.models.parameters import parameters, rebuilder

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
METHODS = posemb.methods.__all__
# To parametrise by: the quick suite takes these methods, and `make test-all` takes every one.
QUICK_METHODS = {"learned_absolute", "rope", "kerple"}
EACH_METHOD = [
    pytest.param(m, marks=[pytest.mark.slow] * (m not in QUICK_METHODS)) for m in METHODS
]
# Compiler options that undo conftest's, for a program that runs far longer than it compiles.
OPTIMISED = {"xla_backend_optimization_level": 3}
if "xla_cpu_use_fusion_emitters" in os.environ.get("XLA_FLAGS", ""):
    OPTIMISED["xla_cpu_use_fusion_emitters"] = True
METHOD, OPTION = "model.position_embedding_type", "model.position_options."
SMALL = {"model.width": 16, "model.layers": 1, "model.heads": 2, "train.length": 8}
TINY = SMALL | {
    "train.batch_size": 4,
    "train.steps": 12,
    "train.log_every": 2,
    "train.validate_every": 6,
    "train.checkpoint_every": 4,
    "train.validation_targets": 64,
    "eval.lengths": (8, 32),
    "eval.targets": 64,
    "eval.position_windows": 4,
    "eval.controls": False,
    "wandb.mode": "disabled",
}


def write_corpus(folder, count=6, seed=0):
    words = "the a cat dog sat ran on under mat rug café and then".split()  # noqa: SIM905
    choose = random.Random(seed)
    folder.mkdir(exist_ok=True)
    for i in range(count):
        text = " ".join(words[int(choose.random() * len(words))] for _ in range(200 + 20 * i))
        (folder / f"{i}.txt").write_text(text + "\n", encoding="utf-8")
    return folder


def checked_job(config, workdir, overrides):
    return checked_stages(config, workdir, overrides).planned[0]


def required_options(name, layers=1):
    """The options without which a method is refused."""
    if name == "interleave" and layers == 1:
        return {"every": 1}
    return {"long_factor": "linear"} if name == "longrope" else {}


def method_config(name, layers=1):
    return {METHOD: name} | {OPTION + key: v for key, v in required_options(name, layers).items()}


def make(
    name, heads=4, head_width=8, causal=True, train_length=16, kv_heads=None, layers=1, **options
):
    dims = posemb.Dims(
        heads * head_width,
        heads,
        kv_heads or heads,
        head_width,
        layers,
        causal,
        train_length,
        head_width**-0.5,
    )
    cls = find_method(name).factory if isinstance(name, str) else name
    options = required_options(name, layers) | options
    return construct(cls, dims, nnx.Rngs(0), checked_options(cls.__name__, cls, options))


def backend_of(method, length=4096, dtype="float32", layer=0, mask=None, packed=False, **how):
    """The backend that attention takes. Nothing is computed."""
    dims = method.dims

    def attend(q, k, x, segments):
        layout = lay_out(method, mask or Mask(dims.causal), q.shape, segments if packed else None)
        return self_attention(method, q, k, k, x, layout.for_layer(layer), **how)

    shapes = [(heads, dims.head_width) for heads in (dims.heads, dims.kv_heads)] + [(dims.width,)]
    inputs = [jax.ShapeDtypeStruct((1, length, *shape), dtype) for shape in shapes]
    with backends.recording() as used:
        jax.eval_shape(attend, *inputs, jax.ShapeDtypeStruct((1, length), "int32"))
    (backend,) = used.values()
    return backend


def replace_kernels(monkeypatch, kernel):
    named = backends.named

    def replaced(name):
        backend = named(name)
        return dataclasses.replace(backend, kernel=kernel) if name in backends.FUSED else backend

    monkeypatch.setattr(backends, "named", replaced)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def perturbed(module, size=0.3):
    """Fresh weights are so small that position barely matters."""
    values = jax.tree.map(lambda x: x + size * normal(*x.shape), parameters(module))
    module = rebuilder(module)(values)
    module.constrain()
    return module


def model_config(**keys):
    return resolve({"model": keys}).model_config


def small_model(method="rope", **overrides):
    chosen = method_config(method, overrides.get("model.layers", 1))
    return perturbed(posemb.build(SMALL | chosen | overrides))


def tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.int32)


def softmax(logits):
    weights = np.exp(logits - np.max(logits, -1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def flags(config):
    return [f"--config.{key}={value}" for key, value in config.items()]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def close(found, expected, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)
