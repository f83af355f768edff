"""A sweep's worker process. Its task is the first line of its input; the input's end stops it."""

import json
import os
import signal
import sys
import threading

from posemb.cli.main import exit_code
from posemb.cli.shared import keep_compiled_programs


def _stop_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def work() -> None:
    flat, root, number = json.loads(sys.stdin.readline())
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    from posemb.runs.storage import locate
    from posemb.sweeps.run import do_one

    keep_compiled_programs()
    do_one(flat, locate(root), number, reports=flat.get("sweep.executor") == "slurm")


if __name__ == "__main__":
    sys.exit(exit_code(work))
