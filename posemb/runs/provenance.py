"""provenance.json: what a run was made from, and what software and hardware it met."""

import contextlib
import datetime
import importlib.metadata
import json
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

from etils import epath

from posemb.console import COMMAND
from posemb.errors import require
from posemb.runs import compat
from posemb.storage import read_json

PACKAGES = ("posemb", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
FIELDS = {
    "label",
    "recipe",
    "method_sha256",
    "corpus_fingerprint",
    "wandb_id",
    "launches",
    "extensions",
    "parent",
}


def read_provenance(folder: epath.Path) -> dict[str, Any]:
    path = folder / "provenance.json"
    found = read_json(path)
    require(
        isinstance(found, dict) and found.keys() >= FIELDS,
        f"{path} is damaged, or does not belong to a run. Restore it from a copy.",
    )
    return compat.provenance(found, path)


def environment() -> dict[str, Any]:
    import jax  # a report reads provenance without it

    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "command": os.environ.get(COMMAND),
        "versions": versions,
        "commit": _commit(),
        "devices": [device.device_kind for device in jax.devices()],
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
