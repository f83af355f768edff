"""The encoder reads 16 tokens and the decoder predicts the next 16.

    posemb train --config configs/encoder_decoder.py --workdir runs/encoder_decoder

Takes about 1.5 minutes on 2 CPU cores, and draws both lengths out to 256.
"""

import posemb


def get_config():
    config = posemb.default_config()
    config.model.architecture = "encoder_decoder"
    config.model.position_embedding_type = "kerple"
    config.model.width = 96
    config.train.source_length = 16
    config.train.length = 16
    config.train.batch_size = 32
    config.train.steps = 2000
    config.train.validate_every = 500
    config.train.validation_targets = 4096
    config.eval.lengths = (16, 32, 64, 128, 256)
    config.eval.targets = 4096
    return config
