"""Slurm job arrays, through submitit. A job has one node, and one process with all its GPUs."""

import contextlib
import dataclasses
import os
import shutil
import signal
import subprocess
import time
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from posemb.config.keys import Flat
from posemb.errors import RunError, require
from posemb.runs import storage
from posemb.sweeps import processes
from posemb.sweeps.spec import Slurm
from posemb.sweeps.tasks import Board

JOBS = "slurm_jobs.json"
WARNING_SECONDS = 120  # before the time limit, to save in


@dataclasses.dataclass
class SlurmTask:
    flat: Flat
    root: str
    number: int
    process: subprocess.Popen[bytes] | None = None

    def __call__(self) -> None:
        self.process = processes.start(self.flat, self.root, self.number)
        code = self.process.wait()
        if code == 128 + signal.SIGTERM:
            time.sleep(WARNING_SECONDS)  # preempted: the signal to requeue may still be coming
        if code:
            raise RunError(f"Task {self.number} ended with code {code}.")

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """submitit calls this in a signal handler, and requeues only the jobs that have it."""
        if self.process is not None:
            processes.ask_to_stop(self.process)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self.process.pid, 0)  # `wait` would block on the call it interrupts
        return submitit.helpers.DelayedSubmission(dataclasses.replace(self, process=None))


def check(board: Board, submitting: bool = True) -> None:
    require(
        not storage.is_remote(board.root),
        "Slurm keeps its logs in the workdir, which must be on a file system that the nodes share.",
    )
    logs = os.fspath(board.root / "logs")  # submitit reads % there as a pattern
    require("%" not in logs, f"Slurm cannot log to {logs}. Choose a workdir with no % in it.")
    require(
        not submitting or shutil.which("sbatch"),
        "There is no sbatch here. Use a Slurm login node, or for a dry run give --target.",
    )


def executor(board: Board, options: Slurm, after: str | None) -> submitit.Executor:
    folder = os.fspath(board.root / "logs")
    found = submitit.SlurmExecutor(folder, max_num_timeout=options.requeues)
    parameters: dict[str, Any] = {
        "job_name": board.root.name,
        "partition": options.partition,
        "account": options.account,
        "time": options.minutes,
        "ntasks_per_node": 1,
        "gpus_per_node": options.gpus or None,
        "cpus_per_task": options.cpus,
        "mem": options.memory_gib and f"{options.memory_gib}GB",
        "setup": list(options.setup),
        "array_parallelism": options.array_limit,
        "signal_delay_s": min(WARNING_SECONDS, 30 * options.minutes),
        "dependency": after and f"afterany:{after}",
        "stderr_to_stdout": True,
    }
    found.update_parameters(**{name: v for name, v in parameters.items() if v is not None})
    return found


def _submitted(board: Board) -> dict[str, str]:
    return storage.read_json(board.root / JOBS) if (board.root / JOBS).exists() else {}


def in_queue(board: Board) -> dict[str, str]:
    """By task name, the jobs that Slurm still holds."""
    jobs = _submitted(board)
    if not jobs or not shutil.which("squeue"):
        return {}
    listed = subprocess.run(
        ["squeue", "--me", "--array", "--noheader", "--format=%i"], capture_output=True, text=True
    )
    if listed.returncode:
        raise RunError(f"squeue failed, so the sweep's jobs are unknown: {listed.stderr.strip()}")
    return {name: job for name, job in jobs.items() if job in listed.stdout.split()}


def submit(board: Board, flat: Flat) -> list[str]:
    """Trials first, and the runs in an array that waits for them. Returns the new jobs' ids."""
    queued, jobs = in_queue(board), _submitted(board)
    new: list[str] = []
    trials = [queued[t.name] for t in board.tasks if t.kind == "trial" and t.name in queued]
    for kinds in (("trial",), ("run", "evaluation")):
        numbers = [n for n in board.unsettled(*kinds) if board.tasks[n].name not in queued]
        if not numbers:
            continue
        waits_for = () if kinds == ("trial",) else {job.partition("_")[0] for job in trials + new}
        array = executor(board, board.sweep.slurm, ":".join(sorted(waits_for)) or None)
        try:
            made = array.submit_array([SlurmTask(flat, os.fspath(board.root), n) for n in numbers])
        except FailedJobError as error:
            raise RunError(f"Slurm refused the jobs: {error}") from error
        new += [job.job_id for job in made]
        jobs |= {board.tasks[n].name: job.job_id for n, job in zip(numbers, made, strict=True)}
        storage.write_json(board.root / JOBS, jobs)
    return new
