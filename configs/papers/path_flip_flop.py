"""Flip-flop with one layer, as in table 1 of PaTH (Yang et al. 2025, arXiv 2505.16381).

    posemb train --config configs/papers/path_flip_flop.py --workdir runs/flip_flop
    posemb eval --workdir runs/flip_flop --config.eval.task_options.ignore=0.98 \
        --config.eval.examples=100000
    posemb eval --workdir runs/flip_flop --config.eval.task_options.ignore=0.1 \
        --config.eval.examples=3000

These are the three tests, at the sizes that the task's authors give them (Liu et al. 2023, arXiv
2306.00946). Set model.position_embedding_type for the other rows. The paper's percentages of wrong
reads, which we report as error_rate:

                      in distribution   sparse    dense
    rope                    6.9          40.3      0.01
    stick_breaking          9.6          38.9      0
    fox                     8.3          36.3      0
    path                    0             0.0001   0

Our own table is in experiments/reproductions. Training takes from about 30 CPU minutes with rope
to 60 with stick_breaking. The sparse test has about 350,000 reads, so one wrong read is 0.0003%.

Where this departs from the paper:
- It gives only the model's depth, heads and width. The block is our default, and the optimiser,
  schedule, batch and steps are those that Liu et al. use for a model of six layers.
- The gradient's norm is clipped at 1, and the model chooses among 258 tokens where five would do.
- Our test sequences are drawn afresh, from the same distributions as the published ones.
"""

import posemb


def get_config():
    config = posemb.default_config()
    config.data.source = "task:flip_flop"
    config.data.min_length = config.train.get_ref("length")
    config.data.start_token = False  # a sequence opens with its first write
    config.model.position_embedding_type = "rope"
    config.model.width = 64
    config.model.layers = 1
    config.model.heads = 2
    config.train.length = 512
    config.train.batch_size = 16
    config.train.steps = 10_000
    config.train.learning_rate = 3e-4
    config.train.beta2 = 0.999
    config.train.warmup_steps = 50
    config.train.schedule = "wsd"
    config.train.decay_fraction = 1.0
    config.train.final_rate_fraction = 0.0
    config.train.validate_every = 500
    config.eval.lengths = (512,)
    config.eval.examples = 1000
    return config
