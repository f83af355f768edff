"""Stochastic gradient descent with momentum, and decoupled weight decay."""

from typing import Any

import optax

from posemb.errors import require


def sgd(
    learning_rate: optax.Schedule,
    decay_mask: Any,
    weight_decay: float,
    momentum: float = 0.9,
    nesterov: bool = False,
) -> optax.GradientTransformation:
    require(0 <= momentum < 1, f"sgd's momentum must be from 0 to below 1, not {momentum}.")
    return optax.chain(
        optax.trace(momentum, nesterov),
        optax.add_decayed_weights(weight_decay, decay_mask),
        optax.scale_by_learning_rate(learning_rate),
    )
