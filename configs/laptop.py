"""A small decoder on the built-in corpus: a starting point to copy.

    posemb train --config configs/laptop.py --workdir runs/laptop

Takes about 3 minutes on 2 CPU cores. Add --config.data.source=FOLDER for your own text.
"""

import posemb


def get_config():
    config = posemb.default_config()
    config.model.position_embedding_type = "kerple"
    config.model.position_options.variant = "log"
    config.model.layers = 3
    config.train.length = 128
    config.train.steps = 800
    config.eval.lengths = (128, 256, 512, 1024)
    config.eval.protocols = ("fixed_targets", "nonoverlapping")
    return config
