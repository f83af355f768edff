"""Pythia-70m, trained at 2,048 tokens, under six extensions and no retraining.

    posemb eval --model hf:EleutherAI/pythia-70m --config experiments/context_extension/pythia.py \\
        --config.data.eval_source=FOLDER_OF_BOOKS
"""

import posemb

METHOD, OPTION = "model.position_embedding_type", "model.position_options."


def get_config():
    config = posemb.default_config()
    config.eval.lengths = (1024, 2048, 4096, 8192)
    config.eval.targets_per_window = 256
    config.eval.targets = 8 * 256
    config.eval.controls = False
    variants = config.eval.variants
    variants.linear = {"model.seq_len_interpolation_factor": 4}
    variants.ntk = {METHOD: "ntk", OPTION + "factor": 4}
    variants.yarn = {METHOD: "yarn", OPTION + "factor": 4}
    variants.rerope = {METHOD: "rerope"}
    variants.self_extend = {METHOD: "self_extend"}
    variants.streaming = {METHOD: "streaming", "eval.mask": "sinks"}
    return config
