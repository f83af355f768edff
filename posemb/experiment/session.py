"""Holds a run's folder while a command adds to it: its lock, its tables and its wandb run."""

import contextlib
from collections.abc import Callable, Sequence

from posemb.config.resolve import Experiment
from posemb.config.schema import Settings
from posemb.evaluation.plan import Plan
from posemb.evaluation.scorers import AnyScorer
from posemb.experiment.recording import Recording
from posemb.report.plots.pictures import draw_run
from posemb.runs.folder import RunFolder
from posemb.runs.recorder import Recorder
from posemb.runs.results import Row
from posemb.runs.variants import Variant
from posemb.system import console, lock
from posemb.tracking.results import log_results
from posemb.tracking.tracker import Tracker


class Session(contextlib.ExitStack):
    """Entering takes the lock. Call `start` once the folder holds a run, and then `measure`."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self.folder = folder

    def __enter__(self) -> "Session":
        self.verify_lock = self.enter_context(lock.held(self.folder.path))
        return self

    def start(
        self,
        settings: Settings,
        *,
        training: bool = False,
        reuse: bool = False,
        request: str | None = None,
        variant: str = "",
    ) -> None:
        """`reuse` and `request` are the `Recorder`'s. `variant` names an evaluation in wandb."""
        path, provenance = self.folder.path, self.folder.provenance()
        self.label = provenance.label
        self.recorder = self.enter_context(Recorder(path, reuse, request))
        self.tracker = self.enter_context(Tracker(path, settings, provenance, training, variant))

    def record_divergence(self, variants: Sequence[Variant], plan: Plan) -> None:
        for variant in variants:
            Recording(self.recorder, self.label, variant, plan).record_divergence()
        self.recorder.save()

    def measure(
        self,
        variants: Sequence[Variant],
        plan: Plan,
        scorer_of: Callable[[Experiment], AnyScorer],
        method: str = "",
    ) -> list[Row]:
        """Measures all that is lacking. `method` names an outside model in its rows."""
        rows = []
        for variant in variants:
            if len(variants) > 1:
                console.note(f"{self.folder.path.name}: {variant.name or 'unchanged'}")
            recording = Recording(self.recorder, self.label, variant, plan, method)
            rows += recording.finish(scorer_of(variant.experiment))
        self.recorder.save()
        return rows

    def show(self, rows: Sequence[Row], plan: Plan) -> None:
        """Draws the run's figures, and logs any new results."""
        draw_run(self.folder.path)
        if self.recorder.has_added:
            log_results(self.tracker, rows, positions=bool(plan.by_position))
