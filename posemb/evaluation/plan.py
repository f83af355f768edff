"""Settles the evaluation's text and targets, so that a bad request fails before any training."""

import dataclasses
from collections.abc import Collection

from posemb import console
from posemb.config.settings import Settings
from posemb.data.corpus import Corpus
from posemb.data.sources import read_documents
from posemb.errors import require
from posemb.evaluation.protocols import FixedTargets, Nonoverlapping, Text, say_if_short


@dataclasses.dataclass(frozen=True)
class Plan:
    lengths: tuple[int, ...]
    protocols: dict[str, FixedTargets | Nonoverlapping]
    by_position: Nonoverlapping | None


def plan_evaluation(settings: Settings, corpus: Corpus | None, trained: Collection[str]) -> Plan:
    """`trained` holds the training documents' digests. An eval_source needs no `corpus`."""
    options, source = settings.eval, settings.data.eval_source
    assert options.lengths is not None
    if source is None:
        assert corpus is not None
        documents, what = corpus.splits[options.split], str(options.split)
    else:
        documents, what = read_documents(source), "evaluation"
        seen = {digest[:16] for digest in trained}
        for document in documents:
            require(
                document.digest[:16] not in seen,
                f"{document.name} in data.eval_source is also training text. Take it out.",
            )
    longest = options.lengths[-1]
    text = Text(documents, longest, what, "eval.lengths")
    console.note_once(
        f"{len(text.documents)} of {len(documents)} {what} documents reach length {longest}."
    )
    protocols: dict[str, FixedTargets | Nonoverlapping] = {}
    for name in options.protocols:
        if name == "fixed_targets":
            per_window = options.targets_per_window or max(options.lengths[0] // 4, 1)
            protocols[name] = FixedTargets(text, options.targets, per_window)
        else:
            protocols[name] = Nonoverlapping(text, options.targets)
        say_if_short(name, protocols[name].count, options.targets, "eval.targets")
    by_position = None
    if options.position_windows:
        by_position = Nonoverlapping(text, options.position_windows * longest)
        found = len(by_position.starts)
        say_if_short("Loss by position", found, options.position_windows, "eval.position_windows")
    return Plan(options.lengths, protocols, by_position)


def plan_validation(settings: Settings, corpus: Corpus) -> Nonoverlapping:
    train = settings.train
    text = Text(corpus.splits["validation"], train.length, "validation", "train.length")
    targets = Nonoverlapping(text, train.validation_targets)
    say_if_short("Validation", targets.count, train.validation_targets, "train.validation_targets")
    return targets
