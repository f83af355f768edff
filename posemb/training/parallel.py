"""Runs the training step on every device: under jit on a mesh, or under pmap."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int, PRNGKeyArray

from posemb.attention import device
from posemb.config.plugin_options import OPTIMIZER
from posemb.config.resolve import Experiment
from posemb.config.schema import Settings
from posemb.data.examples import Batch, Widths
from posemb.errors import require
from posemb.models.parameters import Parameters, parameters, rebuilder
from posemb.models.transformer import Transformer
from posemb.system import hosts, mesh
from posemb.training import memory
from posemb.training.optimizer import Optimizer
from posemb.training.step import State, Stats, Sums, make_step, summed

CALL_FLOPS, MOST_STEPS_PER_CALL = 5e11, 10
# Every core repeats the optimiser's work, so it needs enough tokens of its own to make up for that.
LEAST_TOKENS_PER_CORE, ELEMENTWISE = 256, ("adamw", "sgd")
LEAST_TOKENS_PER_CHANNEL = 32  # for an optimiser that may multiply matrices, as Muon does
WIDEST_SPLIT = 384  # XLA shares a wider model's products well enough by itself


def check_batch(settings: Settings) -> None:
    train, shards = settings.train, settings.model.sequence_shards
    devices, kind = mesh.groups(shards), "groups of devices" if shards > 1 else "devices"
    require(
        train.batch_size % (devices * train.micro_batches) == 0,
        f"train.batch_size={train.batch_size} must be a multiple of the {devices} {kind} x "
        f"train.micro_batches={train.micro_batches}. Change either, or make fewer devices visible.",
    )


class OnMesh:
    """Trains under jit. A call runs `count` steps on stacked batches, and donates the state."""

    parts = 1  # copies of the program that share one device's memory

    def __init__(self, model: Transformer, experiment: Experiment) -> None:
        train, seed = experiment.settings.train, experiment.settings.seed
        self.rebuild, self.train = rebuilder(model), train
        self.shards = model.config.sequence_shards
        optimizer = Optimizer(experiment.plugins[OPTIMIZER], train, parameters(model))
        self._initial_state = lambda values: State(jnp.int32(0), values, optimizer.init(values))
        self.has_aux_outputs = model.has_aux_outputs
        shapes = jax.eval_shape(self._initial_state, parameters(model))
        self.specs = mesh.weight_specs(shapes, train.fsdp)
        self.like = mesh.like_weights(shapes, train.fsdp)
        self.step = make_step(self.rebuild, optimizer, seed, self.summing)
        self.steps_per_call = _steps_per_call(model, train.batch_size, experiment.objective.widths)

    def summing(self, values: Parameters, batch: Batch, key: PRNGKeyArray) -> Sums:
        specs = self.specs.parameters
        outputs = Sums(mesh.WHOLE, mesh.WHOLE, specs, mesh.WHOLE)  # type: ignore[arg-type]
        inputs = (specs, mesh.BY_ROWS, mesh.WHOLE)
        return mesh.per_device(self._on_device, inputs, outputs)(values, batch, key)

    def _on_device(self, values: Parameters, batch: Batch, key: PRNGKeyArray) -> Sums:
        specs, parts = self.specs.parameters, self.train.micro_batches
        if mesh.mesh().size == 1:
            return summed(self.rebuild, values, batch, key, parts)

        def rebuild(some: Parameters) -> Transformer:
            return self.rebuild(mesh.gathered(some, specs))

        first_row = jax.lax.axis_index(mesh.AXIS) * len(batch.tokens)
        # Each shard of a row counts all its targets, so the sums and their divisor grow alike.
        sums = summed(rebuild, values, batch, key, parts, first_row, self.shards)
        return self._over_devices(sums)

    def _over_devices(self, sums: Sums) -> Sums:
        def total(x: Array, spec: PartitionSpec = mesh.WHOLE) -> Array:
            return x if mesh.AXIS in spec else jax.lax.psum(x, mesh.AXIS)

        gradients = jax.tree.map(total, sums.gradients, self.specs.parameters)
        return jax.tree.map(total, sums._replace(gradients={}))._replace(gradients=gradients)

    def start(self, values: Parameters) -> State:
        """The state at step 0. It takes over the memory of `values`, which are on the mesh."""
        return jax.jit(
            self._initial_state, out_shardings=mesh.on_mesh(self.specs), donate_argnums=0
        )(values)

    def place(self, batches: Batch) -> Batch:
        """Puts this host's rows of `steps_per_call` stacked batches on the devices."""
        return mesh.place_rows(batches, axis=1)

    def settled(self, state: State) -> State:
        """The state as arrays on the mesh, for saving and scoring."""
        return state

    def compile(self, batches: Batch) -> Any:
        def steps(state: State, batches: Batch, count: Int[Array, ""]) -> tuple[State, Stats]:
            def take(i: Int[Array, ""], carry: tuple[State, Stats]) -> tuple[State, Stats]:
                state, stats = self.step(carry[0], jax.tree.map(lambda x: x[i], batches))
                return state, jax.tree.map(lambda all_, one: all_.at[i].set(one), carry[1], stats)

            zero = jnp.zeros(self.steps_per_call)
            aux = {}
            if self.has_aux_outputs:  # their names take a trace to learn
                aux = jax.eval_shape(self.step, state, jax.tree.map(lambda x: x[0], batches))[1].aux
            empty = Stats(zero, zero.astype(jnp.int32), zero, zero, dict.fromkeys(aux, zero))
            return jax.lax.fori_loop(0, count if len(zero) > 1 else 1, take, (state, empty))

        outputs = mesh.on_mesh((self.specs, mesh.WHOLE))
        jitted = device.jit(steps, donate_argnums=0, out_shardings=outputs)
        like = mesh.like_weights(self.like, self.train.fsdp)
        self._call = device.compiled(jitted, like, batches, 1)
        return self._call

    def __call__(self, state: State, batches: Batch, count: int) -> tuple[State, Stats]:
        return self._call(state, batches, count)


class OnCores(OnMesh):
    """Gives each of a CPU's cores some rows, since XLA shares small operations badly among them.

    Each core has a copy of the state, which nothing outside the steps sees.
    """

    def __init__(self, model: Transformer, experiment: Experiment, parts: int) -> None:
        super().__init__(model, experiment)
        self.parts = parts

    def _over_devices(self, sums: Sums) -> Sums:
        """Sums all the floats as one array, since the cores wait for each other at every sum."""
        flat, unflatten = ravel_pytree((sums.loss_sum, sums.gradients, sums.aux))
        loss_sum, gradients, aux = unflatten(jax.lax.psum(flat, mesh.AXIS))
        return Sums(loss_sum, jax.lax.psum(sums.targets, mesh.AXIS), gradients, aux)

    def place(self, batches: Batch) -> Batch:
        with mesh.on_cores(self.parts):
            return super().place(batches)

    def settled(self, state: State) -> State:
        return mesh.place_weights(state, split=False)

    def compile(self, batches: Batch) -> Any:
        with mesh.on_cores(self.parts):
            return super().compile(batches)

    def __call__(self, state: State, batches: Batch, count: int) -> tuple[State, Stats]:
        with mesh.on_cores(self.parts):
            if not mesh.holds(state.step):
                state = mesh.place_weights(state, split=False)
        return super().__call__(state, batches, count)


class Pmapped(OnMesh):
    """Trains under pmap. The state has no device axis, so checkpoints are the same as under jit."""

    def __init__(self, model: Transformer, experiment: Experiment) -> None:
        super().__init__(model, experiment)
        self.steps_per_call = 1

        def step(state: State, batch: Batch) -> tuple[State, Stats]:
            state, stats = self.step(state, batch)
            return state, jax.tree.map(lambda x: x[None], stats)

        self._call = jax.pmap(step, mesh.AXIS, in_axes=(None, 0), out_axes=None, donate_argnums=0)

    def summing(self, values: Parameters, batch: Batch, key: PRNGKeyArray) -> Sums:
        return self._on_device(values, batch, key)

    def place(self, batches: Batch) -> Batch:
        devices = len(mesh.mesh().local_devices)
        return jax.tree.map(lambda x: x.reshape(devices, -1, *x.shape[2:]), batches)

    def settled(self, state: State) -> State:
        return state if hosts.count() == 1 else mesh.place_weights(state, split=False)

    def compile(self, batches: Batch) -> Any:
        zeros = jax.tree.map(lambda x: np.broadcast_to(x.dtype.type(0), x.shape), self.like)
        return self._call.lower(zeros, batches).compile()

    def __call__(self, state: State, batches: Batch, count: int) -> tuple[State, Stats]:
        if hosts.count() > 1 and state.step.sharding == mesh.on_mesh(mesh.WHOLE):
            state = jax.device_get(state)  # pmap takes each host's own arrays
        return self._call(state, batches)


def stepper(model: Transformer, experiment: Experiment) -> OnMesh:
    train = experiment.settings.train
    check_batch(experiment.settings)
    # pmap needs attached devices. It does the same work on each as the other kind.
    if train.parallelism == "pmap" and not mesh.target():
        return Pmapped(model, experiment)
    parts = core_parts(experiment, mesh.opened_cores())
    return OnCores(model, experiment, parts) if parts > 1 else OnMesh(model, experiment)


def core_parts(experiment: Experiment, cores: int) -> int:
    """How many cores to split the batch over, or 1 to leave them to XLA.

    The split changes rounding, so a timing must not decide it: a resumed run needs the same.
    """
    model, train = experiment.settings.model, experiment.settings.train
    if cores == 1 or train.fsdp or model.width > WIDEST_SPLIT:
        return 1
    rows = train.batch_size // train.micro_batches
    least = LEAST_TOKENS_PER_CORE
    if train.optimizer not in ELEMENTWISE:
        least = max(least, LEAST_TOKENS_PER_CHANNEL * model.width)
    most = min(cores, train.batch_size * sum(experiment.objective.widths) // least)
    for parts in range(most, 1, -1):
        if rows % parts == 0 and memory.likely_bytes(experiment, parts) <= memory.spare_bytes():
            return parts
    return 1


def _steps_per_call(model: Transformer, rows: int, widths: Widths) -> int:
    """A call takes several steps, if they are short enough to keep progress visible.

    A CPU gets fresh scratch memory from the system on each call, and touching that for the first
    time takes a fifth of a small model's step. An accelerator would wait for Python between steps.
    """
    flops = 3.0 * model.flops(*widths) * rows
    if device.platform() != "cpu":
        flops /= mesh.mesh().size
    return min(max(int(CALL_FLOPS / flops), 1), MOST_STEPS_PER_CALL)
