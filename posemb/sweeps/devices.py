"""Predicts, in the launching process, which devices each of a sweep's runs will get."""

import importlib.util
import os

import jax

from posemb.errors import require
from posemb.sweeps import processes
from posemb.sweeps.spec import Sweep
from posemb.system import hosts, mesh
from posemb.training import targets


def held_here(sweep: Sweep) -> bool:
    """Whether this process has the devices, so that no worker could open them.

    Joining hosts opens them. So does finding out whether a TPU is a part of a slice.
    """
    if hosts.count() > 1:
        return True
    if sweep.executor == "slurm":
        return False
    opens = hosts.joined() or (importlib.util.find_spec("libtpu") and not hosts.visible_gpus())
    return bool(opens) and jax.default_backend() != "cpu"


def of_a_run(sweep: Sweep) -> mesh.Target | None:
    """Describes one run's devices, or returns None if they are like this process's own."""
    if held_here(sweep):
        return None
    if sweep.executor == "slurm":
        return targets.unspecified("gpu" if sweep.slurm.gpus else "cpu", sweep.slurm.gpus or 1)
    gpus = processes.slots(sweep.workers)[0]
    return targets.unspecified("gpu", gpus.count(",") + 1) if gpus else None


def for_dry_run(sweep: Sweep, spec: str | None) -> mesh.Target | None:
    """Without --target, a local sweep is tried on the devices of its first worker."""
    slurm = sweep.slurm.gpus if sweep.executor == "slurm" else None
    if spec is not None:
        target = targets.named(spec, slurm or 1)
        require(
            slurm in (None, target.mesh.size),
            f"--target={spec} gives each run {target.mesh.size} device(s), and sweep.slurm.gpus "
            f"gives it {slurm}. Change either.",
        )
        return target
    if slurm is None and not held_here(sweep) and (gpus := processes.slots(sweep.workers)[0]):
        os.environ[hosts.GPUS] = gpus
    return None if slurm is None else of_a_run(sweep)
