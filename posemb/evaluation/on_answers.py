"""Protocols for pairs and tasks, where each length has examples of its own."""

import numpy as np

from posemb.data.batches import token_ids
from posemb.data.corpus import SPLITS, fingerprint
from posemb.data.examples import Example
from posemb.data.objectives import Objective
from posemb.data.pairs import Pair, say_left_out
from posemb.errors import require
from posemb.evaluation.series import Made, Series


def of_pairs(objective: Objective, pairs: list[Pair]) -> Made:
    def example(number: int) -> Example:
        return objective.from_answer(
            token_ids(pairs[number].source), token_ids(pairs[number].target)
        )

    widths = objective.answer_widths(
        *(max((len(getattr(p, side)) for p in pairs), default=0) for side in ("source", "target"))
    )
    return Made(len(pairs), example, widths)


def pair_series(
    objective: Objective, pairs: list[Pair], side: str, lengths: tuple[int, ...]
) -> Series:
    """A length takes the pairs whose `side` is longer than the length before, up to itself."""
    sizes = [len(getattr(pair, side)) for pair in pairs]
    require(
        min(sizes) <= lengths[-1],
        f"Every {side} to evaluate is longer than {lengths[-1]}, and the longest has "
        f" {max(sizes)} tokens. Raise eval.lengths.",
    )
    over = [pair.line for pair, size in zip(pairs, sizes, strict=True) if size > lengths[-1]]
    say_left_out(f"whose {side} is over the longest of eval.lengths, {lengths[-1]}", over)

    def at(length: int) -> Made:
        shorter = max((n for n in lengths if n < length), default=0)
        return of_pairs(
            objective, [p for p, n in zip(pairs, sizes, strict=True) if shorter < n <= length]
        )

    digest = fingerprint([side, str(lengths), *(pair.digest for pair in pairs)])[:12]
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
