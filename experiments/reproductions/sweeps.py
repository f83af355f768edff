"""Three papers' experiments, as `--config experiments/reproductions/sweeps.py:NAME`."""

from pathlib import Path

from posemb.config.load import read_config

METHOD, SEEDS = "model.position_embedding_type", (0, 1, 2)


def paper(name):
    path = Path(__file__).parents[2] / "configs" / "papers" / f"{name}.py"
    return read_config(path) | {"wandb.mode": "disabled"}


def hard_alibi():
    return paper("hard_alibi_copy") | {"sweep.seeds": SEEDS}


def flip_flop():
    """The paper's rows, and one that also sees the token before, as only PaTH does there."""
    points = [{METHOD: name} for name in ("path", "stick_breaking", "fox", "rope")]
    points.append({METHOD: "fox", "model.kv_shift": "keys"})
    return paper("path_flip_flop") | {"sweep.points": points}


def axial():
    points = [{METHOD: name} for name in ("learned_absolute", "rope")]
    points.append({METHOD: "axial", "model.position_options.shape": (32, 32)})
    return {
        "data.tokenizer": "bpe",
        "data.vocabulary_size": 2048,
        "data.split_by": "size",
        "data.test_documents": 6,
        "data.validation_documents": 2,
        "train.length": 1024,
        "train.batch_size": 2,
        "train.steps": 800,
        "train.learning_rate": 4e-3,
        "eval.lengths": (1024,),
        "eval.protocols": ("nonoverlapping",),
        "eval.targets": 262_144,
        "eval.position_windows": 0,
        "wandb.mode": "disabled",
        "sweep.points": points,
        "sweep.seeds": SEEDS,
    }


def get_config(name):
    return {sweep.__name__: sweep for sweep in (hard_alibi, flip_flop, axial)}[name]()
