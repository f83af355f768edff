"""All devices in one line. A batch is split along it by rows, and weights may be split too."""

import contextlib
import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from posemb.errors import require

CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
AXIS = "devices"
WHOLE, BY_ROWS = PartitionSpec(), PartitionSpec(AXIS)


@functools.cache
def mesh() -> Mesh:
    """Each host's devices are adjacent, so that its rows of a batch are too."""
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    return Mesh(np.array(devices), (AXIS,), axis_types=(AxisType.Auto,))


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


def place_weights(tree: Any, split: bool) -> Any:
    """Arrays that every host holds whole, onto the mesh. Each device gets only its part."""

    def place(x: Any) -> Array:
        host, sharding = np.asarray(x), on_mesh(weight_spec(x.shape, split))
        # A copy, since a CPU would otherwise share the memory that a training step overwrites.
        return jax.make_array_from_callback(x.shape, sharding, lambda part: host[part].copy())

    return jax.tree.map(place, tree)


def place_rows(tree: Any, axis: int = 0) -> Any:
    """This host's rows, as its part of the global batch."""
    sharding = on_mesh(PartitionSpec(*[None] * axis, AXIS))
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), tree)


def per_device(function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
    """Runs on each device's own rows: XLA cannot split attention's loops or fused kernels."""
    if mesh().size == 1:
        return function
    return jax.shard_map(function, mesh=mesh(), in_specs=inputs, out_specs=outputs, check_vma=False)


def gathered(values: Any, specs: Any) -> Any:
    """Inside `per_device`: whole weights from their parts. Gradients come back summed, in parts."""

    def gather(x: Array, spec: PartitionSpec) -> Array:
        if AXIS not in spec or mesh().size == 1:
            return x
        return jax.lax.all_gather(x, AXIS, axis=tuple(spec).index(AXIS), tiled=True)

    return jax.tree.map(gather, values, specs)


def device_bytes() -> int:
    """What one device may hold. Virtual CPU devices share the host's memory."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for name in CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limits) // jax.local_device_count()


def bytes_per_device(tree: Any, split: bool) -> int:
    leaves = jax.tree.leaves(like_weights(tree, split))
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def require_room(needed: int, what: str, remedy: str) -> None:
    room = device_bytes()
    require(
        needed <= room,
        f"{what} {needed / 2**30:,.1f} GiB on a device that has {room / 2**30:,.1f}. {remedy}",
    )
