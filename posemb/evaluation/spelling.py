"""What the scored targets amount to as text, which lets different vocabularies be compared."""

import math

import numpy as np

from posemb.data.documents import Documents
from posemb.data.tokenizers.base import Tokenizer
from posemb.evaluation.series import Examples
from posemb.runs.results import Row

TOKENS_AT_ONCE = 1 << 20


def text_figures(
    loss: float, examples: Examples, tokenizer: Tokenizer, text: Documents | None
) -> Row:
    """Bits per byte if the tokens spell `text` exactly, and the share of unknown targets."""
    counts = np.zeros(tokenizer.vocabulary_size, np.int64)
    rows = min(max(TOKENS_AT_ONCE // sum(examples.widths), 1), len(examples))
    targets = 0
    for first in range(0, len(examples), rows):
        batch = examples.batch(first, rows)
        scored = np.asarray(batch.targets)[np.asarray(batch.scored)]
        counts += np.bincount(scored, minlength=len(counts))[: len(counts)]
        targets += len(scored)
    figures = {}
    if tokenizer.unknown is not None:
        figures["unknown_rate"] = float(counts[tokenizer.unknown] / targets)
    if text is not None and text.index["exact"][examples.documents].all():
        bytes_per_target = int(counts @ tokenizer.byte_counts) / targets
        figures["bits_per_byte"] = loss / math.log(2) / bytes_per_target
    return figures
