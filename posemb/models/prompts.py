"""Checks a request for generation on the host, and pads its prompts into one batch."""

from collections.abc import Sequence
from numbers import Integral

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from posemb.errors import require
from posemb.models.decoding import Prompts
from posemb.models.stack import Stack
from posemb.models.transformer import Transformer

Ids = Sequence[int | np.integer] | np.ndarray | Array
Rows = Sequence[Ids] | np.ndarray | Array

SMALLEST_STEP = 16  # padded lengths are multiples of at least this


def batched(
    model: Transformer, prompts: Rows, new_tokens: int, sources: Rows | None, prefixes: Ids | None
) -> Prompts:
    require(model.decoder, "An encoder cannot generate. Use a decoder or an encoder-decoder.")
    require(
        isinstance(new_tokens, Integral) and new_tokens > 0,
        f"max_new_tokens must be a whole number above 0, not {new_tokens}.",
    )
    tokens, segments = _padded("prompt", prompts, model, model.stack, new_tokens)
    batch = Prompts(tokens, segments, prefix=_prefix(model, np.asarray(segments).sum(1), prefixes))
    if model.source_stack is None:
        require(sources is None, "Only an encoder-decoder takes sources.")
        return batch
    require(
        sources is not None and len(sources) == len(prompts),
        "An encoder-decoder needs `sources`: one sequence of token ids for each prompt.",
    )
    assert sources is not None
    source, source_segments = _padded("source", sources, model, model.source_stack)
    return batch._replace(source=source, source_segments=source_segments)


def _prefix(
    model: Transformer, lengths: np.ndarray, prefixes: Ids | None
) -> Int[Array, " batch"] | None:
    if model.stack.mask.causal:
        require(prefixes is None, "Only a model trained as a prefix LM takes prefixes.")
        return None
    wanted = lengths if prefixes is None else np.asarray(prefixes)
    require(
        wanted.shape == lengths.shape
        and np.issubdtype(wanted.dtype, np.integer)
        and ((wanted >= 0) & (wanted <= lengths)).all(),
        "prefixes must have one whole number for each prompt, from 0 to that prompt's length.",
    )
    return jnp.asarray(wanted, jnp.int32)


def _padded(
    name: str, sequences: Rows, model: Transformer, stack: Stack, new_tokens: int = 0
) -> tuple[Int[Array, "batch length"], Int[Array, "batch length"]]:
    rows, vocabulary = [np.asarray(ids) for ids in sequences], model.config.vocabulary
    require(rows, f"There is no {name}. Give a list of sequences of token ids.")
    for number, ids in enumerate(rows):
        require(ids.size, f"{name} {number} is empty. Give it at least one token.")
        require(
            ids.ndim == 1 and np.issubdtype(ids.dtype, np.integer),
            f"{name} {number} must be a sequence of token ids. Give a list of them, even for one.",
        )
        require(
            0 <= ids.min() <= ids.max() < vocabulary,
            f"The token ids of {name} {number} must be from 0 to {vocabulary - 1}.",
        )
    longest, later = max(map(len, rows)), max(new_tokens - 1, 0)
    # Lengths are rounded up by at most an eighth, so that similar batches share a program.
    step = max(SMALLEST_STEP, 1 << longest.bit_length() >> 4)
    length = -(-longest // step) * step
    if stack.max_length is not None:
        require(
            longest + later <= stack.max_length,
            f"{type(stack.position).__name__} is defined up to {stack.max_length} tokens, but a "
            f"{name} has {longest}"
            + (f", and {new_tokens} new tokens take {later} more positions" if later else "")
            + ". Use fewer, or for a table-based method set the `overflow` option.",
        )
        length = min(length, stack.max_length - later)
    tokens, segments = np.zeros((2, len(rows), length), np.int32)
    for number, ids in enumerate(rows):
        tokens[number, -len(ids) :], segments[number, -len(ids) :] = ids, 1
    return jnp.asarray(tokens), jnp.asarray(segments)
