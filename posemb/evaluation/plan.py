"""Settles the evaluation's examples, so that a bad request fails before any training."""

import dataclasses

import numpy as np

from posemb import console, mesh
from posemb.config.objective import RETRIEVAL, objective_of, source_of
from posemb.config.settings import Settings
from posemb.data.batches import fitting_pairs
from posemb.data.cache import Cache
from posemb.data.corpus import Corpus
from posemb.data.documents import Documents, Pairs
from posemb.data.reading import read_source
from posemb.data.sources import Source
from posemb.data.tokenising import tokenised, tokenised_pairs
from posemb.data.tokenizers.base import Tokenizer
from posemb.data.trained import Trained
from posemb.errors import UsageError, require
from posemb.evaluation import on_answers
from posemb.evaluation.on_text import OnText
from posemb.evaluation.protocols import FixedTargets, Nonoverlapping, say_if_short
from posemb.evaluation.retrieval import Retrieval
from posemb.evaluation.series import Examples, Made, Series

CONTROL, CONTROLLED = "shuffled_source", "source_length"
RETRIEVAL_EXAMPLES = 40
PROBLEM_BYTES = 150  # the least that Python holds for one, beside its text


@dataclasses.dataclass(frozen=True)
class Plan:
    lengths: tuple[int, ...]
    protocols: dict[str, Series]
    tokenizer: Tokenizer
    data: Documents | Pairs | None  # what the examples' `documents` number; a task has none
    by_position: Nonoverlapping | None = None
    diagnosed: FixedTargets | None = None


def reads_data(settings: Settings) -> bool:
    """Tasks and retrieval write their own examples."""
    options = settings.eval
    on_text = set(options.protocols or ()) - set(RETRIEVAL)
    windows = options.position_windows or options.diagnostic_windows
    return settings.data.objective != "task" and bool(on_text or windows)


def plan_evaluation(
    settings: Settings,
    corpus: Corpus | None,
    trained: Trained | None = None,
    tokenizer: Tokenizer | None = None,
) -> Plan:
    """An eval_source needs no `corpus`, only a `tokenizer`. `trained` is what it must avoid."""
    tokenizer = corpus.tokenizer if corpus else tokenizer
    assert tokenizer is not None
    options, objective = settings.eval, objective_of(settings, tokenizer)
    lengths, names = options.lengths, options.protocols
    assert lengths is not None
    assert names is not None
    series: dict[str, Series]
    plain = [name for name in names if name not in (CONTROL, *RETRIEVAL)]
    by_position = diagnosed = None
    require(
        not options.start_token or tokenizer.specials.start is not None,
        "This tokenizer has no start token. Unset eval.start_token.",
    )
    data = (
        _data(settings, corpus, trained or Trained(), tokenizer) if reads_data(settings) else None
    )
    if objective.task:
        _require_room(options.examples or 0, lengths, "eval.examples or eval.lengths")
        series = {
            names[0]: on_answers.task_series(
                objective, options.split, options.examples or 0, lengths
            )
        }
    elif data is None:
        series = {}
    elif isinstance(data, Pairs):
        series = {
            n: on_answers.pair_series(objective, data, n.removesuffix("_length"), lengths)
            for n in plain
        }
    else:
        split = "evaluation" if settings.data.eval_source else options.split
        on_text = OnText(
            objective,
            data,
            split,
            lengths,
            options.targets or 0,
            options.targets_per_window,
            stride=options.stride,
        )
        series = {name: on_text.series(name) for name in plain}
        if windows := options.position_windows:
            by_position = Nonoverlapping(on_text.text(), windows * lengths[-1])
            say_if_short(
                "Loss by position", len(by_position.starts), windows, "eval.position_windows"
            )
        if windows := options.diagnostic_windows:
            last = on_text.per_window
            diagnosed = FixedTargets(on_text.text(), windows * last, last)
            say_if_short("Diagnosis", len(diagnosed.ends), windows, "eval.diagnostic_windows")
    for name in filter(RETRIEVAL.__contains__, names):
        _require_room(options.examples or 0, (0,), "eval.examples")  # its filler is made as needed
        retrieval = Retrieval(name, tokenizer, options.examples or RETRIEVAL_EXAMPLES)
        series[name] = retrieval.series(lengths, objective.length)
    if CONTROL in names:
        series[CONTROL] = _shuffled(series[CONTROLLED])
    return Plan(lengths, series, tokenizer, data, by_position, diagnosed)


def _require_room(count: int, lengths: tuple[int, ...], keys: str) -> None:
    """For `count` problems of each length, which are all drawn before any is scored."""
    needed, room = count * sum(PROBLEM_BYTES + n for n in lengths), mesh.host_bytes()
    require(
        needed <= room,
        f"{count * len(lengths):,} problems need over {needed / 2**30:,.1f} GiB on a host that has "
        f"{room / 2**30:,.1f}. Lower {keys}.",
    )


def _shuffled(series: Series) -> Series:
    def at(length: int) -> Made:
        examples = series.at(length)
        assert isinstance(examples, Made)
        return examples.with_shuffled_sources()

    return dataclasses.replace(series, at=at)


def _data(
    settings: Settings, corpus: Corpus | None, trained: Trained, tokenizer: Tokenizer
) -> Documents | Pairs:
    if settings.data.eval_source:
        return other_data(settings, tokenizer, trained)
    assert corpus is not None
    split = settings.eval.split
    data = (corpus.splits | corpus.pairs)[split]
    require(
        len(data),
        f"Nothing falls in the {split} split. Set data.{split}_documents, or data.eval_source.",
    )
    return data


def other_data(settings: Settings, tokenizer: Tokenizer, trained: Trained) -> Documents | Pairs:
    """The tokens of `data.eval_source`, clear of all that was trained on."""
    source, cache = source_of(settings, for_evaluation=True), Cache.at(settings.data.cache_dir)
    assert isinstance(source, Source)
    stored = read_source(source, cache)
    require(
        stored.of_records or not settings.data.eval_text_key,
        f"data.eval_text_key does nothing for the plain text of {source.location}. Unset it.",
    )
    data, lineage = stored.content, [run.in_full(cache) for run in trained.lineage]
    seen = np.zeros(len(data), bool)
    for run in lineage:
        seen |= np.isin(data.digests, run.digests)
    if isinstance(data, Pairs):
        require(not seen.all(), "Every pair of data.eval_source was trained on. Choose others.")
        data = data.without(seen, "of data.eval_source that were trained on")
    elif seen.any():
        name = data.name(int(seen.argmax()))
        if seen.all() or not stored.of_records:
            raise UsageError(f"{name} in data.eval_source is also training text. Take it out.")
        console.note_once(
            f"Left out {seen.sum():,} record(s) of data.eval_source that were trained on, "
            f"such as {name}."
        )
        data = data.take(~seen)
    for number, run in enumerate(lineage):
        is_own = number == 0 and trained.count
        run.check_passages(data, "evaluation", "the" if is_own else "an earlier run's", cache)
    if isinstance(data, Pairs):
        return tokenised_pairs(data, tokenizer, cache)
    return tokenised(data, tokenizer, cache)


def plan_validation(settings: Settings, corpus: Corpus) -> Examples:
    """About `train.validation_targets` targets, at the training lengths."""
    objective, wanted = objective_of(settings, corpus.tokenizer), settings.train.validation_targets
    if objective.task:
        count = -(-wanted // objective.length)  # an answer may be a single token, so count prompts
        _require_room(count, (objective.length // 2,), "train.validation_targets")
        return on_answers.of_task(
            objective, "validation", count, objective.task.kind.shortest, objective.length
        )
    if objective.name == "pairs":
        pairs = fitting_pairs(corpus.pairs["validation"], objective, "validation")
        count = min(-(-len(pairs) * wanted // (pairs.targets.total + len(pairs))), len(pairs))
        return on_answers.of_pairs(objective, pairs, np.arange(count) * len(pairs) // count)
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
