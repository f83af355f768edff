"""LongPPL: the perplexity of the key tokens, which an evaluator model needs distant text for.

Paper: Fang et al. 2025, arXiv 2410.23771

The evaluator model scores each passage whole, and again in blocks that follow only a short context.
A key token has a loss below `max_loss` in the first, which is over `min_gain` less than in the
second. Adjacent key tokens merge into spans of characters, and a token of the tested model counts
if it lies inside one. A length takes that many first tokens of each passage.
"""

import dataclasses
import functools
import hashlib
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from posemb.data.cache import entry_name, fingerprint
from posemb.data.documents import INDEX, Documents, Offsets
from posemb.data.examples import Example, Ids
from posemb.data.objectives import joined
from posemb.data.tokenizers.base import Tokenizer
from posemb.errors import require, require_positive
from posemb.evaluation.evaluator import Evaluator, OtherModel
from posemb.evaluation.examples import Examples, LazyExamples, Series
from posemb.evaluation.windows import Text, Windows, say_if_short
from posemb.system import console, hosts

PASSAGES, LOSSES = 50, "losses.npy"
LOWER_CONTEXT = "Lower eval.protocol_options.longppl.short_context and block"
Spans = Int[np.ndarray, "tokens 2"]  # each token's first character, and the one after its last


class Passage(NamedTuple):
    """One text, in the tokens of the tested model and in those of the evaluator model."""

    ids: Ids
    spans: Spans
    evaluator_ids: Ids
    evaluator_spans: Spans


class LongPPL(Evaluator):
    objectives, reads_keys = ("causal_lm",), ("examples",)

    def __init__(
        self,
        evaluator: str,
        short_context: int = 4096,
        block: int = 1024,
        min_gain: float = 2.0,
        max_loss: float = 2.0,
        skip: int = 0,
        evaluator_length: int | None = None,
        evaluator_dtype: Literal["float32", "bfloat16"] | None = None,
        open_blocks: bool = True,
    ) -> None:
        require_positive(short_context=short_context, block=block, max_loss=max_loss)
        require_positive(min_gain=min_gain, evaluator_length=evaluator_length)
        self.evaluator, self.short_context, self.block = evaluator, short_context, block
        self.min_gain, self.max_loss, self.skip = min_gain, max_loss, skip
        self.evaluator_length, self.evaluator_dtype = evaluator_length, evaluator_dtype
        self.open_blocks = open_blocks
        # The first block's short context is all that precedes it, so it has no key token.
        self.first_key = short_context + block

    @functools.cached_property
    def series(self) -> Series:
        most = max(len(passage.evaluator_ids) for passage in self._passages)
        require(
            most > self.first_key,
            f"Key tokens follow the first short_context + block = {self.first_key:,} tokens, and a "
            f"passage has {most:,}. {LOWER_CONTEXT}, or raise eval.lengths.",
        )
        usable = self.evaluator_length or self._model.length
        require(
            most - 1 <= usable,
            f"The evaluator {self.evaluator} would read {most - 1:,} of its own tokens, which is "
            f"past its length of {usable:,}. Choose one that was trained longer, or lower "
            f"eval.lengths. If it is known to use that much, set the option evaluator_length.",
        )
        starts = self._starts
        texts = self._text.fingerprint(starts, np.full_like(starts, self._text.longest))
        digest = fingerprint([texts, self._model.identity, *self._conventions])[:12]
        return Series(digest, self._keyed, self.setup.objective.length, like=self._unkeyed)

    @functools.cached_property
    def _conventions(self) -> list[str]:
        """How the evaluator model's inputs differ from the plain text of the passages."""
        theirs = self._model.tokenizer
        skipped = len(self._opening)
        own = np.concatenate([passage.evaluator_ids[skipped:] for passage in self._passages])
        holds = {
            "opened blocks": self.open_blocks and theirs.start_ids,
            "special tokens": np.isin(own, list(theirs.markers.values())).any(),
        }
        return [name for name, is_so in holds.items() if is_so]

    @functools.cached_property
    def keys(self) -> Bool[np.ndarray, "passages tokens"]:
        """The tested model's key tokens. The evaluator model is run for those not yet cached."""
        marks, width = [], max(len(passage.evaluator_ids) for passage in self._passages) - 1
        for number, passage in enumerate(self._passages, 1):
            title = f"Finding the key tokens of passage {number} of {len(self._passages)}."
            long, short = self._cached_losses(passage.evaluator_ids, width, title)
            is_key = (short - long > self.min_gain) & (long < self.max_loss)
            marks.append(inside(passage.spans, passage.evaluator_spans[self.first_key :][is_key]))
        del self._model  # its weights may need as much room as the tested model's
        return np.array(marks)

    def _keyed(self, length: int) -> Examples:
        keys = self.keys[:, 1 : length + 1]
        having = np.flatnonzero(keys.any(1))
        if len(having):
            said = f"has {keys.sum():,} key tokens, in {len(having)} of {len(keys)} passages."
        elif length < self.first_key:
            said = f"has no key tokens. {LOWER_CONTEXT}, or drop this length."
        else:
            said = (
                "has no key tokens. Choose an evaluator that gains from distant text, raise "
                "eval.examples, or lower the option short_context."
            )
        console.note_once(f"longppl at {length:,} {said}")
        # Only the tokens from the first key one on need logits.
        return self._examples(length, having, keys[:, keys.any(0).argmax() :])

    def _unkeyed(self, length: int) -> Examples:
        """The shapes of `_keyed` at their largest, without running the evaluator model."""
        count = len(self._passages)
        return self._examples(length, np.arange(count), np.ones((count, length), bool))

    def _examples(
        self, length: int, numbers: Offsets, scored: Bool[np.ndarray, "passages last"]
    ) -> LazyExamples:
        def example(i: int) -> Example:
            ids = self._passages[numbers[i]].ids[: length + 1]
            return Example(ids[:-1], ids[-scored.shape[1] :], scored[numbers[i]])

        documents = self._text.documents.holding(self._starts[numbers])
        return LazyExamples(len(numbers), example, documents=documents)

    @functools.cached_property
    def _model(self) -> OtherModel:
        assert self.setup.open_model is not None
        return self.setup.open_model(self.evaluator, self.evaluator_dtype)

    @functools.cached_property
    def _text(self) -> Text:
        return self.setup.text.text()

    @functools.cached_property
    def _starts(self) -> Offsets:
        return openings(self._text, self.setup.examples or PASSAGES, self.skip)

    @functools.cached_property
    def _opening(self) -> Ids:
        """A start token that the evaluator's tokenizer adds. Any other replaces the first input."""
        theirs = self._model.tokenizer
        return np.array(theirs.start_ids if theirs.adds_start else (), np.int32)

    @functools.cached_property
    def _passages(self) -> list[Passage]:
        passages, ours, theirs = [], self.setup.tokenizer, self._model.tokenizer
        opening = self._opening
        for start in self._starts:
            ids = self._text.stream[start : start + self._text.longest + 1].astype(np.int32)
            text = ours.decode(ids).strip("\ufffd")  # either end may cut a character
            spans = spans_of(ours, ids, text, "the tested model")
            own = theirs.encode(text)
            own_spans = np.pad(
                spans_of(theirs, own, text, self.evaluator), [(len(opening), 0), (0, 0)]
            )
            passages.append(Passage(ids, spans, joined(opening, own), own_spans))
        return passages

    def _cached_losses(self, ids: Ids, width: int, title: str) -> Float[np.ndarray, "2 tokens"]:
        """Caches losses and not key tokens, so that new thresholds need no new pass."""
        cache, content = self.setup.cache, hashlib.sha256(ids.astype("<i4").tobytes()).hexdigest()
        blocks = self.short_context, self.block, self.open_blocks
        name = entry_name("longppl", self._model.identity, content, *blocks)

        def read() -> np.ndarray | None:
            folder = cache.find(name)
            return None if folder is None else np.load(folder / LOSSES)

        # Each host has a cache of its own, and all must agree on whether to run the model.
        if (cached := hosts.on_host_zero(read)) is not None:
            return cached
        console.note(title)
        losses = self._losses(ids, width)
        hosts.on_host_zero(lambda: cache.entry(name, lambda new: np.save(new / LOSSES, losses)))
        return losses

    def _losses(self, ids: Ids, width: int) -> Float[np.ndarray, "2 tokens"]:
        """Losses from `first_key` on, under the full and the short context. Pads to `width`."""
        if len(ids) <= self.first_key:
            return np.zeros((2, 0))
        text, inputs = Documents(ids, np.zeros(0, INDEX), []), len(ids) - 1
        whole = Windows(text, np.array([0]), np.array([inputs]), width, width + 1 - self.first_key)
        starts = np.arange(self.block, len(ids) - self.short_context, self.block)
        sizes = np.minimum(inputs - starts, self.first_key - 1)
        blocks = dataclasses.replace(
            whole, starts=starts, sizes=sizes, length=self.first_key - 1, last=self.block
        )
        scores = self._model.score(whole), self._model.score(blocks, start_token=self.open_blocks)
        losses = np.array([one.loss[one.mask] for one in scores])
        require(
            np.isfinite(losses).all(),
            f"The evaluator {self.evaluator} has losses that are not finite. Choose another.",
        )
        return losses


def openings(text: Text, wanted: int, skip: int) -> Offsets:
    """Passage starts. Documents' openings come first, being the same text under any tokenizer."""
    size, starts = text.longest + 1, np.zeros(0, int)
    room = text.sizes.max() - size
    require(0 <= skip <= room, f"These documents allow a skip from 0 to {room:,}, not {skip:,}.")
    for first in range(skip, room + 1, size)[:wanted]:
        offered = text.offsets[text.sizes >= first + size] + first
        count = min(wanted - len(starts), len(offered))
        spread = (2 * np.arange(count) + 1) * len(offered) // (2 * count or 1)
        starts = np.append(starts, offered[spread])
    say_if_short("longppl", len(starts), wanted, "passages")
    return starts[np.lexsort((starts, text.documents.holding(starts)))]


def spans_of(tokenizer: Tokenizer, ids: Ids, text: str, whose: str) -> Spans:
    """Each token's range of characters. A token that holds part of a character spans all of it."""
    spelled = b"".join(tokenizer.spellings[i] for i in ids)
    # Before the text may come the rest of a cut character, or SentencePiece's opening space.
    skipped = spelled.find(text.encode())
    require(
        0 <= skipped < 4,
        f"longppl matches tokens by their place in the text, which the tokenizer of {whose} does "
        "not spell exactly. Use a model whose tokenizer does, such as bytes or bpe.",
    )
    opens = np.frombuffer(spelled, np.uint8) & 0xC0 != 0x80
    begun = np.cumsum(np.append(0, opens)) - opens[:skipped].sum()
    ends = np.cumsum(tokenizer.byte_counts[ids])
    return np.stack([begun[ends - tokenizer.byte_counts[ids] + 1] - 1, begun[ends]], 1)


def inside(tokens: Spans, keys: Spans) -> Bool[np.ndarray, " tokens"]:
    """Whether each token lies within one run of adjacent keys."""
    if not len(keys):
        return np.zeros(len(tokens), bool)
    apart = keys[1:, 0] != keys[:-1, 1]
    firsts, ends = keys[np.append(True, apart), 0], keys[np.append(apart, True), 1]
    run = np.searchsorted(firsts, tokens[:, 0], "right") - 1
    return (run >= 0) & (tokens[:, 1] <= ends[run])
