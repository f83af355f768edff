"""Mirrors a run to wandb. The files are the record, so no failure here may stop the work."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Any

from posemb import console
from posemb.config import keys
from posemb.config.settings import Settings
from posemb.runs.results import Row

CURVE_METRICS = ("loss", "perplexity", "bits_per_byte", "accuracy", "exact_match", "gain")


class Tracker:
    """Starts a wandb run when first given something to log."""

    def __init__(
        self, folder: Path, settings: Settings, label: str, run_id: str | None, variant: str = ""
    ) -> None:
        self._folder, self._settings, self._id = folder, settings, run_id
        self._name = f"{folder.name} {variant}".strip()
        self._config = keys.nest(keys.flatten(settings)) | {"label": label, "variant": variant}
        self._run: Any = None
        self._on = settings.wandb.mode != "disabled"

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._run is not None:
            with self._harmless():
                self._run.finish(exit_code=int(error is not None))

    def log_step(self, record: dict[str, Any]) -> None:
        values = {f"train/{name}": v for name, v in record.items() if name != "step"}
        self._log({"step": record["step"]} | values)

    def log_curves(self, rows: list[Row]) -> None:
        for length in sorted({row["length"] for row in rows}):
            scored = [row for row in rows if row["length"] == length and row["status"] == "ok"]
            if scored:
                values = {
                    f"{r['protocol']}/{m}": r[m]
                    for r in scored
                    for m in CURVE_METRICS
                    if r[m] is not None
                }
                self._log({"length": length} | values)

    def log_positions(self, rows: list[Row]) -> None:
        for row in rows:
            if row["status"] == "ok":
                self._log({"position": row["last"], "by_position/loss": row["loss"]})

    def _log(self, values: dict[str, Any]) -> None:
        if self._on:
            with self._harmless():
                self._run = self._run or self._start()
                # Each axis is a field, since wandb drops rows whose own `step` goes backwards.
                self._run.log(values)

    def _start(self) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        options = self._settings.wandb
        offline = options.mode == "offline"
        run = wandb.init(
            mode=options.mode,
            project=options.project,
            entity=options.entity,
            group=options.group,
            job_type="train" if self._id else "eval",
            id=self._id,
            resume="allow" if self._id else None,
            reinit="create_new",
            name=self._name,
            dir=self._folder,
            config=self._config,
            settings=wandb.Settings(
                silent=offline,
                console="off",
                symlink=False,
                disable_git=True,
                x_disable_meta=offline,
                x_disable_stats=offline,
            ),
        )
        axes = {"train": "step", "by_position": "position"}
        for prefix, axis in (
            axes | dict.fromkeys(self._settings.eval.protocols or (), "length")
        ).items():
            run.define_metric(axis, hidden=True)
            run.define_metric(f"{prefix}/*", step_metric=axis)
        return run

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._on:
                console.note(
                    f"wandb failed ({error}). Going on without it; {self._folder} has every figure."
                )
            self._on = False
