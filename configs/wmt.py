"""An encoder-decoder on WMT14 English to German, trained on short pairs and evaluated on longer.

    pip install tensorflow apache-beam mlcroissant
    tfds build wmt14_translate/de-en --file_format=array_record
    posemb prepare --config configs/wmt.py
    posemb train --config configs/wmt.py --workdir runs/wmt

Training takes 3.1e17 FLOPs. Compiled for one H100, attention runs on posemb's kernel, a step needs
6.9 GiB, and the longest evaluation about 2 GiB. It has not been run, so no time is known.
"""

import posemb


def get_config():
    config = posemb.default_config()
    config.data.source = "tfds:wmt14_translate/de-en"
    config.data.eval_source = "tfds:wmt14_translate/de-en"
    config.data.source_key = "en"
    config.data.target_key = "de"
    config.data.test_documents = 0
    config.data.tokenizer = "bpe"
    config.data.vocabulary_size = 32768
    config.model.architecture = "encoder_decoder"
    config.model.width = 512
    config.model.layers = 6
    config.model.heads = 8
    config.model.dtype = "bfloat16"
    config.train.source_length = 32
    config.train.length = 32
    config.train.batch_size = 512
    config.train.steps = 50_000
    config.train.learning_rate = 7e-4
    config.train.validate_every = 1000
    config.eval.lengths = (16, 32, 48, 64, 128)
    return config
