"""`posemb sweep`: check every point, do what is left, then report."""

import collections
import contextlib
import functools
from collections.abc import Iterator

import jax
from etils import epath

from posemb.config.declaring import Flat
from posemb.errors import RunError, UsageError, require
from posemb.experiment.dry_run import Line
from posemb.report import write
from posemb.report.findings import Findings
from posemb.report.terminal import print_table
from posemb.report.write import SWEEP_FILE
from posemb.runs import trust
from posemb.runs.results import RESULTS
from posemb.sweeps import devices, processes, slurm
from posemb.sweeps.spec import name_of, parse
from posemb.sweeps.tasks import SETTLED, STATES, WAVES, Board, Task
from posemb.sweeps.work import Worker
from posemb.system import console, hosts, lock, mesh, storage
from posemb.tracking import upload


def stored_sweep(root: epath.Path) -> Flat:
    require((root / SWEEP_FILE).exists(), f"{root} holds no sweep. Give --config to start one.")
    return storage.read_json(root / SWEEP_FILE)


def _store(flat: Flat, root: epath.Path) -> None:
    trust.remember(trust.digest_of(flat))
    storage.write_json(root / SWEEP_FILE, flat)


def require_own(flat: Flat, root: epath.Path) -> None:
    """A stored sweep can name code and shell commands, and its folder may come from anyone."""
    require(
        trust.is_own(trust.digest_of(flat)),
        f"You have not launched this sweep on this account. To do so, read {root / SWEEP_FILE}, "
        "and then give it as --config.",
    )


def board_of(flat: Flat, root: epath.Path) -> Board:
    names = {path.name for path in storage.children(root)}
    require(
        not root.is_file() and (not names or SWEEP_FILE in names),
        f"{root} holds other files and no sweep. Choose a new or empty workdir.",
    )
    return Board(parse(flat), root)


def _check_launch(board: Board, here: bool, submitting: bool = True) -> None:
    sweep, root = board.sweep, board.root
    require(
        not here or (sweep.executor == "local" and sweep.workers in (None, 1)),
        "On a TPU, or with --distributed or --coordinator, each point takes all the devices in "
        "turn. Unset sweep.executor and sweep.workers.",
    )
    if sweep.executor == "slurm":
        slurm.check(root, submitting)
    hosts.check()


def dry_run(board: Board, spec: str | None) -> Iterator[Line]:
    """Raises at once any error that a launch would, then yields lines as each program compiles."""
    worker, sweep, root = Worker(board), board.sweep, board.root
    require(
        not (spec and sweep.runs),
        "A sweep over sweep.runs has no training step to compile. Remove --target.",
    )
    expected = None if spec else devices.of_a_run(sweep)
    target = devices.for_dry_run(sweep, spec)
    with mesh.targeting(target or expected):
        worker.check_all()
    _check_launch(board, devices.held_here(sweep), submitting=spec is None)
    lock.require_free(root)

    def lines() -> Iterator[Line]:
        with mesh.targeting(target):
            yield from worker.dry_run()

    return lines()


def do_all(board: Board, flat: Flat) -> bool:
    """Does what is left. Returns False if it has handed the work to Slurm."""
    worker, sweep = Worker(board), board.sweep
    if not (here := devices.held_here(sweep)):
        # This process only launches, but JAX would take most of every GPU for it.
        jax.config.update("jax_platforms", "cpu")  # workers do not inherit this
    _check_launch(board, here)
    with mesh.targeting(devices.of_a_run(sweep)):
        worker.check_all()
    with lock.held(board.root):
        _store(flat, board.root)
        hosts.on_host_zero(board.forget_stale)
        if sweep.executor == "slurm":
            if board.all_settled():
                return True
            count = slurm.submit(board)
            console.note(f"Submitted {count} job(s). See --status; the last one to end reports.")
            return False
        for kinds in WAVES:
            if sweep.tune and "run" in kinds:  # only now are their overrides known
                with mesh.targeting(devices.of_a_run(sweep)):
                    worker.check_all("run")
            do_unsettled(worker, kinds, here)
    return True


def do_unsettled(worker: Worker, kinds: tuple[str, ...], here: bool) -> None:
    """Does the checked tasks of these kinds: in turn in this process, or else side by side."""
    board = worker.board
    tasks = hosts.on_host_zero(functools.partial(board.unsettled, *kinds))
    if here:
        _do_in_turn(worker, tasks)
    else:
        on_cpu = processes.cpu_workers(len(tasks), worker.most_bytes)
        processes.run_all(board, tasks, processes.slots(board.sweep.workers, on_cpu))


def _do_in_turn(worker: Worker, tasks: list[Task]) -> None:
    for task in tasks:
        try:
            worker.do(task)
        except Exception as error:
            if hosts.count() > 1 and not isinstance(error, UsageError | RunError):
                raise  # the other hosts may not have had this error, and would then wait for ever
            console.note(f"{task.name}: {error}")


def do_index(board: Board, flat: Flat, number: int) -> Findings | None:
    """Does the task with this index, for users who launch the tasks themselves."""
    require(0 <= number < len(board.tasks), f"--index must be from 0 to {len(board.tasks) - 1}.")
    hosts.check()
    _store(flat, board.root)
    worker, task = Worker(board), board.tasks[number]
    if task.kind == "run":  # or it could take the winner of trials that no longer count
        for trial in board.trials_of(task.point):
            worker.read_inputs(trial)
    worker.do(task)
    return report_if_last(board, task)


def report_if_last(board: Board, task: Task) -> Findings | None:
    with contextlib.suppress(lock.InUseError):  # another task is already writing the report
        if hosts.on_host_zero(lambda: board.all_settled(near=task.name)):
            return report(board)
    return None


def _with_results(board: Board) -> dict[str, epath.Path]:
    folders = {task.name: board.folder(task) for task in board.of_kind("run", "evaluation")}
    return {name: path for name, path in folders.items() if (path / RESULTS.name).exists()}


def report(board: Board) -> Findings | None:
    """Writes the report of the runs that have results. It names those that have none."""

    def written() -> Findings | None:
        runs = _with_results(board)
        missing = [t.name for t in board.of_kind("run", "evaluation") if t.name not in runs]
        return write.report([*runs.values()], board.root, missing=missing) if runs else None

    with lock.held(board.root / STATES):  # a submitting command may hold the sweep's own lock
        return hosts.on_host_zero(written)


def publish(board: Board, findings: Findings) -> str | None:
    """If every run is online, sends the report to wandb and returns its link."""
    runs = hosts.on_host_zero(lambda: list(_with_results(board).values()))
    return upload.publish(runs, board.sweep.base, board.root, findings)


def print_status(board: Board) -> None:
    queued = slurm.in_queue(board)
    rows = []
    for number, task in enumerate(board.tasks):
        state, detail = board.state(task)
        if task.name in queued and state not in (*SETTLED, "running"):
            state, detail = "queued", f"job {queued[task.name]}"
        rows.append([str(number), task.name, state, detail])
    print_table(f"Sweep in {board.root}", ["index", "task", "state", ""], rows, range(4))
    rows = []
    for point in board.sweep.points:
        if board.sweep.tune and (pick := board.pick(point)):
            edge = f"at the edge of the grid: widen {', '.join(pick.at_edge)}" * bool(pick.at_edge)
            rows.append([name_of(point), name_of(pick.values), f"{pick.loss:.4f}", edge])
    if rows:
        print_table("Tuning", ["point", "winner", "validation loss", ""], rows, range(4))


def require_success(board: Board) -> None:
    """Raises unless every task finished. A tuning trial may diverge, but a run may not."""
    counts, causes = collections.Counter[str](), []
    for task in board.tasks:
        state, detail = board.state(task)
        if state != "finished" and (task.kind, state) != ("trial", "diverged"):
            counts[state] += 1
        if state == "failed":
            causes.append(f" {task.name}: {detail}")
    if counts:
        summary = ", ".join(f"{n} {state}" for state, n in counts.items())
        raise RunError(
            f"Of {len(board.tasks)} tasks, {summary}. Run the same command to retry those that "
            f"did not diverge.{''.join(causes[:1])}"
        )
