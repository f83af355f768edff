"""Tests a kernel against dense attention on the real device, before a process first uses it."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from posemb.attention import skipping
from posemb.attention.masks import find_documents, visible_across, visible_within
from posemb.attention.operands import Operands, dense_reference
from posemb.attention.softmax import Softmax
from posemb.attention.spec import SUMMED, Kernel, Spec
from posemb.position import Outputs

# Large enough for a kernel's real tile sizes, and for both unmasked and partly masked tiles.
LENGTH, WINDOW, BLOCK = 500, 300, 150
# Relative to each array's norm. A TPU kernel multiplies in bfloat16 whatever the dtype.
TOLERANCE = 0.03


def probe(kernel: Kernel, spec: Spec, forms: frozenset[str], precision: str | None) -> str | None:
    """Runs the kernel on a small input like this layer's. Returns what went wrong, or None."""
    window, block = spec.mask.window, spec.mask.block
    window, block = window and min(window, WINDOW), block and min(block, BLOCK)
    mask, keys = dataclasses.replace(spec.mask, window=window, block=block), min(spec.keys, LENGTH)
    queries = min(spec.queries, WINDOW) if spec.cross else keys
    small = dataclasses.replace(spec, mask=mask, hooks=forms, queries=queries, keys=keys)
    # A sum of gates loses precision as it grows, so the probe's starts near the real one's end.
    gated = forms & SUMMED
    start = 1 << spec.keys.bit_length() if gated else 0
    skips = skipping.worthwhile(spec.mask, spec.keys)
    return _in_another_thread(kernel, small, start, skips, precision)


@functools.cache
def _in_another_thread(
    kernel: Kernel, spec: Spec, start: int, skips: bool, precision: str | None
) -> str | None:
    """Compares in a new thread, which escapes any jit trace so that the probe really runs."""

    def as_in_a_model(x: Operands) -> Outputs:
        with jax.default_matmul_precision(precision):  # the backward pass is traced outside this
            return kernel(skipping.with_kept_keys(x) if skips else x)

    def compare() -> str | None:
        errors = relative_errors(as_in_a_model, dense_reference, sample(spec, start))
        wrong = next((name for name, error in errors.items() if not error <= TOLERANCE), None)
        return wrong and f"its {wrong} differs from the reference by {errors[wrong]:.0%}"

    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(compare).result()
        except Exception as error:  # libraries and compilers refuse with many kinds of error
            return str(error).strip().partition("\n")[0] or type(error).__name__


def sample(spec: Spec, start: int = 0) -> Operands:
    """Makes two rows of random operands, with a term for each of the layer's hooks."""
    random, queries, keys = np.random.default_rng(0), spec.queries, spec.keys
    (heads, width), key_heads, value_heads = spec.heads

    def normal(*shape: int, dtype: str = "float32") -> jax.Array:
        return jnp.asarray(random.normal(size=shape), dtype)

    def documents(length: int) -> Any:
        place = np.arange(length) / length
        ids = np.stack([(1 + (place > 0.4)) * (place < 0.95), place >= 0.1])
        return find_documents(jnp.asarray(ids) if spec.segmented else None, length)

    own = documents(queries)
    prefix = jnp.full((1, 1), keys // 4) if spec.prefix else None
    terms: dict[str, Any] = {}
    if "bias" in spec.hooks:
        slopes = np.arange(heads)[:, None] % 2 / 4  # so that only some heads skip keys
        terms["table"] = normal(heads, queries + keys - 1) - slopes * abs(np.r_[1 - keys : queries])
    if spec.hooks & SUMMED:
        terms["log_gates"] = jax.nn.log_sigmoid(normal(2, keys, heads) + 2).at[:, 0].add(-start)
    if "bias_as_product" in spec.hooks:
        terms["factors"] = normal(2, keys, heads, 8) / 2, normal(2, keys, heads, 8) / 2
    if "score_as_bias" in spec.hooks:
        terms["pair_bias"] = normal(1, heads, queries, keys)
    if spec.learned_sinks:  # large, so that they matter beside hundreds of keys
        terms["softmax"] = Softmax(sink=jnp.broadcast_to(normal(heads) + 4, (1, queries, heads)))
    return Operands(
        normal(2, queries, heads, width, dtype=spec.dtype),
        normal(2, keys, *key_heads, dtype=spec.dtype),
        normal(2, keys, *value_heads, dtype=spec.dtype),
        visible_across(own, documents(keys))
        if spec.cross
        else visible_within(own, spec.mask, prefix),
        spec.mask,
        1.5 * width**-0.5,  # unusual, so that a kernel which ignores it is caught
        own.segment if spec.segmented else None,
        **terms,
    )


def relative_errors(kernel: Kernel, reference: Kernel, x: Operands) -> dict[str, float]:
    """Returns the error of the output and of each gradient, relative to the reference's norm."""
    names = ("q", "k", "v", "table", "log_gates", "factors", "pair_bias")
    inputs = {name: getattr(x, name) for name in names if getattr(x, name) is not None}
    if x.softmax.sink is not None:
        inputs["sinks"] = x.softmax.sink[0, 0]

    def replaced(sinks: jax.Array | None = None, **given: Any) -> Operands:
        if sinks is not None:
            given["softmax"] = Softmax(x.softmax.cap, jnp.broadcast_to(sinks, (1, *x.q.shape[1:3])))
        return dataclasses.replace(x, **given)

    def results(attend: Kernel, inputs: dict[str, Any]) -> dict[str, Any]:
        out, pull_back = jax.vjp(lambda given: attend(replaced(**given)), inputs)
        (gradients,) = pull_back(jax.random.normal(jax.random.key(0), out.shape, out.dtype))
        return {"output": out} | {f"gradient for {name}": gradients[name] for name in inputs}

    actual, expected = (jax.jit(results, static_argnums=0)(f, inputs) for f in (kernel, reference))
    return {name: relative_error(actual[name], expected[name]) for name in sorted(actual)[::-1]}


def relative_error(actual: Any, expected: Any) -> float:
    a, b = (
        np.concatenate([np.ravel(x).astype(float) for x in jax.tree.leaves(tree)])
        for tree in (actual, expected)
    )
    return float(np.linalg.norm(a - b) / max(float(np.linalg.norm(b)), 1.0))
