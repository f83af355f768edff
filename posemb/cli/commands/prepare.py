"""Read, split and tokenise a corpus ahead of training; no accelerator is needed."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from posemb.cli.shared import Overrides, add_config, config_of

if TYPE_CHECKING:
    from posemb.experiment.finetune import Planned
    from posemb.experiment.request import Request

TAKES_OVERRIDES = True


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)


def run(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.experiment.request import Request
    from posemb.experiment.stages import stages_of
    from posemb.runs.folder import RunFolder

    stages = stages_of(config_of(arguments, overrides), overrides, RunFolder("."), None)
    before = None
    for number, stage in enumerate(stages, 1):
        if stages[1:]:
            print(f"Stage {number} of {len(stages)}")
        before = _prepare(Request.of(*stage.inputs(before), None, before), stage.is_scored)


def _prepare(request: "Request", is_scored: bool) -> "Planned":
    import numpy as np

    from posemb.data.batches import TrainingBatches
    from posemb.data.cache import Cache
    from posemb.data.documents import Documents, Pairs
    from posemb.data.sources import short_names
    from posemb.errors import require
    from posemb.experiment.finetune import Planned
    from posemb.experiment.plan import held_out_data, other_data, plan_evaluation, plan_validation
    from posemb.report.terminal import print_table

    settings = request.experiment.settings
    data, train, lengths = settings.data, settings.train, settings.eval.lengths or ()
    require(data.objective != "task", "A task's examples are made as needed. Just train on it.")
    corpus = request.after_parent(request.corpus())
    parts: dict[str, Documents | Pairs] = {}
    names = short_names([part.location for part in corpus.parts])
    for name, (location, _, part) in zip(names, corpus.parts, strict=True):
        for split, whole in (part.splits | part.pairs).items():
            is_held_out = split == "validation" or (split == "test" and not data.eval_source)
            if split == "validation" and data.validation_source:
                parts[split] = held_out_data(settings, corpus, split)
            elif is_held_out and len(whole):
                parts[f"{name} {split}".strip()] = held_out_data(settings, corpus, split, location)
            else:
                parts[f"{name} {split}".strip()] = whole
    if data.eval_source:
        parts["eval_source"] = other_data(settings, corpus.tokenizer, corpus.trained_digests)
    rows = []
    for name, some in parts.items():
        sides = {name: some}
        if isinstance(some, Pairs):
            sides = {f"{name} sources": some.sources, f"{name} targets": some.targets}
        for title, side in sides.items():
            assert not isinstance(side, Pairs)
            documents, *longer = (
                len(np.unique(side.owners[side.sizes > n])) for n in (0, *lengths)
            )
            counts = (documents, side.total, *longer)
            rows.append([title, *(f"{count:,}" for count in counts)])
    print_table(
        f"A vocabulary of {corpus.tokenizer.vocabulary_size:,} ({data.tokenizer}). "
        "The last columns count the documents that are longer than each of eval.lengths.",
        ["", "documents", "tokens", *(f"> {length}" for length in lengths)],
        rows,
    )
    # Whatever would stop training on this data is found now.
    experiment = request.experiment.with_tokenizer(corpus.tokenizer)
    batches = TrainingBatches(corpus, experiment.objective, train.batch_size, settings.seed)
    if is_scored:
        plan_evaluation(experiment, corpus, corpus.trained_digests)
    plan_validation(experiment, corpus)
    print(f"\nTraining: {batches.describe(train.steps)}\nCache:    {Cache.at(data.cache_dir).root}")
    return Planned(experiment, corpus)
