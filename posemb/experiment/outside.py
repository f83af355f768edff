"""`posemb.evaluate_model`: our harness for a model that we did not train."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from posemb.config import tokens
from posemb.config.declaring import Flat
from posemb.config.load import checked
from posemb.config.resolve import Experiment, resolve
from posemb.config.schema import DEFAULTS, STACKS, Settings
from posemb.data.cache import fingerprint
from posemb.data.tokenizers.base import Tokenizer
from posemb.data.tokenizers.loading import load_tokenizer
from posemb.errors import needing_memory, require, require_positive
from posemb.evaluation.evaluator import Model
from posemb.evaluation.plan import Plan
from posemb.evaluation.scorers import AnyScorer, FunctionScorer, TransformerScorer
from posemb.experiment.plan import plan_evaluation, reads_data
from posemb.experiment.session import Session
from posemb.models.parameters import parameters
from posemb.models.transformer import Transformer
from posemb.runs import trust
from posemb.runs.corpus import prepare_corpus
from posemb.runs.folder import RunFolder
from posemb.runs.overrides import OUTSIDE, check_overrides
from posemb.runs.results import Row
from posemb.runs.variants import Variant
from posemb.system import hosts, mesh
from posemb.tracking import client


@needing_memory("Evaluation", "Lower eval.lengths.")
def evaluate_model(
    function: Model,
    tokenizer: Tokenizer | str,
    overrides: Mapping[str, Any] | None = None,
    *,
    name: str = "model",
    workdir: str | os.PathLike[str] | None = None,
    max_length: int | None = None,
) -> list[Row]:
    """Evaluate a causal language model that is given as a function, in any framework.

    A function whose logits depend on later tokens is refused, since it would see its targets. The
    windowed control and the diagnostics need a model's attention, so for a function they are
    `unsupported`. posemb cannot check that the model was not trained on the evaluation text.

    Args:
        function: Maps a NumPy array `tokens[B, T]` to `logits[B, T, V]` that NumPy can read. It is
            called unjitted, on rows with no padding. It may also be one of posemb's models.
        tokenizer: One from `posemb.load`, or a name as in `data.tokenizer`: `bytes`, `hf:NAME` or
            a path.
        overrides: Dotted `data.*`, `eval.*` and `wandb.*` keys, and `seed`. It must give
            `train.length`, the length that the model was trained at, where verdicts start from.
        name: The model's name in tables and figures.
        workdir: A folder for the results, which reports and wandb then treat like any run's.
        max_length: The longest input that `function` takes. Longer ones are `unsupported`.

    Returns:
        The rows of `results.csv` as dicts, one for each protocol and length.
    """
    hosts.check()
    require(callable(function), "function must map tokens[B, T] to logits[B, T, V].")
    require(name.strip(), "name is empty. Give the model a name for its rows.")
    require_positive(max_length=max_length)
    tokenizer = load_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
    require(
        isinstance(tokenizer, Tokenizer),
        "tokenizer must be one from posemb.load, or be named: bytes, hf:NAME or a path.",
    )
    experiment = _experiment(function, checked(overrides or {}), workdir, tokenizer)
    settings, corpus = experiment.settings, None
    if experiment.task or (reads_data(experiment) and not settings.data.eval_source):
        corpus = prepare_corpus(settings, tokenizer=experiment.tokenizer, task=experiment.task)
    plan = plan_evaluation(experiment, corpus)
    scorer = _scorer(function, experiment, plan, max_length)
    started = ["start_token"] if settings.data.start_token else []
    label = f"{name} #{fingerprint([name, tokenizer.digest, settings.train.length, *started])[:8]}"
    with contextlib.ExitStack() as stack:
        scratch = workdir is None and stack.enter_context(tempfile.TemporaryDirectory())
        folder = RunFolder(os.path.join(scratch, "model") if scratch else workdir)  # type: ignore[arg-type]
        folder.check_outside(label, settings.seed)
        session = stack.enter_context(Session(folder))
        folder.begin_outside(label, settings)
        session.start(settings)
        rows = session.measure([Variant(experiment, "")], plan, lambda _: scorer, name)
        if not scratch:
            session.show(rows, plan)
    return rows


def _experiment(
    function: Model, changes: Flat, workdir: object, tokenizer: Tokenizer
) -> Experiment:
    check_overrides(changes, OUTSIDE)
    trust.allow_datasets(changes)
    require(
        "train.length" in changes,
        "Give train.length, the length that the model was trained at. Verdicts start from it.",
    )
    settings = Settings.of(changes | (client.destination(changes) if workdir else {}))
    if not workdir:
        require(settings.wandb == DEFAULTS.wandb, "wandb needs a workdir. Give one.")
        settings = settings.replace(wandb={"mode": "disabled"})
    if isinstance(function, Transformer):
        stacks = [stack for stack in STACKS if getattr(function, stack)]
        settings = settings.replace(model={"architecture": "_".join(stacks)})
    settings = tokens.with_tokens_of(tokenizer, settings)
    reader = tokenizer.reading(settings.data.special_tokens)  # data.tokenizer does not name it
    return resolve(settings.replace(data={"special_tokens": None})).with_tokenizer(reader)


def _scorer(function: Model, experiment: Experiment, plan: Plan, longest: int | None) -> AnyScorer:
    objective = experiment.objective
    if isinstance(function, Transformer):
        require(longest is None, "Our models know their longest length. Leave out max_length.")
        outputs = function.config.vocabulary
        require(
            outputs >= objective.vocabulary,
            f"The model has {outputs} tokens, and this evaluation uses {objective.vocabulary}. "
            "Give the tokenizer and data.objective that it was trained with.",
        )
        values = mesh.place_weights(parameters(function), split=False)
        return TransformerScorer(function, values, experiment.settings.eval.memory_mib, False)
    require(
        hosts.count() == 1, "A plain function is evaluated by one process. Join no other hosts."
    )
    require(objective.name != "prefix_lm", "A plain function is causal. Unset data.objective.")
    scorer = FunctionScorer(function, objective.vocabulary, longest)
    length = min(plan.setup.lengths[0], longest or 256, 256)
    scorer.require_causal(
        np.random.default_rng(0).integers(objective.text_vocabulary, size=length, dtype=np.int32)
    )
    return scorer
