"""The KERPLE paper's comparison (12 layers, width 768, length 512), with one worker per GPU.

    posemb sweep --config configs/sweeps/gpu.py --workdir runs/kerple --config.data.source=CORPUS

Each of its 30 runs reads 820 million GPT-2 tokens, takes 6.3e17 FLOPs, and needs test documents
longer than 16,384. The paper also used this batch of 32, per GPU. The biases run on posemb's
kernel and the rest on cuDNN. Compiled for one H100, a step needs 7.4 GiB, and the longest
evaluation 2.4 GiB. It has not been run, so no time is known.
"""

import posemb

METHOD = "model.position_embedding_type"
T5_BASELINE = {"num_buckets": 32, "max_distance": 128, "gain": 8.0}  # as in the paper's code


def get_config():
    config = posemb.default_config()
    config.data.tokenizer = "hf:openai-community/gpt2"
    config.model.width = 768
    config.model.layers = 12
    config.model.heads = 12
    config.model.dtype = "bfloat16"
    config.train.length = 512
    config.train.batch_size = 32
    config.train.steps = 50_000
    config.train.learning_rate = 6e-4
    config.train.weight_decay = 0.0
    config.train.warmup_steps = 500
    config.train.log_every = 50
    config.train.validate_every = 1000
    config.train.validation_targets = 262_144
    config.train.checkpoint_every = 2000
    config.eval.lengths = (512, 1024, 2048, 4096, 8192, 16384)
    config.eval.targets = 131_072
    config.sweep.points = [
        *({METHOD: "kerple", "model.position_options.variant": v} for v in ("log", "power")),
        *({METHOD: name} for name in ("alibi", "rope", "sinusoidal")),
        {METHOD: "relative", "model.position_options": T5_BASELINE},
    ]
    config.sweep.seeds = (0, 1, 2, 3, 4)
    return config
