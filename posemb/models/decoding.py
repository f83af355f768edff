"""A decoder that reads a prompt at once, and then a few tokens at a time against its caches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from posemb.attention.cache import LayerCache, by_index, start_cache
from posemb.attention.cross import Memory
from posemb.attention.layout import Layout, lay_out
from posemb.errors import require
from posemb.models.transformer import Transformer


class Prompts(NamedTuple):
    """One prompt per row, padded on the left with segment 0."""

    tokens: Int[Array, "batch length"]
    segments: Int[Array, "batch length"]
    source: Int[Array, "batch source_length"] | None = None
    source_segments: Int[Array, "batch source_length"] | None = None
    prefix: Int[Array, " batch"] | None = None


class Decoding(NamedTuple):
    caches: list[LayerCache]
    layouts: list[Layout]  # one per layer, covering the caches' whole capacity
    memory: Memory | None
    read: Int[Array, ""]  # slots so far, padding included


def prefill(
    model: Transformer, prompts: Prompts, new_tokens: int
) -> tuple[Float[Array, "batch vocabulary"], Decoding]:
    """Reads the prompts. Returns the first new token's logits, and caches for the later ones."""
    stack, (rows, length) = model.stack, prompts.tokens.shape
    # The last new token is never read, so it needs no slot.
    segments = jnp.pad(prompts.segments, ((0, 0), (0, new_tokens - 1)), constant_values=1)
    whole = lay_out(stack.position, stack.mask, segments.shape, segments, prefix=prompts.prefix)
    layouts = stack.layouts(whole)
    with model.config.precision():
        memory, _ = model.read(prompts.source, prompts.source_segments, whole, rows)
        if memory:
            keys = [b.cross_attention.source_keys(memory, n) for n, b in enumerate(stack.blocks)]
            memory = memory._replace(encoded=keys, methods=())  # a loop's state holds only arrays
        parts = [layout.part(0, length) for layout in layouts]
        x, source = model.embed(prompts.tokens), _for_tokens(model, memory, 0, length)
        out = stack(x, parts, 1, source, tokens=prompts.tokens)
        logits = model.logits(out)[:, 0]
    capacity = segments.shape[1]
    caches = [
        start_cache(k, mask, capacity) for k, mask in zip(out.caches, stack.masks, strict=True)
    ]
    return logits, Decoding(caches, [by_index(x) for x in layouts], memory, jnp.asarray(length))


def advance(
    model: Transformer, state: Decoding, tokens: Int[Array, "batch count"]
) -> tuple[Float[Array, "batch count vocabulary"], Decoding]:
    """Returns the logits of more tokens. Under jit, the caller must check that they fit."""
    count, capacity = tokens.shape[1], state.layouts[0].at.index.shape[1]
    require(
        isinstance(state.read, jax.core.Tracer) or state.read + count <= capacity,
        f"This would run past a cache of {capacity} tokens. Prefill for more new tokens.",
    )
    parts = [layout.part(state.read, count) for layout in state.layouts]
    memory = _for_tokens(model, state.memory, state.read, count)
    with model.config.precision():
        x = model.embed(tokens)
        out = model.stack(x, parts, memory=memory, caches=state.caches, tokens=tokens)
        return model.logits(out), state._replace(caches=out.caches, read=state.read + count)


def _for_tokens(
    model: Transformer, memory: Memory | None, start: int | Int[Array, ""], size: int
) -> Memory | None:
    return memory.part(start, size)._replace(methods=model.cross_methods()) if memory else None
