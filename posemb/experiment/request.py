"""Resolves a training config, on top of the parent model's config when fine-tuning."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from posemb import storage
from posemb.config import keys, lookup, references, tokens
from posemb.config.data_keys import FREE_DATA_KEYS
from posemb.config.experiment import Experiment, resolve
from posemb.config.keys import Flat
from posemb.config.objective import objective_of
from posemb.config.schema import Settings
from posemb.data.corpus import Corpus
from posemb.data.tokenizers.base import Tokenizer
from posemb.errors import require
from posemb.models.parameters import Parameters, parameters
from posemb.plugins import Plugin
from posemb.runs import trust, wandb_client
from posemb.runs.checkpoints import Checkpoints
from posemb.runs.corpus import prepare_corpus, read_trained, stored_tokenizer
from posemb.runs.folder import RunFolder
from posemb.runs.published import Published
from posemb.runs.stored import Stored, open_weights
from posemb.runs.variants import varies_the_model
from posemb.runs.weights import WeightSource, model_keys
from posemb.user_code import absolute

INIT_FROM = "train.init_from"
TOKENIZER_KEYS = ("data.tokenizer", "data.vocabulary_size")
# Fine-tuning may change these `model.*` keys, as well as the position method and the mask.
RETUNABLE = (
    "dropout",
    "attention_dropout",
    "attention_scale",
    "balance_weight",
    "remat",
    "attention_backend",
)
# Fine-tuning's peak rate is this share of a run's own. A published model does not state its own.
RATE_SHARE, PUBLISHED_RATE = 0.1, 2e-5
SPLIT_KEYS = ("data.split_by", "data.rows", "data.test_documents", "data.validation_documents")
OBJECTIVE_KEYS = ("data.objective", "data.packing", "data.mask_rate", "data.mean_span")


@dataclasses.dataclass(frozen=True)
class Request:
    experiment: Experiment
    folder: RunFolder | None = None
    origin: WeightSource | None = None  # the parent, unless the run has its own checkpoint
    parent_config: Flat | None = None
    inherits_data: bool = False

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The parent model's tokenizer, if there is a parent."""
        if self.origin:
            return self.origin.tokenizer
        if self.parent_config is None:
            return None
        assert self.folder is not None
        return stored_tokenizer(self.folder.path)

    def corpus(self) -> Corpus:
        if self.origin and self.inherits_data and not self.experiment.task:
            # This refuses text other than the parent's, at the place that its folder names.
            cache = {"data.cache_dir": self.experiment.settings.data.cache_dir}
            settings = keys.to_settings(self.origin.saved | cache)
            self.origin.corpus(dataclasses.replace(self.experiment, settings=settings))
        path = self.folder and self.folder.path
        return prepare_corpus(self.experiment.settings, path, self.tokenizer, self.experiment.task)

    def inherit(self, experiment: Experiment) -> tuple[Parameters, dict[str, Any]]:
        """The parent's weights, and what the child records of it."""
        assert self.origin is not None
        like, split = parameters(experiment.abstract_model()), experiment.settings.train.fsdp
        values = self.origin.weights(like, split)
        return values, self.origin.identity() | {"config": self.parent_config}

    def after_parent(self, corpus: Corpus) -> Corpus:
        """Adds the parent's training text to the corpus's record, so that none is scored."""
        if self.origin is None:
            if self.parent_config is None:
                return corpus
            assert self.folder is not None
            inherited = read_trained(self.folder.path).inherited
        else:
            inherited = self.origin.trained.lineage
        return dataclasses.replace(corpus, trained_digests=corpus.trained_digests.after(inherited))


def request(config: Any, overrides: Mapping[str, Any] | None, folder: RunFolder | None) -> Request:
    base, changes = references.layers(config, overrides, parent={})  # again below, with a parent
    if folder:
        base |= wandb_client.destination(base | changes)
    given = base | changes
    if not given.get(INIT_FROM):
        return Request(folder.resolve(base, changes) if folder else resolve(base, changes), folder)
    require(not given.get("model.preset"), "train.init_from sets the model. Unset model.preset.")
    name = given[INIT_FROM]
    name = name if name.startswith("hf:") else str(storage.locate(name))
    origin, parent = None, _resumed_parent(folder, name)
    wanted = model_keys(given)
    if parent is None:
        origin = open_weights(name)
        require(
            not (folder and isinstance(origin, Stored) and origin.folder.path == folder.path),
            "A run cannot start from itself. Choose another workdir.",
        )
        if isinstance(origin, Published):
            origin.use_tokenizer(given.get("data.tokenizer"))
        trained = origin.experiment({}).flat if not isinstance(origin, Stored) else origin.saved
        parent = {k: v for k, v in trained.items() if not k.startswith(("eval.", "wandb."))}
        find = origin.finder(wanted | {k: v for k, v in given.items() if k == "data.source"})
    else:
        assert folder is not None
        find = _finder_for_resumed(folder, given)
    given |= references.layers(config, overrides, parent)[0] | changes
    wanted = model_keys(given)
    _refuse_other_model(parent, wanted, given)
    # Resolve at the parent's length first, so that it becomes a new method's original length.
    changed = resolve(
        parent, {k: v for k, v in wanted.items() if v is not None or varies_the_model(k)}, find
    ).flat
    own = {key: value for key, value in given.items() if not key.startswith("model.")}
    inherited = {key: parent[key] for key in (*TOKENIZER_KEYS, "train.length")}
    own = {key: value for key, value in own.items() if value is not None or key not in tokens.KEYS}
    inherited |= {key: parent.get(key) for key in tokens.KEYS}
    require(
        own.get("train.steps") != 0 or not folder,
        "train.steps is 0. To score a model as it is, use `posemb eval`.",
    )
    require(
        inherited["data.start_token"] == own.get("data.start_token", inherited["data.start_token"])
        or origin is None
        or origin.tokenizer.specials.start is not None,
        "This tokenizer has no start token of its own, so data.start_token decides the number of "
        "embeddings. Leave it as it is in train.init_from.",
    )
    if own.get("data.objective") not in (None, "masked_lm"):
        changed["model.enhanced_mask_decoder"] = None
    inherited["train.learning_rate"] = _default_rate(parent)
    if "data.source" not in own:
        inherited = _data_of(parent, own) | inherited
    elif parent["train.steps"] and own["data.source"] == parent["data.source"]:
        inherited |= {key: parent[key] for key in SPLIT_KEYS}  # or its test text was trained on
    flat = (
        model_keys(changed)
        | inherited
        | own
        | {k: parent[k] for k in TOKENIZER_KEYS}
        | {INIT_FROM: name}
    )
    flat["data.objective"] = objective_of(keys.flatten(Settings()) | flat, parent["data.objective"])
    experiment = folder.resolve(flat) if folder else resolve(flat)
    return Request(experiment, folder, origin, parent, inherits_data="data.source" not in own)


def _default_rate(parent: Flat) -> float:
    if not parent["train.steps"]:
        return PUBLISHED_RATE
    return float(f"{RATE_SHARE * parent['train.learning_rate']:.12g}")  # 3e-4, not 3.0000001e-4


def _data_of(parent: Flat, own: Flat) -> Flat:
    """The keys that say what the parent was trained on."""
    require(
        parent["train.steps"],
        "A published model's training data is unknown. Set data.source to the text to train on.",
    )
    left_out = FREE_DATA_KEYS
    if own.get("data.objective") not in (None, parent["data.objective"]):
        left_out += (*OBJECTIVE_KEYS, "train.source_length")
    return {
        key: value
        for key, value in parent.items()
        if key.startswith(("data.", "train.source_length")) and key not in left_out
    }


def _finder_for_resumed(folder: RunFolder, given: Flat) -> lookup.Find:
    """Loads the plug-ins of a parent's config as the run recorded it."""
    named = {spec for _, spec in trust.code_in(given)}

    def find(role: str, spec: str) -> Plugin | None:
        if role == lookup.OPTIMIZER:
            return None  # trained weights need none
        if absolute(spec) not in named and (code := folder.code_outside(spec)):
            trust.require_own(code, "To allow it, read it and then name it in the config.")
        return folder.find(role, spec)

    return find


def _resumed_parent(folder: RunFolder | None, name: str) -> Flat | None:
    """The parent's recorded config, if the run has a checkpoint and no longer needs the parent."""
    if not (folder and folder.holds_run and Checkpoints(folder.path).steps()):
        return None
    parent = folder.provenance()["parent"]
    if not parent or folder.config()[INIT_FROM] != name:
        return None
    return model_keys(keys.flatten(Settings())) | parent["config"]


def _refuse_other_model(parent: Flat, wanted: Flat, given: Flat) -> None:
    fixed = {
        key: value
        for key, value in wanted.items()
        if not varies_the_model(key)
        and key.removeprefix("model.") not in RETUNABLE
        and value is not None
    }
    fixed |= {key: given[key] for key in TOKENIZER_KEYS if given.get(key) is not None}
    for key, value in fixed.items():
        # A hub's name is stored with its revision.
        same = parent[key] == value or str(parent[key]).partition("@")[0] == value
        same = same or (key == "data.tokenizer" and parent[key] == os.path.abspath(value))
        require(
            same,
            f"{key} is {parent[key]!r} in train.init_from, and its weights need that. Unset it.",
        )
