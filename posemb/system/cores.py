"""How many CPU cores this process may keep busy."""

import contextlib
import math
import os
from pathlib import Path

THREADS = "PJRT_NPROC"  # XLA sizes its thread pools by this environment variable
QUOTA = "/sys/fs/cgroup/cpu.max"  # a container's limit, as "200000 100000" for two cores


def count() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    with contextlib.suppress(KeyError, ValueError):
        limits.append(int(os.environ[THREADS]))
    with contextlib.suppress(OSError, ValueError):
        allowed, period = map(int, Path(QUOTA).read_text().split())
        limits.append(math.ceil(allowed / period))
    return max(min(limit or 1 for limit in limits), 1)
