"""Writes a decoder as a folder that transformers loads with the same logits."""

import contextlib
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

from posemb.config.declaring import Flat
from posemb.config.schema import OPTIONS
from posemb.data.tokenizers.base import Tokenizer
from posemb.errors import RunError, UsageError, require
from posemb.models.config import ModelConfig
from posemb.models.parameters import named, parameters
from posemb.models.transformer import Transformer
from posemb.pretrained import export_config, families, rope_export, tokenizer_export
from posemb.pretrained.checkpoint import without_tokenizer
from posemb.pretrained.files import CONFIG, GENERATION, INDEX, WEIGHTS
from posemb.pretrained.layout import Slot, slots

STAGING = ".partial"  # the folder within `out` that files are written to first
SHARD_BYTES = 5 * 10**9
TURNED = re.compile(r"decoder\.blocks\.(\d+)\.attention\.(query|key)(_norm)?\.")
# One weight file: maps each stored tensor's name to the slots of our parameters within it.
Shard = dict[str, dict[str, Slot]]


def check_export(model_config: ModelConfig, flat_config: Flat, out: str | os.PathLike[str]) -> Path:
    """Raises if the model cannot be exported to `out`, without needing its weights."""
    export_config.config_json(model_config, flat_config)
    folder = Path(os.path.abspath(os.path.expanduser(out)))
    require(
        not folder.exists() or (folder.is_dir() and set(os.listdir(folder)) <= {STAGING}),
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
    """`flat_config` is the resolved config that built `model`. Weights keep their dtype.

    Under its `data.start_token`, the exported tokenizer puts `start_token` before every text.
    """
    folder = check_export(model.config, flat_config, out)
    config = export_config.config_json(model.config, flat_config)
    ours, (family, imported) = named(parameters(model)), families.translate(config)
    dtypes = {array.dtype for array in ours.values() if array.ndim > 1}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)
    shards = _shards(family, imported, dtype)
    assert ours.keys() <= {n for shard in shards.values() for held in shard.values() for n in held}
    ids = {
        "bos_token_id": start_token,
        "eos_token_id": end_tokens[0] if len(end_tokens) == 1 else list(end_tokens) or None,
    }
    files: dict[str, bytes] = {}
    generation: dict[str, Any] = {}
    if tokenizer:
        length = config.get("max_position_embeddings") or flat_config["train.length"]
        tokens = tokenizer_export.Tokens(
            start_token,
            end_tokens,
            bool(flat_config["data.start_token"]),
            flat_config["data.special_tokens"] is False,
        )
        files, settings = tokenizer_export.files_and_config(tokenizer, tokens, length)
        files["tokenizer_config.json"] = _json(settings)
        generation = tokenizer.metadata.generation
    files[GENERATION] = _json(generation | ids)
    # Some families' default id would lie outside a small vocabulary.
    padding = generation.get("pad_token_id")
    config["pad_token_id"] = padding if padding in range(model.config.vocabulary) else None
    config[families.TRAINED_LENGTH] = flat_config["train.length"]
    if len(shards) > 1:
        homes = {stored: file for file, shard in shards.items() for stored in shard}
        files[INDEX] = _json({"metadata": {}, "weight_map": homes})
    # config.json comes last, so that an export that was cut short cannot be loaded.
    files[CONFIG] = _json(config | ids | {"dtype": dtype.name})
    with _staged(folder, [*shards, *files]) as staging:
        for file, shard in shards.items():
            tensors = dict(_tensors(shard, ours, model.config, flat_config, dtype))
            safetensors.numpy.save_file(tensors, staging / file, metadata={"format": "pt"})
            del tensors
        for name, content in files.items():
            (staging / name).write_bytes(content)
        for file in shards:
            shutil.copymode(staging / CONFIG, staging / file)  # safetensors makes its files private
    return folder


@contextlib.contextmanager
def _staged(folder: Path, names: list[str]) -> Iterator[Path]:
    """Moves the files into `folder` once all are written, so a stopped export can be run again."""
    staging = folder / STAGING
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
    except OSError as error:
        raise UsageError(f"Cannot create {folder} ({error.strerror}). Choose another.") from None
    try:
        yield staging
        for name in names:
            (staging / name).rename(folder / name)
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(f"Cannot write to {folder} ({error}). Fix that and try again.") from None
    finally:
        if not (folder / names[-1]).exists():
            for name in names:
                (folder / name).unlink(missing_ok=True)
        shutil.rmtree(staging, ignore_errors=True)


def _shards(family: families.Family, imported: Flat, dtype: np.dtype) -> dict[str, Shard]:
    """Divides the tensors among weight files, and returns those by name."""
    experiment = without_tokenizer(imported)
    sources, whole = family.sources(experiment.model_config), Shard()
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
    shard: Shard, ours: dict[str, jax.Array], model_config: ModelConfig, flat: Flat, dtype: np.dtype
) -> Iterator[tuple[str, np.ndarray]]:
    adjacent = flat.get(OPTIONS + "pairing") == "adjacent"
    for stored, parts in shard.items():
        tensor = np.zeros(next(iter(parts.values())).stored_shape, dtype)
        for name in parts.keys() & ours.keys():  # a bias that the model lacks stays zero
            # A JAX array caches its host copy for as long as it lives, so fetch a temporary one.
            array, turned = np.asarray(ours[name].copy()), TURNED.match(name)
            if adjacent and turned and model_config.position_kind(int(turned[1])) == "M":
                width = rope_export.rotary_width(model_config, flat)
                array = _paired_by_halves(array, model_config.head_width, width)
            parts[name].write(tensor, array)
        yield stored, tensor


def _paired_by_halves(array: np.ndarray, head_width: int, turned: int) -> np.ndarray:
    """Moves channels (2k, 2k + 1) of each head to (k, k + turned/2), which leaves q.k alone."""
    order = [*range(0, turned, 2), *range(1, turned, 2), *range(turned, head_width)]
    return array.reshape(*array.shape[:-1], -1, head_width)[..., order].reshape(array.shape)


def _json(value: dict[str, Any]) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()
