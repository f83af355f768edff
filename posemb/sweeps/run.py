"""`posemb sweep`: check every point, do what is left, then report."""

import contextlib
from collections.abc import Iterator

import jax
from etils import epath

from posemb import console, hosts, mesh
from posemb.config.keys import Flat
from posemb.errors import RunError, UsageError, require
from posemb.report.findings import Findings
from posemb.report.merge import SWEEP_FILE
from posemb.report.tables import print_table
from posemb.runs import lock, storage
from posemb.sweeps import devices, processes, slurm
from posemb.sweeps.spec import name_of, parse
from posemb.sweeps.tasks import SETTLED, Board
from posemb.sweeps.work import Worker
from posemb.training.dry_run import Line


def stored_sweep(root: epath.Path) -> Flat:
    require((root / SWEEP_FILE).exists(), f"{root} holds no sweep. Give --config to start one.")
    return storage.read_json(root / SWEEP_FILE)


def checked_worker(flat: Flat, root: epath.Path, every_point: bool = True) -> Worker:
    names = {path.name for path in storage.children(root)}
    require(
        not root.is_file() and (not names or SWEEP_FILE in names),
        f"{root} holds other files and no sweep. Choose a new or empty workdir.",
    )
    worker = Worker(Board(parse(flat), root))
    if every_point:
        with mesh.targeting(devices.of_a_run(worker.sweep)):
            worker.check_all()
    return worker


def dry_run(flat: Flat, root: epath.Path, spec: str | None) -> tuple[Worker, Iterator[Line]]:
    """Refuses at once what a launch would. The lines then follow, as each program is compiled."""
    worker = checked_worker(flat, root, every_point=False)
    require(
        not (spec and worker.sweep.runs),
        "A sweep over sweep.runs has no training step to compile. Remove --target.",
    )
    expected = devices.of_a_run(worker.sweep)
    target = devices.for_dry_run(worker.sweep, spec)
    with mesh.targeting(target or expected):
        worker.check_all()
    _check_launch(worker.board, submitting=spec is None)
    if not storage.is_remote(root) and lock.is_held(root):
        raise lock.InUseError(str(root))

    def lines() -> Iterator[Line]:
        with mesh.targeting(target):
            yield from worker.dry_run()

    return worker, lines()


def keep_off_accelerators() -> None:
    """For a process that only checks and launches: JAX would take most of every GPU."""
    jax.config.update("jax_platforms", "cpu")  # workers do not inherit it


def do_one(flat: Flat, root: epath.Path, number: int, reports: bool) -> Findings | None:
    """With `reports`, whichever task settles last also writes the report."""
    worker = checked_worker(flat, root, every_point=False)
    board = worker.board
    require(0 <= number < len(board.tasks), f"--index must be from 0 to {len(board.tasks) - 1}.")
    if reports:
        storage.write_json(root / SWEEP_FILE, flat)
    if number in hosts.by_first(board.unsettled):
        worker.do(number)
    else:
        console.note(f"{board.tasks[number].name} is done already.")
    return worker.report() if reports and not hosts.by_first(board.unsettled) else None


def _check_launch(board: Board, submitting: bool = True) -> None:
    sweep = board.sweep
    require(
        hosts.count() == 1 or (sweep.executor == "local" and not sweep.workers),
        "Several hosts take each point together. Unset sweep.executor and sweep.workers.",
    )
    if sweep.executor == "slurm":
        slurm.check(board, submitting)


def do_all(worker: Worker, flat: Flat) -> Findings | None:
    """Returns the report, or none if the work was handed to Slurm."""
    board, sweep = worker.board, worker.sweep
    _check_launch(board)
    on_slurm = sweep.executor == "slurm"
    places = [] if on_slurm else processes.slots(sweep.workers)
    with lock.held(board.root):
        storage.write_json(board.root / SWEEP_FILE, flat)
        if on_slurm and board.unsettled():
            jobs = slurm.submit(board, flat)
            console.note(
                f"Submitted {len(jobs)} job(s). See --status; the last one to end reports."
            )
            return None
        for kinds in (("trial",), ("run", "evaluation")):
            numbers = hosts.by_first(lambda kinds=kinds: board.unsettled(*kinds))  # type: ignore[misc]
            if hosts.count() == 1:
                processes.run_all(board, flat, numbers, places or [None])
                continue
            for number in numbers:
                with contextlib.suppress(
                    UsageError, RunError
                ):  # recorded, and shown in the summary
                    worker.do(number)
        return worker.report()


def print_status(board: Board) -> None:
    queued = slurm.in_queue(board)
    rows = []
    for number, task in enumerate(board.tasks):
        state, detail = board.state(task)
        if task.name in queued and state not in (*SETTLED, "running"):
            state, detail = "queued", f"job {queued[task.name]}"
        rows.append([str(number), task.name, state, detail])
    print_table(f"Sweep in {board.root}", ["index", "task", "state", ""], rows, range(4))
    picks = [(point, board.pick(point)) for point in board.sweep.points if board.sweep.tune]
    rows = [
        [
            name_of(point),
            name_of(pick.values),
            f"{pick.loss:.4f}",
            f"at the edge of the grid: widen {', '.join(pick.at_edge)}" if pick.at_edge else "",
        ]
        for point, pick in picks
        if pick
    ]
    if rows:
        print_table("Tuning", ["point", "winner", "validation loss", ""], rows, range(4))


def require_success(board: Board) -> None:
    """A diverged trial has only lost; a diverged run is a failure that the report counts."""
    states = [(task.kind, board.state(task)[0]) for task in board.tasks]
    bad = [s for kind, s in states if s != "finished" and (kind, s) != ("trial", "diverged")]
    if bad:
        counts = ", ".join(f"{bad.count(state)} {state}" for state in dict.fromkeys(bad))
        raise RunError(
            f"Of {len(states)} tasks, {counts}. The same command tries all but the diverged again."
        )
