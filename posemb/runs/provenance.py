"""provenance.json: what a run was made from, and what software and hardware it met."""

import contextlib
import dataclasses
import datetime
import importlib.metadata
import json
import os
import platform
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from etils import epath

from posemb.errors import UsageError
from posemb.runs import compat
from posemb.system import storage
from posemb.system.console import COMMAND

PACKAGES = ("posemb", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
NAME = "provenance.json"


@dataclasses.dataclass(frozen=True)
class Origin:
    """Identifies trained weights, such as those that a run began from."""

    name: str
    label: str
    revision: str  # it changes with the weights
    config: dict[str, Any] | None = None  # by dotted key, as a fine-tuned run records its parent's
    tokens: int = 0  # that it and its ancestors were trained on, as far as they are known
    flops: float | None = 0.0  # the same, or None if a run did not record them
    stage_ends: Sequence[int] = ()  # the tokens at which each of its own ancestors ended
    stages: Sequence[dict[str, Any]] = ()  # what decided each ancestor, and then these weights


@dataclasses.dataclass
class Provenance:
    label: str
    recipe: dict[str, Any]  # the keys that decide the weights
    wandb_id: str
    parameters: int | None = None
    flops_per_step: float | None = None
    given: list[str] | None = None  # the keys that its user set, if they were recorded
    preset: str | None = None
    corpus_fingerprint: str = "unknown"
    eval_fingerprint: str | None = None  # of the text that training was last launched to score
    parent: Origin | None = None
    method_sha256: dict[str, str] = dataclasses.field(
        default_factory=dict
    )  # of users' code, by role
    extensions: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # of train.steps
    launches: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    outside: bool = False  # whether it holds the results of `evaluate_model`, and no weights

    @classmethod
    def read(cls, folder: epath.Path) -> "Provenance":
        path = folder / NAME
        try:
            record = compat.provenance(storage.read_json(path), path)
            fields = {f.name: record[f.name] for f in dataclasses.fields(cls) if f.name in record}
            fields["parent"] = record["parent"] and Origin(**record["parent"])
            return cls(**fields)
        except (AttributeError, KeyError, TypeError):
            raise UsageError(
                f"{path} is damaged, or does not belong to a run. Restore it from a copy."
            ) from None

    def write(self, folder: epath.Path) -> None:
        storage.write_json(
            folder / NAME, {compat.VERSION_KEY: compat.FORMAT} | dataclasses.asdict(self)
        )

    @property
    def steps(self) -> int:
        return self.recipe["train.steps"]

    def budget(self, step: int, tokens_per_step: int) -> tuple[int, float | None]:
        """The tokens and FLOPs that went into its weights by this step, with its ancestors'."""
        before = self.parent or Origin("", "", "")
        is_known = self.flops_per_step is not None and before.flops is not None
        flops = (before.flops or 0) + step * (self.flops_per_step or 0) if is_known else None
        return before.tokens + step * tokens_per_step, flops

    @property
    def stage_ends(self) -> list[int]:
        """The tokens at which each ancestor's training ended."""
        return [*self.parent.stage_ends, self.parent.tokens] if self.parent else []

    @property
    def earlier_stages(self) -> Sequence[dict[str, Any]]:
        """Each ancestor's recipe and text, as `RunFolder.stages` gave them."""
        return self.parent.stages if self.parent else ()

    @property
    def ancestry(self) -> tuple[int | str, ...]:
        """The seeds that went into a fine-tuned run's first weights. Its label leaves them out."""
        if not (self.parent and (config := self.parent.config)):
            return ()
        if not (config["train.steps"] and (grandparent := config.get("train.init_from"))):
            return (config["seed"],)
        # A grandparent's seed is not recorded, so its path and the parent's checksum stand in.
        return grandparent, config["seed"], self.parent.revision


def environment() -> dict[str, Any]:
    from posemb.system import mesh  # a report reads provenance without JAX

    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "command": os.environ.get(COMMAND),
        "versions": versions,
        "commit": _commit(),
        "devices": [device.device_kind for device in mesh.devices()],
        "processor": _processor(),
    }


def _processor() -> str:
    """The CPU's model and core count. JAX calls every CPU just "cpu"."""
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        name = model[1] if model else name
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{name}, {cores} core{'s' * (cores != 1)}" if cores else name


def _commit() -> str | None:
    """posemb's own commit, if it runs from a checkout or was installed from a git URL."""
    root = Path(__file__).parents[2]
    with contextlib.suppress(OSError, subprocess.SubprocessError, ImportError):
        if (root / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True)
            return done.stdout.strip()
        origin = importlib.metadata.distribution("posemb").read_text("direct_url.json")
        return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")
    return None
