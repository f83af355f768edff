"""Refuses a model that cannot fit, before anything large is allocated."""

from typing import Any

from posemb import mesh
from posemb.config.experiment import Experiment
from posemb.models.parameters import count, parameters

COPIES = 4  # of each weight: itself, its gradient and Adam's two moments
REMEDY = (
    "Raise train.micro_batches or set model.remat=true, which leave the result as it is; or lower "
    "train.batch_size or train.length."
)


def planned_bytes(compiled: Any) -> int:
    """The most memory that XLA's plan for a program holds at once: inputs, outputs and scratch."""
    plan = compiled.memory_analysis()
    held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return held + plan.temp_size_in_bytes


def check_weights(experiment: Experiment) -> None:
    shapes, fsdp = parameters(experiment.outline()), experiment.settings.train.fsdp
    spread = "use more devices" if fsdp else "set train.fsdp=true on several devices"
    mesh.require_room(
        COPIES * mesh.bytes_per_device(shapes, fsdp),
        f"{count(shapes):,} parameters, their gradients and the optimiser's state need",
        f"Lower model.width or model.layers, or {spread}.",
    )


def check_step(compiled: Any) -> None:
    mesh.require_room(planned_bytes(compiled), "A training step needs", REMEDY)
