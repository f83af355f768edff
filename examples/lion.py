"""An optimiser of your own.

posemb train --workdir runs/lion --config.train.optimizer=examples/lion.py:lion \
    --config.train.learning_rate=1e-3 --config.train.optimizer_options.b2=0.98
"""

import optax


def lion(learning_rate, decay_mask, weight_decay, b2: float = 0.99):
    return optax.lion(learning_rate, b2=b2, weight_decay=weight_decay, mask=decay_mask)
