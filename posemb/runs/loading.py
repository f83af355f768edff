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
from posemb.config.plugin_options import EVALUATOR_KEYS
from posemb.config.schema import FREE_PREFIXES, Settings
from posemb.config.validation import completed
from posemb.data.tokenizers.base import Tokenizer
from posemb.errors import require
from posemb.models.parameters import Parameters, parameters, rebuilder
from posemb.models.transformer import Transformer
from posemb.plugins import name_of
from posemb.runs.corpus import require_same_tokenizer
from posemb.runs.published import Published
from posemb.runs.scaling import require_scaling_kept
from posemb.runs.stored import Stored, open_weights
from posemb.runs.variants import Variant, variants_of, varies_the_model
from posemb.runs.weights import WeightSource

CHANGEABLE = (
    *FREE_DATA_KEYS,
    *FREE_PREFIXES,
    *SOURCE_KEYS,
    "train.fsdp",
    "model.attention_backend",
)
EVALUATION_ONLY = ("eval.variants.", "eval.protocol", *(f"eval.{key}" for key in EVALUATOR_KEYS))
DESCRIBING = ("train.length", "data.tokenizer")  # a published model may misstate or lack these


@dataclasses.dataclass(frozen=True)
class LoadedModel:
    """A saved or published model with checked overrides. Its weights are read on first use."""

    origin: WeightSource
    asked: Experiment
    variants: list[Variant]
    changes: Flat  # what the user set

    @functools.cached_property
    def values(self) -> Parameters:
        experiment = self.variants[0].experiment
        dtypes = {variant.experiment.settings.model.dtype for variant in self.variants}
        values = self.origin.weights(
            parameters(experiment.abstract_model()),
            experiment.settings.train.fsdp,
            "float32" if "float32" in dtypes else "bfloat16",
        )
        if self.unfinished and self.origin.wanted_step is None:
            steps = self.origin.saved["train.steps"]
            console.note(f"This run is unfinished: using step {self.origin.step} of {steps}.")
        return values

    @property
    def unfinished(self) -> bool:
        return self.origin.step not in (None, self.origin.saved["train.steps"])

    @property
    def model(self) -> Transformer:
        return rebuilder(self.variants[0].experiment.abstract_model())(self.values)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """It reads text as this model does, and its `start_ids` are this model's."""
        assert self.asked.tokenizer is not None
        return self.asked.tokenizer.bound(self.asked.as_evaluated.opening)

    @property
    def start_token(self) -> int | None:
        """The token that opens a text or, for a model that answers, follows the prompt."""
        objective, tokenizer = self.asked.objective, self.origin.tokenizer
        if objective.start_token:
            return objective.opening
        if not objective.continues:
            return objective.start
        return tokenizer.metadata.generation.get("bos_token_id", tokenizer.specials.start)

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The tokens that end generation: the objective's, and those of any published ancestor."""
        objective, tokenizer = self.asked.objective, self.origin.tokenizer
        metadata = tokenizer.metadata
        ends = metadata.end_tokens if metadata.generation else (tokenizer.specials.end,)
        own = None if objective.continues else objective.end
        return tuple(dict.fromkeys(token for token in (*ends, own) if token is not None))


def open_for_evaluation(origin: WeightSource, changes: Flat) -> LoadedModel:
    found = _checked(origin, changes)
    return found


def _usable(origin: WeightSource, changes: Flat) -> Flat:
    """The saved config, less the options of protocols that are not asked for now."""
    for key, spec in origin.saved.items():
        is_variant = key.startswith(keys.VARIANTS) and key.endswith("_type") and key not in changes
        if is_variant and spec and isinstance(origin, Stored):
            origin.folder.code_outside(spec)
    listed = (origin.saved | changes).get("eval.protocols") or ()
    kept = tuple(f"{keys.PROTOCOL_OPTIONS}{name_of(spec)}." for spec in listed)
    return {
        key: value
        for key, value in origin.saved.items()
        if key.startswith(kept) or not key.startswith(keys.PROTOCOL_OPTIONS)
    }


def _checked(origin: WeightSource, changes: Flat) -> LoadedModel:
    trained, given = origin.saved, changes
    if isinstance(origin, Published):
        origin.describe(changes)
        trained, given = origin.experiment({}).flat, origin.with_defaults(changes)
    origin.saved = _usable(origin, changes)
    wanted = completed(keys.flatten(Settings()) | origin.saved | given)

    def require_as_trained(now: Flat, of_options: bool) -> None:
        for key in (key for key in changes if key.startswith(keys.OPEN_PREFIXES) == of_options):
            # A published model's training data is unknown, so any data key may be set.
            is_data = isinstance(origin, Published) and key.startswith("data.")
            is_free = is_data or key.startswith(CHANGEABLE) or varies_the_model(key)
            require(
                is_free or now.get(key) == trained.get(key),
                f"{key} was fixed when this model was trained. Unset it, or train a new run.",
            )

    require_as_trained(wanted, of_options=False)
    if isinstance(origin, Stored) and wanted["data.tokenizer"] != trained["data.tokenizer"]:
        require_same_tokenizer(origin.folder.path, origin.tokenizer, wanted["data.tokenizer"])
    asked = origin.experiment(changes).with_tokenizer(origin.tokenizer)
    require_as_trained(asked.flat, of_options=True)  # only their plug-in knows their defaults
    variants = variants_of(asked, trained, origin.code_digests)
    for variant in variants:
        require_scaling_kept(trained, variant.experiment)
    return LoadedModel(origin, asked, variants, changes)


def open_model(
    spec: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    use_stored_method: bool = False,
    also: tuple[str, ...] = (),
) -> LoadedModel:
    """Opens a model to run it. It takes the keys that `load` does, and those in `also`."""
    changes = keys.checked(overrides or {})
    for key in changes:
        require(
            key.startswith("model.") or key in ("eval.mask", *DESCRIBING, *also),
            f"{key} has no effect on a loaded model. Remove it.",
        )
    origin = open_weights(spec, use_stored_method)
    # A saved config's own mask, variants and protocols are for its evaluation.
    origin.saved = {k: v for k, v in origin.saved.items() if not k.startswith(EVALUATION_ONLY)}
    return _checked(origin, {"eval.mask": None} | changes)


def load(
    workdir: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    use_stored_method: bool = False,
) -> tuple[Transformer, Tokenizer]:
    """Load the model and tokenizer of a saved run or a published model.

    It only reads, so it may be called while the run is training, and takes the newest checkpoint.

    Args:
        workdir: A run's folder, `hf:NAME`, or the folder of a Hugging Face checkpoint.
        overrides: Dotted `model.*` keys or `eval.mask`, and their values. They may change the
            position method, its options, the mask and the precision, but not the weights' shapes.
            A published model also takes `train.length` and, if it has none, `data.tokenizer`.
        use_stored_method: Run the copies of user-written files that are stored in the run's
            folder, in place of the originals. Read them first if the folder is someone else's.

    Returns:
        The model, an NNX module that maps `tokens[B, T]` to `logits[B, T, V]`, and its tokenizer.
        The model takes ids as they are, so begin each input with the tokenizer's `start_ids`.
    """
    found = open_model(workdir, overrides, use_stored_method)
    return found.model, found.tokenizer
