"""A recipe for a small decoder that gains from context past its training length on novels.

    posemb train --config configs/long_context_books.py --workdir runs/long_context_books \\
        --config.data.source=FOLDER_OF_BOOKS

It is FoX Pro's block with a copy head, which was the best of a search on validation text. In the
study (experiments/study), its perplexity falls from 25.7 at 64 tokens to 23.2 at 1,024. It trains
in 9 minutes on one core with AVX2, and needs another 2 to prepare the text, compile and score.
"""

import posemb


def get_config():
    config = posemb.default_config()
    config.data.tokenizer = "bpe"
    config.data.vocabulary_size = 1024
    config.model.position_embedding_type = "fox"
    config.model.copy_head = True
    config.model.kv_shift = "gated"
    config.model.output_gate = "normed"
    config.model.qk_norm = True
    config.model.feed_forward_width = 256
    config.train.optimizer = "muon"
    config.train.learning_rate = 1e-2
    config.train.steps = 6000
    config.train.validate_every = 1000
    config.train.checkpoint_every = 1000
    return config
