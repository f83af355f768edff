"""Refuses a model that cannot fit, before anything large is allocated."""

import contextlib
import math
import os
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from posemb import mesh
from posemb.config.experiment import Experiment
from posemb.config.settings import Train
from posemb.errors import require
from posemb.models.parameters import count, parameters
from posemb.models.transformer import Transformer

BYTES_PER_WEIGHT = 16  # float32: itself, its gradient and Adam's two moments
CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def device_bytes() -> int:
    """What one device may hold. Virtual CPU devices share the host's memory."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for name in CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limits) // jax.local_device_count()


def planned_bytes(compiled: Any) -> int:
    """The most memory that XLA's plan for a program holds at once: inputs, outputs and scratch."""
    plan = compiled.memory_analysis()
    held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return held + plan.temp_size_in_bytes


def check_weights(experiment: Experiment) -> None:
    positions = {stack: experiment.build_position(stack) for stack in experiment.methods}
    fsdp = experiment.settings.train.fsdp
    shapes = jax.eval_shape(
        lambda: parameters(Transformer(experiment.shape, positions, nnx.Rngs(0)))
    )
    held = sum(
        math.prod(mesh.on_mesh(mesh.weight_spec(x.shape, fsdp)).shard_shape(x.shape))
        for x in jax.tree.leaves(shapes)
    )
    spread = "use more devices" if fsdp else "set train.fsdp=true on several devices"
    _require_room(
        BYTES_PER_WEIGHT * held,
        f"{count(shapes):,} parameters, their gradients and the optimiser's state need",
        f"Lower model.width or model.layers, or {spread}.",
    )


def check_step(compiled: Any, train: Train) -> None:
    _require_room(
        planned_bytes(compiled),
        "A training step needs",
        f"Raise train.micro_batches (now {train.micro_batches}) or set model.remat=true, which "
        "leave the result as it is; or lower train.batch_size or train.length.",
    )


def _require_room(needed: int, what: str, remedy: str) -> None:
    room = device_bytes()
    require(
        needed <= room,
        f"{what} {needed / 2**30:,.1f} GiB on a device that has {room / 2**30:,.1f}. {remedy}",
    )
