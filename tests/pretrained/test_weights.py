"""Weights that are missing, unused, damaged or unfit are refused; the rest load one at a time."""

import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from posemb.errors import UsageError
from posemb.models.parameters import named, parameters
from posemb.pretrained import open_checkpoint
from tests.helpers import close
from tests.pretrained.checkpoints import (
    FIXTURES,
    abstract,
    copy_of,
    edit_weights,
    load_fixture,
    weights_of,
)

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


@pytest.mark.slow
def test_the_host_holds_about_one_tensor_at_a_time(tmp_path):
    rows, widened = 4096, ("up_proj", "gate_proj", "down_proj")

    def widen(tensors):
        for name in [name for name in tensors if name.split(".")[-2] in widened]:
            tensors[name] = np.ones((32, rows) if "down" in name else (rows, 32), np.float32)

    edit_weights(copy_of("llama", tmp_path, intermediate_size=rows), widen)
    checkpoint, held = open_checkpoint(tmp_path), []

    def place(array):
        snapshot = tracemalloc.take_snapshot()
        held.append(sum(t.size for t in snapshot.traces if t.size >= rows * 32 * 2))
        return jax.ShapeDtypeStruct(array.shape, array.dtype)

    like = parameters(abstract(checkpoint.config))
    tracemalloc.start()
    try:
        placed = named(checkpoint.weights(like, jnp.bfloat16, place))
    finally:
        tracemalloc.stop()
    assert placed["decoder.blocks.1.feed_forward.up.kernel"].dtype == jnp.bfloat16
    assert max(held) == rows * 32 * 2
