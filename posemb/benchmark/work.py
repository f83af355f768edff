"""The programs that training and evaluation really run, compiled for random tokens."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from posemb.attention import backends
from posemb.config.resolve import Experiment
from posemb.data.examples import Batch
from posemb.evaluation.scoring import Scorer
from posemb.models.parameters import parameters
from posemb.system import mesh
from posemb.training.memory import planned_bytes
from posemb.training.parallel import stepper
from posemb.training.prefetch import Prefetcher


@dataclasses.dataclass(frozen=True)
class Work:
    call: Callable[[], Any]
    tokens: int  # per call
    flops: float  # per call
    compile_seconds: float
    peak_bytes: int
    attention: str  # the backends


def _batch(experiment: Experiment, step: int) -> Batch:
    train = experiment.settings.train
    size, vocabulary = (train.batch_size, train.length + 1), experiment.model_config.vocabulary
    ids = np.random.default_rng(step).integers(vocabulary, size=size, dtype=np.int32)
    return Batch(ids[:, :-1], ids[:, 1:], np.ones_like(ids[:, 1:], bool))


def _timed(compiling: Callable[[], Any]) -> tuple[Any, float, str]:
    began = time.perf_counter()
    with backends.recording() as used:
        compiled = compiling()
    return compiled, time.perf_counter() - began, " ".join(dict.fromkeys(used.values()))


def training(experiment: Experiment) -> Work:
    settings, model = experiment.settings, experiment.build()
    steps = stepper(model, experiment)
    count = steps.steps_per_call
    state = steps.start(mesh.place_weights(parameters(model), settings.train.fsdp))
    prefetcher = Prefetcher(lambda step: _batch(experiment, step), count, steps.place)
    _, batches = prefetcher.stacked(range(count))
    compiled, seconds, used = _timed(lambda: steps.compile(batches))

    def call() -> Any:
        nonlocal state
        state, stats = steps(state, batches, count)
        return stats

    tokens = batches.tokens.size
    flops = 3 * tokens * model.flops(settings.train.length) / settings.train.length
    return Work(call, tokens, flops, seconds, planned_bytes(compiled) * steps.parts, used)


def evaluation(experiment: Experiment) -> Work:
    """Scores every token, as the nonoverlapping protocol does."""
    model, batch = experiment.build(), mesh.place_rows(_batch(experiment, 0))
    values = mesh.place_weights(parameters(model), experiment.settings.train.fsdp)
    program = Scorer(model, None, experiment.settings.train.fsdp).score
    compiled, seconds, used = _timed(lambda: program.lower(values, batch).compile())
    tokens = batch.tokens.size
    flops = len(batch.tokens) * model.flops(batch.tokens.shape[1])
    call = functools.partial(compiled, values, batch)
    return Work(call, tokens, flops, seconds, planned_bytes(compiled), used)
