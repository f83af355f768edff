"""An encoder-decoder learns to copy up to 32 of 16 symbols.

    posemb train --config configs/copy_task.py --workdir runs/copy

Takes about 1.5 minutes on 2 CPU cores. Longer prompts need a method with no table.
"""

import posemb


def get_config():
    config = posemb.default_config()
    config.model.architecture = "encoder_decoder"
    config.model.position_embedding_type = "learned_absolute"
    config.model.width = 64
    config.data.source = "task:copy"
    config.train.length = 32
    config.train.batch_size = 32
    config.train.steps = 2000
    config.train.validate_every = 250
    config.eval.lengths = (8, 16, 24, 32, 64)
    config.eval.examples = 1000
    return config
