"""What software and hardware a run met."""

import contextlib
import datetime
import importlib.metadata
import json
import platform
import subprocess
from pathlib import Path
from typing import Any

import jax

PACKAGES = ("posemb", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def environment() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": versions,
        "commit": _commit(),
        "devices": [device.device_kind for device in jax.devices()],
    }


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
