"""Four ways to reach 256 tokens, on equal tokens: three extend a model that was trained at 64.

posemb sweep --config configs/sweeps/extension.py --workdir runs/extension \\
    --config.data.source=FOLDER_OF_BOOKS
"""

import posemb

SHORT, LONG, STEPS, MORE_STEPS = 64, 256, 1200, 300
METHOD, OPTION = "model.position_embedding_type", "model.position_options."
# Rows that are four times as long, and a quarter as many, so that every step has 1,024 tokens.
AT_SHORT = {"train.length": SHORT, "train.batch_size": 16}
AT_LONG = {"train.length": LONG, "train.batch_size": 4}
EXTENSIONS = {
    "YaRN": {METHOD: "yarn", OPTION + "factor": LONG / SHORT},
    "position interpolation": {OPTION + "seq_len_interpolation_factor": LONG / SHORT},
    "RoPE dropped": {METHOD: "nope"},
}


def get_config():
    config = posemb.default_config()
    config.data.tokenizer = "bpe"
    config.data.vocabulary_size = 1024
    config.model.qk_norm = True
    config.train.optimizer = "muon"
    config.train.validate_every = 100
    config.eval.lengths = (SHORT, LONG, 2 * LONG, 4 * LONG)
    config.sweep.seeds = (0, 1, 2)

    first = AT_SHORT | {"train.steps": STEPS, "train.learning_rate": 6e-3}
    then = AT_LONG | {"train.steps": MORE_STEPS, "train.learning_rate": 2e-3}
    throughout = first | AT_LONG | {"train.steps": STEPS + MORE_STEPS}
    config.sweep.points = [
        *({"name": name, "stages": [first, then | keys]} for name, keys in EXTENSIONS.items()),
        {"name": "long from the start", "stages": [throughout]},
    ]
    return config
