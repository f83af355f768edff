"""What a training command asks for: its experiment, its folder and any parent model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from posemb.config import references
from posemb.config.declaring import Flat
from posemb.config.resolve import Experiment, resolve
from posemb.config.schema import Settings
from posemb.data.corpus import Corpus
from posemb.experiment.finetune import Parent, Planned, fine_tuning
from posemb.runs import trust
from posemb.runs.corpus import prepare_corpus
from posemb.runs.folder import RunFolder
from posemb.tracking import client


@dataclasses.dataclass(frozen=True)
class Request:
    experiment: Experiment
    folder: RunFolder | None = None
    parent: Parent | None = None
    given: Flat = dataclasses.field(default_factory=dict)  # the keys that the user set
    earlier_keys: frozenset[str] = frozenset()  # the names of those that they set in earlier stages
    is_scored: bool = True  # an earlier stage is not

    @classmethod
    def of(
        cls,
        config: Any,
        overrides: Mapping[str, Any] | None = None,
        folder: RunFolder | None = None,
        planned: Planned | None = None,
    ) -> "Request":
        base, changes = references.layers(config, overrides, parent={})
        if folder:
            base |= client.destination(base | changes)
        parent, given = None, base | changes
        trust.allow_datasets(given)
        if Settings.of(given).train.init_from:
            parent, base = fine_tuning(given, config, overrides, folder, planned)
            changes = {}
        return cls(
            folder.resolve(base, changes) if folder else resolve(base, changes),
            folder,
            parent,
            given,
        )

    def corpus(self) -> Corpus:
        if self.parent:
            self.parent.require_same_text(self.experiment)
        path = self.folder.path if self.folder else None
        tokenizer = self.parent.tokenizer if self.parent else None
        return prepare_corpus(self.experiment.settings, path, tokenizer, self.experiment.task)

    def after_parent(self, corpus: Corpus) -> Corpus:
        """Adds the parent's training text to the corpus's record, so that none is scored."""
        if self.parent is None:
            return corpus
        trained = corpus.trained_digests.after(self.parent.lineage)
        return dataclasses.replace(corpus, trained_digests=trained)
