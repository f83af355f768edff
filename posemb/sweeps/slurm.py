"""Slurm job arrays, through submitit. A job has one node, and one process with all its GPUs."""

import contextlib
import dataclasses
import os
import shutil
import signal
import subprocess
import time

import submitit
from etils import epath
from submitit.core.utils import FailedJobError, FailedSubmissionError

from posemb.errors import RunError, require
from posemb.sweeps import processes
from posemb.sweeps.slurm_keys import UNSAFE
from posemb.sweeps.tasks import WAVES, Board
from posemb.system import storage
from posemb.system.paths import is_remote

JOBS = "slurm_jobs.json"
PROGRAMS = ("sbatch", "srun", "squeue")
WARNING_SECONDS = 120  # a job is warned this long before its time limit, so that it can save


@dataclasses.dataclass
class SlurmTask:
    board: Board  # narrowed to this task
    process: subprocess.Popen[bytes] | None = None

    def __call__(self) -> None:
        self.process = process = processes.start(self.board)
        # Slurm may preempt a job by signalling this process alone, and submitit would ignore it.
        signal.signal(signal.SIGTERM, lambda *_: processes.ask_to_stop(process))
        code = process.wait()
        if code in (128 + signal.SIGTERM, -signal.SIGTERM):
            time.sleep(WARNING_SECONDS)  # preempted: the signal to requeue may still be coming
        if code:
            raise RunError(f"{self.board.tasks[-1].name} ended with code {code}.")

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """submitit calls this in a signal handler, and requeues only the jobs that have it."""
        if self.process is not None:
            processes.ask_to_stop(self.process)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self.process.pid, 0)  # `wait` would block on the call it interrupts
        return submitit.helpers.DelayedSubmission(dataclasses.replace(self, process=None))


def check(root: epath.Path, submitting: bool) -> None:
    require(
        not is_remote(root),
        "Slurm keeps its logs in the workdir, which must be on a file system that the nodes share.",
    )
    logs = os.fspath(root / "logs")
    require(
        "%" not in logs and not UNSAFE.search(logs),  # % starts a pattern, for submitit too
        f"Slurm cannot log to {logs}. Choose a workdir whose path is UTF-8 text with no %, "
        "backslash or line break.",
    )
    for program in PROGRAMS if submitting else ():
        require(
            shutil.which(program),
            f"There is no {program} here. Use a Slurm login node, or for a dry run give --target.",
        )


def executor(board: Board, after: set[str]) -> submitit.Executor:
    """Returns an executor whose jobs wait until the job arrays in `after` have ended."""
    options = board.sweep.slurm
    submitter = submitit.SlurmExecutor(
        os.fspath(board.root / "logs"), max_num_timeout=options.requeues
    )
    submitter.update_parameters(
        job_name=board.root.name,
        time=options.minutes,  # submitit tells a time-out from a preemption by it
        ntasks_per_node=1,
        setup=list(options.setup),
        array_parallelism=options.array_limit,
        signal_delay_s=min(WARNING_SECONDS, 30 * options.minutes),
        dependency=":".join(["afterany", *sorted(after)]) if after else None,
        stderr_to_stdout=True,
        additional_parameters=options.sbatch(),
    )
    return submitter


def in_queue(board: Board) -> dict[str, str]:
    """Maps each task's name to its job id, for the jobs that are still queued or running."""
    jobs = storage.read_json(board.root / JOBS) if (board.root / JOBS).exists() else {}
    if not jobs or not shutil.which("squeue"):
        return {}
    query = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
    listed = subprocess.run(query, capture_output=True, text=True, errors="replace")
    if listed.returncode:
        raise RunError(f"squeue failed, so the sweep's jobs are unknown: {listed.stderr.strip()}")
    held = set(listed.stdout.split())
    return {name: job for name, job in jobs.items() if job in held}


def submit(board: Board) -> int:
    """Submits the tasks that are neither settled nor queued, and returns how many there were.

    Each array waits for the one before, so runs follow their trials and array_limit holds for all.
    """
    queued, size = in_queue(board), board.sweep.slurm.array_size
    jobs, previous, after = dict(queued), set[str](), set[str]()
    for kinds in WAVES:
        tasks = [task for task in board.unsettled(*kinds) if task.name not in queued]
        for part in (tasks[start : start + size] for start in range(0, len(tasks), size)):
            made = _submit(executor(board, after | previous), [board.narrowed(t) for t in part])
            jobs |= {task.name: job for task, job in zip(part, made, strict=True)}
            previous = {_array_of(made[0])}
            try:
                storage.write_json(board.root / JOBS, jobs)
            except BaseException:  # the next command would not know of them, and submit them again
                subprocess.run(["scancel", *previous])
                raise
        after |= {_array_of(queued[t.name]) for t in board.of_kind(*kinds) if t.name in queued}
    return len(jobs) - len(queued)


def _submit(array: submitit.Executor, boards: list[Board]) -> list[str]:
    try:
        return [job.job_id for job in array.submit_array([SlurmTask(board) for board in boards])]
    except (FailedJobError, FailedSubmissionError, UnicodeError) as error:
        raise RunError(
            f"Slurm did not take an array of {len(boards)} job(s): {error}\nCheck the keys under "
            "sweep.slurm, such as array_size. The same command submits what is not yet queued."
        ) from error


def _array_of(job: str) -> str:
    return job.partition("_")[0]
