"""The programs that training and evaluation really run, compiled for random tokens."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from posemb.benchmark.timing import planned_bytes
from posemb.config.experiment import Experiment
from posemb.data.examples import Batch
from posemb.evaluation.scoring import Scorer
from posemb.models.parameters import parameters
from posemb.training.feed import Feed
from posemb.training.step import initial_state, make_step, repeated, steps_per_call


@dataclasses.dataclass(frozen=True)
class Work:
    call: Callable[[], Any]
    tokens: int  # per call
    flops: float  # per call
    compile_seconds: float
    peak_bytes: int


def _batch(experiment: Experiment, step: int) -> Batch:
    train = experiment.settings.train
    size = (train.batch_size, train.length + 1)
    ids = np.random.default_rng(step).integers(
        experiment.shape.vocabulary, size=size, dtype=np.int32
    )
    return Batch(ids[:, :-1], ids[:, 1:], np.ones_like(ids[:, 1:], bool))


def _compile(function: Any, *arguments: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return function.lower(*arguments).compile(), time.perf_counter() - began


def training(experiment: Experiment) -> Work:
    settings, model = experiment.settings, experiment.build()
    count, state = (
        steps_per_call(model, settings.train.batch_size, experiment.objective.widths),
        initial_state(model),
    )
    _, batches = Feed(lambda step: _batch(experiment, step), count).stacked(range(count))
    step = make_step(model, settings.train, settings.seed)
    compiled, seconds = _compile(repeated(step), state, batches, count)

    def call() -> Any:
        nonlocal state
        state, stats = compiled(state, batches, count)
        return stats

    tokens = batches.tokens.size
    flops = 3 * tokens * model.shape.flops_per_token(settings.train.length)
    return Work(call, tokens, flops, seconds, planned_bytes(compiled))


def evaluation(experiment: Experiment) -> Work:
    """Scores every token, as the nonoverlapping protocol does."""
    model, batch = experiment.build(), jax.device_put(_batch(experiment, 0))
    values = parameters(model)
    compiled, seconds = _compile(Scorer(model, None).score, values, batch)
    flops = batch.tokens.size * model.shape.flops_per_token(experiment.settings.train.length)
    return Work(
        lambda: compiled(values, batch), batch.tokens.size, flops, seconds, planned_bytes(compiled)
    )
