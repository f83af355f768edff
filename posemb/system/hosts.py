"""Several processes as one run. Every host makes the same calls here, in the same order."""

import collections
import contextlib
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from posemb.errors import RunError, require
from posemb.system import cuda

Result = TypeVar("Result")
LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
GPUS, CHOSEN_GPUS = "CUDA_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS"
MOST_HOSTS = 16_384


def join(
    coordinator: str | None = None, count: int | None = None, index: int | None = None
) -> None:
    """Start `jax.distributed`. With no arguments, JAX asks the TPU slice, Slurm or MPI."""
    options: dict[str, Any] = {}
    if (coordinator, count, index) != (None, None, None):
        require(
            coordinator and count is not None and index is not None,
            "--coordinator, --num-processes and --process-id go together. Give all three.",
        )
        assert coordinator and count is not None and index is not None  # noqa: PT018
        host, _, port = coordinator.rpartition(":")
        require(
            host and re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 1 << 16,
            f"--coordinator must be HOST:PORT, not {coordinator}.",
        )
        require(
            0 < count <= MOST_HOSTS,
            f"--num-processes must be from 1 to {MOST_HOSTS:,}, not {count}.",
        )
        require(0 <= index < count, f"--process-id must be from 0 to {count - 1}, not {index}.")
        options = {
            "cluster_detection_method": "deactivate",
            # JAX would listen on every interface.
            "coordinator_bind_address": coordinator if host in LOOPBACK else None,
        }
    options["local_device_ids"] = _own_gpus()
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


def visible_gpus() -> list[str]:
    """Lists the GPUs that this process may use, without initialising them."""
    if os.environ.get("JAX_PLATFORMS") in ("cpu", "tpu"):
        return []
    if GPUS in os.environ:
        return [gpu for gpu in os.environ[GPUS].split(",") if gpu not in ("", "-1")]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    return []


def _own_gpus() -> list[int] | None:
    """This task's part of the GPUs that it sees, or None to leave the choice to JAX.

    JAX takes the one whose number is the task's, even if there are more, or if it is hidden.
    """
    place = _place_on_node()
    if os.environ.get(CHOSEN_GPUS) or not place or not (seen := len(visible_gpus())):
        return None
    rank, tasks = place
    allotted = int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    if seen == 1 or seen * tasks <= allotted:  # it sees only its own, as with --gpus-per-task
        return list(range(seen))
    require(
        tasks <= seen,
        f"{tasks} tasks on one node would share {seen} GPUs. Start fewer, or name each task's "
        f"GPUs in {CHOSEN_GPUS}.",
    )
    each, idle = divmod(seen, tasks)
    if idle:
        print(f"{tasks} tasks share {seen} GPUs, which leaves {idle} idle.", file=sys.stderr)
    return list(range(rank * each, (rank + 1) * each))


def _place_on_node() -> tuple[int, int] | None:
    """This task's number on its node, and the most tasks that a node has."""
    env = os.environ
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in env:  # first, since mpirun may itself be a Slurm task
        return int(env["OMPI_COMM_WORLD_LOCAL_RANK"]), int(env["OMPI_COMM_WORLD_LOCAL_SIZE"])
    if listed := env.get("SLURM_STEP_TASKS_PER_NODE"):  # as in 2(x3),1
        return int(env["SLURM_LOCALID"]), max(int(n.partition("(")[0]) for n in listed.split(","))
    return None


def joined() -> bool:
    jax = sys.modules.get("jax")  # a report never imports it
    return bool(jax and jax.distributed.is_initialized())


def check() -> None:
    """Refuse hosts that cannot work as one. This opens the devices."""
    import jax

    cuda.check_plugins()
    require(
        joined() or jax.process_count() == 1,
        f"JAX sees {jax.process_count()} hosts, which would each write as if alone. Add "
        "--distributed to train, eval or sweep, or in Python call jax.distributed.initialize() "
        "first. To work on this host alone, set JAX_PLATFORMS=cpu.",
    )
    sizes = collections.Counter(device.process_index for device in jax.devices()).values()
    require(
        min(sizes) == max(sizes),
        f"The hosts have from {min(sizes)} to {max(sizes)} devices, but each takes an equal part "
        f"of a batch. Give all the same number, for example in {CHOSEN_GPUS}.",
    )


def count() -> int:
    return sys.modules["jax"].process_count() if joined() else 1


def index() -> int:
    return sys.modules["jax"].process_index() if count() > 1 else 0


def share(rows: int) -> slice:
    """This host's part of a batch."""
    size = rows // count()
    return slice(index() * size, (index() + 1) * size)


def largest(number: int) -> int:
    """Returns the largest of the numbers that the hosts pass, and so waits for them all."""
    if count() == 1:
        return number
    import numpy as np
    from jax.experimental import multihost_utils

    return int(multihost_utils.process_allgather(np.int32(number)).max())


def on_host_zero(action: Callable[[], Result]) -> Result:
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
    active = False  # whether the first host is inside an action, which may call `on_host_zero` too


def _outcome(action: Callable[[], Any]) -> tuple[Any, Exception | None]:
    _Alone.active = True
    try:
        return action(), None
    except Exception as error:
        return None, error
    finally:
        _Alone.active = False
