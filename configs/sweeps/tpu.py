"""Four methods at 24 layers and width 1,024, each tuned and then run on a whole TPU slice.

On every host of the slice, after `pip install ".[tpu]"`:

    posemb sweep --config configs/sweeps/tpu.py --distributed --workdir gs://BUCKET/sweep \\
        --config.data.source=CORPUS

It has not been run on a TPU, so no run time is known. The batch of 256 suits up to 256 chips. Each
of its 12 trials and 12 runs reads 5 billion tokens.
"""

import posemb


def get_config():
    config = posemb.default_config()
    config.data.tokenizer = "hf:openai-community/gpt2"
    config.model.width = 1024
    config.model.layers = 24
    config.model.heads = 16
    config.model.dtype = "bfloat16"
    config.model.remat = True
    config.train.fsdp = True
    config.train.length = 1024
    config.train.batch_size = 256
    config.train.steps = 20_000
    config.train.schedule = "wsd"
    config.train.warmup_steps = 500
    config.train.validate_every = 1000
    config.train.validation_targets = 1_048_576
    config.train.checkpoint_every = 1000
    config.eval.lengths = (1024, 2048, 4096, 8192, 16384, 32768)
    config.eval.targets = 524_288
    config.sweep.grid = {"model.position_embedding_type": ("rope", "alibi", "kerple", "relative")}
    config.sweep.tune = {"train.learning_rate": (1.5e-4, 4e-4, 1e-3)}
    config.sweep.seeds = (0, 1, 2)
    return config
