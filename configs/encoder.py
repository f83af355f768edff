"""A BERT-shaped masked language model on the built-in corpus.

    posemb train --config configs/encoder.py --workdir runs/encoder

Takes about 1.5 minutes on 2 CPU cores.
"""

import posemb


def get_config():
    config = posemb.default_config()
    config.model.architecture = "encoder"
    config.model.position_embedding_type = "rope"
    config.train.batch_size = 32
    config.train.steps = 1200
    config.train.learning_rate = 2e-3
    config.train.validate_every = 300
    config.train.validation_targets = 2048
    config.eval.targets = 2000
    return config
