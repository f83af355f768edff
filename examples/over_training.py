"""Extrapolation against tokens seen, which both commands draw in training.png.

posemb train --config examples/over_training.py --workdir runs/over_training
posemb eval --workdir runs/over_training --step all
"""

import posemb


def get_config():
    config = posemb.default_config()
    config.train.validation_lengths = (64, 128, 256)  # logged at each validation
    config.train.checkpoint_every = 150
    config.train.keep_checkpoints = "all"  # for a full evaluation of each afterwards
    config.eval.lengths = (64, 128, 256)
    config.eval.controls = False
    return config
