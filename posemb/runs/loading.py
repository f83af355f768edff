"""Opens a saved run or a published model, with overrides on top of its config."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

from posemb import console
from posemb.config import keys
from posemb.config.data_keys import FREE_DATA_KEYS, SOURCE_KEYS
from posemb.config.experiment import Experiment
from posemb.config.keys import Flat
from posemb.config.settings import FREE_PREFIXES, Settings
from posemb.config.validation import completed
from posemb.data.tokenizers.base import Tokenizer
from posemb.errors import require
from posemb.models.parameters import Parameters, parameters, rebuilder
from posemb.models.transformer import Transformer
from posemb.runs.corpus import require_same_tokenizer
from posemb.runs.origin import Origin, Published, Stored, open_origin
from posemb.runs.variants import Variant, variants_of, varies_the_model

CHANGEABLE = (
    *FREE_DATA_KEYS,
    *FREE_PREFIXES,
    *SOURCE_KEYS,
    "train.fsdp",
    "model.attention_backend",
)


@dataclasses.dataclass(frozen=True)
class Opened:
    """Making one checks the request. The weights are read when they are first needed."""

    origin: Origin
    asked: Experiment
    variants: list[Variant]

    @functools.cached_property
    def values(self) -> Parameters:
        experiment = self.variants[0].experiment
        dtypes = {variant.experiment.settings.model.dtype for variant in self.variants}
        values = self.origin.weights(
            parameters(experiment.outline()),
            experiment.settings.train.fsdp,
            "float32" if "float32" in dtypes else "bfloat16",
        )
        if self.unfinished:
            steps = self.origin.saved["train.steps"]
            console.note(f"This run is unfinished: using step {self.origin.step} of {steps}.")
        return values

    @property
    def unfinished(self) -> bool:
        return self.origin.step not in (None, self.origin.saved["train.steps"])

    @property
    def model(self) -> Transformer:
        return rebuilder(self.variants[0].experiment.outline())(self.values)


def opened(origin: Origin, changes: Flat) -> Opened:
    trained = origin.experiment({}).flat if isinstance(origin, Published) else origin.saved
    wanted = completed(keys.flatten(Settings()) | origin.saved | changes)
    for key in changes:
        # No data of a published model's is known, so any may be chosen.
        is_data = isinstance(origin, Published) and key.startswith("data.")
        is_free = is_data or key.startswith(CHANGEABLE) or varies_the_model(key)
        require(
            is_free or wanted[key] == trained[key],
            f"{key} was fixed when this model was trained. Unset it, or train a new run.",
        )
    if wanted["data.tokenizer"] != trained["data.tokenizer"]:
        require(isinstance(origin, Stored), "A published model has its own tokenizer. Unset yours.")
        assert isinstance(origin, Stored)
        require_same_tokenizer(origin.folder.path, origin.tokenizer, wanted["data.tokenizer"])
    asked = origin.experiment(changes).with_tokenizer(origin.tokenizer)
    return Opened(origin, asked, variants_of(asked, trained, origin.code_digests))


def open_model(
    spec: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    use_stored_method: bool = False,
    also: tuple[str, ...] = (),
) -> Opened:
    """Not for evaluation, so only the keys that shape the model, and `also`, apply."""
    changes = keys.checked(overrides or {})
    for key in changes:
        require(
            key.startswith("model.") or key in ("eval.mask", *also),
            f"{key} has no effect on a loaded model. Remove it.",
        )
    origin = open_origin(spec, use_stored_method)
    # A saved config's own mask and variants are for its evaluation.
    origin.saved = {k: v for k, v in origin.saved.items() if not k.startswith("eval.variants.")}
    return opened(origin, {"eval.mask": None} | changes)


def load(
    workdir: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    use_stored_method: bool = False,
) -> tuple[Transformer, Tokenizer]:
    """The model and tokenizer of a run, of `hf:NAME` or of a checkpoint's folder.

    `overrides` maps dotted `model.*` keys, or `eval.mask`, to values.
    """
    found = open_model(workdir, overrides, use_stored_method)
    return found.model, found.origin.tokenizer
