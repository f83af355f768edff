"""Protocols for pairs and tasks, where each length has examples of its own."""

import numpy as np

from posemb.data.batches import token_ids
from posemb.data.cache import fingerprint
from posemb.data.documents import Offsets, Pairs
from posemb.data.examples import Example
from posemb.data.objectives import Objective
from posemb.data.splits import SPLITS
from posemb.errors import require
from posemb.evaluation.series import Made, Series


def of_pairs(objective: Objective, pairs: Pairs, numbers: Offsets) -> Made:
    def example(i: int) -> Example:
        return objective.from_answer(pairs.sources[numbers[i]], pairs.targets[numbers[i]])

    widths = objective.answer_widths(
        *(int(side.sizes[numbers].max(initial=0)) for side in (pairs.sources, pairs.targets))
    )
    return Made(len(numbers), example, widths, documents=numbers)


def pair_series(objective: Objective, pairs: Pairs, side: str, lengths: tuple[int, ...]) -> Series:
    """A length takes the pairs whose `side` is longer than the length before, up to itself."""
    sizes = (pairs.sources if side == "source" else pairs.targets).sizes
    require(
        sizes.min() <= lengths[-1],
        f"Every {side} to evaluate is longer than {lengths[-1]}, and the longest has "
        f"{sizes.max()} tokens. Raise eval.lengths.",
    )
    pairs.say_left_out(
        sizes > lengths[-1], f"whose {side} is over the longest of eval.lengths, {lengths[-1]}"
    )

    def at(length: int) -> Made:
        shorter = max((n for n in lengths if n < length), default=-1)
        return of_pairs(objective, pairs, np.flatnonzero((shorter < sizes) & (sizes <= length)))

    digest = fingerprint([side, lengths, pairs.fingerprint])[:12]
    return Series(digest, at, objective.source_length if side == "source" else objective.length)


def of_task(objective: Objective, split: str, count: int, shortest: int, longest: int) -> Made:
    task = objective.task
    assert task is not None
    random = np.random.default_rng([SPLITS.index(split), shortest, longest])
    problems = [task.draw(random, split, shortest, longest) for _ in range(count)]

    def example(number: int) -> Example:
        return objective.from_answer(
            token_ids(problems[number].prompt), token_ids(problems[number].answer)
        )

    widths = (
        None
        if shortest == longest
        else objective.answer_widths(longest, task.answer_length(longest))
    )
    return Made(count, example, widths, [p.distance for p in problems if p.distance] or None)


def task_series(objective: Objective, split: str, count: int, lengths: tuple[int, ...]) -> Series:
    made = {length: of_task(objective, split, count, length, length) for length in lengths}
    digest = fingerprint([str(objective.task), split, str(count), objective.architecture])[:12]
    return Series(digest, made.__getitem__, objective.length)
