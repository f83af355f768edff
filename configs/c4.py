"""A decoder of GPT-2 small's size on the first billion tokens of C4, with documents masked apart.

    posemb prepare --config configs/c4.py
    posemb train --config configs/c4.py --workdir runs/c4

Preparing tfds:c4 needs Beam on a cluster. To read the Hugging Face copy instead, set data.source
and data.eval_source to globs of its .json.gz files, and data.eval_split to None.

Training takes 7.6e17 FLOPs. Compiled for one H100, its attention runs on posemb's kernel, a step
needs 22.3 GiB, and the longest evaluation 2.3 GiB. It has not been run, so no time is known.
"""

import posemb


def get_config():
    config = posemb.default_config()
    config.data.source = "tfds:c4/en"
    config.data.eval_source = "tfds:c4/en"
    config.data.eval_split = "validation"
    config.data.test_documents = 0
    config.data.max_tokens = 1_000_000_000
    config.data.tokenizer = "hf:openai-community/gpt2"
    config.data.packing = "documents"
    config.model.width = 768
    config.model.layers = 12
    config.model.heads = 12
    config.model.dtype = "bfloat16"
    config.train.length = 512
    config.train.batch_size = 128
    config.train.steps = 15_000
    config.train.learning_rate = 6e-4
    config.train.validate_every = 1000
    config.eval.lengths = (512, 1024, 2048, 4096, 8192)
    config.eval.targets = 262_144
    return config
