"""Works out a fine-tuning's config on top of that of the model which `train.init_from` names."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from posemb.config import references
from posemb.config.declaring import Change, Flat
from posemb.config.plugin_options import OPTIMIZER, Find, find_plugin
from posemb.config.resolve import Experiment, resolve
from posemb.config.rules import continuation_defaults, objective_of
from posemb.config.schema import DEFAULTS, SOURCE, SOURCES, Settings, change_of
from posemb.data.contamination import Trained
from posemb.data.corpus import Corpus
from posemb.data.tokenizers.base import Tokenizer
from posemb.errors import require
from posemb.models.parameters import Parameters, parameters
from posemb.plugins import Plugin
from posemb.runs import trust
from posemb.runs.checkpoints import Checkpoints
from posemb.runs.corpus import read_trained, stored_tokenizer
from posemb.runs.folder import RunFolder
from posemb.runs.overrides import FINE_TUNING, VARIANT, check_overrides
from posemb.runs.provenance import Origin
from posemb.runs.published import Published
from posemb.runs.stored import Stored, open_weights
from posemb.runs.weights import WeightSource
from posemb.system import console, storage
from posemb.system.user_code import absolute

# Fine-tuning's peak rate is this share of a run's own. A published model does not state its own.
RATE_SHARE, PUBLISHED_RATE = 0.1, 2e-5
TOKENIZER_KEYS = ("data.tokenizer", "data.vocabulary_size")
TOKEN_KEYS = ("data.start_token", "data.special_tokens")
SPLIT_KEYS = ("data.split_by", "data.rows", "data.test_documents", "data.validation_documents")
OBJECTIVE_KEYS = (
    "data.objective",
    "data.packing",
    "data.splice",
    "data.splice_reach",
    "data.mask_rate",
    "data.mean_span",
    "train.source_length",
)


@dataclasses.dataclass(frozen=True)
class Parent:
    settings: Settings
    tokenizer: Tokenizer
    lineage: tuple[Trained, ...]  # the text that it and its ancestors were trained on
    source: WeightSource | None = None  # None if it is only planned, or its child has a checkpoint
    gives_data: bool = False

    def require_same_text(self, child: Experiment) -> None:
        """Refuses text other than the parent's, at the place that its folder names."""
        if self.source and self.gives_data and not child.task:
            settings = self.settings.replace(data={"cache_dir": child.settings.data.cache_dir})
            self.source.corpus(dataclasses.replace(child, settings=settings))

    def weights_for(self, child: Experiment) -> tuple[Parameters, Origin]:
        """The parent's weights, and what the child records of it."""
        assert self.source is not None
        values = self.source.weights(parameters(child.abstract_model()), child.settings.train.fsdp)
        return values, dataclasses.replace(self.source.identity(), config=self.config)

    @property
    def config(self) -> Flat:
        return {
            k: v for k, v in self.settings.flat.items() if not k.startswith(("eval.", "wandb."))
        }


class Planned(NamedTuple):
    """A parent that may have no weights yet, such as an earlier stage."""

    experiment: Experiment
    corpus: Corpus

    def as_parent(self) -> tuple[Parent, Find]:
        settings = self.experiment.settings.replace(eval=DEFAULTS.eval, wandb=DEFAULTS.wandb)
        return Parent(
            settings, self.corpus.tokenizer, self.corpus.trained_digests.lineage
        ), find_plugin


def fine_tuning(
    given: Flat,
    config: Any,
    overrides: Mapping[str, Any] | None,
    folder: RunFolder | None,
    planned: Planned | None,
) -> tuple[Parent, Flat]:
    """Returns the parent and the child's config. `given` is `config` with its `overrides`."""
    wanted = Settings.of(given)
    require(not wanted.model.preset, "train.init_from sets the model. Unset model.preset.")
    require(
        wanted.train.steps or not folder,
        "train.steps is 0. To score a model as it is, use `posemb eval`.",
    )
    name = str(wanted.train.init_from)
    name = name if name.startswith("hf:") else str(storage.locate(name))
    if planned:
        parent, find = planned.as_parent()
    else:
        parent, find = _recorded(folder, name, given) or _opened(folder, name, given)
    trained = parent.settings
    # References can only now follow the parent's keys.
    base, changes = references.layers(config, overrides, trained.flat)
    given = given | base | changes
    given = {
        key: value
        for key, value in given.items()
        if value is not None
        or VARIANT.takes(key)
        or not key.startswith(("model.", *TOKENIZER_KEYS, *TOKEN_KEYS))
    }
    if _names_same_tokenizer(given.get("data.tokenizer"), trained.data.tokenizer):
        del given["data.tokenizer"]
    check_overrides(given, FINE_TUNING, trained, Settings.of(given))
    require(
        wanted.data.start_token in (None, trained.data.start_token)
        or parent.source is None
        or parent.tokenizer.specials.start is not None,
        "This tokenizer has no start token of its own, so data.start_token decides the number of "
        "embeddings. Leave it as it is in train.init_from.",
    )
    # Resolve at the parent's length first, so that it becomes a new method's original length.
    model = resolve(trained, _of_model(given), find).settings.model
    if wanted.data.objective not in (None, "masked_lm"):
        model = model.replace(enhanced_mask_decoder=None)
    own = {key: value for key, value in given.items() if not key.startswith("model.")}
    child = _of_model(trained.replace(model=model).flat) | _inherited(trained, own) | own
    child["data.objective"] = objective_of(Settings.of(child), trained.data.objective)
    order = trained.train.data_order or 0
    if trained.train.steps and wanted.train.data_order is None:
        child["train.data_order"] = order + 1
    elif trained.train.steps and (wanted.seed, wanted.train.data_order) == (trained.seed, order):
        console.note_once(
            f"Warning: train.data_order={order} repeats the parent's first batches. Raise it."
        )
    parent = dataclasses.replace(parent, gives_data=not _sources_in(own))
    return parent, child | {"train.init_from": name}


def _of_model(flat: Flat) -> Flat:
    return {key: value for key, value in flat.items() if key.startswith("model.")}


def _sources_in(flat: Flat) -> set[str]:
    return {*dict(flat.get(SOURCES) or ()), *filter(None, [flat.get(SOURCE)])}


def _names_same_tokenizer(given: str | None, trained: str) -> bool:
    """A hub's name is stored with its revision, and a path as an absolute one."""
    return given is not None and (
        given == trained.partition("@")[0] or os.path.abspath(os.path.expanduser(given)) == trained
    )


def _inherited(trained: Settings, own: Flat) -> Flat:
    """The defaults, outside `model`, that a child with the keys `own` takes from its parent."""
    keys, is_run = ["train.length", *TOKENIZER_KEYS, *TOKEN_KEYS], trained.train.steps > 0
    if not _sources_in(own):
        require(
            is_run,
            "A published model's training data is unknown. Set data.source to a text to train on.",
        )
        keeps_objective = own.get("data.objective") in (None, trained.data.objective)
        keys += [
            key
            for key in trained.flat
            if key.startswith(("data.", *OBJECTIVE_KEYS))
            and change_of(key) != Change.ANY_TIME
            and (keeps_objective or key not in OBJECTIVE_KEYS)
        ]
    elif is_run and _sources_in(own) & trained.data.weights.keys():
        keys += SPLIT_KEYS  # or its test text was trained on
    if is_run and trained.data.objective == "continuation":  # it keeps a new model's defaults
        defaults = continuation_defaults(Settings.of(own).train)
        keys += [f"train.{k}" for k, v in defaults.items() if getattr(trained.train, k) == v]
    # Rounded, so that it is 3e-4 and not 3.0000001e-4.
    rate = float(f"{RATE_SHARE * trained.train.learning_rate:.12g}") if is_run else PUBLISHED_RATE
    return {key: trained.get(key) for key in keys} | {"train.learning_rate": rate}


def _opened(folder: RunFolder | None, name: str, given: Flat) -> tuple[Parent, Find]:
    source = open_weights(name)
    require(
        not (folder and isinstance(source, Stored) and source.folder.path == folder.path),
        "A run cannot start from itself. Choose another workdir.",
    )
    settings = source.saved
    if isinstance(source, Published):
        source.use_tokenizer(given.get("data.tokenizer"))
        settings = source.experiment({}).settings
    settings = settings.replace(eval=DEFAULTS.eval, wandb=DEFAULTS.wandb)
    named = {key: value for key, value in given.items() if key.startswith(("model.", SOURCE))}
    return Parent(settings, source.tokenizer, source.trained.lineage, source), source.finder(named)


def _recorded(folder: RunFolder | None, name: str, given: Flat) -> tuple[Parent, Find] | None:
    """The parent as its child recorded it, if the child has a checkpoint and no longer needs it."""
    if not (folder and folder.holds_run and Checkpoints(folder.path).steps()):
        return None
    settings, provenance = folder.read()
    if not (provenance.parent and provenance.parent.config) or settings.train.init_from != name:
        return None
    named = {spec for _, spec in trust.code_in(given)}

    def find(role: str, spec: str) -> Plugin | None:
        if role == OPTIMIZER:
            return None  # trained weights need none
        if absolute(spec) not in named and (code := folder.code_outside(spec)):
            trust.require_own(code, "To allow it, read it and then name it in the config.")
        return folder.find(role, spec)

    trained, lineage = Settings.of(provenance.parent.config), read_trained(folder.path).inherited
    return Parent(trained, stored_tokenizer(folder.path), lineage), find
