"""The study's sweeps, as `--config experiments/study/sweeps.py:NAME`. RULES.md explains them.

`NAME,gpu` gives one of the sweeps in RANKINGS at a GPU's size.
"""

from pathlib import Path

from posemb.config.load import read_config

METHOD, OPTION, RATE = (
    "model.position_embedding_type",
    "model.position_options.",
    "train.learning_rate",
)
SEEDS = (0, 1, 2)
FIRST_EIGHT = ("nope", "sinusoidal", "rope", "xpos", "alibi", "kerple", "relative", "fox")
MAIN = (*FIRST_EIGHT, "fire", "stick_breaking", "path", "nape")
OTHERS = (
    *("learned_absolute", "axial", "sandwich", "shaw", "transformer_xl", "deberta", "cope", "dape"),
    *("p_rope", "pope", "randomized", "pose", "logn", "scalable_softmax", "interleave"),
    *("hard_alibi", "scale_invariant", "asentmax", "tra", "selective_rope", "fope"),
    "length_temperature",
)
BLOCK_MASKED = ("rope", "xpos", "alibi")  # the relative methods of the xPos paper's table
BLOCK_MASK = {"eval.variants.block.eval.mask": "block"}
TASKS = ("copy", "reverse", "passkey")
# The sparse and the dense test, which follow the sweep's own.
FLIP_FLOP_TESTS = (
    {"eval.task_options.ignore": 0.98, "eval.examples": 20_000},
    {"eval.task_options.ignore": 0.1, "eval.examples": 3000},
)

QUIET = {
    "train.log_every": 100,
    "train.validate_every": 10_000,  # only at the end
    "train.checkpoint_every": 10_000,
    "wandb.mode": "disabled",
}
BOOK_SPLITS = {"data.test_documents": 6, "data.validation_documents": 2}


def point(method, **options):
    return {METHOD: method} | {OPTION + name: value for name, value in options.items()}


SHORT_RELATIVE = point("relative", num_buckets=16, max_distance=12, gain=5.66)  # for rows of 16


# The rankings, with the recipe of configs/long_context.py.

RANKINGS = ("code", "code_no_shift", "books", "books_no_shift", "others")
RECIPE = QUIET | {
    "data.tokenizer": "bpe",
    "model.qk_norm": True,
    "train.optimizer": "muon",
    "train.validation_targets": 65_536,
    "eval.position_windows": 0,
}
CPU = {"data.vocabulary_size": 1024, "train.length": 64, "train.steps": 1500, "eval.targets": 4096}
CPU |= {"eval.targets_per_window": 16, "eval.controls": True}  # as the published rows were scored
GPU = {
    "data.vocabulary_size": 8192,
    "model.width": 512,
    "model.layers": 8,
    "model.heads": 8,
    "model.dtype": "bfloat16",
    "train.length": 256,
    "train.batch_size": 128,
    "train.micro_batches": 2,  # or `path` outgrows 24 GiB
    "train.steps": 10_000,
    "train.checkpoint_every": 1000,
    "eval.targets": 65_536,
}
RATES, GPU_RATES = (3e-3, 6e-3, 1.2e-2), (1e-3, 2e-3, 4e-3)
# The winners in results/code_tuning.md.
TUNED = dict.fromkeys(MAIN, 6e-3) | {"nope": 3e-3}
TUNED |= dict.fromkeys(("rope", "xpos", "fox", "stick_breaking"), 1.2e-2)


def fitted(method, length):
    """The method with the options in RULES.md, and otherwise its defaults."""
    options = {
        "relative": {"max_distance": length // 2, "gain": 5.66},
        "cope": {"max_positions": length // 4},
        "sandwich": {"width": 128, "first_frequency": 0},
        "randomized": {"max_position": 16 * length},
        "pose": {"target_length": 16 * length},
    }
    return point(method, **options.get(method, {}))


def ranking(name, gpu=False):
    config = RECIPE | (GPU if gpu else CPU) | (BOOK_SPLITS if name.startswith("books") else {})
    length, rates = config["train.length"], GPU_RATES if gpu else RATES
    config["eval.lengths"] = tuple(length * multiple for multiple in (1, 2, 4, 16))
    points = {method: fitted(method, length) for method in MAIN}
    if name.endswith("_no_shift"):  # as in the papers, whose claims are tested here
        points |= {method: points[method] | BLOCK_MASK for method in BLOCK_MASKED}
    else:
        config["model.kv_shift"] = "keys"
    if name == "others":
        with_baseline = [fitted(method, length) for method in ("alibi", *OTHERS)]
        return config | {RATE: rates[1], "sweep.points": with_baseline}
    if gpu or name == "code":
        config[f"sweep.tune.{RATE}"] = rates
    else:
        points = {method: points[method] | {RATE: TUNED[method]} for method in MAIN}
    return config | {"sweep.points": list(points.values()), "sweep.seeds": SEEDS}


def replication():
    """The methods that use context at 16x in `others`, on new seeds and other files."""
    return ranking("others") | {
        "eval.split": "validation",
        "sweep.points": [fitted(method, 64) for method in ("dape", "tra", "sandwich")],
        "sweep.seeds": (1, 2, 3),
    }


# The plain recipe on books.

PLAIN = QUIET | BOOK_SPLITS
PLAIN_DECODER = PLAIN | {
    "data.tokenizer": "bpe",
    "data.vocabulary_size": 2048,
    "train.steps": 800,
    "train.validation_targets": 65_536,
    RATE: 4e-3,
    "eval.position_windows": 0,
}


def causes():
    """Four methods that are not flat, each with and without the suspected cause."""
    pairs = [
        (point("fire"), point("fire", threshold=1024)),
        (point("cope", max_positions=64), fitted("cope", 64)),
        (point("sandwich", width=32, first_frequency=1), fitted("sandwich", 64)),
        (point("relative", max_distance=128, gain=1), point("relative", max_distance=32, gain=1)),
    ]
    return PLAIN_DECODER | {
        "train.length": 64,
        "train.batch_size": 32,
        "eval.lengths": (64, 256, 1024),
        "eval.targets": 2048,
        "sweep.points": [one for pair in pairs for one in pair],
    }


def axial():
    return PLAIN_DECODER | {
        "train.length": 1024,
        "train.batch_size": 2,
        "eval.lengths": (1024,),
        "eval.protocols": ("nonoverlapping",),
        "eval.targets": 262_144,
        "sweep.points": [point("learned_absolute"), point("axial", shape=(32, 32)), point("rope")],
        "sweep.seeds": SEEDS,
    }


def encoder_decoder():
    across = {"model.cross_position": "after_source"}
    points = [one | across for one in (*map(point, ("rope", "alibi", "kerple")), SHORT_RELATIVE)]
    shifted = [point(name) | across | {"model.kv_shift": "keys"} for name in ("alibi", "kerple")]
    return PLAIN | {
        "model.architecture": "encoder_decoder",
        "model.width": 96,
        "train.length": 16,
        "train.batch_size": 32,
        "train.steps": 2000,
        "train.validation_targets": 4096,
        "eval.lengths": (16, 32, 128, 512),
        "eval.targets": 4096,
        "sweep.points": [*points, point("alibi"), point("sinusoidal"), *shifted],
        "sweep.seeds": SEEDS,
    }


# The tasks.


def task(name):
    passkey = name == "passkey"
    points = [SHORT_RELATIVE if method == "relative" else point(method) for method in FIRST_EIGHT]
    return QUIET | {
        "data.source": f"task:{name}",
        "data.start_token": True,
        "model.layers": 3,
        "model.width": 64,
        "model.qk_norm": True,
        "train.batch_size": 32,
        "train.validation_targets": 2048,
        "train.length": 16 if passkey else 8,
        "train.steps": 2000 if passkey else 3000,
        RATE: 2e-3,
        "train.beta2": 0.99,
        "train.schedule": "wsd",
        "train.decay_fraction": 1.0,
        "train.final_rate_fraction": 0.0,
        "eval.lengths": (16, 32, 128) if passkey else (8, 10, 16, 32),
        "sweep.points": points,
        "sweep.seeds": SEEDS,
    }


def paper(name):
    path = Path(__file__).parents[2] / "configs" / "papers" / f"{name}.py"
    return read_config(path) | {"wandb.mode": "disabled"}


def hard_alibi():
    return paper("hard_alibi_copy") | {"sweep.seeds": SEEDS}


def flip_flop():
    """The paper's rows, and one that also sees the token before, as only PaTH does there."""
    points = [point(name) for name in ("path", "stick_breaking", "fox", "rope")]
    points.insert(2, point("fox") | {"model.kv_shift": "keys"})
    return paper("path_flip_flop") | {"sweep.points": points}


def get_config(name):
    if name.removesuffix(",gpu") in RANKINGS:
        return ranking(name.removesuffix(",gpu"), gpu=name.endswith(",gpu"))
    if name in TASKS:
        return task(name)
    sweeps = (replication, causes, axial, encoder_decoder, hard_alibi, flip_flop)
    return {sweep.__name__: sweep for sweep in sweeps}[name]()
