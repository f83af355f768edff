"""A model of the KERPLE paper's shape (12 layers, width 768, length 512), on bytes, for one GPU.

    posemb train --config configs/gpu.py --config.data.source=FOLDER --workdir runs/gpu

It reads 820 million tokens: give it a corpus of about that many bytes, with documents longer than
16,384. Training takes 4.4e17 FLOPs. Compiled for one H100, attention runs on posemb's kernel, a
step needs 6.1 GiB, and the longest evaluation 2.0 GiB. It has not been run, so no time is known.
"""

import posemb


def get_config():
    config = posemb.default_config()
    config.model.position_embedding_type = "kerple"
    config.model.width = 768
    config.model.layers = 12
    config.model.heads = 12
    config.model.dtype = "bfloat16"
    config.train.length = 512
    config.train.batch_size = 32
    config.train.steps = 50_000
    config.train.learning_rate = 6e-4
    config.train.warmup_steps = 500
    config.train.log_every = 50
    config.train.validate_every = 1000
    config.train.validation_targets = 262_144
    config.train.checkpoint_every = 2000
    config.eval.lengths = (512, 1024, 2048, 4096, 8192, 16384)
    config.eval.targets = 131_072
    return config
