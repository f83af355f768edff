"""The built-in optimisers. Each module has one function, which returns an optax transformation."""

import inspect

from posemb.plugins import Kind

OPTIMIZERS = Kind("optimiser", __name__, inspect.isfunction, "function")
# The `train.*` keys that an optimiser gets if it has an argument of that name.
SHARED_KEYS = ("weight_decay", "beta1", "beta2")
SUPPLIED = ("learning_rate", "decay_mask", *SHARED_KEYS)
