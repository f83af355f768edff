import json

import pytest

import posemb
from posemb.config.declaring import nest
from posemb.config.load import read_config
from posemb.config.resolve import resolve
from tests.helpers import METHOD, OPTION, ROOT


def options(config, overrides=None):
    return resolve(config, overrides).settings.model.position_options


def test_the_default_config_is_locked_but_for_method_options():
    config = posemb.default_config()
    with pytest.raises(AttributeError, match="locked"):
        config.train.stpes = 1
    config.model.position_options.base = 500
    config.model.rotary_percentage = 0.5
    config.train.length, config.eval.protocols = 32, ["nonoverlapping"]
    settings = resolve(config).settings
    assert settings.eval.lengths == (32, 64, 128, 256, 512)
    assert (
        settings.model.position_options.items() >= {"base": 500.0, "rotary_percentage": 0.5}.items()
    )


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("train.learning_rate", "1e-3", 0.001),
        ("train.steps", "1e3", 1000),
        ("model.remat", "true", True),
        ("model.window", "None", None),
        ("eval.lengths", "128,64", (64, 128)),
        ("eval.lengths", "[64]", (64,)),
        ("eval.lengths", "64", (64,)),
        ("eval.protocols", "(fixed_targets, nonoverlapping)", ("fixed_targets", "nonoverlapping")),
        ("wandb.group", "007", "007"),
        ("wandb.project", "__import__('os').getcwd()", "__import__('os').getcwd()"),
    ],
)
def test_command_line_text_becomes_the_keys_type(key, text, value):
    assert resolve({}, {key: text}).settings.flat[key] == value


def test_defaults_that_follow_the_training_length_are_written_out():
    assert (
        options({METHOD: "learned_absolute", "train.length": 24})["max_position_embeddings"] == 24
    )
    assert options({METHOD: "axial", "train.length": 24})["shape"] == (4, 6)
    assert options({METHOD: "axial"}, {"model.axial_pos_emb": "(2, 40)"})["shape"] == (2, 40)


def test_changing_the_method_keeps_the_options_it_takes_and_says_the_rest(capsys):
    carried = options({OPTION + "base": 500, OPTION + "rotary_percentage": 0.5}, {METHOD: "xpos"})
    assert carried["base"] == 500
    assert "xpos does not take: rotary_percentage" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({METHOD: "alibbi"}, "Did you mean 'alibi'"),
        ({"train.stpes": 1}, "Did you mean 'train.steps'"),
        ({"steps": 1}, "Did you mean 'train.steps'"),
        ({"train": 1}, "is a section"),
        ({OPTION + "bsae": 1}, "rope takes no option 'bsae'. Did you mean 'base'"),
        ({METHOD: "alibi", "model.rotary_percentage": 0.5}, "alibi takes no option"),
        ({"model.rotary_percentage": 0.5, OPTION + "rotary_percentage": 1}, "Set only one"),
        ({OPTION + "pairing": "halves"}, "Did you mean 'half'"),
        ({OPTION + "base": "big"}, "must be a finite number"),
        ({OPTION + "original_length": 8}, "only with dynamic_linear"),
        ({"model.width": 72, "model.rotary_percentage": 0.5}, "must be even.* gives 9"),
        ({"model.heads": 3}, "model.heads=3 does not divide model.width=128"),
        ({"model.kv_heads": 3}, "does not divide model.heads"),
        (
            {METHOD: "axial", "model.axial_pos_emb": (4, 4)},
            "4 x 4 does not cover the training length 64",
        ),
        ({METHOD: "axial", OPTION + "widths": (64, 64)}, "only with combine=concat"),
        ({METHOD: "axial", OPTION + "shape": 64}, "list of 2 values"),
        ({"train.steps": 1.5}, "whole number"),
        ({"train.steps": True}, "whole number"),
        ({"train.steps": 0}, "above 0"),
        ({"train.learning_rate": float("nan")}, "finite number"),
        ({"train.warmup_steps": 600}, "must be below train.steps"),
        ({"eval.lengths": ()}, "eval.lengths"),
        ({"eval.targets_per_window": 65}, "exceeds the shortest length"),
        (
            {"eval.targets_per_window": 4, "eval.protocols": "nonoverlapping"},
            "does nothing for nonoverlapping",
        ),
        ({"seed": -1}, "seed cannot be"),
    ],
)
def test_mistakes_are_refused_with_the_remedy(overrides, message):
    with pytest.raises(posemb.UsageError, match=message):
        resolve({}, overrides)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.YAML", "train:\r\n  learning_rate: 1e-3\r\n"),
        ("a.json", '\ufeff{"train": {"learning_rate": 1e-3}}'),
        ("a.json", '{"train.learning_rate": 0.001}'),
        ("a.py", "def get_config():\n    return {'train': {'learning_rate': 1e-3}}"),
        (
            "a.py:1e-3",
            "def get_config(rate):\n    return {'train': {'learning_rate': float(rate)}}",
        ),
    ],
)
def test_config_files(tmp_path, name, text):
    (tmp_path / name.partition(":")[0]).write_bytes(text.encode())
    assert resolve(read_config(tmp_path / name)).settings.train.learning_rate == 0.001


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"seed": 1, "seed": 2}', "given twice"),
        ("a.yaml", "seed: 1\nseed: 2", "given twice"),
        ("a.yaml", "train.steps: 1\ntrain: {steps: 2}", "sets train.steps twice"),
        ("a.json", "{\n,}", "line 2"),
        ("a.json", "[]", "must give a mapping"),
        ("a.yaml", "seed: !!python/object/apply:os.getcwd []", "Cannot parse"),
        ("a.yaml", "a: &a {b: *a}", "nests deeper"),
        ("a.py", "x = 1", "must define get_config"),
        ("a.py", "def get_config():\n    return 1 / 0", "line 2: ZeroDivisionError"),
        ("a.toml", "", "must end in"),
    ],
)
def test_broken_config_files(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(posemb.UsageError, match=message):
        read_config(tmp_path / name)


def test_a_resolved_config_survives_json():
    first = resolve({METHOD: "axial", OPTION + "combine": "concat"})
    assert resolve(json.loads(json.dumps(nest(first.settings.flat)))).settings == first.settings


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs").glob("*.py")), ids=lambda path: path.name
)
def test_shipped_configs_are_valid_and_state_their_command(path):
    resolve(read_config(path))
    assert f"--config configs/{path.name}" in path.read_text()
