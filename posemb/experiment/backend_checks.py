"""Traces an evaluation's programs to learn their attention backends, and runs none."""

from collections.abc import Iterator

import jax

from posemb.attention import backends
from posemb.config.resolve import Experiment
from posemb.data.examples import Batch
from posemb.errors import require
from posemb.evaluation.examples import Examples
from posemb.evaluation.plan import Plan
from posemb.models.cache_check import REMEDY, fault_of
from posemb.models.parameters import parameters, rebuilder
from posemb.models.transformer import Transformer
from posemb.system import mesh


def scorable(model: Transformer, plan: Plan) -> Iterator[tuple[int, Examples]]:
    for length in plan.setup.lengths:
        for protocol in plan.protocols.values():
            examples = (protocol.series.like or protocol.series.at)(length)
            if len(examples) and model.supports(*examples.widths):
                yield length, examples


def backends_for(model: Transformer, batch: Batch) -> dict[str, str]:
    """The backend of each kind of layer. Raises if a backend that the user named cannot run."""
    rebuild = rebuilder(model)
    score = mesh.per_device(lambda v, b: rebuild(v).score(**b.inputs), mesh.WHOLE, mesh.WHOLE)
    with backends.recording() as used:
        jax.eval_shape(score, parameters(model), batch)
    return used


def backends_by_length(experiment: Experiment, plan: Plan) -> dict[str, list[int]]:
    """Maps each description of backends to the lengths that use them."""
    model = experiment.abstract_model()
    by_words: dict[str, dict[int, None]] = {}
    for length, examples in scorable(model, plan):
        used = backends_for(model, examples.batch(0, 1))
        by_words.setdefault(backends.in_words(used), {})[length] = None
    return {words: list(lengths) for words, lengths in by_words.items()}


def check_attention(experiment: Experiment, plan: Plan) -> None:
    """Refuses shards that would change the method, and a named backend that cannot run."""
    if experiment.settings.model.sequence_shards > 1:
        fault = fault_of(experiment.abstract_model())
        require(
            not fault,
            f"{fault and fault.problem}, so model.sequence_shards would change it too. {REMEDY}",
        )
    if experiment.settings.model.attention_backend != "auto":
        backends_by_length(experiment, plan)
