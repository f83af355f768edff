"""A task's own problems at each length, with the answers written by the model."""

import functools
from typing import cast

import numpy as np
from jaxtyping import Bool

from posemb.data.cache import fingerprint
from posemb.evaluation import seq2seq_examples
from posemb.evaluation.evaluator import Evaluator, Metrics, Model, Scores
from posemb.evaluation.examples import Examples, LazyExamples, Series
from posemb.evaluation.scoring import batch_rows
from posemb.models.cache_check import fault_of
from posemb.models.generation import generate
from posemb.models.transformer import Transformer
from posemb.system import console


class ByLength(Evaluator):
    objectives = default_for = ("task",)
    reads_keys = ("examples",)

    @functools.cached_property
    def series(self) -> Series:
        setup, count = self.setup, self.setup.examples or 0
        seq2seq_examples.require_room(count, setup.lengths, "Lower eval.examples or eval.lengths.")
        objective, task = setup.objective, setup.objective.task
        assert task is not None
        made = {
            n: seq2seq_examples.of_task(objective, setup.split, count, n, n) for n in setup.lengths
        }
        name = f"Task(name={task.name!r}, symbols={task.symbols})"  # as stored runs spell it
        digest = fingerprint([name, setup.split, str(count), objective.architecture, *task.details])
        return Series(digest[:12], made.__getitem__, objective.length)

    @functools.cached_property
    def rates(self) -> tuple[str, ...]:  # type: ignore[override]
        """A task with no answer part has an error rate, as accuracy would hide rare errors."""
        objective = self.setup.objective
        assert objective.task is not None
        return () if objective.task.answer_length(objective.length) else ("error_rate",)

    def metrics(self, model: Model, examples: Examples, scores: Scores) -> Metrics:
        """Exact match from greedy decoding, or the error rate for a task with no answer part."""
        if self.rates:
            return {"error_rate": ((scores.mask & ~scores.correct).sum(1), scores.mask.sum(1))}
        if isinstance(model, Transformer) and model.decoder:
            exact = greedy_exact_match(model, cast(LazyExamples, examples), self.setup.memory_mib)
            return {} if exact is None else {"exact_match": (exact, 1)}
        return {}


def greedy_exact_match(
    model: Transformer, examples: LazyExamples, memory_mib: int | None
) -> Bool[np.ndarray, " examples"] | None:
    """Whether greedy decoding writes each answer, with the token that ends it.

    Returns None if the teacher-forced pass must decide: greedy decoding writes an answer exactly
    when each token ranks first there. That fails if tokens see ahead, which `generate` refuses.
    """
    if (fault := fault_of(model)) and not fault.sees_ahead:
        console.note_once(f"{fault.problem}, so exact_match is taken from the full pass.")
        return None
    if examples.padded_to:  # they differ in size
        return None
    count = len(examples)
    batches = -(-count // batch_rows(model.config, sum(examples.widths), memory_mib))
    rows, matches = -(-count // batches), []
    for first in range(0, count, rows):
        batch = examples.batch(first, rows)
        size = int(batch.scored[0].sum())
        prompts = batch.tokens[:, : batch.tokens.shape[1] - size + 1]
        written = generate(model, prompts, size, sources=batch.source)
        matches.append((np.stack(written) == batch.targets[:, -size:]).all(1))
    return np.concatenate(matches)[:count]
