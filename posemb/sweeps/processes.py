"""Runs each task in its own process, so that a crash or a leak cannot affect the others."""

import contextlib
import itertools
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from posemb.errors import require
from posemb.sweeps.tasks import SETTLED, Board, Task
from posemb.system import console, hosts
from posemb.system.paths import is_remote
from posemb.tracking.client import SERVICE

SHARED_MEMORY = 0.75  # the share of a GPU that its workers divide; each also needs a CUDA context


def start(
    board: Board,
    gpu: str | None = None,
    log: IO[Any] | None = None,
    sharers: int = 1,
    cores: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    """Starts a worker process for the last task of a board made by `Board.narrowed`.

    Closing its input makes it save and exit, so it cannot outlive its parent.
    """
    defaults = {"WANDB_SILENT": "true"}
    if gpu and sharers > 1:  # JAX would take most of the GPU at once
        defaults["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        if not any(name.endswith("_MEM_FRACTION") for name in os.environ):
            defaults["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{SHARED_MEMORY / sharers:.4f}"
    environment = {**defaults, **os.environ} | ({hosts.GPUS: gpu} if gpu else {})
    environment.pop(SERVICE, None)  # the sweep's uploader may end first, or be on a login node
    process = subprocess.Popen(
        [sys.executable, "-m", "posemb.cli.worker"],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        env=environment,
        start_new_session=True,  # Ctrl-C reaches it once, through its parent
    )
    assert process.stdin is not None
    if cores:  # it imports JAX only once it has its task
        os.sched_setaffinity(process.pid, cores)
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write(pickle.dumps(board))
        process.stdin.flush()
    return process


def ask_to_stop(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError):
        process.stdin.close()


def slots(workers: int | None) -> list[str | None]:
    """Assigns the visible GPUs to the workers, who get several each or share one as needed."""
    gpus = hosts.visible_gpus()
    if not gpus:
        return [None] * (workers or 1)
    workers = workers or len(gpus)
    if workers % len(gpus) == 0:
        return [*gpus] * (workers // len(gpus))
    require(
        len(gpus) % workers == 0,
        f"sweep.workers={workers} does not divide the {len(gpus)} GPUs, and is not a multiple "
        "of their number. Change or unset it.",
    )
    each = len(gpus) // workers
    return [",".join(gpus[i : i + each]) for i in range(0, len(gpus), each)]


def own_cores(workers: int) -> list[list[int]]:
    """XLA splits each operation over all the cores it sees, so CPU workers get separate ones."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    if not 1 < workers <= len(cores):
        return [[]] * workers
    edges = [len(cores) * n // workers for n in range(workers + 1)]
    return [cores[a:b] for a, b in itertools.pairwise(edges)]


def run_all(board: Board, tasks: Sequence[Task], places: list[str | None]) -> None:
    free: queue.SimpleQueue[tuple[str | None, list[int]]] = queue.SimpleQueue()
    for gpu, cores in zip(places, own_cores(len(places)), strict=True):
        free.put((gpu, [] if gpu else cores))
    numbers = {task.name: number for number, task in enumerate(board.tasks)}
    running, stopping = [], False

    def run(task: Task) -> None:
        own, where = board.narrowed(task), ""
        gpu, cores = free.get()
        with contextlib.ExitStack() as stack:
            stack.callback(free.put, (gpu, cores))
            log = None
            if len(places) > 1 and not is_remote(board.root):
                path = board.root / "logs" / f"{task.name}.log"
                path.parent.mkdir(parents=True, exist_ok=True)
                log, where = stack.enter_context(path.open("a")), f", logging to {path}"
            console.note(f"[{numbers[task.name]}] {task.name}{where}")
            process = start(own, gpu, log, places.count(gpu), cores)
            running.append(process)
            if stopping:
                ask_to_stop(process)
            code = process.wait()
            ask_to_stop(process)
        if not stopping and own.state(task)[0] not in (*SETTLED, "failed", "running"):
            own.record_failure(task, f"Its process ended with code {code}{where}.")

    with ThreadPoolExecutor(len(places)) as pool:
        try:
            list(pool.map(run, tasks))
        except BaseException:
            stopping = True
            pool.shutdown(wait=False, cancel_futures=True)
            for process in running:
                ask_to_stop(process)
            raise
