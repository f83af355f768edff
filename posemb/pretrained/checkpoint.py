"""Reads a published model as posemb's config keys and parameters."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from posemb.config.declaring import Flat
from posemb.config.resolve import Experiment, resolve
from posemb.data.tokenizers.base import ByteTokenizer
from posemb.errors import UsageError, require
from posemb.models.parameters import Parameters, named, parameters
from posemb.pretrained import families
from posemb.pretrained.fields import Fields
from posemb.pretrained.files import ADAPTER, CONFIG, GENERATION, Files, locate
from posemb.pretrained.layout import slots
from posemb.pretrained.tensors import Tensors, require_no_faults
from posemb.system import mesh

HEAD = "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    files: Files
    family: families.Family
    config: Flat  # model.*, and train.length: the length that it was last trained at
    start_token: int | None  # a decoder's BOS token, or the one that T5's decoder starts from
    end_tokens: tuple[int, ...]
    generation: dict[str, Any]  # generation_config.json, with the token ids that it leaves out

    @property
    def name(self) -> str:
        """`hf:NAME` without a revision, or an absolute path."""
        return self.files.name

    @property
    def folder(self) -> Path:
        """The local folder that holds the config and the tokenizer's files."""
        return self.files.folder

    @property
    def objective(self) -> str | None:
        """What it was trained to do with plain text, if that can be told."""
        own = getattr(self.family, "objective", None)
        return own(self.name, self.config) if own else "causal_lm"

    @functools.cached_property
    def revision(self) -> str:
        """The commit on the hub. For a folder it is a hash, which reads all the weights."""
        return self.files.commit or self.files.digest()

    def weights(
        self, like: Parameters, dtype: DTypeLike = jnp.float32, split: bool = False
    ) -> Parameters:
        """Loads the weights onto the mesh, as a tree like `like`, whose leaves may be abstract."""
        experiment = without_tokenizer(self.config)
        own = _shapes(jax.eval_shape(lambda: parameters(experiment.build())))
        wanted = _shapes(like)
        self._require_fit(own, wanted)
        sources = families.sources(self.family, experiment.model_config, experiment.settings.model)
        plan = {name: slots(sources, name, shape) for name, shape in wanted.items()}
        rename = functools.partial(families.unprefixed, self.family)
        tensors = Tensors(self.name, self.files.shards(), rename)
        tensors.check([slot for parts in plan.values() for slot in parts])

        def load(name: str) -> jax.Array:
            # bfloat16 would round away most of a small value that 1 has been added to, and a
            # mixer's decay would compound its rounding over every token.
            exact = jnp.float32 if plan[name][0].source.offset or ".decay." in name else dtype
            read = functools.partial(tensors.read, plan[name], exact)
            return mesh.read_weight(wanted[name], split, read)

        return jax.tree.unflatten(jax.tree.structure(like), [load(name) for name in wanted])

    def _require_fit(self, own: dict[str, Any], wanted: dict[str, Any]) -> None:
        faults = {
            "only the model has": [name for name in wanted if name not in own],
            "only the checkpoint has": [name for name in own if name not in wanted],
            "the sizes differ": [
                f"{name} is {list(shape)} in the checkpoint and {list(wanted[name])} in the model"
                for name, shape in own.items()
                if wanted.get(name, shape) != shape
            ],
        }
        require_no_faults(
            f"The weights of {self.name} do not fit this model. Keep the checkpoint's sizes, and "
            "choose a position method with the same parameters as its own.",
            faults,
        )


def without_tokenizer(config: Flat) -> Experiment:
    """Resolves a config only for its shapes, even if its vocabulary is too small for bytes."""
    return resolve(config).with_tokenizer(ByteTokenizer().within(1))


def _shapes(tree: Parameters) -> dict[str, tuple[int, ...]]:
    return {name: tuple(leaf.shape) for name, leaf in named(tree).items()}


def open_checkpoint(spec: str | os.PathLike[str]) -> Checkpoint:
    """Opens `hf:NAME`, `hf:NAME@REVISION` or a folder. No weights are read yet."""
    files = locate(spec)
    require(
        not (files.folder / ADAPTER).is_file(),
        f"{files.name} has an adapter ({ADAPTER}), which posemb does not apply. Load it with PEFT, "
        "call merge_and_unload().save_pretrained(NEW_FOLDER), and give that folder.",
    )
    values = files.json(CONFIG)
    generation = files.json(GENERATION) if (files.folder / GENERATION).is_file() else {}
    try:
        family, config = families.translate(values)
        resolve(config)
        start, ends = _special_tokens(family, config, values, generation)
    except UsageError as error:
        raise UsageError(f"Cannot import {files.name}. {error}") from None
    if values.get("tie_word_embeddings") and not config["model.tie_embeddings"]:
        # transformers 5 calls every T5 tied, so only the files tell whether a T5 1.1 is.
        config["model.tie_embeddings"] = (
            HEAD not in Tensors(files.name, files.shards(), str).headers
        )
    padding = {name: values[name] for name in ["pad_token_id"] if values.get(name) is not None}
    ids = {"bos_token_id": start, "eos_token_id": list(ends)}
    return Checkpoint(files, family, config, start, ends, padding | generation | ids)


def _special_tokens(
    family: families.Family, config: Flat, values: dict[str, Any], generation: dict[str, Any]
) -> tuple[int | None, tuple[int, ...]]:
    """Finds the start and end tokens. generation_config.json wins: chat models list more there.

    An id outside the vocabulary, such as a family's default in a small model, is never chosen.
    """
    last = {name: v for name, v in generation.items() if v is not None}
    fields = Fields((values.get("text_config") or {}) | values | last)
    reads_source = config["model.architecture"] == "encoder_decoder"
    start_name = "decoder_start_token_id" if reads_source else "bos_token_id"
    start = fields.get(start_name, int | None, family.START)
    ends = fields.get("eos_token_id", tuple[int, ...] | None, family.END) or ()
    known = range(config["model.vocabulary_size"])
    return start if start in known else None, tuple(token for token in ends if token in known)
