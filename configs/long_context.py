"""A small decoder that gains from context past its training length, on the built-in corpus.

    posemb train --config configs/long_context.py --workdir runs/long_context

Shifting the keys lets one layer find where a token came before and copy what followed it. On
validation text, with data.split_by=size, one seed's perplexity falls from 14.0 at 64 tokens to 12.7
at 256. It takes about 5 CPU-minutes. On novels, no recipe that we tried has shown such a gain.
"""

import posemb


def get_config():
    config = posemb.default_config()
    config.data.tokenizer = "bpe"
    config.data.vocabulary_size = 1024
    config.model.position_embedding_type = "fox"
    config.model.qk_norm = True
    config.model.kv_shift = "keys"
    config.train.optimizer = "muon"
    config.train.learning_rate = 6e-3
    config.train.steps = 2500
    config.train.validate_every = 500
    return config
