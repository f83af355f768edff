"""Exports come back through the importer, which test_families holds against transformers.

experiments/pretrained/check_export.py loads the same cases in transformers itself.
"""

import json
import re
import signal
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import safetensors.numpy

from posemb.config.resolve import resolve
from posemb.data.tokenizers.loading import load_tokenizer
from posemb.errors import Stopped, UsageError
from posemb.models.parameters import rebuilder
from posemb.pretrained import export, open_checkpoint
from posemb.pretrained.export_config import loaded_by
from tests.helpers import close
from tests.pretrained.checkpoints import (
    FIXTURES,
    TOLERANCE,
    abstract,
    gap,
    load,
    load_fixture,
    weights_of,
)
from tests.pretrained.exports import EXPORTS, LLAMA, NEOX, TOKENS, like, method, random_model
from tests.pretrained.round_trips import TOKENIZERS

QUICK = ("neox-adjacent", "gemma3_text-yarn")


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=() if c in QUICK else pytest.mark.slow) for c in EXPORTS]
)
def test_an_export_has_the_same_logits_past_the_original_length(case, tmp_path):
    model, flat = random_model(EXPORTS[case])
    export(model, flat, None, tmp_path)
    family = json.loads((tmp_path / "config.json").read_text())["model_type"]
    assert family.removeprefix("gpt_") == case.partition("-")[0]
    assert open_checkpoint(tmp_path).config["train.length"] == flat["train.length"]
    logits = jax.jit(lambda: model(TOKENS))()
    assert gap(*load(tmp_path), {"tokens": TOKENS, "logits": np.asarray(logits)}) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    ["llama", "gpt_neox", "qwen3", "smollm3", "olmo3", "gemma3_text", "phi3_mini", "mpt"],
)
def test_an_imported_model_is_written_as_transformers_wrote_it(family, tmp_path):
    config, theirs = open_checkpoint(FIXTURES / family).config, tensors_in(FIXTURES / family)
    weights = weights_of(FIXTURES / family, dtype=next(iter(theirs.values())).dtype)
    export(rebuilder(abstract(config))(weights), resolve(config).settings.flat, None, tmp_path)
    ours = tensors_in(tmp_path)
    assert ours.keys() == theirs.keys()
    for name, array in theirs.items():
        np.testing.assert_array_equal(ours[name], array, strict=True)
    assert open_checkpoint(tmp_path).config == config


def tensors_in(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def test_a_large_model_is_written_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr("posemb.pretrained.exporting.SHARD_BYTES", 40_000)
    config, weights = open_checkpoint(FIXTURES / "phi3").config, load_fixture("phi3")[1]
    export(rebuilder(abstract(config))(weights), resolve(config).settings.flat, None, tmp_path)
    sizes = [path.stat().st_size for path in open_checkpoint(tmp_path).files.shards()]
    assert len(sizes) > 2
    assert max(sizes) < 42_000  # with its header
    close(open_checkpoint(tmp_path).weights(weights), weights, 0)


def refused_keys(config, folder):
    experiment = resolve(config)  # a refusal reads no weights
    with pytest.raises(UsageError) as refusal:
        export(
            SimpleNamespace(config=experiment.model_config), experiment.settings.flat, None, folder
        )
    assert not folder.exists()
    lines = str(refusal.value).splitlines()[1:]
    return {line.strip().partition("=")[0].rpartition(".")[2] for line in lines}


@pytest.mark.parametrize(
    ("base", "obstacles"),
    [
        (
            LLAMA,
            {"model.sinks": 1, "model.mask_block": 4, "model.experts": 2}
            | {"model.embedding_norm": True, "model.output_scale": 2, "model.clip_qkv": 2}
            | {"model.attention_scale": 1, "model.embedding_scale": 2}
            | {"model.parallel_residual": True, "model.activation": "relu"}
            | {"model.kv_shift": "keys", "model.position_options.dynamic_linear": True},
        ),
        (
            NEOX,
            {"model.kv_heads": 1, "model.head_width": 4, "model.activation": "swiglu"}
            | {"model.position_embedding_type": "alibi", "data.objective": "prefix_lm"},
        ),
        (like("qwen3"), {"model.position_options.rotary_percentage": 0.5}),
        (LLAMA, {"model.output_gate": True, "model.copy_head": True, "model.residual_scale": 0.5}),
        (LLAMA, {"model.mixer": "kda"}),
        (like("qwen3_5"), {"model.mixer": "gated_deltanet"}),
        (like("granitemoehybrid"), {"model.mixer": "mamba2"}),
        (like("olmo2"), {"model.qk_norm": False}),
        (like("gemma2"), {"model.attention_scale": 0.3}),
        (like("gemma3_text"), {"model.window_layers": "all"}),
        (like("gemma3_text"), {"model.position_embedding_type": "rerope"}),
        (like("smollm3") | method("mrrope"), {"model.position_options.factor": "auto"}),
        (
            like("phi3_mini") | method("dynamic_ntk"),
            {"model.position_options.rotary_percentage": 0.75},
        ),
        (like("mpt"), {"model.position_options.asymmetric": True}),
        (LLAMA | {"model.head_width": 8}, {"model.heads": 6}),
        (NEOX, {"model.architecture": "encoder_decoder"}),
        (LLAMA | method("yarn"), {"model.position_options.factor": "auto"}),
        (LLAMA, {"model.position_options.seq_len_interpolation_factor": "auto"}),
        (NEOX | method("p_rope"), {"model.position_options.rotary_percentage": 0.5}),
    ],
)
def test_all_that_the_format_cannot_express_is_named_at_once(base, obstacles, tmp_path):
    wanted = {key.rpartition(".")[2] for key in obstacles}
    assert refused_keys(base | obstacles, tmp_path / "out") == wanted


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    model, flat = abstract(LLAMA), resolve(LLAMA).settings.flat
    for out in (tmp_path, tmp_path / "config.json"):
        with pytest.raises(UsageError, match="exists and is not an empty folder"):
            export(model, flat, None, out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("step", ["shutil.copymode", "pathlib.Path.rename"])
def test_an_export_that_was_stopped_can_be_run_again(step, tmp_path, monkeypatch):
    def stop(*arguments):
        raise Stopped(signal.SIGTERM)

    model, flat = random_model(LLAMA)
    with monkeypatch.context() as patched:
        patched.setattr(step, stop)
        with pytest.raises(Stopped):
            export(model, flat, None, tmp_path)
    assert not any(tmp_path.iterdir())
    (tmp_path / ".partial").mkdir()  # what a process leaves if it is killed outright
    (tmp_path / ".partial" / "model-00001-of-00002.safetensors").touch()
    export(model, flat, None, tmp_path)
    written = {path.name for path in tmp_path.iterdir()}
    assert written == {"config.json", "generation_config.json", "model.safetensors"}


@pytest.mark.parametrize(
    ("fields", "versions"),
    [
        ({}, []),
        ({"rope_scaling": {"factor": 2}}, ["4.57", "5.13"]),
        ({"rope_parameters": {"": 0}}, ["5.13"]),
    ],
)
def test_the_versions_that_read_a_scaled_olmo_3_are_named(fields, versions):
    assert re.findall(r"\d\.\d+", loaded_by({"model_type": "olmo3"} | fields)) == versions


def test_the_tokenizer_and_its_special_tokens_go_along(tmp_path):
    tokenizer = load_tokenizer(str(TOKENIZERS / "sentencepiece_unigram"))
    export(*random_model(LLAMA), tokenizer, tmp_path, start_token=1, end_tokens=(2, 3))
    checkpoint = open_checkpoint(tmp_path)
    assert (checkpoint.start_token, checkpoint.end_tokens) == (1, (2, 3))
    assert load_tokenizer(str(tmp_path)).digest == tokenizer.digest
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    written = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert (written["bos_token"], written["eos_token"]) == ("<s>", "</s>")
