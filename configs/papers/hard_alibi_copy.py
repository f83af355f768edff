"""Hard-ALiBi copies strings longer than it was trained on (Jelassi et al. 2024, arXiv 2402.01032).

    posemb train --config configs/papers/hard_alibi_copy.py --workdir runs/hard_alibi

The paper trains on strings of up to 50 letters, and gives only curves: Hard-ALiBi copies almost
perfectly up to 1,000 letters, and ALiBi and NoPE last far longer than RoPE. This is a small form of
that experiment, which takes about 7 CPU minutes. It trains on 20 letters, and is scored on up to
80. Our results on three seeds are in experiments/reproductions/README.md.

The model finds its place by matching the last few letters, and a longer string needs a longer
match. Six masked heads, as in the paper, let a key describe the five letters before it. This
recipe is the best of three that were compared on validation strings.

Where this departs from the paper:
- We have 2 layers of width 128, with 8 heads of 32, QK-norm and our default block. The paper has
  12 GPT-NeoX layers of width 1,024, with 16 heads of 64.
- A row holds one string of 17 to 20 letters. The paper packs strings into rows of 420 tokens with
  no mask between them, so its models meet long distances and other strings in training.
- We take 3,000 steps of 32 rows at a rate of 2e-3, with Adam's beta2 at 0.99. The paper's batch is
  64 rows, and its rate 5e-5.
- An answer counts only with its end token, which the authors' code does not score.
"""

import posemb


def get_config():
    config = posemb.default_config()
    config.data.source = "task:copy"
    config.data.symbols = 26
    config.data.min_length = 17
    config.data.start_token = True
    config.model.position_embedding_type = "hard_alibi"
    config.model.position_options.masked_heads = 6
    config.model.width = 128
    config.model.layers = 2
    config.model.heads = 8
    config.model.head_width = 32
    config.model.qk_norm = True
    config.train.length = 20
    config.train.batch_size = 32
    config.train.steps = 3000
    config.train.learning_rate = 2e-3
    config.train.beta2 = 0.99
    config.train.schedule = "wsd"
    config.train.decay_fraction = 1.0
    config.train.final_rate_fraction = 0.0
    config.train.validation_targets = 2048
    config.train.validate_every = 500
    config.eval.lengths = (20, 40, 80)
    config.eval.examples = 1000
    return config
