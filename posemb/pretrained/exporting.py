"""Writes a decoder as a folder that transformers loads with the same logits."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from posemb.config.keys import OPTIONS, Flat
from posemb.data.tokenizers.base import Tokenizer
from posemb.data.tokenizers.subwords import JSON_FILE, MODEL_FILE, steady
from posemb.errors import RunError, UsageError, require
from posemb.models.config import ModelConfig
from posemb.models.parameters import named, parameters
from posemb.models.transformer import Transformer
from posemb.pretrained import expressing, families
from posemb.pretrained.checkpoint import without_tokenizer
from posemb.pretrained.files import CONFIG, GENERATION, WEIGHTS
from posemb.pretrained.layout import slots

# These tie tokenizer_config.json to its own class, code or files.
LEFT_BEHIND = ("auto_map", "backend", "name_or_path", "special_tokens_map_file", "tokenizer_file")


def check_export(shape: ModelConfig, flat_config: Flat, out: str | os.PathLike[str]) -> Path:
    """Every refusal, none of which needs the weights."""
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
    tensors = _tensors(model, flat_config, config)
    ids = {
        "bos_token_id": start_token,
        "eos_token_id": end_tokens[0] if len(end_tokens) == 1 else list(end_tokens) or None,
    }
    files, generation = {}, {}
    if tokenizer:
        length = config["max_position_embeddings"]
        files = _tokenizer_files(tokenizer, start_token, end_tokens, length)
        generation = tokenizer.metadata.generation
    files[GENERATION] = _json(generation | ids)
    if generation.get("pad_token_id") in range(model.shape.vocabulary):
        config["pad_token_id"] = generation["pad_token_id"]
    # config.json comes last, so that an export that was cut short cannot be loaded.
    files[CONFIG] = _json(config | ids | {"dtype": next(iter(tensors.values())).dtype.name})
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot create {folder} ({error.strerror}). Choose another.") from None
    try:
        safetensors.numpy.save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
        for name, content in files.items():
            (folder / name).write_bytes(content)
        shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # safetensors makes its file private
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(f"Cannot write to {folder} ({error}). Remove it and try again.") from None
    return folder


def _tensors(model: Transformer, flat: Flat, config: dict[str, Any]) -> dict[str, np.ndarray]:
    ours = named(parameters(model))
    dtypes = {array.dtype for array in ours.values()}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.float32
    family, imported = families.translate(config)
    experiment = without_tokenizer(imported)
    needed = named(jax.eval_shape(lambda: parameters(experiment.build())))
    assert ours.keys() <= needed.keys()
    sources, tensors = family.sources(experiment.shape), {}
    for name, like in needed.items():
        (slot,) = slots(sources, name, like.shape)
        stored = slot.name if name.startswith("head.") else family.PREFIX + slot.name
        if stored not in tensors:
            tensors[stored] = np.zeros(slot.stored_shape, dtype)
        if name in ours:  # a bias that the format has and the model lacks stays zero
            array = np.asarray(ours[name])
            if name.split(".")[-2] in ("query", "key") and flat[OPTIONS + "pairing"] == "adjacent":
                width = expressing.rotary_width(model.shape, flat)
                array = _paired_by_halves(array, model.shape.head_width, width)
            slot.write(tensors[stored], array)
    return tensors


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
