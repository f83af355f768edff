"""Opens a saved run or a published model, with overrides on top of its config."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

from posemb.config.declaring import Flat
from posemb.config.load import checked
from posemb.config.plugin_options import EVALUATOR_KEYS
from posemb.config.resolve import Experiment
from posemb.config.rules import completed
from posemb.config.schema import KEYS, Settings
from posemb.data.tokenizers.base import Tokenizer
from posemb.evaluation.evaluator import EVALUATORS
from posemb.models.parameters import Parameters, parameters, rebuilder
from posemb.models.transformer import Transformer
from posemb.plugins import name_of
from posemb.runs import trust
from posemb.runs.corpus import require_same_tokenizer
from posemb.runs.overrides import EVALUATION, LOADING, OF_PUBLISHED, Use, check_overrides
from posemb.runs.published import Published
from posemb.runs.scaling import require_scaling_kept
from posemb.runs.stored import Stored, open_weights
from posemb.runs.variants import Variant, variants_of
from posemb.runs.weights import WeightSource
from posemb.system import console


@dataclasses.dataclass(frozen=True)
class LoadedModel:
    """A saved or published model with checked overrides. Its weights are read on first use."""

    origin: WeightSource
    experiment: Experiment  # as asked for, before `eval.mask` is applied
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
            steps = self.origin.saved.train.steps
            console.note(f"This run is unfinished: using step {self.origin.step} of {steps}.")
        return values

    @property
    def unfinished(self) -> bool:
        return self.origin.step not in (None, self.origin.saved.train.steps)

    @property
    def model(self) -> Transformer:
        return rebuilder(self.variants[0].experiment.abstract_model())(self.values)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """It reads text as this model does, and its `start_ids` are this model's."""
        assert self.experiment.tokenizer is not None
        return self.experiment.tokenizer.bound(self.experiment.as_evaluated.opening)

    @property
    def start_token(self) -> int | None:
        """The token that opens a text or, for a model that answers, follows the prompt."""
        objective, tokenizer = self.experiment.objective, self.origin.tokenizer
        if objective.start_token:
            return objective.opening
        if not objective.continues:
            return objective.start
        return tokenizer.metadata.generation.get("bos_token_id", tokenizer.specials.start)

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The tokens that end generation: the objective's, and those of any published ancestor."""
        objective, tokenizer = self.experiment.objective, self.origin.tokenizer
        metadata = tokenizer.metadata
        ends = metadata.end_tokens if metadata.generation else (tokenizer.specials.end,)
        own = None if objective.continues else objective.end
        return tuple(dict.fromkeys(token for token in (*ends, own) if token is not None))


def open_for_evaluation(origin: WeightSource, changes: Flat) -> LoadedModel:
    trust.allow_datasets(changes)
    trained, given, use = origin.saved, changes, EVALUATION
    if isinstance(origin, Published):
        origin.describe(changes)
        trained, given, use = (
            origin.experiment({}).settings,
            origin.with_defaults(changes),
            OF_PUBLISHED,
        )
    origin.saved = _without_unlisted_options(origin.saved, Settings.of(changes).eval.protocols)
    wanted = completed(Settings.of(origin.saved.flat | given))
    check_overrides(changes.keys() & KEYS, use, trained, wanted)
    if isinstance(origin, Stored) and wanted.data.tokenizer != trained.data.tokenizer:
        require_same_tokenizer(origin.folder.path, origin.tokenizer, wanted.data.tokenizer)
    experiment = origin.experiment(changes).with_tokenizer(origin.tokenizer)
    # Only their plug-in knows the defaults of options.
    check_overrides(changes.keys() - KEYS, use, trained, experiment.settings)
    variants = variants_of(experiment, trained.model, origin.code_digests)
    for variant in variants:
        require_scaling_kept(trained, variant.experiment)
    return LoadedModel(origin, experiment, variants, changes)


def _without_unlisted_options(saved: Settings, protocols: tuple[str, ...] | None) -> Settings:
    """Leaves out the options and keys of the evaluators that are not asked for now."""
    listed = [name_of(spec) for spec in protocols or saved.eval.protocols or ()]
    options = {
        k: v for k, v in saved.eval.protocol_options.items() if k.partition(".")[0] in listed
    }
    changes: Flat = {"protocol_options": options}
    if set(listed) <= set(EVALUATORS.names):
        read = {key for name in listed for key in EVALUATORS.built_in(name).reads_keys}
        changes |= dict.fromkeys(set(EVALUATOR_KEYS) - read) if protocols else {}
    return saved.replace(eval=changes)


def open_model(
    spec: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    use_stored_method: bool = False,
    use: Use = LOADING,
) -> LoadedModel:
    """Opens a model to run it, and not to evaluate it."""
    changes = checked(overrides or {})
    check_overrides(changes, use)
    origin = open_weights(spec, use_stored_method)
    # A saved config's own mask, variants and protocols are for its evaluation.
    unset = dict.fromkeys(("mask", "protocols", *EVALUATOR_KEYS))
    origin.saved = origin.saved.replace(eval=unset | {"variants": {}, "protocol_options": {}})
    return open_for_evaluation(origin, changes)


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
    loaded = open_model(workdir, overrides, use_stored_method)
    return loaded.model, loaded.tokenizer
