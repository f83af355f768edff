"""Accelerators that a launch can be checked for on a machine that has none."""

import dataclasses
import importlib.util
import re

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh
from jaxlib import xla_client

from posemb.errors import UsageError, require, require_choice
from posemb.system import mesh

MOST_DEVICES = 4096
INSTALL = 'On Linux, run pip install ".[cuda13]" or ".[cuda]" in the checkout. No GPU is needed.'
# Shares of a GPU's memory: JAX's pool if it is fixed, and if it may grow to the whole card. CUDA's
# context and its libraries' workspaces lie outside the pool.
FIXED_SHARE, GROWN_SHARE = 0.75, 0.95


@dataclasses.dataclass(frozen=True)
class GPU:
    name: str
    capability: tuple[int, int]
    cores: int
    lanes: int  # float32 units in each core
    gigahertz: float
    shared_kib: int  # in each core, of which a program may have all but 1
    memory_mib: int
    gigabytes_per_second: int
    cache_mib: int
    bfloat16_teraflops: int  # NVIDIA's figure for the tensor cores, without sparsity

    def peak_rates(self) -> dict[str, float]:
        """FLOP/s, by the type that matrices are multiplied in."""
        tensor, plain = (
            self.bfloat16_teraflops * 1e12,
            2e9 * self.cores * self.lanes * self.gigahertz,
        )
        return {"bfloat16": tensor, "tensorfloat32": tensor / 2, "float32": plain}

    def description(self) -> str:
        """XLA's GpuTargetConfigProto."""
        major, minor = self.capability
        extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
        return f"""
        platform_name: "CUDA" device_description_str: "{self.name}"
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
          core_count: {self.cores} fpus_per_core: {self.lanes} clock_rate_ghz: {self.gigahertz}
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          shared_memory_per_block: 49152 shared_memory_per_core: {self.shared_kib << 10}
          shared_memory_per_block_optin: {self.shared_kib - 1 << 10}
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          device_memory_size: {self.memory_mib << 20} l2_cache_size: {self.cache_mib << 20}
          memory_bandwidth: {self.gigabytes_per_second * 10**9}
        }}"""


GPUS = {
    "h100": GPU("NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 1.98, 228, 81_000, 3350, 50, 989),
    "a100": GPU("NVIDIA A100-SXM4-40GB", (8, 0), 108, 64, 1.41, 164, 40_300, 1555, 40, 312),
    "a100-80gb": GPU("NVIDIA A100-SXM4-80GB", (8, 0), 108, 64, 1.41, 164, 81_000, 2039, 40, 312),
    "l4": GPU("NVIDIA L4", (8, 9), 58, 128, 2.04, 100, 22_000, 300, 48, 121),
}


def named(spec: str, default_count: int = 1) -> mesh.Target:
    """Parses `--target`, which is KIND or KIND:COUNT. Call it before JAX has opened any device."""
    kind, colon, number = spec.lower().partition(":")
    require_choice("--target", kind, [*GPUS, "tpu"])
    require(
        not colon or (re.fullmatch("[0-9]{1,9}", number) and 0 < int(number) <= MOST_DEVICES),
        f"--target takes from 1 to {MOST_DEVICES} devices, as in {kind}:8, not {spec}.",
    )
    count = int(number) if colon else default_count
    jax.config.update("jax_platforms", "cpu")  # the CUDA plugin then looks for no device
    jax.config.update("jax_enable_compilation_cache", False)  # it could not load these programs
    if kind == "tpu":
        return unspecified("tpu", count)
    gpu = GPUS[kind]
    room = int(_usable_share() * gpu.memory_mib) << 20
    devices = unspecified("gpu", count).mesh
    if any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        devices = Mesh(np.array(_devices(gpu, count)), (mesh.AXIS,), axis_types=(AxisType.Auto,))
    return mesh.Target(gpu.name, "gpu", devices, room, gpu.capability, gpu.peak_rates())


def _usable_share() -> float:
    """The share of a card that JAX would use, read from the options that it gives its plugin."""
    try:
        options = xla_client.generate_pjrt_gpu_plugin_options()
    except ValueError as error:
        raise UsageError(
            f"JAX refuses its settings for GPU memory ({error}). Correct XLA_CLIENT_MEM_FRACTION "
            "or the XLA_PYTHON_CLIENT_* variables."
        ) from None
    pooled = options["allocator"] in ("default", "bfc") and options.get("preallocate", True)
    grows = pooled and str(options.get("memory_fraction_policy")).endswith("+")
    return GROWN_SHARE if grows else float(options.get("memory_fraction", FIXED_SHARE))  # type: ignore[arg-type]


def unspecified(platform: str, count: int) -> mesh.Target:
    """Devices of which only the kind is known, so that nothing can be compiled for them."""
    devices = AbstractMesh((count,), (mesh.AXIS,), (AxisType.Auto,))
    return mesh.Target(platform.upper(), platform, devices)


def _devices(gpu: GPU, count: int) -> list[jax.Device]:
    from jax.experimental import topologies

    jax.devices()  # loads the plugin
    shape = {"target_config": gpu.description(), "topology": f"1x1x{count}"}
    try:
        return topologies.get_topology_desc("", "cuda", **shape).devices
    except (NotImplementedError, RuntimeError) as error:
        raise UsageError(f"JAX's CUDA plugin does not load ({error}). {INSTALL}") from None
