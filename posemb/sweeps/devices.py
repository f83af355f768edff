"""The devices that each of a sweep's runs will get, as its launcher can know them."""

import importlib.util
import os

from posemb import hosts, mesh
from posemb.errors import require
from posemb.sweeps import processes
from posemb.sweeps.spec import Sweep
from posemb.training import targets


def of_a_run(sweep: Sweep) -> mesh.Target | None:
    """None if they are this process's own."""
    if hosts.count() > 1:
        return None
    if sweep.executor == "slurm":
        return targets.unspecified("gpu" if sweep.slurm.gpus else "cpu", sweep.slurm.gpus or 1)
    if gpus := processes.slots(sweep.workers)[0]:
        return targets.unspecified("gpu", gpus.count(",") + 1)
    on_tpu = os.environ.get("JAX_PLATFORMS") != "cpu" and importlib.util.find_spec("libtpu")
    return targets.unspecified("tpu", 1) if on_tpu else None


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
    if slurm is None and (gpus := processes.slots(sweep.workers)[0]) and hosts.count() == 1:
        os.environ[processes.GPUS] = gpus
    return None if slurm is None else of_a_run(sweep)
