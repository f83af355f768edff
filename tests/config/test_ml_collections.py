"""References and copies behave as ml-collections' users know them."""

import copy
import json
import sys
from types import SimpleNamespace

import pytest
from ml_collections import ConfigDict, FrozenConfigDict

import posemb
from posemb.cli.main import split_overrides
from posemb.cli.shared import changes_of
from posemb.config.declaring import under
from posemb.config.load import flatten, read_config
from posemb.config.resolve import resolve
from posemb.experiment.request import Request
from posemb.sweeps import spec
from tests.helpers import METHOD, OPTION

FILE = """
import posemb

def get_config():
    config = posemb.default_config()
    config.model.feed_forward_width = config.model.get_ref("width") * 2
    return config
"""
COPIES = {
    "to_dict": ConfigDict.to_dict,
    "frozen": FrozenConfigDict,
    "json": lambda config: json.loads(config.to_json()),
    "deepcopy": copy.deepcopy,
    "resolved": ConfigDict.copy_and_resolve_references,
}


def widths(config, overrides=None):
    model = Request.of(config, overrides, None).experiment.settings.model
    return model.width, model.feed_forward_width


def test_a_reference_follows_an_override_and_the_config_stays_as_it_was(tmp_path):
    (tmp_path / "a.py").write_text(FILE)
    config = posemb.default_config()
    config.model.feed_forward_width = config.model.get_ref("width") * 2
    for one in (config, read_config(tmp_path / "a.py")):
        assert widths(one, {"model.width": "32"}) == (32, 64)
        assert widths(one, {"model.width": 32, "model.feed_forward_width": 8}) == (32, 8)
        assert widths(one) == (128, 256)
    assert config.model.width == 128


def test_references_across_sections_into_options_and_in_a_chain():
    config = posemb.default_config()
    config.train.steps = config.train.get_ref("length") * 10
    config.model.position_options.base = config.train.get_ref("steps") + 1
    flat = resolve(config, {"train.length": "16"}).settings.flat
    assert (flat["train.steps"], flat[OPTION + "base"]) == (160, 161)
    config.train.warmup_steps = 1 // (config.get_ref("seed") - 1) + 2
    with pytest.raises(posemb.UsageError, match=r"train\.warmup_steps is a reference"):
        resolve(config, {"seed": 1})


def test_a_reference_follows_a_preset_unless_its_key_was_assigned():
    config = posemb.default_config()
    config.model.feed_forward_width = config.model.get_ref("width") * 2
    assert widths(config, {"model.preset": "t5"}) == (512, 1024)
    config.model.width = 128
    assert widths(config, {"model.preset": "t5"}) == (128, 256)


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_is_the_same_model(how):
    config = posemb.default_config()
    early = COPIES[how](config)
    config.model.preset = "llama2-tiny"
    model = resolve(COPIES[how](config)).settings.model
    assert (model.norm, model.activation) == ("rms", "swiglu")
    assert resolve(early, {"model.preset": "llama2-tiny"}).settings.model == model
    config.model.preset = "gpt2-tiny"
    config.model.tie_embeddings = False  # its default, and not GPT-2's
    config.model.decoder.position_embedding_type = "rope"
    settings = resolve(COPIES[how](config)).settings
    assert (settings.model.biases, settings.model.tie_embeddings) == ("all", False)
    assert settings == resolve(config).settings


def test_a_copy_leaves_the_model_and_the_length_to_a_parent(run):
    config = posemb.default_config()
    config.train.init_from = str(run)
    flat = Request.of(config.to_dict(), None, None).experiment.settings.flat
    assert (flat["model.width"], flat["train.length"]) == (16, 8)
    config.train.length = 64  # its default
    assert Request.of(config.to_dict(), None, None).experiment.settings.flat["train.length"] == 64


def test_a_deep_copy_can_be_changed_further():
    config = posemb.default_config()
    config.eval.variants.other = {METHOD: "yarn"}
    config = copy.deepcopy(config)
    config.model.preset, config.model.norm = "llama2-tiny", "layer"
    settings = resolve(config).settings
    assert (settings.model.norm, settings.model.activation) == ("layer", "swiglu")
    assert settings.eval.variants == {f"other.{METHOD}": "yarn"}


def test_a_reference_follows_a_sweeps_grid_and_the_overrides_of_other_commands(tmp_path):
    (tmp_path / "a.py").write_text(FILE)
    config = read_config(tmp_path / "a.py")
    sweep = spec.parse(spec.merged(config, {"sweep.grid.model.width": "32,128"}))
    assert [widths(sweep.base, point) for point in sweep.points] == [(32, 64), (128, 256)]
    with pytest.raises(posemb.UsageError, match=r"feed_forward_width refers to model\.width"):
        spec.merged(config, {"sweep.tune.model.width": "32,128"})
    changes = changes_of(SimpleNamespace(config=tmp_path / "a.py"), {"model.width": "32"})
    assert changes == {"model.width": 32, "model.feed_forward_width": 64}


def test_a_copy_leaves_the_start_token_to_a_parent_unless_it_was_assigned():
    config = posemb.default_config()
    assert "data.start_token" not in flatten(config.to_dict())
    config.data.start_token = False
    assert flatten(config.to_dict())["data.start_token"] is False


def test_references_in_a_tuple_follow_an_override_and_a_sweeps_grid():
    config = posemb.default_config()
    length = config.train.get_ref("length")
    config.eval.lengths = (length, 3 * length, 500)
    assert resolve(config).settings.eval.lengths == (64, 192, 500)
    assert resolve(config, {"train.length": "19"}).settings.eval.lengths == (19, 57, 500)
    config.sweep.grid.train.length = (8, 16)
    sweep = spec.parse(spec.merged(config, {}))
    lengths = [resolve(sweep.base, point).settings.eval.lengths for point in sweep.points]
    assert lengths == [(8, 24, 500), (16, 48, 500)]


def test_a_reference_follows_a_parent_unless_its_key_was_set(run):
    def sizes(config, overrides=None):
        flat = Request.of(config, overrides, None).experiment.settings.flat
        return flat["train.length"], flat["train.batch_size"], flat["train.steps"]

    config = posemb.default_config()
    config.train.init_from = str(run)
    config.train.batch_size = 128 // config.train.get_ref("length")
    config.train.steps = 2 * config.model.get_ref("width")
    assert sizes(config) == sizes(copy.deepcopy(config)) == (8, 16, 32)
    assert sizes(config, {"train.length": 32}) == (32, 4, 32)
    with pytest.raises(posemb.UsageError, match=r"model\.width"):
        spec.merged(config, {"sweep.seeds": "0,1"})
    config.train.length = 64  # its default
    assert sizes(config) == (64, 2, 32)


def test_open_sections_are_made_as_they_are_named():
    config = posemb.default_config()
    grid = config.sweep.grid
    config.sweep.grid.model.position_embedding_type = ("rope", "alibi")
    grid.model.width = (16, 32)
    config.eval.variants.narrow.model.window = 4
    assert not config.model.position_options.base  # reading sets nothing
    expected = {
        f"sweep.grid.{METHOD}": ("rope", "alibi"),
        "sweep.grid.model.width": (16, 32),
        "eval.variants.narrow.model.window": 4,
    }
    for one in (config, copy.deepcopy(config), config.to_dict(), FrozenConfigDict(config)):
        assert expected.items() <= flatten(one).items()
        assert not under(flatten(one), OPTION)
    with pytest.raises(AttributeError, match="steps"):
        config.train.steps = config.model.position_options.base
    with pytest.raises(AttributeError, match="modle"):
        config.modle.width = 8


def test_a_config_imports_the_one_beside_it(tmp_path):
    path = list(sys.path)
    for width in (32, 256):
        folder = tmp_path / str(width)
        folder.mkdir()
        (folder / "base.py").write_text(f"{FILE}\nWIDTH = {width}")
        (folder / "child.py").write_text(
            "import base\n"
            "def get_config():\n"
            "    config = base.get_config()\n"
            "    config.model.width = base.WIDTH\n"
            "    return config"
        )
        assert widths(read_config(folder / "child.py")) == (width, 2 * width)
    assert sys.path == path


def test_a_bare_flag_sets_a_boolean():
    words = ["--config.model.remat", "--noconfig.model.tie_embeddings", "--config.train.fsdp"]
    flat = resolve({"model.preset": "gpt2-tiny"}, split_overrides(words)[1]).settings.flat
    assert [flat[k] for k in ("model.remat", "model.tie_embeddings", "train.fsdp")] == [
        True,
        False,
        True,
    ]


def test_flag_files_nest_and_a_later_flag_wins(tmp_path):
    outer, inner = tmp_path / "outer.txt", tmp_path / "inner.txt"
    inner.write_text("--config.seed=1\n--config.train.steps=5\n--config.model.width=8\n")
    outer.write_text(
        f"# a comment\n// another\n\n--flagfile={inner}\n  --config.seed=2\n--workdir=my runs\n"
    )
    words, overrides = split_overrides(
        ["train", "--flagfile", str(outer), "--config.train.steps=7"]
    )
    assert words == ["train", "--workdir=my runs"]
    assert overrides == {"seed": "2", "train.steps": "7", "model.width": "8"}
    inner.write_text(f"--flagfile={outer}")
    with pytest.raises(posemb.UsageError, match="flagfile"):
        split_overrides([f"--flagfile={outer}"])
