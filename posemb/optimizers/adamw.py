"""Adam with decoupled weight decay."""

from typing import Any

import optax
from jaxtyping import Array, Int


def adamw(
    learning_rate: optax.Schedule, decay_mask: Any, weight_decay: float, beta1: float, beta2: float
) -> optax.GradientTransformationExtraArgs:
    """Its state is the two moments alone, so checkpoints do not depend on optax's layout."""

    def init(params: Any) -> dict[str, Any]:
        return {name: optax.tree.zeros_like(params) for name in ("mu", "nu")}

    def update(gradients: Any, moments: Any, params: Any, *, step: Int[Array, ""]) -> Any:
        state = optax.ScaleByAdamState(count=step, **moments)
        direction, state = optax.scale_by_adam(beta1, beta2).update(gradients, state)
        finish = optax.chain(
            optax.add_decayed_weights(weight_decay, decay_mask), optax.scale(-learning_rate(step))
        )
        updates, _ = finish.update(direction, finish.init(params), params)
        return updates, {"mu": state.mu, "nu": state.nu}

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]
