"""Settles the evaluation's examples, so that a bad request fails before any training."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from posemb.config.objective import objective_of, source_of
from posemb.config.settings import Settings
from posemb.data.batches import fitting_pairs
from posemb.data.corpus import Corpus
from posemb.data.pairs import Pair, PairFiles, say_left_out
from posemb.data.sources import Document, read_documents
from posemb.errors import require
from posemb.evaluation import on_answers
from posemb.evaluation.on_text import OnText
from posemb.evaluation.protocols import Nonoverlapping, say_if_short
from posemb.evaluation.series import Examples, Made, Series

CONTROL, CONTROLLED = "shuffled_source", "source_length"


@dataclasses.dataclass(frozen=True)
class Plan:
    lengths: tuple[int, ...]
    protocols: dict[str, Series]
    by_position: Nonoverlapping | None = None


def plan_evaluation(settings: Settings, corpus: Corpus | None, trained: Collection[str]) -> Plan:
    """`trained` holds the training data's digests. An eval_source needs no `corpus`."""
    options, objective = settings.eval, objective_of(settings)
    lengths, names = options.lengths, options.protocols
    assert lengths is not None
    assert names is not None
    series: dict[str, Series]
    plain = [name for name in names if name != CONTROL]
    seen, by_position = {digest[:16] for digest in trained}, None
    if objective.task:
        series = {
            names[0]: on_answers.task_series(
                objective, options.split, options.examples or 0, lengths
            )
        }
    elif objective.name == "pairs":
        pairs = _pairs(settings, corpus, seen)
        series = {
            n: on_answers.pair_series(objective, pairs, n.removesuffix("_length"), lengths)
            for n in plain
        }
    else:
        split = "evaluation" if settings.data.eval_source else options.split
        on_text = OnText(
            objective,
            _documents(settings, corpus, seen),
            split,
            lengths,
            options.targets or 0,
            options.targets_per_window,
        )
        series = {name: on_text.series(name) for name in plain}
        if windows := options.position_windows:
            by_position = Nonoverlapping(on_text.text(), windows * lengths[-1])
            say_if_short(
                "Loss by position", len(by_position.starts), windows, "eval.position_windows"
            )
    if CONTROL in names:
        series[CONTROL] = _shuffled(series[CONTROLLED])
    return Plan(lengths, series, by_position)


def _shuffled(series: Series) -> Series:
    def at(length: int) -> Made:
        examples = series.at(length)
        assert isinstance(examples, Made)
        return examples.with_shuffled_sources()

    return dataclasses.replace(series, at=at)


def _documents(settings: Settings, corpus: Corpus | None, seen: set[str]) -> list[Document]:
    if settings.data.eval_source is None:
        assert corpus is not None
        return corpus.splits[settings.eval.split]
    documents = read_documents(settings.data.eval_source)
    for document in documents:
        require(
            document.digest[:16] not in seen,
            f"{document.name} in data.eval_source is also training text. Take it out.",
        )
    return documents


def _pairs(settings: Settings, corpus: Corpus | None, seen: set[str]) -> list[Pair]:
    if settings.data.eval_source is None:
        assert corpus is not None
        pairs = corpus.pairs[settings.eval.split]
        require(
            pairs,
            f"No pair falls in the {settings.eval.split} split. Add some, or set data.eval_source.",
        )
        return pairs
    files = source_of(settings, for_evaluation=True)
    assert isinstance(files, PairFiles)
    pairs = files.read()
    say_left_out(
        "of data.eval_source that were trained on", [p.line for p in pairs if p.digest[:16] in seen]
    )
    unseen = [pair for pair in pairs if pair.digest[:16] not in seen]
    require(unseen, "Every pair of data.eval_source was trained on. Choose other pairs.")
    return unseen


def plan_validation(settings: Settings, corpus: Corpus) -> Examples:
    """About `train.validation_targets` targets, at the training lengths."""
    objective, wanted = objective_of(settings), settings.train.validation_targets
    if objective.task:
        count = -(-wanted // objective.length)  # an answer may be a single token, so count prompts
        return on_answers.of_task(
            objective, "validation", count, objective.task.kind.shortest, objective.length
        )
    if objective.name == "pairs":
        pairs = fitting_pairs(corpus.pairs["validation"], objective, "validation")
        return on_answers.of_pairs(objective, list(_spread(pairs, wanted)))
    length = objective.source_length or objective.length
    protocol, per_window = "source_length", None
    if objective.name == "causal_lm":
        protocol = "nonoverlapping"
    elif objective.name == "continuation":
        per_window = objective.length
    elif objective.name == "masked_lm":
        per_window = max(int(objective.mask_rate * length), 1)
    keys = ("train.length", "train.validation_targets")
    on_text = OnText(
        objective, corpus.splits["validation"], "validation", (length,), wanted, per_window, keys
    )
    return on_text.series(protocol).at(length)


def _spread(pairs: list[Pair], targets: int) -> Sequence[Pair]:
    available = sum(len(pair.target) + 1 for pair in pairs)
    count = min(-(-len(pairs) * targets // available), len(pairs))
    return [pairs[i] for i in np.arange(count) * len(pairs) // count]
