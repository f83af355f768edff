"""Several processes as one run. Every host makes the same calls here, in the same order."""

import os
import pickle
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from posemb.errors import RunError, require

Result = TypeVar("Result")
LOOPBACK = ("localhost", "127.0.0.1", "[::1]")


def join(
    coordinator: str | None = None, count: int | None = None, index: int | None = None
) -> None:
    """Start `jax.distributed`. With no arguments, JAX asks the TPU slice, Slurm or MPI."""
    options: dict[str, Any] = {"local_device_ids": _gpus_of_a_lone_task()}
    if (coordinator, count, index) != (None, None, None):
        require(
            coordinator and count is not None and index is not None,
            "--coordinator, --num-processes and --process-id go together. Give all three.",
        )
        assert coordinator and count is not None and index is not None  # noqa: PT018
        host, _, port = coordinator.rpartition(":")
        require(host and port.isdigit(), f"--coordinator must be HOST:PORT, not {coordinator}.")
        require(0 <= index < count, f"--process-id must be from 0 to {count - 1}, not {index}.")
        options = {
            "cluster_detection_method": "deactivate",
            # JAX would listen on every interface.
            "coordinator_bind_address": coordinator if host in LOOPBACK else None,
        }
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    try:
        jax.distributed.initialize(coordinator, count, index, **options)
    except (ValueError, RuntimeError) as error:
        raise RunError(
            f"Could not join the other hosts ({error}). Outside a TPU slice, Slurm or MPI, give "
            "--coordinator, --num-processes and --process-id."
        ) from error
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # Only the first host fills the cache. Under JAX 0.12, a program that it loads from there
        # deadlocks in its first sum with the same program that the others have just compiled.
        jax.config.update("jax_enable_compilation_cache", False)


def _gpus_of_a_lone_task() -> list[int] | None:
    """Under Slurm JAX takes one GPU per task, which would idle the rest of a task's node."""
    tasks, nodes = (os.environ.get(name) for name in ("SLURM_NTASKS", "SLURM_STEP_NUM_NODES"))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return list(range(visible.count(",") + 1)) if visible and tasks and tasks == nodes else None


def count() -> int:
    jax = sys.modules.get("jax")  # a report never imports it
    return jax.process_count() if jax and jax.distributed.is_initialized() else 1


def index() -> int:
    return sys.modules["jax"].process_index() if count() > 1 else 0


def share(rows: int) -> slice:
    """This host's part of a batch."""
    size = rows // count()
    return slice(index() * size, (index() + 1) * size)


def largest(number: int) -> int:
    """Of the hosts' numbers. It also waits for them all."""
    if count() == 1:
        return number
    import numpy as np
    from jax.experimental import multihost_utils

    return int(multihost_utils.process_allgather(np.int32(number)).max())


def by_first(action: Callable[[], Result]) -> Result:
    """Do this on the first host alone, and give every host its result or its error."""
    if count() == 1 or _Alone.active:
        return action()
    import numpy as np
    from jax.experimental import multihost_utils

    largest(0)  # the others may still be reading what is about to change
    message = pickle.dumps(_outcome(action)) if index() == 0 else b""
    padded = message.ljust(1 << largest(len(message)).bit_length())  # few sizes, few compilations
    shared = multihost_utils.broadcast_one_to_all(np.frombuffer(padded, np.uint8))
    result, error = pickle.loads(np.asarray(shared, np.uint8).tobytes())
    if error is not None:
        raise error
    return result


class _Alone:
    active = False  # whether the first host is inside an action, which may call `by_first` too


def _outcome(action: Callable[[], Any]) -> tuple[Any, Exception | None]:
    _Alone.active = True
    try:
        return action(), None
    except Exception as error:
        return None, error
    finally:
        _Alone.active = False
