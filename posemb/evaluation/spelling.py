"""What the scored targets amount to as text, which lets different vocabularies be compared."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from posemb.data.documents import Documents
from posemb.data.tokenizers.base import Tokenizer
from posemb.evaluation.examples import Examples, batches_of


class ByteCounts(NamedTuple):
    bytes: Int[np.ndarray, " examples"] | None  # if the tokens spell the text exactly
    unknown_rate: float | None  # if the tokenizer has an unknown token


def byte_counts(examples: Examples, tokenizer: Tokenizer, text: Documents | None) -> ByteCounts:
    by_token = np.append(tokenizer.byte_counts, 0)  # added special tokens spell nothing
    sizes, unknown, targets = [], 0, 0
    for batch in batches_of(examples):
        ids, scored = np.asarray(batch.targets), np.asarray(batch.scored)
        sizes.append((by_token.take(ids, mode="clip") * scored).sum(1))
        unknown += int(np.sum(ids[scored] == tokenizer.unknown))
        targets += int(scored.sum())
    exact = text is not None and text.index["exact"][examples.documents].all()
    return ByteCounts(
        np.concatenate(sizes) if exact else None,
        None if tokenizer.unknown is None else float(unknown / targets),
    )
