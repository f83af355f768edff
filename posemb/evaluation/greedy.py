"""Exact match with no help: the model writes each answer itself, greedily."""

import numpy as np
from jaxtyping import Bool

from posemb import console
from posemb.evaluation.examples import LazyExamples
from posemb.evaluation.scoring import batch_rows
from posemb.models.cache_check import fault_of
from posemb.models.generation import generate
from posemb.models.transformer import Transformer


def greedy_exact_match(
    model: Transformer, examples: LazyExamples, memory_mib: int | None
) -> Bool[np.ndarray, " examples"] | None:
    """An answer counts only with the token that ends it.

    None leaves it to the full pass: without a cache, greedy decoding writes an answer just if each
    of its tokens ranks first there. That fails if tokens see ahead, which `generate` refuses.
    """
    if (fault := fault_of(model)) and not fault.sees_ahead:
        console.note_once(f"{fault.problem}, so exact_match is taken from the full pass.")
        return None
    if examples.padded_to:  # they differ in size
        return None
    count = len(examples)
    batches = -(-count // batch_rows(model.shape, sum(examples.widths), memory_mib))
    rows, found = -(-count // batches), []
    for first in range(0, count, rows):
        batch = examples.batch(first, rows)
        size = int(batch.scored[0].sum())
        prompts = batch.tokens[:, : batch.tokens.shape[1] - size + 1]
        written = generate(model, prompts, size, sources=batch.source)
        found.append((np.stack(written) == batch.targets[:, -size:]).all(1))
    return np.concatenate(found)[:count]
