"""The study's sweeps, as `--config experiments/study/sweeps.py:NAME`. RULES.md explains them."""

from pathlib import Path

import posemb
from posemb.config.files import read_config

METHOD, OPTION = "model.position_embedding_type", "model.position_options."
MAIN = ("nope", "sinusoidal", "rope", "xpos", "alibi", "kerple", "relative", "fox")
BLOCK_MASKED = ("rope", "xpos", "alibi")  # the relative methods of the xPos paper's table
EXPLORATORY = (
    *("learned_absolute", "axial", "sandwich", "shaw", "transformer_xl", "deberta", "fire"),
    *("cope", "dape", "stick_breaking", "p_rope", "pope", "randomized", "pose", "logn"),
    *("scalable_softmax", "interleave"),
)
BIDIRECTIONAL = ("learned_absolute", "sinusoidal", "rope", "alibi", "kerple", "relative")
TASKS = ("copy", "reverse", "passkey")
# The sparse and the dense test, which follow the sweep's own.
FLIP_FLOP_TESTS = (
    {"eval.task_options.ignore": 0.98, "eval.examples": 20_000},
    {"eval.task_options.ignore": 0.1, "eval.examples": 3000},
)
SEEDS, RATES = (0, 1, 2), (2e-3, 4e-3, 8e-3)
STEPS, TOKENS_PER_STEP = 800, 2048
SIZES = {"small": (64, 2), "large": (128, 2)}  # width and layers
SIZE, TOKENIZER, LENGTH = "large", "bpe", 64  # by the pilot's rule


def _quiet():
    config = posemb.default_config()
    config.train.log_every = 100
    config.train.validate_every = config.train.checkpoint_every = 10_000  # only at the end
    config.wandb.mode = "disabled"
    return config


def _on_books():
    config = _quiet()
    config.data.test_documents = 6
    config.data.validation_documents = 2
    config.train.steps = STEPS
    config.train.validation_targets = 65_536
    return config


def _sized(size=SIZE, tokenizer=TOKENIZER, length=LENGTH):
    width, layers = SIZES[size]
    return {
        "model.width": width,
        "model.layers": layers,
        "data.tokenizer": tokenizer,
        "data.vocabulary_size": 2048 if tokenizer == "bpe" else None,
        "train.length": length,
        "train.batch_size": TOKENS_PER_STEP // length,
    }


def _set(config, values):
    for key, value in values.items():
        section, name = key.split(".")
        config[section][name] = value
    return config


def pilot():
    config = _on_books()
    config.train.learning_rate = RATES[1]
    config.eval.split = "validation"
    config.eval.position_windows = 0
    config.sweep.points = [
        _sized(size, tokenizer, length)
        | {METHOD: "alibi", "eval.lengths": (length, 4 * length), "eval.targets": 128 * length}
        for size in SIZES
        for tokenizer in ("bytes", "bpe")
        for length in (32, 64)
    ]
    return config


def _decoder():
    config = _set(_on_books(), _sized())
    config.eval.lengths = tuple(LENGTH * 2**n for n in range(6))
    config.eval.targets = 384 * LENGTH // 4
    config.eval.diagnostic_windows = 12
    config.eval.position_windows = 24
    return config


def main():
    config = _decoder()
    block = {"eval.variants.block.eval.mask": "block"}
    config.sweep.points = [{METHOD: m} | (block if m in BLOCK_MASKED else {}) for m in MAIN]
    config.sweep.tune = {"train.learning_rate": RATES}
    config.sweep.seeds = SEEDS
    return config


def code():
    """The recipe of configs/long_context.py, with fewer steps."""
    config = _quiet()
    config.data.tokenizer, config.data.vocabulary_size = "bpe", 1024
    config.model.qk_norm, config.model.kv_shift = True, "keys"
    config.train.optimizer, config.train.steps = "muon", 1500
    config.train.validation_targets = 65_536
    config.eval.lengths = (64, 128, 256, 1024)
    config.eval.targets = 4096
    config.eval.position_windows = 0
    methods = (*MAIN, "fire", "stick_breaking", "path", "nape")
    options = {"relative": {OPTION + "max_distance": LENGTH // 2, OPTION + "gain": 5.66}}
    config.sweep.points = [{METHOD: name} | options.get(name, {}) for name in methods]
    config.sweep.tune = {"train.learning_rate": (3e-3, 6e-3, 1.2e-2)}
    config.sweep.seeds = SEEDS
    return config


def rescaled():
    """T5's bias with no bucket that training never reaches, and the gain of KERPLE's baseline."""
    config = _decoder()
    config.train.learning_rate = RATES[1]
    options = {OPTION + "max_distance": LENGTH // 2, OPTION + "gain": 5.66}  # sqrt(head width)
    config.sweep.points = [{METHOD: "relative"} | options]
    config.sweep.seeds = SEEDS
    return config


def exploratory():
    config = _decoder()
    config.train.learning_rate = RATES[1]
    longest = 32 * LENGTH
    options = {
        "randomized": {OPTION + "max_position": longest},
        "pose": {OPTION + "target_length": longest},
    }
    config.sweep.points = [{METHOD: name} | options.get(name, {}) for name in EXPLORATORY]
    return config


def causes():
    """Four methods that are not flat, each with and without the suspected cause."""
    config = _decoder()
    config.train.learning_rate = RATES[1]
    config.eval.lengths, config.eval.targets = (LENGTH, 4 * LENGTH, 16 * LENGTH), 2048
    config.eval.diagnostic_windows = config.eval.position_windows = 0
    remedies = {
        "fire": {"threshold": 16 * LENGTH},
        "cope": {"max_positions": LENGTH // 4},
        "sandwich": {"width": 128, "first_frequency": 0},
        "relative": {"max_distance": LENGTH // 2},
    }
    config.sweep.points = [
        {METHOD: name} | {OPTION + key: value for key, value in options.items()}
        for name, remedy in remedies.items()
        for options in ({}, remedy)
    ]
    return config


def axial():
    config = _set(_on_books(), _sized(length=1024))
    config.train.learning_rate = RATES[1]
    config.eval.lengths = (1024,)
    config.eval.protocols = ("nonoverlapping",)
    config.eval.targets = 262_144
    config.eval.position_windows = 0
    config.sweep.points = [
        {METHOD: "learned_absolute"},
        {METHOD: "axial", OPTION + "shape": (32, 32)},
        {METHOD: "rope"},
    ]
    config.sweep.seeds = SEEDS
    return config


def encoder_decoder():
    config = _set(_on_books(), {"model.width": 96, "train.length": 16, "train.batch_size": 32})
    config.model.architecture = "encoder_decoder"
    config.train.steps = 2000
    config.train.validation_targets = 4096
    config.eval.lengths = (16, 32, 128, 512)
    config.eval.targets = 4096
    options = {"relative": {OPTION + "num_buckets": 16, OPTION + "max_distance": 12}}
    config.sweep.points = [{METHOD: name} | options.get(name, {}) for name in BIDIRECTIONAL]
    config.sweep.seeds = SEEDS
    return config


def task(name):
    config = _quiet()
    config.data.source = f"task:{name}"
    config.model.layers = 3
    config.model.width = 64
    config.train.batch_size = 32
    config.train.validation_targets = 2048
    config.train.length, config.train.steps = (16, 2000) if name == "passkey" else (8, 3000)
    config.eval.lengths = (16, 32, 128) if name == "passkey" else (8, 10, 16)
    config.sweep.grid = {METHOD: MAIN}
    config.sweep.seeds = SEEDS
    return config


def _paper(name):
    path = Path(__file__).parents[2] / "configs" / "papers" / f"{name}.py"
    return read_config(path) | {"wandb.mode": "disabled"}


def hard_alibi():
    return _paper("hard_alibi_copy") | {"sweep.seeds": SEEDS}


def flip_flop():
    """The paper's rows, and one that also sees the token before, as only PaTH does there."""
    points = [{METHOD: name} for name in ("path", "stick_breaking", "fox", "rope")]
    points.insert(2, {METHOD: "fox", "model.kv_shift": "keys"})
    return _paper("path_flip_flop") | {"sweep.points": points}


def get_config(name):
    if name in TASKS:
        return task(name)
    sweeps = (pilot, code, main, rescaled, exploratory, causes, axial, encoder_decoder)
    sweeps += (hard_alibi, flip_flop)
    return {sweep.__name__: sweep for sweep in sweeps}[name]()
