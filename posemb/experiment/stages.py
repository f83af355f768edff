"""A training in stages. Each is a run of its own, which starts from the weights of the last."""

import json
import time
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

from etils import epath

from posemb.config import references, stages
from posemb.config.declaring import Change, Flat
from posemb.config.load import checked, flatten
from posemb.config.schema import change_of
from posemb.data.cache import fingerprint
from posemb.data.corpus import Corpus
from posemb.errors import DivergedError, RunError, UsageError, require
from posemb.experiment.finetune import Planned
from posemb.experiment.job import Job
from posemb.experiment.request import Request
from posemb.models.parameters import named, parameters
from posemb.runs.checkpoints import require_fit
from posemb.runs.folder import RunFolder
from posemb.runs.results import STAGES
from posemb.system import console, lock

WAIT_SECONDS = 5
# These hold for all stages at once.
OF_THE_WHOLE = ("seed", "name", "train.init_from")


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
        self._corpus_of, self._stages = corpus_of, _stages(config, overrides, folder, root)
        self.planned: list[Job] = []
        for number, stage in enumerate(self._stages, 1):
            try:
                self.planned.append(self._planned(stage))
            except UsageError as error:
                if len(self._stages) == 1:
                    raise
                raise UsageError(f"Stage {number}: {error}") from None

    def _planned(self, stage: tuple[Flat, Flat, RunFolder]) -> Job:
        if not self.planned:
            return Job(request := Request.of(*stage), self._corpus_of(request))
        before, folder = self.planned[-1], stage[2]
        if folder.holds_run:  # by name, since the folders may have moved together
            parent = PurePath(folder.settings().train.init_from or "fresh weights").name
            require(
                parent == before.folder.path.name,
                f"{folder.path} began from {parent}, and the earlier stages have changed since. "
                "Choose another workdir.",
            )
        request = Request.of(*stage, Planned(before.experiment, before.corpus))
        job = Job(request, self._corpus_of(request))
        require_fit(named(parameters(job.model)), named(parameters(before.model)))
        return job

    def last(self) -> Job:
        """Trains what is left of the earlier stages, and returns the last one's job."""
        job = self.planned[0]
        for later in self.planned[1:]:
            later.check_devices()
        for number, stage in enumerate(self._stages[1:], 1):
            try:
                _finish(job)
            except DivergedError as error:  # the last stage has no folder that could record it
                raise RunError(f"Stage {number}: {error}") from None
            job = Job(request := Request.of(*stage), self._corpus_of(request))
        return job


def earlier_folders(config: Any, overrides: Mapping[str, Any]) -> list[str]:
    """The names of all stages but the last."""
    return [
        folder.path.name for *_, folder in _stages(config, overrides, RunFolder("."), None)[:-1]
    ]


def _finish(job: Job) -> None:
    while not job.is_trained:
        try:
            job.validation_loss()
        except lock.InUseError:
            console.note_once(f"Waiting for another process, which is training {job.folder.path}.")
            time.sleep(WAIT_SECONDS)


def _stages(
    config: Any, overrides: Mapping[str, Any] | None, folder: RunFolder, root: epath.Path | None
) -> list[tuple[Flat, Flat, RunFolder]]:
    """Each stage's config, overrides and folder. A stage's keys hold until another sets them."""
    base = stages.split(flatten(config, keep_references=True))[0]
    changes = stages.split(given := checked(overrides or {}))[0]
    listed = stages.split(references.layers(config, overrides, parent={})[0] | given)[1]
    _check(listed, changes)
    made: list[tuple[Flat, Flat, RunFolder]] = []
    *earlier, last = listed or [{}]
    name = ""
    for number, own in enumerate(earlier, 1):
        changes = references.without_replaced(changes, own) | own
        name = _folder_name(number, base, changes, name)
        path = (root or folder.path) / STAGES / name
        made.append((base, changes | {"name": None}, RunFolder(path)))
        # From here on, the stage before gives the model.
        base, changes = _without_model(base), _without_model(changes)
        changes["train.init_from"] = str(path)
    return [*made, (base, references.without_replaced(changes, last) | last, folder)]


def _without_model(flat: Flat) -> Flat:
    return {key: value for key, value in flat.items() if not key.startswith("model.")}


def _check(listed: list[Flat], overrides: Flat) -> None:
    for number, own in enumerate(listed, 1):
        require(own or number == 1, f"Stage {number} sets nothing. Give it keys, or remove it.")
        for key in own:
            require(key not in OF_THE_WHOLE, f"A stage cannot set {key}. Set it outside stages.")
            require(
                number > 1 or key not in overrides,
                f"The first stage sets {key}, so the override would be lost. Set stages.1.{key}.",
            )


def _folder_name(number: int, base: Flat, changes: Flat, before: str) -> str:
    """It changes with all that was asked of the weights, so no stage starts from stale ones."""
    flat, given = references.layers(base, changes, parent={})
    flat |= given | ({"train.init_from": before} if before else {})
    seed = flat.pop("seed", 0)
    deciding = {
        k: v for k, v in flat.items() if change_of(k) not in (Change.RESUMING, Change.ANY_TIME)
    }
    return f"{number}-{fingerprint([json.dumps(deciding, sort_keys=True)])[:8]},seed={seed}"
