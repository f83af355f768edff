"""Muon for the layers' matrices, and AdamW for embeddings, norms and the position method."""

from typing import Any

import jax
import optax

from posemb.errors import require

# The usual size of AdamW's updates. Giving Muon's the same lets both take one learning rate.
UPDATE_RMS = 0.2


def muon(
    learning_rate: optax.Schedule,
    decay_mask: Any,
    weight_decay: float,
    beta1: float,
    beta2: float,
    momentum: float = 0.95,
) -> optax.GradientTransformation:
    require(0 <= momentum < 1, f"muon's momentum must be from 0 to below 1, not {momentum}.")

    def label(path: tuple[Any, ...], is_matrix: bool) -> str:
        return "muon" if is_matrix and any(part.key == "blocks" for part in path) else "adam"

    def last_two_axes(params: Any) -> Any:
        """Experts stack their matrices along a first axis."""
        return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(-2, -1), params)

    def to_adam_s_size(update: jax.Array, _: Any) -> jax.Array:
        return update * UPDATE_RMS * max(update.shape[-2:]) ** 0.5

    directions = {
        "muon": optax.chain(
            optax.contrib.scale_by_muon(beta=momentum, weight_dimension_numbers=last_two_axes),
            optax.stateless_with_tree_map(to_adam_s_size),
        ),
        "adam": optax.scale_by_adam(beta1, beta2),
    }
    return optax.chain(
        optax.partition(directions, jax.tree.map_with_path(label, decay_mask)),
        optax.add_decayed_weights(weight_decay, decay_mask),
        optax.scale_by_learning_rate(learning_rate),
    )
