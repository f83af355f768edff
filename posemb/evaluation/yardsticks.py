"""What counting alone achieves on a protocol's targets: by unigrams, and by a cache of n-grams.

A model that does not beat the first has learned nothing. The second shows what a longer input has
to offer, whether or not the model can use it.
"""

import numpy as np
from jaxtyping import Float, Int

from posemb.data.documents import Documents, Offsets
from posemb.evaluation.controls import ngram_hashes
from posemb.evaluation.examples import Examples, batches_of
from posemb.evaluation.totals import Totals
from posemb.evaluation.windows import Windows

COUNTED_TOKENS = 1 << 22
ORDERS, FOLDS, EM_STEPS = 4, 4, 30  # a cache looks at the last 0 to 3 tokens


def unigram(examples: Examples, text: Documents, vocabulary: int) -> Totals:
    """The loss of predicting each token by its frequency in the scored text."""
    each = max(COUNTED_TOKENS // len(text), 1)
    sample = np.concatenate(
        [text[number][:each] for number in range(min(len(text), COUNTED_TOKENS))]
    )
    counts = np.bincount(sample, minlength=vocabulary) + 1 / vocabulary
    nats = -np.log(counts / counts.sum())
    sums = [
        ((nats[batch.targets] * batch.scored).sum(1), batch.scored.sum(1))
        for batch in batches_of(examples)
    ]
    loss, scored = map(np.concatenate, zip(*sums, strict=True))
    return Totals(loss, scored, np.zeros(len(loss)))


def with_cache(windows: Windows, nats: Float[np.ndarray, " targets"], units: Offsets) -> Totals:
    """The loss of a model that is mixed with what followed the same tokens earlier in each window.

    `nats` is the model's loss on each target, in order. The mixture's weights depend on the longest
    order that matches, and are fitted on other `units`, of which each window has one.
    """
    owners, frequencies, longest = _frequencies(windows)
    probabilities = np.column_stack([np.exp(-nats), frequencies])
    folds, mixed = units[owners] % FOLDS, np.exp(-nats)
    for fold in np.unique(folds):
        for order in range(ORDERS):
            scored, others = ((longest == order) & some for some in (folds == fold, folds != fold))
            if others.any():
                parts = probabilities[:, : order + 2]
                mixed[scored] = parts[scored] @ _fitted(parts[others])
    loss = np.bincount(owners, -np.log(np.maximum(mixed, 1e-300)), len(windows))
    return Totals(loss, np.bincount(owners, minlength=len(windows)), np.zeros(len(windows)))


def _fitted(probabilities: Float[np.ndarray, "targets parts"]) -> Float[np.ndarray, " parts"]:
    """The likeliest weights, by EM. One more target for the model keeps its weight above zero."""
    count, parts = probabilities.shape
    weights, prior = np.full(parts, 1 / parts), np.eye(parts)[0]
    for _ in range(EM_STEPS):
        shares = weights * (1 / np.maximum(probabilities @ weights, 1e-300) @ probabilities)
        weights = (shares + prior) / (count + 1)
    return weights


def _frequencies(
    windows: Windows,
) -> tuple[Offsets, Float[np.ndarray, "targets orders"], Int[np.ndarray, " targets"]]:
    """Each target's window, its frequency after its last 0 to 3 tokens, and the longest match."""
    ends = windows.starts + windows.sizes
    counts = (
        np.full_like(ends, windows.last)
        if windows.overlaps is None
        else windows.sizes - windows.overlaps
    )
    owners = np.repeat(np.arange(len(windows)), counts)
    targets = ends[owners] - (np.cumsum(counts)[owners] - 1 - np.arange(len(owners)))
    # Windows overlap, so only the text that some window holds is read, and each token once.
    earlier_ends = np.append(-1, ends[:-1])
    follows = (windows.starts <= earlier_ends) & (earlier_ends < ends)
    firsts = np.where(follows, earlier_ends + 1, windows.starts)
    places = np.unique(
        np.concatenate([np.arange(a, b + 1) for a, b in zip(firsts, ends, strict=True)])
    )
    ids = windows.text.stream[places]
    first, at = places.searchsorted(windows.starts[owners]), places.searchsorted(targets)

    def earlier(hashes: np.ndarray, order: int) -> np.ndarray:
        """How many earlier tokens of the window, with `order` before them, have the same hash."""
        keys = np.unique(hashes, return_inverse=True)[1] * len(ids) + np.arange(len(ids))
        ordered = np.sort(keys)
        reach = np.maximum(at - first - order, 0)
        return ordered.searchsorted(keys[at]) - ordered.searchsorted(keys[at] - reach)

    hashes = [ngram_hashes(ids, size) for size in range(ORDERS + 1)]
    matches = np.stack([earlier(np.roll(hashes[n], 1), n) for n in range(ORDERS)], 1)
    hits = np.stack([earlier(hashes[n + 1], n) for n in range(ORDERS)], 1)
    return owners, hits / np.maximum(matches, 1), (matches > 0).sum(1) - 1
