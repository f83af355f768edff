"""The encoder reads 64 bytes and the decoder predicts the next 16.

    posemb train --config configs/encoder_decoder.py --workdir runs/encoder_decoder

Takes about 2 minutes on 2 CPU cores, and draws both lengths out to 1,024.
"""

import posemb


def get_config():
    config = posemb.default_config()
    config.model.architecture = "encoder_decoder"
    config.model.position_embedding_type = "kerple"
    config.model.width = 96
    config.train.source_length = 64
    config.train.length = 16
    config.train.batch_size = 32
    config.train.steps = 1000
    config.train.validate_every = 250
    config.train.validation_targets = 4096
    config.eval.lengths = (16, 64, 256, 1024)
    config.eval.targets = 2048
    config.eval.targets_per_window = 8
    return config
