"""`posemb.evaluate`: check everything, then measure a model and its variants."""

import dataclasses
import functools
import json
import os
from collections.abc import Mapping
from typing import Any, Literal

from posemb.config.load import checked
from posemb.config.schema import names_source
from posemb.data.cache import fingerprint
from posemb.data.corpus import Corpus
from posemb.errors import needing_memory, require
from posemb.evaluation.plan import Plan
from posemb.experiment.backend_checks import check_attention
from posemb.experiment.plan import plan_evaluation, reads_data
from posemb.experiment.recording import scorer_of, variant_name
from posemb.experiment.session import Session
from posemb.models.parameters import Parameters, count
from posemb.runs.folder import RunFolder
from posemb.runs.loading import LoadedModel, open_for_evaluation
from posemb.runs.published import Published
from posemb.runs.recorder import forget
from posemb.runs.results import RESULTS, Row
from posemb.runs.saved_variants import without_stale_variants
from posemb.runs.stored import Stored, open_weights
from posemb.runs.variants import Variant
from posemb.system import console, hosts, mesh
from posemb.tracking import client


@needing_memory("Evaluation", "Set model.dtype=bfloat16, or use more devices.")
def evaluate(
    workdir: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    model: str | os.PathLike[str] | None = None,
    use_stored_method: bool = False,
    step: int | Literal["all"] | None = None,
) -> list[Row]:
    """Evaluate a saved run or a published model, and add the results to `workdir`.

    If a call is stopped, the same call goes on from the rows that it had measured.

    Args:
        workdir: A run's folder or, with `model`, the folder for that model's results.
        overrides: Dotted keys and their values, applied on top of the run's config. They may
            change `eval.*`, the evaluation data, the position method, the mask and the precision.
            Keys that training fixed are refused.
        model: A published model, as `hf:NAME` or the folder of a Hugging Face checkpoint.
        use_stored_method: Run the copies of user-written files that are stored in the run's
            folder, in place of the originals. Read them first if the folder is someone else's.
        step: The step of the checkpoint to evaluate, or `"all"`. The default is the newest.

    Returns:
        The rows that this call adds to `results.csv`, as dicts.
    """
    hosts.check()
    folder = RunFolder(workdir)
    loaded, plan = check_evaluation(folder, overrides, model, use_stored_method)
    origins = [loaded.origin] if step is None else loaded.origin.at(step)
    console.note_once(f"Devices: {mesh.describe()}.")
    done = [_evaluate(folder, dataclasses.replace(loaded, origin=one), plan) for one in origins]
    for _, request in done:
        forget(folder.path, request)
    return [row for rows, _ in done for row in rows]


def _evaluate(folder: RunFolder, loaded: LoadedModel, plan: Plan) -> tuple[list[Row], str]:
    """Evaluates one checkpoint. Returns its rows, and the request's fingerprint."""
    values, variants, origin = loaded.values, loaded.variants, loaded.origin
    if loaded.unfinished:
        variants = [Variant(v.experiment, f"{v.name} step={origin.step}".strip()) for v in variants]
    settings = loaded.experiment.settings
    request = fingerprint([json.dumps(settings.flat, sort_keys=True), origin.identity().revision])
    with Session(folder) as session:
        if isinstance(origin, Published):
            _record_published(folder, origin, values, settings.name)
        session.start(settings, request=request, variant=variant_name(variants[0]))
        rows = session.measure(variants, plan, functools.partial(scorer_of, values=values))
        _note_other_targets(folder, rows)
        session.show(rows, plan)
    return rows, request


def check_evaluation(
    folder: RunFolder,
    overrides: Mapping[str, Any] | None,
    model: str | os.PathLike[str] | None = None,
    use_stored_method: bool = False,
) -> tuple[LoadedModel, Plan]:
    """Checks an evaluation and plans it, without reading weights or writing to the folder."""
    if model is None:
        folder.read()  # a checkpoint's own folder is no place for results
    origin = open_weights(folder.path if model is None else model, use_stored_method)
    if model is not None:
        require(isinstance(origin, Published), f"{model} is a run. Give it as the workdir alone.")
        folder.check_empty_or_run()
        folder.check_parent(origin.identity())
        require(
            not folder.holds_run or not folder.settings().train.steps,
            f"{folder.path} holds a fine-tuned run. Choose another workdir.",
        )
    changes = checked(overrides or {})
    folder.check_links()
    changes |= client.destination(changes, origin.saved.wandb)
    origin.saved = without_stale_variants(origin, changes)
    loaded = open_for_evaluation(origin, changes)
    settings, corpus = loaded.experiment.settings, None
    if isinstance(origin, Published):
        origin.require_as_recorded(folder)
        require(
            not folder.holds_run or settings.name in (None, folder.settings().name),
            f"{folder.path} holds results under another name. Unset name, or use another workdir.",
        )
        if reads_data(loaded.experiment):
            origin.require_text(changes)
    if (reads_data(loaded.experiment) and not settings.data.eval_source) or names_source(changes):
        corpus = origin.corpus(loaded.experiment)
    trained = origin.trained
    if corpus and isinstance(origin, Stored):
        trained = corpus.trained_digests.after(trained.inherited)
    plan = plan_evaluation(loaded.experiment, corpus, trained)
    folder.check_stored_text(settings, plan, changes)
    for variant in loaded.variants:
        check_attention(variant.experiment, plan)
    return loaded, plan


def _note_other_targets(folder: RunFolder, rows: list[Row]) -> None:
    def curve(row: Row) -> tuple[str, str]:
        return row["variant"], row["protocol"]

    latest = {curve(row): row["targets"] for row in rows}
    stored = hosts.on_host_zero(lambda: RESULTS.read(folder.path))
    if any(latest.get(curve(row), row["targets"]) != row["targets"] for row in stored):
        console.note(
            "results.csv also holds rows scored on other targets, which are drawn apart. "
            "For one curve, list all its lengths in one evaluation."
        )


def _record_published(
    folder: RunFolder, origin: Published, values: Parameters, name: str | None
) -> None:
    """Records a published model as a run of no steps, which names its weights and holds none."""
    folder.check_parent(origin.identity())
    origin.require_as_recorded(folder)
    if not folder.holds_run:
        plain = origin.experiment({"name": name}).with_tokenizer(origin.tokenizer)
        unknown = Corpus("unknown", tokenizer=origin.tokenizer)
        folder.begin(plain, unknown, parameters=count(values), parent=origin.identity())
