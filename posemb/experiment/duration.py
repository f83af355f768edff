"""How long a launch will take: timed on the attached devices, or reckoned for a target."""

import math
import time
from typing import NamedTuple

import jax

from posemb.attention import device
from posemb.experiment.job import Job
from posemb.models.config import ModelConfig
from posemb.system import cores, hosts, mesh
from posemb.training import memory

ASSUMED_SHARE = 0.4  # of a card's peak rate
MOST_FLOPS_PER_CORE = 5e11  # in a step that a CPU is asked to time: some ten seconds
CPU_MILLISECONDS = 500  # of further steps, after the first
ACCELERATOR_CALLS = 5  # one may take only milliseconds


class Duration(NamedTuple):
    seconds: float | None
    basis: str  # how it was found, or why it was not

    def __str__(self) -> str:
        if self.seconds is None:
            return f"unknown: {self.basis}"
        number, unit = self.seconds, "seconds"
        if self.seconds >= 90:
            number, unit = (number / 60, "minutes") if number < 3600 else (number / 3600, "hours")
        return f"about {number:,.1f} {unit}, {self.basis}"


def on_target(flops: float, model: ModelConfig) -> Duration:
    target = mesh.target()
    assert target is not None
    if not target.peak_rates:
        return Duration(None, "name a kind of GPU with --target, or run this on the devices")
    is_lowered = model.dtype == "float32" and model.matmul_precision not in (None, "highest")
    kind = "tensorfloat32" if is_lowered else model.dtype
    peak = target.peak_rates[kind]
    return Duration(
        flops / (ASSUMED_SHARE * peak * target.mesh.size),
        f"if each device reaches {ASSUMED_SHARE:.0%} of its {peak / 1e12:,.0f} TFLOP/s in {kind}",
    )


def of_training(job: Job) -> Duration:
    """The time of all the steps. Those that are timed start from new weights, and are dropped."""
    steps, on_cpu = job.experiment.settings.train.steps, device.platform() == "cpu"
    if mesh.target():
        return on_target(job.flops_per_step * steps, job.experiment.model_config)
    # Hosts must decide alike, and only together can they take a step.
    if on_cpu and hosts.largest(_is_heavy(job)):
        return Duration(None, "a step is too large to try on this CPU; name a GPU with --target")
    stepper, (state, _) = job.stepper, job.first_state(None)
    batches = job.feed.stacked(range(stepper.steps_per_call))[1]

    def seconds_each(calls: int, count: int) -> float:
        nonlocal state
        began = time.perf_counter()
        for _ in range(calls):
            state, _ = stepper(state, batches, count)
        jax.block_until_ready(state)
        return (time.perf_counter() - began) / (calls * count)

    each = seconds_each(1, 1)
    if not on_cpu:  # its first call also loads the kernels
        each = seconds_each(ACCELERATOR_CALLS, stepper.steps_per_call)
    elif count := CPU_MILLISECONDS // hosts.largest(math.ceil(1e3 * each)):
        each = seconds_each(1, min(count, stepper.steps_per_call))
    return Duration(each * steps, f"at {1e3 * each:,.1f} ms a step as timed here")


def _is_heavy(job: Job) -> bool:
    is_slow = job.flops_per_step > MOST_FLOPS_PER_CORE * cores.count()
    return is_slow or memory.likely_bytes(job.experiment) > memory.spare_bytes()
