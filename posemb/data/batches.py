"""Training batches, as a pure function of the seed and the step."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from posemb.data.corpus import Corpus
from posemb.data.documents import Documents, Pairs
from posemb.data.examples import Batch, Example, Rows, collate
from posemb.data.objectives import Objective
from posemb.data.sources import short_names
from posemb.data.splicing import DEFAULT_REACH, Splicer
from posemb.errors import require
from posemb.system import console

ORDER_STREAM, EXAMPLE_STREAM, SHIFT_STREAM, SPLICE_STREAM = range(4)
STREAMS_OF_AN_ORDER = 16
DESCRIBED_WINDOWS = 256


def fitting_pairs(pairs: Pairs, objective: Objective, split: str) -> Pairs:
    """Leaves out the pairs that exceed the training lengths, with a note. None is truncated."""
    limits = f"train.source_length={objective.source_length} or train.length={objective.length}"
    over = (pairs.sources.sizes > objective.source_length) | (
        pairs.targets.sizes > objective.length
    )
    require(not over.all(), f"No {split} pair is within {limits}. Raise them, or add pairs.")
    return pairs.without(over, f"of the {split} split that are over {limits}")


def _left_padded(width: int, *parts: Documents | int) -> tuple[Rows, Rows]:
    """Joins the parts of each row and pads on the left. Returns the ids and a 0/1 mask of them."""
    rows = next(len(part) for part in parts if isinstance(part, Documents))
    ids, place = np.zeros((rows, width), np.int32), np.tile(np.arange(-width, 0), (rows, 1))
    for part in reversed(parts):  # `place` counts from the start of the part that was last written
        sizes = 1 if isinstance(part, int) else part.sizes[:, None]
        place += sizes
        inside = (place >= 0) & (place < sizes)
        ids[inside] = (
            part if isinstance(part, int) else part.stream[(part.starts[:, None] + place)[inside]]
        )
    return ids, (place >= 0).astype(np.int32)


def pair_batch(pairs: Pairs, objective: Objective) -> Batch:
    """Vectorises `Objective.from_answer`, which is too slow to feed a GPU one pair at a time."""
    (width, source_width), answers = objective.widths, pairs.targets
    prompts = [] if source_width else [pairs.sources]
    opening = [] if objective.opening is None else [objective.opening]
    ids, real = _left_padded(width + 1, *opening, *prompts, objective.start, answers, objective.end)
    scored = np.arange(width, 0, -1) <= answers.sizes[:, None] + 1
    batch = Batch(ids[:, :-1], ids[:, 1:] * real[:, :-1], scored, segments=real[:, :-1])
    if not source_width:
        return batch
    source, segments = _left_padded(source_width, pairs.sources, objective.end)
    return batch._replace(source=source, source_segments=segments)


class _Draws(NamedTuple):
    """What decides the random choices among one pool's examples."""

    seed: int
    order: int  # `train.data_order`
    pool: int = 0

    def random(self, stream: int, number: int) -> np.random.Generator:
        stream += STREAMS_OF_AN_ORDER * self.order
        return np.random.default_rng([self.seed, stream, number, *filter(None, [self.pool])])


class _Epochs:
    """Endless examples. Each epoch visits every pair, or every window of a text, once."""

    def __init__(self, size: int, draws: _Draws) -> None:
        import grain  # slow to import, and only training needs it

        self.size, self.random = size, draws.random
        places = grain.MapDataset.range(size or 1)
        if size > 1:
            # Grain adds the epoch to its seed, so consecutive seeds would share their orders.
            places = places.shuffle(int(self.random(ORDER_STREAM, 0).integers(2**32)))
        self.places = places.repeat()


class Pool(NamedTuple):
    """Documents whose tokens are all drawn equally often."""

    name: str
    share: float  # of the examples
    text: Documents


class _Windows(_Epochs):
    """The windows of documents that are laid end to end."""

    def __init__(self, pool: Pool, objective: Objective, corpus: Corpus, draws: _Draws) -> None:
        self.pool, self._objective, self._packed = pool, objective, corpus.packed
        room, self._stride = pool.text.total - objective.window, max(objective.window - 1, 1)
        require(
            room >= 0,
            f"The training split{pool.name and f' of {pool.name}'} has {pool.text.total} tokens, "
            f"and one example needs {objective.window}. Add text, or lower train.length.",
        )
        super().__init__(room // self._stride + 1, draws)
        self._slack, self._shift = room % self._stride, functools.lru_cache(2)(self._shift_of)
        self._splice = corpus.splice or 0
        reach = corpus.splice_reach or DEFAULT_REACH * objective.length
        self._splicer = Splicer(pool.text, reach) if corpus.splice else None
        self.spliced = self._splice * self._splicer.share(objective.window) if self._splicer else 0
        self.examples = self.places.map_with_index(self._example)

    def _shift_of(self, epoch: int) -> int:
        """Draws the epoch's offset of all windows, so that the text's last tokens are used too."""
        return int(self.random(SHIFT_STREAM, epoch).integers(self._slack + 1))

    def _example(self, number: int, place: int) -> Example:
        start = place * self._stride + self._shift(number // self.size)
        parts = self.pool.text.stretches(start, self._objective.window)
        ids = np.concatenate(parts, dtype=np.int32, casting="unsafe")
        if self._splicer and self.random(SPLICE_STREAM, number).random() < self._splice:
            ids = self._splicer.spliced(ids, start)
        example = self._objective.from_text(ids, self.random(EXAMPLE_STREAM, number))
        if not self._packed:
            return example
        segments = np.repeat(np.arange(1, len(parts) + 1), [len(part) for part in parts])
        of_inputs, of_targets = segments[: len(example.tokens)], segments[-len(example.targets) :]
        if self._objective.start_token:  # it replaces the last token of the previous document
            of_inputs = of_targets
        scored = example.scored & (of_inputs == of_targets)
        return dataclasses.replace(example, scored=scored, segments=of_inputs)


def pools_of(corpus: Corpus, objective: Objective) -> list[Pool]:
    """Each source or, with `data.long_weight`, its long and its short documents."""
    pools, length = [], corpus.long_length or objective.window
    for part, name in zip(
        corpus.parts, short_names([p.location for p in corpus.parts]), strict=True
    ):
        text = part.corpus.splits["train"]
        long, short = text.take(text.sizes >= length), text.take(text.sizes < length)
        if corpus.long_weight and min(long.total, short.total) >= objective.window:
            weights = corpus.long_weight * long.total, short.total
            for kind, some, weight in zip(("long", "short"), (long, short), weights, strict=True):
                title = f"{name}'s {kind} documents" if name else f"{kind} documents"
                pools.append(Pool(title, part.share * weight / sum(weights), some))
            continue
        if corpus.long_weight:
            console.note_once(
                f"Warning: data.long_weight does nothing for {name or 'this corpus'}: "
                f"{long.total:,} of its {text.total:,} training tokens are in documents of "
                f"{length:,} or more. Change data.long_length."
            )
        pools.append(Pool(name, part.share, text))
    return pools


class TrainingBatches:
    """The examples of a task, of pairs, or of pools of text that are mixed by weight."""

    def __init__(
        self, corpus: Corpus, objective: Objective, batch_size: int, seed: int, order: int = 0
    ) -> None:
        self.objective, self.batch_size, self._packed = objective, batch_size, corpus.packed
        self._mixed: list[_Windows] = []
        self._spliced = 0.0  # the share of the rows
        if objective.name == "pairs":  # which are made a batch at a time
            self._pairs = fitting_pairs(corpus.pairs["train"], objective, "training")
            self._epochs = _Epochs(len(self._pairs), _Draws(seed, order))
        elif objective.task:
            self._epochs = _Epochs(0, _Draws(seed, order))  # a task has none
            self.examples = self._epochs.places.map_with_index(self._from_task)
        else:
            from posemb.data.mixing import mixed  # it imports Grain

            pools = pools_of(corpus, objective)
            windows = [
                _Windows(p, objective, corpus, _Draws(seed, order, n)) for n, p in enumerate(pools)
            ]
            self._epochs, self._mixed = windows[0], windows if len(windows) > 1 else []
            self.examples = mixed([one.examples for one in windows], [p.share for p in pools])
            self._spliced = sum(one.pool.share * one.spliced for one in windows)
            require(
                self._spliced or not corpus.splice,
                "data.splice would change no row, since none shares a rare pair of tokens with "
                "earlier text of its document. Use longer or more varied documents, or unset it.",
            )

    def __call__(self, step: int, rows: slice = slice(None)) -> Batch:
        """Returns the given rows of the batch that is trained on after `step` finished steps."""
        numbers = range(step * self.batch_size, (step + 1) * self.batch_size)[rows]
        if self.objective.name == "pairs":
            places = [self._epochs.places[n] for n in numbers]
            return pair_batch(self._pairs.take(places), self.objective)
        widths = self.objective.widths if self.objective.task else None
        batch = collate([self.examples[n] for n in numbers], widths)
        opening = self.objective.opening
        return batch if opening is None else batch.opened_by(opening)

    def describe(self, steps: int) -> str:
        seen = steps * self.batch_size
        words = [f"{seen:,} examples"]
        for one in self._mixed:
            name, share, _ = one.pool
            words.append(f"{100 * share:.3g}% from {name} ({seen * share / one.size:.3g} epochs)")
        if self._epochs.size and not self._mixed:
            words.append(f"{seen / self._epochs.size:.3g} epochs")
        if self._spliced:
            words.append(f"about {100 * self._spliced:.3g}% of them spliced")
        if self._packed:  # document masks shorten the distances that training sees
            rows = (self.examples[n].segments for n in range(min(seen, DESCRIBED_WINDOWS)))
            sizes = np.concatenate([np.bincount(segments) for segments in rows])
            words.append(
                f"a token's document fills {sizes @ sizes / sizes.sum():.0f} of its window"
            )
        return ", ".join(words)

    def _from_task(self, number: int, place: int) -> Example:
        task = self.objective.task
        assert task is not None
        random = self._epochs.random(EXAMPLE_STREAM, number)
        return self.objective.from_problem(task.draw(random, "train", *self.objective.task_lengths))
