"""The loss of a model under any LongRoPE factors, from one compiled program."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from posemb import rotary
from posemb.config.method_options import construct
from posemb.config.resolve import Experiment
from posemb.evaluation.examples import Examples
from posemb.evaluation.scoring import Scorer
from posemb.methods.longrope import LongRoPE
from posemb.models.parameters import Parameters, named, parameters
from posemb.position import At, Dims
from posemb.system import mesh

NAME = "longrope"


class _Traced(LongRoPE):
    """LongRoPE past its original length, with factors as parameters so that one program serves."""

    def __init__(self, dims: Dims, rngs: nnx.Rngs, **options: Any) -> None:
        super().__init__(dims, rngs, **options)
        self.searched = nnx.Param(jnp.ones(self.rotary_width // 2))

    def frequencies(self, at: At) -> rotary.AnyFrequencies:
        return self.unscaled / self.searched[...]


class Fitness:
    def __init__(self, experiment: Experiment, weights: Parameters, examples: Examples) -> None:
        """The experiment's method is LongRoPE, or a wrapper of it."""
        model, settings = experiment.abstract_model(), experiment.settings
        given = settings.model.choice("decoder").options
        options = {name: _Traced if value == NAME else value for name, value in given.items()}
        factory = experiment.methods["decoder"].factory
        factory = _Traced if factory is LongRoPE else factory
        model.stack.position = construct(factory, model.stack.position.dims, nnx.Rngs(0), options)
        self._like, self._weights, self._examples = parameters(model), named(weights), examples
        self._scorer = Scorer(model, settings.eval.memory_mib, settings.train.fsdp)

    def __call__(self, factors: Sequence[float]) -> float:
        """The loss under these factors in nats per target, or infinity if it is not finite."""
        placed = mesh.place_weights(np.array(factors, np.float32), False)
        leaves = [self._weights.get(name, placed) for name in named(self._like)]
        values = jax.tree.unflatten(jax.tree.structure(self._like), leaves)
        loss = self._scorer(values, self._examples).by_example.loss
        return loss if math.isfinite(loss) else math.inf
