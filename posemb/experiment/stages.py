"""A training in stages. Each is a run of its own, which starts from the weights of the last."""

import dataclasses
import json
import time
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from etils import epath

from posemb.config import references, stages
from posemb.config.declaring import Change, Flat
from posemb.config.load import checked, flatten
from posemb.config.schema import change_of
from posemb.data.cache import fingerprint
from posemb.data.corpus import Corpus
from posemb.errors import DivergedError, UsageError, require
from posemb.experiment.finetune import Planned
from posemb.experiment.job import Job
from posemb.experiment.request import Request
from posemb.models.parameters import named, parameters
from posemb.runs.checkpoints import require_fit
from posemb.runs.folder import RunFolder
from posemb.runs.labels import DECIDING
from posemb.runs.results import STAGES
from posemb.system import console, lock

WAIT_SECONDS = 5
# These hold for all stages at once.
OF_THE_WHOLE = ("seed", "name", "train.init_from")
# A later stage takes these from the one before: its model, and the next order of examples.
FROM_BEFORE = ("model.", "train.data_order")


class Stage(NamedTuple):
    config: Flat
    overrides: Flat
    folder: RunFolder
    is_scored: bool
    earlier_keys: frozenset[str]  # that the user set for the stages before it

    def inputs(self, before: Planned | None) -> tuple[Flat, Flat]:
        """Its config and overrides. References to the model follow the stage `before`."""
        config, overrides = self.config, self.overrides
        if before:
            flat = before.experiment.settings.flat
            model = {key: flat[key] for key in config.keys() & flat if key.startswith("model.")}
            config = _without(references.following(config, model | overrides, flat), FROM_BEFORE)
        if not self.is_scored:
            config, overrides = _unscored(config), _unscored(overrides)
        return config, overrides


class Staged:
    """The constructor checks every stage, before any has weights, and writes nothing."""

    def __init__(
        self,
        config: Any,
        overrides: Mapping[str, Any] | None,
        folder: RunFolder,
        root: epath.Path | None = None,
        corpus_of: Callable[[Request], Corpus] = Request.corpus,
    ) -> None:
        """Earlier stages go under `root`, where runs that begin alike share them."""
        self._corpus_of, self._stages = corpus_of, stages_of(config, overrides, folder, root)
        self.planned: list[Job] = []
        for index in range(len(self._stages)):
            try:
                self.planned.append(self._planned(index))
            except UsageError as error:
                if len(self._stages) == 1:
                    raise
                raise UsageError(f"Stage {index + 1}: {error}") from None

    def _planned(self, index: int) -> Job:
        if not index:
            return self._job(0)
        before, folder = self.planned[-1], self._stages[index].folder
        if folder.holds_run:  # by name, since the folders may have moved together
            parent = PurePath(folder.settings().train.init_from or "fresh weights").name
            texts = [stage["corpus"] for stage in folder.provenance().earlier_stages[-index:]]
            require(
                parent == before.folder.path.name
                and texts == [job.corpus.fingerprint for job in self.planned],
                f"{folder.path} began from {parent}, and the earlier stages have changed since. "
                "Choose another workdir.",
            )
        job = self._job(index)
        require_fit(named(parameters(job.model)), named(parameters(before.model)))
        return job

    def _job(self, index: int, from_weights: bool = False) -> Job:
        """The plan of the stage before stands in for its run, until it has weights."""
        stage, before = self._stages[index], None
        if index:
            before = Planned(self.planned[index - 1].experiment, self.planned[index - 1].corpus)
        request = Request.of(*stage.inputs(before), stage.folder, None if from_weights else before)
        request = dataclasses.replace(
            request, is_scored=stage.is_scored, earlier_keys=stage.earlier_keys
        )
        return Job(request, self._corpus_of(request))

    def last(self) -> Job:
        """Trains what is left of the earlier stages, and returns the last one's job."""
        for later in self.planned[1:]:
            later.check_devices()
        # A stage with a checkpoint no longer needs those before it.
        begun = [n for n, job in enumerate(self.planned) if job.checkpoints.steps()]
        first = max(begun, default=0)
        job = self._job(first, from_weights=True) if first else self.planned[0]
        for index in range(first, len(self.planned) - 1):
            try:
                _finish(job)
            except DivergedError as error:
                for later in self.planned[index + 1 :]:
                    later.record_diverged_parent()
                raise DivergedError(f"Stage {index + 1}: {error}") from None
            job = self._job(index + 1, from_weights=True)
        return job


def _finish(job: Job) -> None:
    while not job.is_trained:
        try:
            job.validation_loss()
        except lock.InUseError:
            console.note_once(f"Waiting for another process, which is training {job.folder.path}.")
            time.sleep(WAIT_SECONDS)


def stages_of(
    config: Any, overrides: Mapping[str, Any] | None, folder: RunFolder, root: epath.Path | None
) -> list[Stage]:
    """A stage's keys hold until another sets them. Only a sweep has a `root`."""
    base = stages.split(flatten(config, keep_references=True))[0]
    changes = stages.split(given := checked(overrides or {}))[0]
    whole = references.layers(config, overrides, parent={})[0] | given
    references.require_none_lost(whole, changes)
    *earlier, last = listed = stages.split(whole)[1] or [{}]
    _check(listed)
    made: list[Stage] = []
    name, keys = "", frozenset[str]()
    for number, own in enumerate(earlier, 1):
        changes = references.without_replaced(changes, own) | own
        # Only the points of a sweep need their paths to keep them apart.
        name = _folder_name(number, base, changes, name, given if root else {})
        path = (root or folder.path) / STAGES / name
        made.append(Stage(base, changes | {"name": None}, RunFolder(path), False, keys))
        keys |= _keys_for_titles(number, own, whole | changes)
        changes = _without(changes, FROM_BEFORE) | {"train.init_from": str(path)}
    changes = references.without_replaced(changes, last) | last
    return [*made, Stage(base, changes, folder, True, keys)]


def _keys_for_titles(number: int, own: Flat, given: Flat) -> set[str]:
    """What the user set for a stage that later stages' own configs do not show."""
    of_model = {key for key in given if key.startswith("model.")}
    return of_model | {f"{stages.PREFIX}{number}.{key}" for key in own}


def _without(flat: Flat, prefixes: tuple[str, ...]) -> Flat:
    return {key: value for key, value in flat.items() if not key.startswith(prefixes)}


def _unscored(flat: Flat) -> Flat:
    """Validation still needs its limit on memory."""
    return {k: v for k, v in flat.items() if k == "eval.memory_mib" or not k.startswith("eval.")}


def _check(listed: list[Flat]) -> None:
    for number, own in enumerate(listed, 1):
        require(own or number == 1, f"Stage {number} sets nothing. Give it keys, or remove it.")
        for key in own:
            require(key not in OF_THE_WHOLE, f"A stage cannot set {key}. Set it outside stages.")


def _folder_name(number: int, base: Flat, changes: Flat, before: str, point: Flat) -> str:
    """It changes with all that was asked of the weights, so no stage starts from stale ones.

    Text may move, and the run checks its content. So a path counts only if a sweep's point set it.
    """
    flat, given = references.layers(base, changes, parent={})
    flat |= given | ({"train.init_from": before} if before else {})
    seed = flat.pop("seed", 0)
    outside, listed = stages.split(point)
    varied = set(outside).union(*listed[:number])
    deciding = {
        key: value
        for key, value in flat.items()
        if change_of(key) in DECIDING or (change_of(key) == Change.MOVED and key in varied)
    }
    return f"{number}-{fingerprint([json.dumps(deciding, sort_keys=True)])[:8]},seed={seed}"
