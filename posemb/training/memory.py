"""Refuses a model that cannot fit, before anything large is allocated."""

from typing import Any

from posemb.config.resolve import COPIES, Experiment
from posemb.models.loss import chunk_tokens
from posemb.models.parameters import count, parameters
from posemb.system import mesh

REMEDY = (
    "Raise train.micro_batches or set model.remat=true, which leave the result as it is; or lower "
    "train.batch_size or train.length."
)
PROCESS_BYTES = 3 << 28  # Python, the libraries, the compiler and wandb


def planned_bytes(compiled: Any) -> int:
    """The most memory that XLA's plan for a program holds at once: inputs, outputs and scratch."""
    plan = compiled.memory_analysis()
    held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return held + plan.temp_size_in_bytes


def likely_bytes(experiment: Experiment, parts: int = 1, training: bool = True) -> int:
    """Estimates a CPU process's peak from the settings, with its batch split into `parts`."""
    model, train = experiment.model_config, experiment.settings.train
    options = experiment.settings.eval
    hidden = model.feed_forward_width * (model.experts or 1)
    per_token = 4 * (20 * model.width + 4 * hidden + 256 * model.heads)  # in one layer
    scoring = max(per_token * max(options.lengths or (0,)), (options.memory_mib or 0) << 20)
    logits = 4 * 3 * chunk_tokens(model.vocabulary) * model.vocabulary
    weights = 4 * experiment.least_parameters
    if not training:
        return PROCESS_BYTES + weights + logits + scoring
    tokens = train.batch_size * sum(experiment.objective.widths) // train.micro_batches
    state = (COPIES * weights + logits) * (parts + 1)  # a checkpoint takes a copy too
    return PROCESS_BYTES + state + max(per_token * tokens * model.layers, scoring)


def spare_bytes() -> int:
    """What posemb may plan to fill unasked. The rest is for other programs and wrong estimates."""
    return mesh.host_bytes() // 2


def check_sizes(experiment: Experiment, training: bool = True) -> None:
    """Checks a lower bound on memory that follows from the settings, without building a model."""
    model, train, devices = experiment.settings.model, experiment.settings.train, mesh.mesh().size
    least = experiment.least_parameters
    size = 4 * least // (devices if train.fsdp else 1)
    if not training:
        return mesh.require_room(size, f"Over {least:,} parameters need", "Use a smaller model.")
    _require_room_for_state(size, f"Over {least:,}", train.fsdp)
    tokens = train.batch_size * sum(experiment.objective.widths) // devices
    # A batch's ids, and each layer's input, which the backward pass needs however much it redoes.
    inputs = model.layers * model.width * (4 if model.dtype == "float32" else 2)
    needed = 4 * tokens + inputs * tokens // train.micro_batches
    mesh.require_room(needed, "A training step needs over", REMEDY)


def check_weights(experiment: Experiment) -> None:
    check_sizes(experiment)
    shapes, fsdp = parameters(experiment.abstract_model()), experiment.settings.train.fsdp
    _require_room_for_state(mesh.bytes_per_device(shapes, fsdp), f"{count(shapes):,}", fsdp)


def _require_room_for_state(weight_bytes: int, number: str, fsdp: bool) -> None:
    spread = "use more devices" if fsdp else "set train.fsdp=true on several devices"
    mesh.require_room(
        COPIES * weight_bytes,
        f"{number} parameters, their gradients and the optimiser's state need",
        f"Lower model.width or model.layers, or {spread}.",
    )


def check_cache(experiment: Experiment, new_tokens: int) -> None:
    """Checks that the KV cache fits. A layer with no window keeps every token's key and value."""
    model_config = experiment.model_config
    layers = sum(model_config.mask(True, n).reach is None for n in model_config.attention_layers)
    size = (
        2
        * model_config.kv_heads
        * model_config.head_width
        * (4 if model_config.dtype == "float32" else 2)
    )
    mesh.require_room(layers * size * new_tokens, "The KV cache needs", "Lower --max-new-tokens.")
