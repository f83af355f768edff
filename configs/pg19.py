"""A decoder of GPT-2 small's size on PG-19, trained at 1,024 tokens and evaluated out to 32,768.

    pip install tensorflow apache-beam mlcroissant
    tfds build pg19 --file_format=array_record    # reads a gs:// bucket
    posemb prepare --config configs/pg19.py
    posemb train --config configs/pg19.py --workdir runs/pg19

Training takes 1.9e18 FLOPs, with attention on cuDNN. Compiled for one H100, a step needs 21.9 GiB,
and the longest evaluation 2.1 GiB. It has not been run, so no time is known.
"""

import posemb


def get_config():
    config = posemb.default_config()
    config.data.source = "tfds:pg19"
    config.data.eval_source = "tfds:pg19"
    config.data.text_key = "book_text"
    config.data.test_documents = 0
    config.data.validation_documents = 50
    config.data.tokenizer = "bpe"
    config.data.vocabulary_size = 32768
    config.model.width = 768
    config.model.layers = 12
    config.model.heads = 12
    config.model.dtype = "bfloat16"
    config.train.length = 1024
    config.train.batch_size = 64
    config.train.steps = 40_000
    config.train.learning_rate = 6e-4
    config.train.validate_every = 1000
    config.eval.lengths = (1024, 2048, 4096, 8192, 16384, 32768)
    config.eval.targets = 262_144
    return config
