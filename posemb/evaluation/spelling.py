"""What the scored targets amount to as text, which lets different vocabularies be compared."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from posemb.data.documents import Documents
from posemb.data.tokenizers.base import Tokenizer
from posemb.evaluation.series import Examples

TOKENS_AT_ONCE = 1 << 20


class Spelled(NamedTuple):
    bytes: Int[np.ndarray, " examples"] | None  # if the tokens spell the text exactly
    unknown_rate: float | None  # if the tokenizer has an unknown token


def spelled(examples: Examples, tokenizer: Tokenizer, text: Documents | None) -> Spelled:
    rows = min(max(TOKENS_AT_ONCE // sum(examples.widths), 1), len(examples))
    byte_counts = np.append(tokenizer.byte_counts, 0)  # added special tokens spell nothing
    sizes, unknown, targets = [], 0, 0
    for first in range(0, len(examples), rows):
        batch = examples.batch(first, rows)
        ids, scored = np.asarray(batch.targets), np.asarray(batch.scored)
        sizes.append((byte_counts.take(ids, mode="clip") * scored).sum(1))
        unknown += int(np.sum(ids[scored] == tokenizer.unknown))
        targets += int(scored.sum())
    exact = text is not None and text.index["exact"][examples.documents].all()
    return Spelled(
        np.concatenate(sizes)[: len(examples)] if exact else None,
        None if tokenizer.unknown is None else float(unknown / targets),
    )
