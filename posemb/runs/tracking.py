"""Mirrors a run to wandb. The files are the record, so no failure here may stop the work."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import Any

from etils import epath

from posemb import console, hosts, storage
from posemb.paths import is_remote
from posemb.runs.provenance import read_provenance
from posemb.runs.results import Row

CURVE_METRICS = ("loss", "perplexity", "bits_per_byte", "accuracy", "exact_match", "gain")


def start_wandb(options: dict[str, Any], folder: epath.Path, **arguments: Any) -> Any:
    """`options` is a config's `wandb` section."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    offline = options["mode"] == "offline"
    if is_remote(folder):  # wandb needs a disk
        folder = tempfile.mkdtemp(prefix="posemb-wandb-")
    settings = wandb.Settings(
        silent=offline,
        console="off",
        symlink=False,
        disable_git=True,
        x_disable_meta=offline,
        x_disable_stats=offline,
        table_raise_on_max_row_limit_exceeded=True,
    )
    return wandb.init(
        **options, dir=os.fspath(folder), reinit="create_new", settings=settings, **arguments
    )


class History:
    """Logs to a wandb run, which is started when there is first something to log."""

    def __init__(self, folder: epath.Path, config: dict[str, Any], **arguments: Any) -> None:
        self.folder, self.config, self.arguments = folder, config, arguments
        self.run: Any = None
        self._axes: set[str] = set()

    def log_step(self, record: dict[str, Any]) -> None:
        self._log(
            "step", record["step"], {f"train/{k}": v for k, v in record.items() if k != "step"}
        )

    def log_curves(self, rows: list[Row], units: Sequence[Row] = ()) -> None:
        """`units` are those of the evaluators' own metrics."""
        own: dict[int, dict[str, list[Row]]] = {}
        for unit in (unit for unit in units if unit["status"] == "ok"):
            name = "/".join(filter(None, [unit["protocol"], self._variant(unit), unit["metric"]]))
            own.setdefault(unit["length"], {}).setdefault(name, []).append(unit)
        for length in sorted({row["length"] for row in rows}):
            values = {
                "/".join(filter(None, [row["protocol"], self._variant(row), metric])): row[metric]
                for row in rows
                for metric in CURVE_METRICS
                if row["length"] == length and row["status"] == "ok" and row[metric] is not None
            }
            for name, some in own.get(length, {}).items():
                values[name] = sum(u["total"] for u in some) / sum(u["count"] for u in some)
            self._log("length", length, values)

    def log_positions(self, rows: list[Row]) -> None:
        for row in rows:
            if row["status"] == "ok":
                name = "/".join(filter(None, ["by_position", self._variant(row), "loss"]))
                self._log("position", row["last"], {name: row["loss"]})

    def _variant(self, row: Row) -> str:
        """One wandb run may hold several variants, which must not run into one curve."""
        return "" if row["variant"] == self.config.get("variant", "") else row["variant"]

    def start(self) -> Any:
        self.run = self.run or start_wandb(
            self.config["wandb"], self.folder, config=self.config, **self.arguments
        )
        return self.run

    def _log(self, axis: str, place: int, values: dict[str, Any]) -> None:
        for prefix in {name.partition("/")[0] for name in values} - self._axes:
            self.start().define_metric(axis, hidden=True)
            self.run.define_metric(f"{prefix}/*", step_metric=axis)
            self._axes.add(prefix)
        if values:
            # Each axis is a field, since wandb drops rows whose own `step` goes backwards.
            self.run.log({axis: place} | values)


class Tracker(History):
    """The history of a command as it works, from the first host alone."""

    _failed = False

    @classmethod
    def of_run(
        cls,
        folder: epath.Path,
        training: bool = False,
        config: dict[str, Any] | None = None,
        variant: str = "",
    ) -> "Tracker":
        """Training goes on under the id that the folder keeps; an evaluation is a new run."""
        provenance = read_provenance(folder)
        config = config or storage.read_json(folder / "config.json")
        return cls(
            folder,
            config | {"label": provenance["label"], "variant": variant},
            name=f"{folder.name} {variant}".strip(),
            job_type="train" if training else "eval",
            id=provenance["wandb_id"] if training else os.urandom(8).hex(),
            resume="allow" if training else None,
        )

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self.run is not None:
            with self._harmless():
                self.run.finish(exit_code=int(error is not None))

    def _log(self, axis: str, place: int, values: dict[str, Any]) -> None:
        if self.config["wandb"]["mode"] != "disabled" and hosts.index() == 0 and not self._failed:
            with self._harmless():
                super()._log(axis, place, values)

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._failed:
                console.note(
                    f"wandb failed ({error}). Going on without it; {self.folder} has every figure."
                )
            self._failed = True
