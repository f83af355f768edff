"""A sweep's worker process. Its input holds its task, and the input's end stops it."""

import os
import pickle
import signal
import sys
import threading

from posemb.cli.commands.report import show_link
from posemb.cli.main import exit_code
from posemb.cli.shared import keep_compiled_programs


def _stop_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def work() -> None:
    # Slurm warns every process of a job of its time limit. This one would die before it saved.
    for warning in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(warning, signal.SIG_IGN)
    board = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    from posemb.sweeps import run
    from posemb.sweeps.work import Worker
    from posemb.system import mesh

    keep_compiled_programs()
    mesh.open_cores()
    Worker(board, launched=True).do(task := board.tasks[-1])
    if board.sweep.executor == "slurm":  # as the sweep is now: it may have grown since submission
        board = run.board_of(run.stored_sweep(board.root), board.root)
        if findings := run.report_if_last(board, task):
            show_link(run.publish(board, findings))


if __name__ == "__main__":
    sys.exit(exit_code(work))
