"""`posemb.evaluate`: check everything, then measure a model and its variants."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from posemb import console, hosts, lock, mesh
from posemb.config import keys
from posemb.data.cache import fingerprint
from posemb.data.corpus import Corpus
from posemb.errors import needing_memory, require
from posemb.evaluation.plan import Plan
from posemb.experiment.plan import plan_evaluation, reads_data
from posemb.experiment.recording import Recording, scorer_of, variant_name
from posemb.experiment.rehearsal import check_named_backend
from posemb.models.parameters import Parameters, count
from posemb.report.keys import parse
from posemb.report.plots.pictures import draw_run
from posemb.report.wandb_run import log_results
from posemb.runs import wandb_client
from posemb.runs.folder import RunFolder
from posemb.runs.loading import LoadedModel, open_for_evaluation
from posemb.runs.published import Published
from posemb.runs.recorder import Recorder, forget
from posemb.runs.results import RESULTS, Row
from posemb.runs.saved_variants import without_stale_variants
from posemb.runs.stored import Stored, open_weights
from posemb.runs.tracking import Tracker
from posemb.runs.variants import Variant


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
    found, plan = check_evaluation(folder, overrides, model, use_stored_method)
    origins = [found.origin] if step is None else found.origin.at(step)
    console.note_once(f"Devices: {mesh.describe()}.")
    done = [_evaluate(folder, dataclasses.replace(found, origin=one), plan) for one in origins]
    for _, request in done:
        forget(folder.path, request)
    return [row for rows, _ in done for row in rows]


def _evaluate(folder: RunFolder, found: LoadedModel, plan: Plan) -> tuple[list[Row], str]:
    """Evaluates one checkpoint. Returns its rows, and the request's fingerprint."""
    values, variants, origin = found.values, found.variants, found.origin
    if found.unfinished:
        variants = [Variant(v.experiment, f"{v.name} step={origin.step}".strip()) for v in variants]
    with lock.held(folder.path):
        if isinstance(origin, Published):
            _record_published(folder, origin, values)
        name = variant_name(variants[0])
        config = keys.nest(found.asked.flat)
        request = fingerprint([json.dumps(config, sort_keys=True), origin.identity()["revision"]])
        with (
            Recorder(folder.path, request=request) as recorder,
            Tracker.of_run(folder.path, config=config, variant=name) as tracker,
        ):
            rows = measure_all(recorder, variants, values, plan, tracker)
    return rows, request


def check_evaluation(
    folder: RunFolder,
    overrides: Mapping[str, Any] | None,
    model: str | os.PathLike[str] | None = None,
    use_stored_method: bool = False,
) -> tuple[LoadedModel, Plan]:
    """Checks an evaluation and plans it, without reading weights or writing to the folder."""
    if model is None:
        folder.config()  # a checkpoint's own folder is no place for results
    origin = open_weights(folder.path if model is None else model, use_stored_method)
    if model is not None:
        require(isinstance(origin, Published), f"{model} is a run. Give it as the workdir alone.")
        folder.check_empty_or_run()
        folder.check_parent(origin.identity())
        require(
            not folder.holds_run or not folder.config()["train.steps"],
            f"{folder.path} holds a fine-tuned run. Choose another workdir.",
        )
    changes = keys.checked(overrides or {})
    folder.check_links()
    changes |= wandb_client.destination(changes, origin.saved)
    origin.saved = without_stale_variants(origin, changes)
    found = open_for_evaluation(origin, changes)
    settings, corpus = found.asked.settings, None
    if isinstance(origin, Published):
        origin.require_as_recorded(folder)
        if reads_data(found.asked):
            origin.require_text(changes)
    if (reads_data(found.asked) and not settings.data.eval_source) or "data.source" in changes:
        corpus = origin.corpus(found.asked)
    trained = origin.trained
    if corpus and isinstance(origin, Stored):
        trained = corpus.trained_digests.after(trained.inherited)
    plan = plan_evaluation(found.asked, corpus, trained)
    if settings.data.eval_source and "data.eval_source" not in changes:
        folder.check_stored_text(plan)
    for variant in found.variants:
        check_named_backend(variant.experiment, plan)
    return found, plan


def _record_published(folder: RunFolder, origin: Published, values: Parameters) -> None:
    """Records a published model as a run of no steps, which names its weights and holds none."""
    folder.check_parent(origin.identity())
    origin.require_as_recorded(folder)
    if not folder.holds_run:
        plain = origin.experiment({}).with_tokenizer(origin.tokenizer)
        unknown = Corpus("unknown", tokenizer=origin.tokenizer)
        folder.begin(plain, unknown, count(values), None, origin.identity())


def measure_all(
    recorder: Recorder,
    variants: Sequence[Variant],
    values: Parameters,
    plan: Plan,
    tracker: Tracker,
) -> list[Row]:
    rows, path = [], recorder.folder
    for variant in variants:
        if len(variants) > 1:
            console.note(f"{path.name}: {variant.name or 'unchanged'}")
        rows += Recording(recorder, variant, plan).finish(scorer_of(variant.experiment, values))
    recorder.save()
    subjects = set(map(_subject, rows))
    earlier = [row for row in RESULTS.read(path) if _subject(row) in subjects]
    if {row["targets"] for row in earlier} - {row["targets"] for row in rows}:
        console.note(
            "results.csv also holds rows scored on other targets, which are drawn apart. "
            "For one curve, list all its lengths in one evaluation."
        )
    draw_run(path)
    if recorder.has_added:
        log_results(tracker, rows, positions=bool(plan.by_position))
    return rows


def _subject(row: Row) -> tuple[object, ...]:
    """Rows with the same protocol and data are expected to lie on one plot."""
    key = parse(row["label"], row["variant"])
    return row["protocol"], key.text, key.on_validation, key.task_options
