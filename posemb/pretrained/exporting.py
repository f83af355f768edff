"""Writes a decoder as a folder that transformers loads with the same logits."""

import json
import math
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from posemb import console
from posemb.config.keys import OPTIONS, Flat
from posemb.data.tokenizers.base import Tokenizer
from posemb.data.tokenizers.subwords import JSON_FILE, MODEL_FILE, steady
from posemb.errors import RunError, UsageError, require
from posemb.models.config import ModelConfig
from posemb.models.parameters import named, parameters
from posemb.models.transformer import Transformer
from posemb.pretrained import expressing, families, rope_export
from posemb.pretrained.checkpoint import without_tokenizer
from posemb.pretrained.files import CONFIG, GENERATION, INDEX, WEIGHTS
from posemb.pretrained.layout import Slot, slots

# These tie tokenizer_config.json to its own class, code or files.
LEFT_BEHIND = ("auto_map", "backend", "name_or_path", "special_tokens_map_file", "tokenizer_file")
SHARD_BYTES = 5 * 10**9
TURNED = re.compile(r"decoder\.blocks\.(\d+)\.attention\.(query|key)(_norm)?\.")
# One weight file: maps each stored tensor's name to the slots of our parameters within it.
Shard = dict[str, dict[str, Slot]]


def check_export(shape: ModelConfig, flat_config: Flat, out: str | os.PathLike[str]) -> Path:
    """Raises if the model cannot be exported to `out`, without needing its weights."""
    expressing.config_json(shape, flat_config)
    folder = Path(os.path.abspath(os.path.expanduser(out)))
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} exists and is not an empty folder. Choose another, or remove it.",
    )
    return folder


def export(
    model: Transformer,
    flat_config: Flat,
    tokenizer: Tokenizer | None,
    out: str | os.PathLike[str],
    start_token: int | None = None,
    end_tokens: Sequence[int] = (),
) -> Path:
    """`flat_config` is the resolved config that built `model`. Weights keep their dtype."""
    folder = check_export(model.shape, flat_config, out)
    config = expressing.config_json(model.shape, flat_config)
    ours, (family, imported) = named(parameters(model)), families.translate(config)
    dtypes = {array.dtype for array in ours.values() if array.ndim > 1}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)
    shards = _shards(family, imported, dtype)
    assert ours.keys() <= {n for shard in shards.values() for held in shard.values() for n in held}
    ids = {
        "bos_token_id": start_token,
        "eos_token_id": end_tokens[0] if len(end_tokens) == 1 else list(end_tokens) or None,
    }
    files, generation = {}, {}
    if tokenizer:
        length = config.get("max_position_embeddings") or flat_config["train.length"]
        files = _tokenizer_files(tokenizer, start_token, end_tokens, length)
        generation = tokenizer.metadata.generation
    files[GENERATION] = _json(generation | ids)
    # Some families' default id would lie outside a small vocabulary.
    padding = generation.get("pad_token_id")
    config["pad_token_id"] = padding if padding in range(model.shape.vocabulary) else None
    config[families.TRAINED_LENGTH] = flat_config["train.length"]
    if len(shards) > 1:
        homes = {stored: file for file, shard in shards.items() for stored in shard}
        files[INDEX] = _json({"metadata": {}, "weight_map": homes})
    # config.json comes last, so that an export that was cut short cannot be loaded.
    files[CONFIG] = _json(config | ids | {"dtype": dtype.name})
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot create {folder} ({error.strerror}). Choose another.") from None
    try:
        for file, shard in shards.items():
            tensors = dict(_tensors(shard, ours, model.shape, flat_config, dtype))
            safetensors.numpy.save_file(tensors, folder / file, metadata={"format": "pt"})
            del tensors
        for name, content in files.items():
            (folder / name).write_bytes(content)
        for file in shards:
            shutil.copymode(folder / CONFIG, folder / file)  # safetensors makes its files private
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(f"Cannot write to {folder} ({error}). Remove it and try again.") from None
    return folder


def _shards(family: families.Family, imported: Flat, dtype: np.dtype) -> dict[str, Shard]:
    """Divides the tensors among weight files, and returns those by name."""
    experiment = without_tokenizer(imported)
    sources, whole = family.sources(experiment.shape), Shard()
    for name, like in named(parameters(experiment.abstract_model())).items():
        (slot,) = slots(sources, name, like.shape)
        stored = slot.name if name.startswith("head.") else family.PREFIX + slot.name
        whole.setdefault(stored, {})[name] = slot
    shards, room = [], 0
    for stored, parts in whole.items():
        size = math.prod(next(iter(parts.values())).stored_shape) * dtype.itemsize
        if size > room:
            shards.append(Shard())
            room = SHARD_BYTES
        shards[-1][stored], room = parts, room - size
    numbered = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    return dict(zip(numbered if len(shards) > 1 else [WEIGHTS], shards, strict=True))


def _tensors(
    shard: Shard, ours: dict[str, jax.Array], shape: ModelConfig, flat: Flat, dtype: np.dtype
) -> Iterator[tuple[str, np.ndarray]]:
    adjacent = flat.get(OPTIONS + "pairing") == "adjacent"
    for stored, parts in shard.items():
        tensor = np.zeros(next(iter(parts.values())).stored_shape, dtype)
        for name in parts.keys() & ours.keys():  # a bias that the model lacks stays zero
            # A JAX array caches its host copy for as long as it lives, so fetch a temporary one.
            array, turned = np.asarray(ours[name].copy()), TURNED.match(name)
            if adjacent and turned and shape.position_kind(int(turned[1])) == "M":
                width = rope_export.rotary_width(shape, flat)
                array = _paired_by_halves(array, shape.head_width, width)
            parts[name].write(tensor, array)
        yield stored, tensor


def _paired_by_halves(array: np.ndarray, head_width: int, turned: int) -> np.ndarray:
    """Moves channels (2k, 2k + 1) of each head to (k, k + turned/2), which leaves q.k alone."""
    order = [*range(0, turned, 2), *range(1, turned, 2), *range(turned, head_width)]
    return array.reshape(*array.shape[:-1], -1, head_width)[..., order].reshape(array.shape)


def _tokenizer_files(
    tokenizer: Tokenizer, start: int | None, ends: Sequence[int], length: int
) -> dict[str, bytes]:
    metadata, files = tokenizer.metadata, tokenizer.files
    # Naming an ordinary token as special would change how transformers splits text.
    names = {i: name for name, i in tokenizer.special_ids.items()}
    roles = {"bos_token": start, "eos_token": ends[0] if ends else None}
    config: dict[str, Any] = {role: names[i] for role, i in roles.items() if i in names}
    config["clean_up_tokenization_spaces"] = False
    config["model_input_names"] = ["input_ids", "attention_mask"]
    config |= {key: value for key, value in metadata.config.items() if key not in LEFT_BEHIND}
    # Under any other class, transformers would rebuild the tokenizer in that family's own way.
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("model_max_length"), int):
        config["model_max_length"] = max(config["model_max_length"], length)
    # Training adds no token to a text, so only a published model's weights can expect one.
    if not metadata.generation:
        as_trained = {"add_bos_token": False, "add_eos_token": False, "legacy": True}
        config |= {key: value for key, value in as_trained.items() if key in config}
        if as_json := tokenizer.to_json():
            spec = steady(json.loads(as_json)) | {"post_processor": None}
            files = {JSON_FILE: json.dumps(spec, ensure_ascii=False).encode()}
    if MODEL_FILE in files and not _converts_exactly(files[MODEL_FILE]):
        config["tokenizer_class"] = "SentencePieceBackend"
        console.note_once(
            "Load this tokenizer with transformers' SentencePieceBackend. For some families "
            "AutoTokenizer chooses another class, which gives other ids."
        )
        config["special_tokens_pattern"] = "bos" if config.get("add_bos_token") else "none"
    return files | {"tokenizer_config.json": _json(config)}


def _converts_exactly(content: bytes) -> bool:
    """Whether transformers' fast form of this SentencePiece model gives the same ids.

    It has no model of whole words, and it normalises user-defined pieces such as a newline. The
    slow form has the right ids always, but decodes a byte as <0xC3>, so it comes second.
    """
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model = ModelProto.FromString(content)
    own = "".join(piece.piece for piece in model.pieces if piece.type == piece.USER_DEFINED)
    altered = model.normalizer_spec.precompiled_charsmap and not (
        own.isascii() and own.isprintable()
    )
    return not altered and model.trainer_spec.model_type != model.trainer_spec.WORD


def _json(value: dict[str, Any]) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()
