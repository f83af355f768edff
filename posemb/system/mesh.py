"""A one-axis mesh of all devices. Batches are sharded over it by rows, and weights may be too."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from posemb.errors import require
from posemb.system import cores, hosts

CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
AXIS = "devices"
WHOLE, BY_ROWS = PartitionSpec(), PartitionSpec(AXIS)
Part = tuple[slice, ...]
# XLA aborts if one CPU device waits long for another, as it may after Ctrl-Z or a laptop's sleep.
PATIENCE = (
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds=100000000 "
    "--xla_cpu_collective_call_terminate_timeout_seconds=100000000"
)


@dataclasses.dataclass(frozen=True)
class Target:
    """Devices that are not attached. Programs can be prepared for them, but not run."""

    name: str
    platform: str
    mesh: Mesh | AbstractMesh
    device_bytes: int | None = None
    capability: tuple[int, int] | None = None  # an NVIDIA card's compute capability
    peak_rates: Mapping[str, float] | None = None  # a device's FLOP/s, by the type multiplied

    @property
    def compiles(self) -> bool:
        return isinstance(self.mesh, Mesh)


_targets: list[Target] = []
_opened_cores = 1
_of_cores = contextvars.ContextVar[Mesh | None]("of_cores", default=None)  # each thread has its own


def target() -> Target | None:
    return _targets[-1] if _targets else None


@contextlib.contextmanager
def targeting(devices: Target | None) -> Iterator[None]:
    """Inside this block, `devices` replace the attached ones. None changes nothing."""
    if devices is None:
        yield
        return
    _targets.append(devices)
    try:
        with jax.sharding.use_abstract_mesh(devices.mesh.abstract_mesh):  # Pallas reads it
            yield
    finally:
        _targets.pop()


def open_cores() -> None:
    """Gives JAX a CPU device for each core, for `on_cores`. Elsewhere the CPU is still one device.

    This changes `jax.devices()`, so only a command calls it. Devices that the user has set up,
    or that JAX has opened already, stay as they are.
    """
    global _opened_cores
    flags = os.environ.get("XLA_FLAGS", "")
    is_set = jax.config.jax_num_cpu_devices != -1 or "host_platform_device_count" in flags  # type: ignore[attr-defined]
    if is_set or jax.distributed.is_initialized() or cores.count() == 1:
        return
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", cores.count())
        os.environ["XLA_FLAGS"] = f"{PATIENCE} {flags}"
        _opened_cores = cores.count()


def opened_cores() -> int:
    """The most devices that `on_cores` can be asked for."""
    return 1 if _targets or jax.default_backend() != "cpu" else _opened_cores


@contextlib.contextmanager
def on_cores(count: int) -> Iterator[None]:
    """Inside this block, the mesh is this many CPU devices, which run side by side."""
    before = _of_cores.set(_mesh_of(jax.devices()[:count]))
    try:
        yield
    finally:
        _of_cores.reset(before)


def mesh() -> Any:
    return _targets[-1].mesh if _targets else _of_cores.get() or _attached()


def devices() -> list[Any]:
    """The attached devices, of which each host's are adjacent, so that its rows of a batch are."""
    if jax.default_backend() == "cpu" and _opened_cores > 1:
        return jax.devices()[:1]
    return sorted(jax.devices(), key=lambda device: (device.process_index, device.id))


def describe() -> str:
    if _targets:
        return f"{mesh().size} x {_targets[-1].name}, not attached"
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"{len(devices())} x {jax.devices()[0].device_kind}{hosts}"


@functools.cache
def _attached() -> Mesh:
    return _mesh_of(devices())


def _mesh_of(some: list[Any]) -> Mesh:
    return Mesh(np.array(some), (AXIS,), axis_types=(AxisType.Auto,))


def on_mesh(specs: Any) -> Any:
    return jax.tree.map(lambda spec: NamedSharding(mesh(), spec), specs)


def weight_spec(shape: tuple[int, ...], split: bool) -> PartitionSpec:
    """With `split`, a matrix is cut along its longest axis that the devices divide."""
    size = mesh().size
    axes = [axis for axis, n in enumerate(shape) if n % size == 0]
    if not split or size == 1 or len(shape) < 2 or not axes:
        return WHOLE
    return PartitionSpec(*[None] * max(axes, key=lambda axis: shape[axis]), AXIS)


def weight_specs(tree: Any, split: bool) -> Any:
    return jax.tree.map(lambda x: weight_spec(x.shape, split), tree)


def like_weights(tree: Any, split: bool) -> Any:
    """The shapes that these arrays have on the mesh, without their values."""

    def like(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_mesh(weight_spec(x.shape, split)))

    return jax.tree.map(like, tree)


def read_weight(shape: tuple[int, ...], split: bool, read: Callable[[Part], np.ndarray]) -> Array:
    """Builds an array on the mesh. `read` must return a new array for any slice of it.

    A host reads only its own devices' parts. It holds one at a time, where
    `jax.make_array_from_callback` would read them all before it placed the first.
    """
    sharding, pieces = on_mesh(weight_spec(shape, split)), []
    parts = sharding.addressable_devices_indices_map(shape)
    for part, holders in itertools.groupby(parts, parts.get):
        host, (*others, last) = read(part), holders
        # Copies, since CPU devices would otherwise share memory that a training step overwrites.
        pieces += [jax.block_until_ready(jax.device_put(host.copy(), one)) for one in others]
        pieces.append(jax.block_until_ready(jax.device_put(host, last)))
        del host
    return jax.make_array_from_single_device_arrays(shape, sharding, pieces)


def place_weights(tree: Any, split: bool) -> Any:
    """Puts arrays that every host holds whole on the mesh. Each device gets only its shard."""

    def place(x: Any) -> Array:
        host = np.asarray(x)
        return read_weight(host.shape, split, lambda part: host[part].copy())

    return jax.tree.map(place, tree)


def groups(shards: int) -> int:
    """How many groups of devices take different rows, if each row is split into `shards`."""
    size = mesh().size
    require(
        size % shards == 0,
        f"model.sequence_shards={shards} needs a multiple of that many devices, and there are "
        f"{size}. Set it to a divisor of {size}.",
    )
    return size // shards


def own_rows(batch_of: Callable[[slice], Any], rows: int, shards: int) -> Any:
    """This host's part of a batch of `rows`, in which each group's devices all get its rows."""
    by_group = np.arange(rows).reshape(groups(shards), -1)
    numbers = np.repeat(by_group, shards, 0).ravel()[hosts.share(rows * shards)]
    batch = batch_of(slice(first := int(numbers.min()), int(numbers.max()) + 1))
    return batch if shards == 1 else jax.tree.map(lambda x: x[numbers - first], batch)


def place_rows(tree: Any, axis: int = 0) -> Any:
    """Places this host's rows as its part of the global batch. A `Target` gets only shapes."""
    sharding = on_mesh(PartitionSpec(*[None] * axis, AXIS))
    if _targets:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
        )
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), tree)


def per_device(function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
    """Maps `function` over each device's rows, as XLA cannot shard attention's loops or kernels."""
    if mesh().size == 1:
        return function
    return jax.shard_map(function, mesh=mesh(), in_specs=inputs, out_specs=outputs, check_vma=False)


def holds(x: Any) -> bool:
    """Whether an array has been placed on the mesh."""
    return isinstance(x, jax.Array) and getattr(x.sharding, "mesh", None) == mesh()


def partitions(x: Array) -> bool:
    """Whether this array lies on a mesh, outside `per_device` or a `shard_map` like it."""
    kind = jax.typeof(x)
    if kind.sharding.mesh.are_all_axes_manual:
        return bool(kind.manual_axis_type.varying)  # only a checked shard_map marks any
    return kind.sharding.mesh.size > 1 or any(kind.sharding.spec)


def gathered(values: Any, specs: Any) -> Any:
    """Gathers sharded weights inside `per_device`. Their gradients come back summed and sharded.

    The blocks' matrices and mixers stay sharded, and each block gathers its own with `whole`.
    """

    def gather(path: tuple[Any, ...], x: Array, spec: PartitionSpec) -> Array:
        names = [part.key for part in path]
        by_block = names[1] == "blocks" and (names[-1] == "kernel" or names[3] == "mixer")
        if AXIS not in spec or by_block:
            return x
        return jax.lax.all_gather(x, AXIS, axis=tuple(spec).index(AXIS), tiled=True)

    return jax.tree.map_with_path(gather, values, specs)


def whole(part: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Returns the full weight of this shape, gathering any missing shards in `dtype`."""
    split = [axis for axis, size in enumerate(shape) if part.shape[axis] != size]
    return _gather(part, split[0], dtype) if split else part


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _gather(part: Array, axis: int, sent_as: Any) -> Array:
    """All-gathers in `sent_as`, with a custom gradient that is summed at full precision."""
    return jax.lax.all_gather(part.astype(sent_as), AXIS, axis=axis, tiled=True).astype(part.dtype)


_gather.defvjp(
    lambda *inputs: (_gather(*inputs), None),
    lambda axis, _, __, d: (jax.lax.psum_scatter(d, AXIS, scatter_dimension=axis, tiled=True),),
)


def accelerator_bytes() -> int | None:
    if _targets:
        return _targets[-1].device_bytes
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def device_bytes() -> float:
    """One device's memory in bytes. Virtual CPU devices share the host's."""
    if (limit := accelerator_bytes()) or _targets:
        return limit or math.inf
    return host_bytes() // len(mesh().local_devices)


def host_bytes() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for name in CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limits)


def bytes_per_device(tree: Any, split: bool) -> int:
    leaves = jax.tree.leaves(like_weights(tree, split))
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def require_room(needed: int, what: str, remedy: str) -> None:
    room = device_bytes()
    require(
        needed <= room,
        f"{what} {needed / 2**30:,.1f} GiB on a device that has {room / 2**30:,.1f}. {remedy}",
    )
