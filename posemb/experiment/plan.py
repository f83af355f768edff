"""Builds an experiment's examples for evaluation and validation from its corpus."""

import dataclasses
import functools

import numpy as np

from posemb.config.declaring import under
from posemb.config.plugin_options import EVALUATOR
from posemb.config.resolve import Experiment
from posemb.config.schema import Settings
from posemb.data.batches import fitting_pairs
from posemb.data.cache import Cache, fingerprint
from posemb.data.contamination import Trained
from posemb.data.corpus import Corpus
from posemb.data.documents import Documents, Pairs
from posemb.data.reading import read_source
from posemb.data.tokenizers.base import Tokenizer
from posemb.errors import UsageError, require
from posemb.evaluation import seq2seq_examples
from posemb.evaluation.evaluator import OtherModel, Setup
from posemb.evaluation.examples import Examples, Scores, with_start
from posemb.evaluation.lm_examples import OnText
from posemb.evaluation.plan import Plan, Protocol
from posemb.experiment.recording import scorer_of
from posemb.runs.corpus import source_of
from posemb.runs.loading import open_model
from posemb.runs.stored import Stored


def reads_data(experiment: Experiment) -> bool:
    """Whether evaluation needs a corpus. Tasks and retrieval make their own examples."""
    options = experiment.settings.eval
    windows = options.position_windows or options.diagnostic_windows
    wanted = windows or any(plugin.factory.reads_data for plugin in experiment.evaluators)
    return bool(wanted) and not experiment.task


def unscored(experiment: Experiment) -> Experiment:
    """The experiment of an earlier stage, whose plan is empty and so needs no test text."""
    plugins = {role: p for role, p in experiment.plugins.items() if not role.startswith(EVALUATOR)}
    settings = experiment.settings.replace(eval={"position_windows": 0})
    return dataclasses.replace(experiment, plugins=plugins, settings=settings)


def plan_evaluation(
    experiment: Experiment, corpus: Corpus | None, trained: Trained | None = None
) -> Plan:
    """`corpus` may be None with a data.eval_source, and `trained` text is never scored."""
    settings, tokenizer = experiment.settings, experiment.tokenizer
    options = settings.eval
    assert tokenizer is not None
    assert options.lengths is not None
    objective = experiment.as_evaluated  # fails before any data is read
    data, split = None, "evaluation" if settings.data.eval_source else options.split
    if reads_data(experiment) and settings.data.eval_source:
        data = other_data(settings, tokenizer, trained or Trained())
    elif reads_data(experiment):
        assert corpus is not None
        require(
            any(len(part.corpus.untokenised[split]) for part in corpus.parts),
            f"Nothing falls in the {split} split. Set data.{split}_documents, or data.eval_source.",
        )
        own = corpus.trained_digests.after(trained.inherited if trained else ())
        corpus = dataclasses.replace(corpus, trained_digests=own)
        data = held_out_data(settings, corpus, split, options.only_source)
    sizes = options.targets, options.targets_per_window, options.stride, options.examples
    setup = Setup(
        seq2seq_examples.with_task_options(objective, options.task_options, options.lengths),
        tokenizer,
        data,
        options.lengths,
        split,
        *sizes,
        options.memory_mib,
        cache=Cache.at(settings.data.cache_dir),
        open_model=open_other_model,
    )
    protocols = {
        plugin.name: Protocol.of(plugin, under(options.protocol_options, f"{plugin.name}."), setup)
        for plugin in experiment.evaluators
    }
    return Plan(setup, protocols).with_windows(options.position_windows, options.diagnostic_windows)


def held_out_data(
    settings: Settings, corpus: Corpus, split: str, only: str | None = None
) -> Documents | Pairs:
    """The tokenised test or validation split, without what was trained on.

    A mixture's is that of all its sources together, unless it is `only` that of one.
    """
    cache, cuts = Cache.at(settings.data.cache_dir), settings.data.overlap == "skip"
    is_given = split == "validation" and bool(settings.data.validation_source)
    title = "the text of data.validation_source" if is_given else f"the {split} split"
    scored = []
    for location, _, part in corpus.parts[:1] if is_given else corpus.parts:
        if only in (None, location):
            trained = part.trained_digests.after(corpus.trained_digests.inherited)
            name = f"{title} of {location}" if location and not is_given else title
            whole = part.untokenised[split]
            scored.append(trained.unseen(whole, corpus.tokenizer, name, cache, cuts, not is_given))
    if len(scored) == 1:
        return scored[0]
    joined = Documents.joined([one for one in scored if isinstance(one, Documents)])
    # A document that two sources hold out is scored once.
    return joined.take(np.sort(np.unique(joined.digests, return_index=True)[1]))


def other_data(settings: Settings, tokenizer: Tokenizer, trained: Trained) -> Documents | Pairs:
    """Tokenises `data.eval_source`, without what was trained on."""
    source, cache = source_of(settings.data, "eval"), Cache.at(settings.data.cache_dir)
    stored = read_source(source, cache, tokenizer=tokenizer)
    require(
        not settings.data.eval_text_key or source.holds_records(source.files(cache)[0]),
        f"data.eval_text_key does nothing for the plain text of {source.location}. Unset it.",
    )
    name, cuts = "the text of data.eval_source", settings.data.overlap == "skip"
    return trained.unseen(trained.without_copies(stored, name, cache), tokenizer, name, cache, cuts)


def plan_validation(experiment: Experiment, corpus: Corpus) -> dict[str, Examples]:
    """Validation sets of about `train.validation_targets` targets, by name in metrics.jsonl."""
    objective, train = experiment.objective, experiment.settings.train
    wanted, longer = train.validation_targets, train.validation_lengths or ()
    data = None if objective.task else held_out_data(experiment.settings, corpus, "validation")
    sets: list[Examples]
    if data is None:
        count = -(-wanted // objective.length)  # an answer may be a single token, so count prompts
        seq2seq_examples.require_room(
            count, (objective.length // 2, *longer), "Lower train.validation_targets."
        )
        ranges = [objective.task_lengths, *((n, n) for n in longer)]
        sets = [seq2seq_examples.of_task(objective, "validation", count, *ends) for ends in ranges]
    elif isinstance(data, Pairs):
        pairs = fitting_pairs(data, objective, "validation")
        count = min(-(-len(pairs) * wanted // (pairs.targets.total + len(pairs))), len(pairs))
        sets = [seq2seq_examples.of_pairs(objective, pairs, np.arange(count) * len(pairs) // count)]
    else:
        trained = (objective.source_length or objective.length,)
        sets = _on_text(experiment, data, trained, "the training length")
        sets += _on_text(experiment, data, longer, "the validation lengths") if longer else []
    names = ["validation_loss", *(f"validation_loss/{length}" for length in longer)]
    return {n: with_start(one, objective.opening) for n, one in zip(names, sets, strict=True)}


def _on_text(
    experiment: Experiment, documents: Documents, lengths: tuple[int, ...], remedy: str
) -> list[Examples]:
    """Validation examples for each length, which all score the same targets."""
    objective, wanted = experiment.objective, experiment.settings.train.validation_targets
    require(
        objective.name != "span_corruption" or lengths[0] >= objective.length,
        "span_corruption needs no train.validation_lengths below train.length. Raise them.",
    )
    per_window, series = {
        "causal_lm": (None, OnText.nonoverlapping),
        "prefix_lm": (max(lengths[0] // 4, 1), OnText.fixed),
        "masked_lm": (max(int(objective.mask_rate * lengths[0]), 1), OnText.masked),
        "continuation": (objective.length, OnText.growing_source),
        "span_corruption": (None, OnText.corrupted),
    }[objective.name]
    text = OnText(objective, documents, "validation", lengths, wanted, per_window, remedy)
    return list(map(series(text).at, lengths))


def open_other_model(spec: str, dtype: str | None = None) -> OtherModel:
    """Opens a second model for an evaluator. Published weights are read on first use."""
    try:
        loaded = open_model(spec, {"model": {"dtype": dtype}} if dtype else {})
    except UsageError as error:
        raise UsageError(f"An evaluator's model, {spec}, cannot be opened. {error}") from None
    origin, objective, settings = (
        loaded.origin,
        loaded.experiment.as_evaluated,
        loaded.experiment.settings,
    )
    require(
        objective.name == "causal_lm",
        f"An evaluator's model must be of causal_lm, and {spec} is of {objective.name}. "
        "Choose another.",
    )

    scorer = functools.cache(lambda: scorer_of(loaded.experiment, loaded.values))

    def score(examples: Examples, start_token: bool = True) -> Scores:
        require(
            scorer().supports(examples.widths),
            f"{spec} cannot read {examples.widths.tokens:,} tokens. Choose another model.",
        )
        opened = with_start(examples, objective.opening) if start_token else examples
        scores = scorer()(opened, None, True).scores
        assert scores is not None
        return scores

    if isinstance(origin, Stored):
        scorer()  # reads the weights, whose checksum identifies a run
    known = origin.identity()
    # A run's label covers its config. A published model's comes from its path, which may change.
    label = known.label if isinstance(origin, Stored) else ""
    identity = fingerprint([label, known.revision, origin.tokenizer.digest, settings.model.dtype])
    return OtherModel(identity, loaded.tokenizer, objective.length, score)
