"""Protocols for pairs and tasks, where each length has examples of its own."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from posemb.data.cache import fingerprint
from posemb.data.documents import Offsets, Pairs
from posemb.data.examples import Example, Widths
from posemb.data.objectives import Objective
from posemb.data.sampler import Encoded
from posemb.data.splits import SPLITS
from posemb.errors import require
from posemb.evaluation.examples import LazyExamples, Series
from posemb.system import mesh

PROBLEM_BYTES = 150  # a lower bound on one problem's memory, not counting its text


def of_pairs(objective: Objective, pairs: Pairs, numbers: Offsets) -> LazyExamples:
    def example(i: int) -> Example:
        return objective.from_answer(pairs.sources[numbers[i]], pairs.targets[numbers[i]])

    widths = objective.answer_widths(
        *(int(side.sizes[numbers].max(initial=0)) for side in (pairs.sources, pairs.targets))
    )
    return LazyExamples(len(numbers), example, widths, documents=numbers)


def pair_series(objective: Objective, pairs: Pairs, side: str, lengths: tuple[int, ...]) -> Series:
    """Buckets pairs by the size of `side`: each length gets those too long for the one before."""
    sizes = (pairs.sources if side == "source" else pairs.targets).sizes
    require(
        sizes.min() <= lengths[-1],
        f"Every {side} to evaluate is longer than {lengths[-1]}, and the longest has "
        f"{sizes.max()} tokens. Raise eval.lengths.",
    )
    pairs.say_left_out(
        sizes > lengths[-1], f"whose {side} is over the longest of eval.lengths, {lengths[-1]}"
    )

    def at(length: int) -> LazyExamples:
        shorter = max((n for n in lengths if n < length), default=-1)
        return of_pairs(objective, pairs, np.flatnonzero((shorter < sizes) & (sizes <= length)))

    digest = fingerprint([side, lengths, pairs.fingerprint])[:12]
    return Series(digest, at, objective.source_length if side == "source" else objective.length)


def require_room(count: int, lengths: tuple[int, ...], remedy: str) -> None:
    """Refuses `count` problems of each length if they cannot all be held in memory at once."""
    needed, room = count * sum(PROBLEM_BYTES + n for n in lengths), mesh.host_bytes()
    require(
        needed <= room,
        f"{count * len(lengths):,} problems need over {needed / 2**30:,.1f} GiB on a host that has "
        f"{room / 2**30:,.1f}. {remedy}",
    )


def of_problems(
    objective: Objective, problems: Sequence[Encoded], widths: Widths | None = None
) -> LazyExamples:
    """Problems of several sizes are padded, to `widths` if those are given."""

    def example(number: int) -> Example:
        return objective.from_problem(problems[number])

    sizes = {(len(one.prompt), len(one.answer)): n for n, one in enumerate(problems)}
    if widths is None and len(sizes) > 1:
        each = (example(number).widths for number in sizes.values())
        widths = Widths(*map(max, zip(*each, strict=True)))
    distances = [one.distance or 0 for one in problems]
    return LazyExamples(len(problems), example, widths, distances if any(distances) else None)


def of_task(
    objective: Objective, split: str, count: int, shortest: int, longest: int
) -> LazyExamples:
    assert objective.task is not None
    random = np.random.default_rng([SPLITS.index(split), shortest, longest])
    problems = [objective.task.draw(random, split, shortest, longest) for _ in range(count)]
    widths = None if shortest == longest else objective.task_widths(longest)
    return of_problems(objective, problems, widths)


def with_task_options(
    objective: Objective, changes: Mapping[str, Any], lengths: tuple[int, ...]
) -> Objective:
    """Applies `eval.task_options` to the objective's task."""
    if not (objective.task and changes):
        return objective
    task = objective.task.with_options(changes)
    require(
        lengths[0] >= task.shortest,
        f"With eval.task_options, {task.name} needs eval.lengths of at least {task.shortest}.",
    )
    return dataclasses.replace(objective, task=task)
