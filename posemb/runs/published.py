"""A published model as a source of weights."""

import dataclasses
import functools
import os
from typing import Any

import jax
import jax.numpy as jnp

from posemb import mesh, pretrained
from posemb.config.experiment import Experiment
from posemb.config.keys import Flat
from posemb.data.tokenizers.base import Tokenizer
from posemb.data.tokenizers.loading import load_tokenizer
from posemb.errors import require
from posemb.models.parameters import Parameters
from posemb.runs.weights import WeightSource


class Published(WeightSource):
    def __init__(self, spec: str | os.PathLike[str], revision: str | None = None) -> None:
        """If `revision` is given, from an earlier `identity`, any other revision is refused."""
        on_hub = str(spec).startswith("hf:")
        self.checkpoint = pretrained.open_checkpoint(
            f"{spec}@{revision}" if revision and on_hub else spec
        )
        require(
            revision is None or revision == self.checkpoint.revision,
            f"{spec} has changed since this folder was made. Choose another workdir.",
        )
        name, length = self.checkpoint.name, self.checkpoint.config["train.length"]
        self._pinned = f"{name}@{self.checkpoint.revision}" if on_hub else name
        self.code_digests = {}
        self.saved = self.checkpoint.config | {
            "data.tokenizer": self._pinned,
            "train.init_from": self._pinned,
            "train.steps": 0,
            "train.fsdp": True,
            # Published models are long and large already.
            "eval.lengths": (length, 2 * length, 4 * length),
        }

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self._pinned).within(self.saved["model.vocabulary_size"])
        generation = self.checkpoint.generation
        tokenizer.metadata = dataclasses.replace(tokenizer.metadata, generation=generation)
        return tokenizer

    def experiment(self, changes: Flat) -> Experiment:
        found = super().experiment(changes)
        if found.settings.data.objective == "causal_lm" and "eval.position_windows" not in changes:
            return super().experiment(changes | {"eval.position_windows": 0})
        return found

    def weights(self, like: Parameters, split: bool, dtype: Any = jnp.float32) -> Parameters:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype), like)
        mesh.require_room(
            mesh.bytes_per_device(shapes, split),
            f"The weights of {self.checkpoint.name} need",
            "Set model.dtype=bfloat16, or use more devices.",
        )
        return self.checkpoint.weights(like, dtype, split)

    def identity(self) -> dict[str, Any]:
        name, revision = self.checkpoint.name, self.checkpoint.revision
        short = revision.removeprefix("sha256:")[:8]
        return {"name": name, "label": f"{name.rpartition('/')[2]} #{short}", "revision": revision}
