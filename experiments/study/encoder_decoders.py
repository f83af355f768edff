"""The sweeps of encoder-decoders on novels, as `--config THIS_FILE:sources` or `:causes`."""

from pathlib import Path

METHOD, STEPS = "model.position_embedding_type", 1000
SHARED = {
    "model.architecture": "encoder_decoder",
    "data.test_documents": 8,
    "data.validation_documents": 5,
    "train.log_every": 100,
    "train.validate_every": 100_000,
    "train.checkpoint_every": 100_000,
    "train.validation_targets": 1024,
    "eval.targets": 2048,
    "wandb.mode": "disabled",
    "sweep.seeds": (0, 1, 2),
}
# A model in which ALiBi fails, and one change for each suspected cause.
FAILING = {
    METHOD: "alibi",
    "model.width": 64,
    "train.length": 16,
    "train.batch_size": 32,
    "eval.split": "validation",
    "eval.protocols": ("source_length", "shuffled_source"),
    "eval.lengths": (16,),
}
CHANGES = {
    "no change": {},
    "an encoder that tells left from right": {"model.encoder.position_options.asymmetric": True},
    "slopes 8 times as steep": {METHOD: f"{Path(__file__).with_name('steep.py')}:Steep"},
    "shifted keys and values": {"model.kv_shift": "keys_and_values"},
    "three times the steps": {"train.steps": 3 * STEPS},
    "Muon": {"train.optimizer": "muon"},
}


def get_config(name):
    if name == "sources":  # with posemb's defaults
        methods = ("learned_absolute", "relative", "alibi", "kerple")
        points = [{"name": method, METHOD: method} for method in methods]
        return SHARED | {"sweep.points": points, "eval.lengths": (16, 64, 256)}
    base = {"train.optimizer": "adamw", "train.steps": STEPS}
    points = [{"name": name} | change for name, change in CHANGES.items()]
    return SHARED | FAILING | base | {"sweep.points": points}
