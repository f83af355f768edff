"""The study's sweeps, as `--config experiments/study/sweeps.py:CORPUS,PART`, then any `,gpu`.

RULES.md explains them.
"""

from pathlib import Path

from posemb.config.load import read_config

METHOD, OPTION = "model.position_embedding_type", "model.position_options."
RATE, SEEDS, LONGER = "train.learning_rate", (0, 1, 2), 16
CORPORA = {
    "novels": {"data.test_documents": 8, "data.validation_documents": 5},
    "code": {},  # the built-in corpus
}
RECIPE = {
    METHOD: "fox",
    "data.tokenizer": "bpe",
    "model.qk_norm": True,
    "train.optimizer": "muon",
    "train.log_every": 100,
    "train.validate_every": 100_000,  # only at the end
    "eval.position_windows": 0,
    "wandb.mode": "disabled",
}
CPU = {
    "data.vocabulary_size": 1024,
    "model.feed_forward_width": 256,
    "train.length": 64,
    "train.batch_size": 16,
    "train.steps": 1200,
    "train.checkpoint_every": 100_000,
    "train.validation_targets": 32_768,
    "eval.targets": 16_384,
    f"sweep.tune.{RATE}": (5e-3, 1e-2, 2e-2),
}
GPU = {
    "data.vocabulary_size": 8192,
    "model.width": 512,
    "model.layers": 8,
    "model.heads": 8,
    "model.dtype": "bfloat16",
    "train.length": 256,
    "train.batch_size": 128,
    "train.micro_batches": 2,
    "train.steps": 10_000,
    "train.checkpoint_every": 1000,
    "train.validation_targets": 262_144,
    "eval.targets": 262_144,
    f"sweep.tune.{RATE}": (1e-3, 2e-3, 4e-3),
}

SHIFT, COPY, SPLICE = {"model.kv_shift": "keys"}, {"model.copy_head": True}, {"data.splice": 0.5}
BOTH = SHIFT | COPY
PRO = {"model.kv_shift": "gated", "model.output_gate": "normed"}  # FoX Pro's block
HYBRID = {"model.mixer": "gated_deltanet", METHOD: "nope"}
METHODS = (
    *("fox", "alibi", "kerple", "rope", "nope"),
    *("relative", "xpos", "sinusoidal", "stick_breaking", "scalable_softmax"),
)


def named(points):
    return [{"name": name} | point for name, point in points.items()]


def ungated(config):
    """Leaves half of the last layer's heads without a gate, and lets heads attend to nothing."""
    return {
        OPTION + "ungated_heads": config.get("model.heads", 4) // 2,
        OPTION + "first_ungated_layer": config.get("model.layers", 2) - 1,
        "model.learned_sinks": True,
    }


def methods(config):
    points = {method: BOTH | {METHOD: method} for method in METHODS}
    points["scalable_softmax"][OPTION + "inner"] = "nope"
    return named(points | {"hybrid": BOTH | HYBRID})


def copying(config):
    """Their last step, shifted keys with the copy head, is `fox` in `methods`."""
    return named(
        {
            "nothing": {},
            "shifted keys": SHIFT,
            "spliced rows": SHIFT | SPLICE | ungated(config),
            "copy head alone": COPY,
        }
    )


def long(config):
    rows = {
        "train.length": LONGER * config["train.length"],
        "train.batch_size": config["train.batch_size"] // LONGER,
    }
    return named(
        {"rope, trained long": SHIFT | {METHOD: "rope"} | rows, "fox, trained long": BOTH | rows}
    )


def search(config):
    return named(
        {
            "copy head": BOTH,
            "copy head with no gates": BOTH | {"model.position_layers": "MMN"},
            "copy head, spliced rows": BOTH | SPLICE,
            "copy head, FoX Pro": COPY | PRO,
            "copy head, hybrid with FoX": BOTH | HYBRID | {METHOD: "fox"},
            "copy head, stick-breaking": BOTH | {METHOD: "stick_breaking"},
            "copy head, stick-breaking Pro": COPY | PRO | {METHOD: "stick_breaking"},
        }
    )


def best(config):
    """The recipe of configs/long_context_books.py, which the search chose."""
    recipe = read_config(Path(__file__).parents[2] / "configs" / "long_context_books.py")
    return named({"best": {k: v for k, v in recipe.items() if k.startswith(("model.", "train."))}})


PARTS = {part.__name__: part for part in (methods, copying, long, search, best)}


def get_config(name):
    corpus, part, *size = name.split(",")
    config = RECIPE | CORPORA[corpus] | {(): CPU, ("gpu",): GPU}[tuple(size)]
    multiples, length = (1, 2, 4, 8, LONGER), config["train.length"]
    config |= {"sweep.points": PARTS[part](config), "sweep.seeds": SEEDS}
    if part == "search":  # on one seed, at the middle rate
        _, rate, _ = config.pop(f"sweep.tune.{RATE}")
        config |= {RATE: rate, "eval.split": "validation", "sweep.seeds": (3,)}
        config["eval.controls"], multiples = False, (1, 4, LONGER, 4 * LONGER)
    if part == "best":
        del config[f"sweep.tune.{RATE}"]
        config["eval.targets"] *= 4  # since a span of targets grows with the longest length
        multiples = (*multiples, 2 * LONGER, 4 * LONGER)
    return config | {"eval.lengths": tuple(length * multiple for multiple in multiples)}
