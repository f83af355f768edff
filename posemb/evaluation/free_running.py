"""Exact match with no help: the model writes each answer itself, greedily."""

import numpy as np
from jaxtyping import Bool

from posemb.evaluation.scoring import batch_rows
from posemb.evaluation.series import Made
from posemb.models.generation import generate
from posemb.models.transformer import Transformer


def written_exactly(
    model: Transformer, examples: Made, memory_mib: int | None
) -> Bool[np.ndarray, " examples"]:
    """The examples are of one size. An answer counts only with the token that ends it."""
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
