"""Tests whether a method gives the same results in cached decoding as in one full pass.

A decoding step shows the hooks only one token. So a method that mixes tokens outside `mix_tokens`
and `score`, or takes a position from an array's shape, trains well and then decodes wrongly.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from posemb.attention.cache import LayerCache, by_index, cached_attention, start_cache
from posemb.attention.device import true_precision
from posemb.attention.dispatch import encoded_sides
from posemb.attention.hooks import one_strip, take
from posemb.attention.layout import Layout, lay_out
from posemb.attention.masks import Mask
from posemb.models.parameters import Parameters, Structure, parameters, rebuilder
from posemb.models.transformer import Transformer
from posemb.position import Dims, Hidden, Keys, Position, Queries, Values
from posemb.system import console

LONGEST, PADDING, TOLERANCE = 133, 3, 1e-3
WINDOW, SINKS = 5, 2  # small enough for a cache to roll within the probe
REMEDY = (
    "Keep `embed` and `encode` token by token, mix tokens in `mix_tokens` or in `score`, "
    "and take positions from `At`. `posemb methods --check` tests a method."
)


class Gaps(NamedTuple):
    """Largest differences in attention's output, as a share of its size."""

    cached: float  # between a full pass, and a padded prompt followed by single tokens
    future: float  # between two inputs' first halves, when only their second halves differ


class Fault(NamedTuple):
    problem: str
    sees_ahead: bool = False


_FAULTS: dict[tuple[Structure, tuple[Mask, ...]], Fault | None] = {}


def fault_of(model: Transformer) -> Fault | None:
    """Returns why the model cannot decode, or None. Only users' methods are probed, once each."""
    for stack in (model.source_stack, model.decoder):
        if stack is None or type(stack.position).__module__.startswith("posemb."):
            continue
        masks = tuple(
            Mask(stack is model.decoder, mask.reach and WINDOW, sinks=mask.sinks and SINKS)
            for mask in stack.masks
        )
        key = Structure(stack.position), masks
        if key not in _FAULTS:
            _FAULTS[key] = _fault(stack.position, masks)
        if _FAULTS[key]:
            return _FAULTS[key]
    return None


def warn_if_undecodable(model: Transformer) -> None:
    if fault := fault_of(model):
        console.note_once(f"Warning: {fault.problem}, so this model cannot generate. {REMEDY}")


def _fault(method: Position, masks: Sequence[Mask]) -> Fault | None:
    name = type(method).__name__
    try:
        measured_gaps = gaps(method, masks)
    except Exception as error:  # a user's method may fail here and still work on whole inputs
        cause = str(error).strip().partition("\n")[0]
        return Fault(f"{name} fails when it decodes ({type(error).__name__}: {cause})")
    if masks[0].causal and measured_gaps.future > TOLERANCE:
        return Fault(f"{name} lets a token see later ones, which also makes its loss too low", True)
    if measured_gaps.cached > TOLERANCE:
        return Fault(f"{name} gives other results in cached decoding than in one full pass")
    return None


def gaps(method: Position, masks: Sequence[Mask]) -> Gaps:
    """Measures the gaps on random inputs, with one mask per layer. An encoder decodes nothing."""
    length = min(2 * method.dims.train_length + 5, LONGEST, method.max_length or LONGEST)
    random, rebuild, half = np.random.default_rng(0), rebuilder(method), max(length // 2, 1)
    padded = random.normal(size=(2, PADDING + length, method.dims.width)).astype(np.float32)
    padded[1, : PADDING + half] = padded[0, : PADDING + half]

    def moved(x: Array) -> Array:
        """Moves values away from zero, where a parameter would switch off what it multiplies."""
        step = random.uniform(0.1, 0.3, x.shape)
        return (x + jnp.where(x < 0, -step, step)).astype(jnp.float32)

    def measure(values: Parameters, x: Hidden) -> tuple[Array, Array]:
        probed = rebuild(jax.tree.map(moved, values))
        probed.constrain()
        whole = _outputs(probed, masks, x[:, PADDING:], 0, length)
        cached = _outputs(probed, masks, x, PADDING, half if masks[0].causal else length)
        size = jnp.maximum(jnp.abs(whole).max(), 1)
        differences = cached - whole, whole[0, :half] - whole[1, :half]
        cached, future = (jnp.abs(difference).max() / size for difference in differences)
        return jnp.where(jnp.isnan(cached) & jnp.isfinite(size), jnp.inf, cached), future

    with true_precision(jnp.float32):
        return Gaps(*map(float, jax.jit(measure)(parameters(method), padded)))


def stand_in_qkv(dims: Dims, x: Hidden) -> tuple[Queries, Keys, Values]:
    """Picks random channels of x, since real projection matrices could be large."""
    q, k, v = (
        x[..., np.random.default_rng(seed).choice(dims.width, (heads, dims.head_width))]
        for seed, heads in enumerate((dims.heads, dims.kv_heads, dims.kv_heads))
    )
    return q, k, v


def _outputs(
    method: Position, masks: Sequence[Mask], x: Hidden, padding: int, prompt: int
) -> Float[Array, "batch tokens layers heads head_width"]:
    """Skips `padding` slots, reads `prompt` tokens at once, and decodes the rest one by one."""
    slots, read = x.shape[1], padding + prompt
    segments = np.tile(np.arange(slots) >= padding, (len(x), 1)).astype(np.int32)
    whole = lay_out(method, masks[0], x.shape, segments if padding else None)

    def project(x: Hidden) -> tuple[Queries, Keys]:
        return stand_in_qkv(method.dims, x)[:2]

    def inputs(layout: Layout, start: Any, size: int) -> tuple[Array, Array, Array, Hidden, Layout]:
        part = layout.part(start, size)
        y = method.embed(take(x, start, size), dataclasses.replace(part.at, layer=0))
        y *= jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + 1e-6)
        return *stand_in_qkv(method.dims, y), y, part

    def layer(layout: Layout) -> Array:
        queries, keys, state = encoded_sides(method, *inputs(layout, 0, read))
        first = one_strip(method, queries, keys, project)[:, padding:]
        if read == slots:
            return first

        def step(cache: Any, slot: Array) -> tuple[Any, Array]:
            token = inputs(by_index(layout), slot, 1)
            out, cache = cached_attention(method, *token, cache, project)
            return cache, out[:, 0]

        cache = start_cache(LayerCache(keys, state), layout.mask, slots)
        _, later = jax.lax.scan(step, cache, jnp.arange(read, slots))
        return jnp.concatenate([first, later.swapaxes(0, 1)], 1)

    return jnp.stack([layer(whole.under(mask).for_layer(n)) for n, mask in enumerate(masks)], 2)
