"""A small decoder that gains from context past its training length, on the built-in corpus.

    posemb train --config configs/long_context.py --workdir runs/long_context

Shifting the keys lets one layer find where a token came before and copy what followed it. Code
repeats itself enough to teach that. Novels do not, so use long_context_books.py for them.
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
