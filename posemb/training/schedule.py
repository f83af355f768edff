"""The learning rate at step 1, 2, ...: at its peak when warm-up ends, at its floor at the end."""

import optax

from posemb.config.settings import Train


def decay_start(train: Train) -> int:
    """The last step whose rate would be the same in a longer run."""
    assert train.warmup_steps is not None
    if train.decay_fraction is None:
        return train.warmup_steps
    decay = max(round(train.decay_fraction * train.steps), 1)
    return max(train.steps - decay, train.warmup_steps)


def schedule(train: Train) -> optax.Schedule:
    peak, warmup, start = train.learning_rate, train.warmup_steps, decay_start(train)
    floor = train.final_rate_fraction * peak
    if train.schedule == "cosine":
        return optax.warmup_cosine_decay_schedule(0, peak, warmup, train.steps, floor)
    decay = optax.linear_schedule(peak, floor, train.steps - start, transition_begin=start)
    return optax.join_schedules(
        [optax.linear_schedule(0, peak, warmup), lambda n: decay(n + warmup)], [warmup]
    )
