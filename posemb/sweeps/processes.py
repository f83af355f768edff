"""Runs each task in its own process, so that a crash or a leak cannot affect the others."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from posemb.errors import UsageError, require
from posemb.runs.folder import RunFolder
from posemb.sweeps.tasks import SETTLED, Board, Task
from posemb.system import console, cores, hosts
from posemb.system.paths import is_remote
from posemb.tracking.client import SERVICE
from posemb.training import memory

SHARED_MEMORY = 0.75  # the share of a GPU that its workers divide; each also needs a CUDA context
FOLLOW_SECONDS = 0.1


def start(
    board: Board,
    gpu: str | None = None,
    log: IO[Any] | None = None,
    sharers: int = 1,
    threads: int | None = None,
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
    if threads:
        environment[cores.THREADS] = str(threads)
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
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write(pickle.dumps(board))
        process.stdin.flush()
    return process


def ask_to_stop(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError):
        process.stdin.close()


def slots(workers: int | None, on_cpu: int = 1) -> list[str | None]:
    """Assigns the visible GPUs to the workers, who get several each or share one as needed.

    With no GPU, and no number of `workers` set, there are `on_cpu`.
    """
    gpus = hosts.visible_gpus()
    if not gpus:
        return [None] * (workers or on_cpu)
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


def cpu_workers(tasks: int, bytes_each: int) -> int:
    """One for each core, if there is memory for them. A single run uses several cores less well.

    If a second round would leave cores idle, all the tasks start at once and share the cores.
    """
    workers = tasks if tasks < 2 * cores.count() else cores.count()
    return max(min(workers, memory.spare_bytes() // max(bytes_each, 1)), 1)


def _threads(board: Board, task: Task, workers: int) -> int:
    """A CPU task's share of the cores. It changes rounding, so a stopped run keeps what it had."""
    share, folder = -(-cores.count() // workers), RunFolder(board.folder(task))
    with contextlib.suppress(UsageError, OSError):  # the worker will meet it too, and record it
        if task.kind != "evaluation" and folder.holds_run:
            for launch in folder.provenance().launches[-1:]:
                return min(launch.get("cores", share), cores.count())
    return share


def _lines(process: subprocess.Popen[bytes], log: IO[bytes]) -> Iterator[str]:
    """Follows a log until its process ends. A pipe would break a worker whose parent is killed."""
    begun, ended = b"", False
    while not ended:
        time.sleep(FOLLOW_SECONDS)
        ended = process.poll() is not None
        *whole, begun = (begun + log.read() + (b"\n" if ended else b"")).split(b"\n")
        yield from (line.decode(errors="replace") for line in whole if line.strip())


def run_all(board: Board, tasks: Sequence[Task], places: list[str | None]) -> None:
    free: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    for gpu in places:
        free.put(gpu)
    numbers = {task.name: number for number, task in enumerate(board.tasks)}
    running, stopping, is_local = [], False, not is_remote(board.root)

    def run(task: Task) -> None:
        own, gpu, where = board.narrowed(task), free.get(), ""
        threads = None if gpu else _threads(own, task, min(len(places), len(tasks)))
        with contextlib.ExitStack() as stack:
            stack.callback(free.put, gpu)
            log = None
            if len(places) > 1:
                root = (
                    board.root if is_local else stack.enter_context(tempfile.TemporaryDirectory())
                )
                path = Path(root, "logs", f"{task.name}.log")
                path.parent.mkdir(parents=True, exist_ok=True)
                log, reader = (stack.enter_context(path.open(mode)) for mode in ("ab", "rb"))
                reader.seek(0, os.SEEK_END)
                where = f", logging to {path}" if is_local else ""
            console.note(f"[{numbers[task.name]}] {task.name}{where}")
            process = start(own, gpu, log, places.count(gpu), threads)
            running.append(process)
            if stopping:
                ask_to_stop(process)
            if log:
                # Training opens its lines with its folder's name, which tuning makes longer.
                name = task.name if task.kind == "evaluation" else own.folder(task).name
                relay.follow(name, _lines(process, reader))
            code = process.wait()
            ask_to_stop(process)
        if not stopping and own.state(task)[0] not in (*SETTLED, "failed", "running"):
            crowded = code == -signal.SIGKILL and len(places) > 1
            remedy = " If memory ran out, set a lower sweep.workers." if crowded else ""
            own.record_failure(task, f"Its process ended with code {code}{where}.{remedy}")

    with console.Relay() as relay, ThreadPoolExecutor(len(places)) as pool:
        try:
            list(pool.map(run, tasks))
        except BaseException:
            stopping = True
            pool.shutdown(wait=False, cancel_futures=True)
            for process in running:
                ask_to_stop(process)
            raise
