"""`posemb.evaluate`: check everything, then measure a model and its variants."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from posemb import console, hosts, lock, mesh
from posemb.config import keys
from posemb.data.cache import fingerprint
from posemb.data.corpus import Corpus
from posemb.errors import needing_memory, require
from posemb.evaluation.measuring import Evaluation
from posemb.evaluation.plan import Plan, plan_evaluation, reads_data
from posemb.evaluation.rehearsal import check_named_backend
from posemb.models.parameters import Parameters, count
from posemb.report.pictures import draw_run
from posemb.runs.corpus import prepare_corpus, trained_corpus
from posemb.runs.folder import RunFolder
from posemb.runs.loading import Opened, opened
from posemb.runs.origin import Published, Stored, open_origin
from posemb.runs.recorder import Recorder
from posemb.runs.results import RESULTS, Row
from posemb.runs.tracking import Tracker
from posemb.runs.variants import Variant, text_variant


@needing_memory("Evaluation", "Set model.dtype=bfloat16, or use more devices.")
def evaluate(
    workdir: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    model: str | os.PathLike[str] | None = None,
    use_stored_method: bool = False,
) -> list[Row]:
    """Evaluate a saved run, and return the rows that this adds to its results.csv.

    With `model`, which is `hf:NAME` or a checkpoint's folder, `workdir` is for its results.
    After a stop, the same call goes on from the rows that it had measured.
    """
    hosts.check()
    folder = RunFolder(workdir)
    found, plan = check_evaluation(folder, overrides, model, use_stored_method)
    console.note_once(f"Devices: {mesh.describe()}.")
    values, variants = found.values, found.variants
    if found.unfinished:
        variants = [
            Variant(v.experiment, f"{v.name} step={found.origin.step}".strip()) for v in variants
        ]
    with lock.held(folder.path):
        if isinstance(origin := found.origin, Published):
            _record_published(folder, origin, values)
        settings = found.asked.settings
        name = " ".join(filter(None, [variants[0].name, *text_variant(settings)]))
        config = keys.nest(found.asked.flat)
        request = [json.dumps(config, sort_keys=True), origin.identity()["revision"]]
        with (
            Recorder(folder.path, request=fingerprint(request)) as recorder,
            Tracker.of_run(folder.path, config=config, variant=name) as tracker,
        ):
            rows = measure_all(recorder, variants, values, plan, tracker)
        recorder.forget()
        return rows


def check_evaluation(
    folder: RunFolder,
    overrides: Mapping[str, Any] | None,
    model: str | os.PathLike[str] | None = None,
    use_stored_method: bool = False,
) -> tuple[Opened, Plan]:
    """Reads no weights, and writes nothing to the folder."""
    if model is None:
        folder.config()  # a checkpoint's own folder is no place for results
    origin = open_origin(folder.path if model is None else model, use_stored_method)
    if model is not None:
        require(isinstance(origin, Published), f"{model} is a run. Give it as the workdir alone.")
        folder.check_empty_or_run()
        folder.check_parent(origin.identity())
        require(
            not folder.holds_run or not folder.config()["train.steps"],
            f"{folder.path} holds a fine-tuned run. Choose another workdir.",
        )
    changes = keys.checked(overrides or {})
    found = opened(origin, changes)
    settings, corpus = found.asked.settings, None
    if (reads_data(settings) and not settings.data.eval_source) or "data.source" in changes:
        if isinstance(origin, Stored):
            corpus = trained_corpus(
                settings, folder.path, folder.provenance()["corpus_fingerprint"]
            )
        else:
            corpus = prepare_corpus(settings, tokenizer=origin.tokenizer)
    trained = origin.trained
    if corpus and isinstance(origin, Stored):
        trained = corpus.trained_digests.after(trained.inherited)
    plan = plan_evaluation(settings, corpus, trained, origin.tokenizer)
    for variant in found.variants:
        check_named_backend(variant.experiment, plan)
    return found, plan


def _record_published(folder: RunFolder, origin: Published, values: Parameters) -> None:
    """As a run of no steps, which names its weights and holds none."""
    folder.check_parent(origin.identity())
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
        rows += Evaluation(recorder, variant, values, plan).finish(tracker)
    recorder.save()
    if {row["targets"] for row in RESULTS.read(path)} - {row["targets"] for row in rows}:
        console.note(
            "results.csv also holds rows scored on other targets, which are drawn apart. "
            "For one curve, list all its lengths in one evaluation."
        )
    draw_run(path)
    return rows
