"""Training batches, as a pure function of the seed and the step."""

import functools
from collections.abc import Callable

import numpy as np

from posemb.data.corpus import Corpus
from posemb.data.examples import Batch, Example, Ids, collate
from posemb.data.objectives import Objective
from posemb.data.pairs import Pair, say_left_out
from posemb.errors import require

ORDER_STREAM, EXAMPLE_STREAM = range(2)


def token_ids(text: bytes) -> Ids:
    return np.frombuffer(text, np.uint8)


def fitting_pairs(pairs: list[Pair], objective: Objective, split: str) -> list[Pair]:
    """Pairs are never cut: those over the training lengths are counted and left out."""
    limits = f"train.source_length={objective.source_length} or train.length={objective.length}"
    fits = [
        len(p.source) <= objective.source_length and len(p.target) <= objective.length
        for p in pairs
    ]
    require(any(fits), f"No {split} pair is within {limits}. Raise them, or add pairs.")
    say_left_out(
        f"of the {split} split that are over {limits}",
        [p.line for p, ok in zip(pairs, fits, strict=True) if not ok],
    )
    return [pair for pair, ok in zip(pairs, fits, strict=True) if ok]


class TrainingBatches:
    """Each epoch visits every pair once, or every window of the documents laid end to end."""

    def __init__(self, corpus: Corpus, objective: Objective, batch_size: int, seed: int) -> None:
        self.objective, self.batch_size, self.seed = objective, batch_size, seed
        self._order = functools.lru_cache(maxsize=2)(self._shuffled)
        self._example: Callable[[int, np.random.Generator], Example] = self._from_task
        self.size, self._slack, self._stride = 0, 0, 1  # examples per epoch; a task has no epochs
        if objective.name == "pairs":
            self._pairs = fitting_pairs(corpus.pairs["train"], objective, "training")
            self._example, self.size = self._from_pair, len(self._pairs)
        elif objective.task is None:
            self._stream = np.concatenate([token_ids(d.text) for d in corpus.splits["train"]])
            room = len(self._stream) - objective.window
            require(
                room >= 0,
                f"The training split has {len(self._stream)} tokens, and one example needs "
                f"{objective.window}. Add text, or lower train.length.",
            )
            self._stride = max(objective.window - 1, 1)
            self._example, self.size = self._from_text, room // self._stride + 1
            self._slack = room % self._stride

    def __call__(self, step: int, rows: slice = slice(None)) -> Batch:
        """These rows of the batch that follows `step` finished steps."""
        numbers = range(step * self.batch_size, (step + 1) * self.batch_size)[rows]
        ragged = self.objective.name in ("pairs", "task")
        return collate(
            [
                self._example(n, np.random.default_rng([self.seed, EXAMPLE_STREAM, n]))
                for n in numbers
            ],
            self.objective.widths if ragged else None,
        )

    def describe(self, steps: int) -> str:
        seen = steps * self.batch_size
        return f"{seen:,} examples" + (f", {seen / self.size:.2g} epochs" if self.size else "")

    def _shuffled(self, epoch: int) -> Ids:
        random = np.random.default_rng([self.seed, ORDER_STREAM, epoch])
        # Shifting by up to the leftover gives the text's last tokens their turn too.
        return random.permutation(self.size) * self._stride + random.integers(self._slack + 1)

    def _place(self, number: int) -> int:
        return int(self._order(number // self.size)[number % self.size])

    def _from_text(self, number: int, random: np.random.Generator) -> Example:
        start = self._place(number)
        ids = self._stream[start : start + self.objective.window].astype(np.int32)
        return self.objective.from_text(ids, random)

    def _from_pair(self, number: int, random: np.random.Generator) -> Example:
        pair = self._pairs[self._place(number)]
        return self.objective.from_answer(token_ids(pair.source), token_ids(pair.target))

    def _from_task(self, number: int, random: np.random.Generator) -> Example:
        task = self.objective.task
        assert task is not None
        problem = task.draw(random, "train", task.kind.shortest, self.objective.length)
        return self.objective.from_answer(token_ids(problem.prompt), token_ids(problem.answer))
