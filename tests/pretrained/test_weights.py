"""Weights that are missing, unused, damaged or unfit are refused; the rest load in parts."""

import json
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from posemb.errors import UsageError
from posemb.pretrained import open_checkpoint
from tests.helpers import close
from tests.pretrained.checkpoints import (
    FIXTURES,
    TOLERANCE,
    copy_of,
    edit_weights,
    expected,
    gap,
    load,
    load_fixture,
    weights_of,
)
from tests.pretrained.round_trips import checkpoint
from tests.processes import finish, launch

INDEX = "model.safetensors.index.json"


def reload(folder, family):
    return open_checkpoint(folder).weights(load_fixture(family)[1])


def test_every_fault_in_the_files_is_named_at_once(tmp_path):
    def damage(tensors):
        del tensors["transformer.h.1.attn.c_attn.bias"]
        tensors["score.weight"] = np.ones(3, np.float32)
        tensors["transformer.h.0.mlp.c_fc.weight"] = np.ones((40, 16), np.float32)
        tensors["transformer.ln_f.bias"] = np.ones(16, np.int8)

    edit_weights(copy_of("gpt2", tmp_path), damage)
    with pytest.raises(UsageError) as refusal:
        reload(tmp_path, "gpt2")
    assert str(refusal.value).splitlines()[1:] == [
        "  missing: h.1.attn.c_attn.bias",
        "  unused: score.weight",
        "  of the wrong shape: transformer.h.0.mlp.c_fc.weight is [40, 16], not [16, 40]",
        "  quantized: transformer.ln_f.bias is I8",
    ]


def test_buffers_tied_copies_and_names_without_the_prefix_are_accepted(tmp_path):
    def respell(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["lm_head.weight"] = tensors["wte.weight"].copy()
        tensors["h.0.attn.bias"] = np.ones((1, 1, 4, 4), np.uint8)
        tensors["h.0.attn.masked_bias"] = np.array(-1e4, np.float32)

    edit_weights(copy_of("gpt2", tmp_path), respell)
    close(reload(tmp_path, "gpt2"), load_fixture("gpt2")[1], 0)
    edit_weights(tmp_path, lambda tensors: tensors.pop("wte.weight"))
    close(reload(tmp_path, "gpt2"), load_fixture("gpt2")[1], 0)


def test_an_unscaled_t5_is_tied_if_it_stores_no_head(tmp_path):
    def share(tensors):
        tensors["lm_head.weight"] = tensors["shared.weight"].copy()

    tied, copied = (copy_of("t5_gated", tmp_path / name) for name in ("tied", "copied"))
    edit_weights(tied, lambda tensors: tensors.pop("lm_head.weight"))
    edit_weights(copied, share)
    inputs, (run, weights) = expected("t5_gated"), load(copied)
    inputs["logits"] = np.asarray(run(weights, inputs["tokens"], inputs["source"]))
    assert gap(*load(tied), inputs) < TOLERANCE
    config = json.loads((tied / "config.json").read_text()) | {"tie_word_embeddings": False}
    (tied / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match=r"missing: lm_head\.weight"):
        weights_of(tied)


def test_a_tied_copy_that_differs_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"ties lm_head.weight to embed_tokens.weight, but they"):
        weights_of(copy_of("llama", tmp_path, tie_word_embeddings=True))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"model.position_options.max_position_embeddings": 64},
            r"decoder.position.table is \[32, 16\] in the checkpoint and \[64, 16\] in the model",
        ),
        (
            {"model.biases": "not_qkv"},
            "only the checkpoint has: decoder.blocks.0.attention.key.bias",
        ),
        ({"model.tie_embeddings": False}, "only the model has: head.kernel"),
    ],
)
def test_a_model_with_other_parameters_is_refused(overrides, message):
    with pytest.raises(UsageError, match=message):
        weights_of(FIXTURES / "gpt2", overrides)


def test_a_cut_off_file_is_refused(tmp_path):
    path = copy_of("gpt2", tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UsageError, match=r"Cannot read .*model.safetensors.*get it again"):
        reload(tmp_path, "gpt2")


def test_pickled_weights_are_not_read(tmp_path):
    (copy_of("gpt2", tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UsageError, match=r"Pickled weights.*save_pretrained"):
        reload(tmp_path, "gpt2")


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../outside.safetensors", "same folder"),
        ("{outside}", "same folder"),
        ("*.safetensors", "same folder"),
        ("pytorch_model.bin", "must be a .safetensors file"),
        ("absent.safetensors", "lacks absent.safetensors"),
    ],
)
def test_an_index_may_name_only_shards_in_its_folder(shard, message, tmp_path):
    folder, outside = copy_of("mixtral", tmp_path / "model"), tmp_path / "outside.safetensors"
    outside.write_bytes(min(folder.glob("*.safetensors")).read_bytes())
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"]["lm_head.weight"] = shard.format(outside=outside)
    (folder / INDEX).write_text(json.dumps(index))
    with pytest.raises(UsageError, match=message):
        open_checkpoint(folder).files.shards()


def test_the_revision_of_a_folder_follows_its_content_and_not_its_place(tmp_path):
    original = open_checkpoint(copy_of("gpt2", tmp_path / "elsewhere")).revision
    assert open_checkpoint(copy_of("gpt2", tmp_path)).revision == original
    edit_weights(tmp_path, lambda tensors: tensors["transformer.ln_f.bias"].fill(0))
    other_weights = open_checkpoint(tmp_path).revision
    other_config = open_checkpoint(copy_of("gpt2", tmp_path, layer_norm_epsilon=0.1)).revision
    assert len({original, other_weights, other_config}) == 3


@pytest.mark.parametrize(
    "family", ["gpt2", "gpt_neox", "phi3", "mixtral", "gemma2", "qwen3_5", "granitemoehybrid"]
)
def test_any_part_of_a_weight_can_be_read_alone(family, monkeypatch):
    weights = load_fixture(family)[1]

    def in_halves(shape, split, read):
        whole = (slice(None),) * len(shape)
        return [
            np.concatenate([read((*whole[:axis], cut, *whole[axis + 1 :])) for cut in cuts], axis)
            for axis, size in enumerate(shape)
            for cuts in [(slice(0, size // 2), slice(size // 2, size))]
        ]

    monkeypatch.setattr("posemb.system.mesh.read_weight", in_halves)
    found = open_checkpoint(FIXTURES / family).weights(weights)
    close(found, jax.tree.map(lambda x: [x] * x.ndim, weights), 0)


def test_gemma_3_s_text_model_is_found_under_either_prefix(tmp_path):
    def respell(tensors):
        for name in list(tensors):
            tensors["model." + name.replace(".model.", ".")] = tensors.pop(name)
        tensors["lm_head.weight"] = tensors["model.language_model.embed_tokens.weight"].copy()

    edit_weights(copy_of("gemma3", tmp_path), respell)
    close(reload(tmp_path, "gemma3"), load_fixture("gemma3")[1], 0)


def test_qwen3_5_s_drafting_head_is_left_out(tmp_path):
    extra = {"mtp.fc.weight": np.ones((16, 32), np.float32)}
    edit_weights(copy_of("qwen3_5", tmp_path), lambda tensors: tensors.update(extra))
    close(reload(tmp_path, "qwen3_5"), load_fixture("qwen3_5")[1], 0)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("how", [(), ("--training",)], ids=str)
def test_the_host_never_holds_a_whole_tensor(how, tmp_path):
    rows = 1 << 20  # of 32 float32 numbers, which is 128 MiB

    def enlarge(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = np.ones((rows, 32), jnp.bfloat16)

    checkpoint("chat_json", "llama", tmp_path)
    edit_weights(copy_of("llama", tmp_path, vocab_size=rows), enlarge)
    said = finish(launch(tmp_path, *how, module="experiments.pretrained.load_memory"))
    sizes = {name: int(size) for name, size in re.findall(r"(\w+)_mib=(\d+)", said)}
    assert (sizes["largest_tensor"], sizes["on_each_device"]) == (128, 32)
    assert sizes["host_peak_above_that"] < 96
