"""Checks JAX's CUDA install before JAX opens a device, which it would do with a traceback."""

import contextlib
import importlib.metadata
import os

from posemb.errors import require

PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin")
DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # on Linux, and under WSL


def check_plugins() -> None:
    """Refuses a plugin from another release of JAX, as pip leaves when it upgrades jaxlib alone.

    Each is checked, because JAX takes whichever plugin happens to load first.
    """
    platforms = os.environ.get("JAX_PLATFORMS") or "cuda"
    wants_gpu = "cuda" in platforms or "gpu" in platforms
    if not wants_gpu or not any(map(os.path.exists, DRIVER_FILES)):
        return
    needed = _release("jaxlib")
    for plugin in PLUGINS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            installed = _release(plugin)
            require(
                installed == needed,
                f"{plugin} {installed} cannot work with jaxlib {needed}. Run "
                f'pip install "{plugin}[with-cuda]=={needed}", or set JAX_PLATFORMS=cpu.',
            )


def _release(package: str) -> str:
    """The version's three numbers, without a suffix such as that of a local build."""
    return ".".join(importlib.metadata.version(package).partition("+")[0].split(".")[:3])
