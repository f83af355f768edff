"""The encoder reads 16 tokens and the decoder predicts the next 16.

    posemb train --config configs/encoder_decoder.py --workdir runs/encoder_decoder

Takes about a minute on 2 CPU cores, and draws both lengths out to 256.
"""

import posemb


def get_config():
    config = posemb.default_config()
    config.model.architecture = "encoder_decoder"
    config.model.position_embedding_type = "kerple"
    return config
