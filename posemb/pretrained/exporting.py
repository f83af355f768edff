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

from posemb import console
from posemb.config.experiment import resolve
from posemb.config.keys import OPTIONS, Flat
from posemb.errors import RunError, UsageError, require
from posemb.models.parameters import named, parameters
from posemb.models.transformer import Transformer
from posemb.pretrained import expressing, families
from posemb.pretrained.files import CONFIG, WEIGHTS
from posemb.pretrained.layout import slots


def export(
    model: Transformer,
    flat_config: Flat,
    tokenizer_json: bytes | None,
    out: str | os.PathLike[str],
    start_token: int | None = None,
    end_tokens: Sequence[int] = (),
) -> Path:
    """`flat_config` is the resolved config that built `model`. Weights keep their dtype."""
    folder = Path(os.path.abspath(os.path.expanduser(out)))
    config = expressing.config_json(model.shape, flat_config)
    require(
        not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
        f"{folder} exists and is not an empty folder. Choose another, or remove it.",
    )
    files = _tokenizer_files(tokenizer_json, start_token, end_tokens) if tokenizer_json else {}
    tensors = _tensors(model, flat_config, config)
    config |= {
        "dtype": next(iter(tensors.values())).dtype.name,
        "bos_token_id": start_token,
        "eos_token_id": end_tokens[0] if len(end_tokens) == 1 else list(end_tokens) or None,
    }
    # config.json comes last, so that an export that was cut short cannot be loaded.
    files[CONFIG] = _json(config)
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
    experiment = resolve(imported)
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


def _tokenizer_files(content: bytes, start: int | None, ends: Sequence[int]) -> dict[str, bytes]:
    tokenizer = json.loads(content)
    if tokenizer.get("version", "1.0") != "1.0":
        console.note(
            "This tokenizer.json was written by tokenizers 1 or later. A transformers that uses "
            "an earlier tokenizers will load the model, but not its tokenizer."
        )
    # Naming an ordinary token as special would change how transformers splits text.
    added = {token["id"]: token["content"] for token in tokenizer.get("added_tokens", ())}
    special = {"bos_token": start, "eos_token": ends[0] if ends else None}
    # Without this class, transformers would rebuild the tokenizer in the family's own way.
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    config |= {name: added[n] for name, n in special.items() if n in added}
    return {"tokenizer.json": content, "tokenizer_config.json": _json(config)}


def _json(value: dict[str, Any]) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()
