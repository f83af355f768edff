"""A small decoder on the characters of Tiny Shakespeare, from TFDS.

    pip install tensorflow apache-beam mlcroissant
    tfds build tiny_shakespeare --file_format=array_record
    posemb train --config configs/tiny_shakespeare.py --workdir runs/tiny_shakespeare

Sized for a laptop CPU. Each split is one long document, so validation is the last tenth of the
training one.
"""

import posemb


def get_config():
    config = posemb.default_config()
    config.data.source = "tfds:tiny_shakespeare"
    config.data.eval_source = "tfds:tiny_shakespeare"
    config.data.test_documents = 0
    config.data.tokenizer = "characters"
    config.model.layers = 3
    config.train.length = 128
    config.train.steps = 1500
    config.eval.lengths = (128, 256, 512, 1024, 2048)
    return config
