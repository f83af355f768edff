"""The keys under `sweep.slurm`, and the sbatch options that they stand for."""

import re
from typing import Annotated, Any

from pydantic import Field

from posemb.config.declaring import Flat, Section
from posemb.config.schema import NATURAL, POSITIVE, SWEEP
from posemb.config.values import fit
from posemb.errors import require

PREFIX, OPTIONS = SWEEP + "slurm.", "options."
# An #SBATCH line drops backslashes, ends at a line break, and must be valid UTF-8.
UNSAFE = re.compile(r"[\\\n\r\0\ud800-\udfff]")
# The options that have a key of their own, and those that the sweep's jobs depend on.
KEY_OF = {
    **{name: name for name in ("partition", "account", "qos", "constraint", "gres", "exclude")},
    **dict.fromkeys(("gpus", "gpus_per_node", "gpus_per_task"), "gpus"),
    **{"time": "minutes", "cpus_per_task": "cpus", "mem": "memory_gib"},
}
RESERVED = ("array", "dependency", "signal", "output", "error", "open_mode")
RESERVED_SIZES = ("nodes", "ntasks", "ntasks_per_node")


class Slurm(Section):
    """What each job of a Slurm sweep asks for."""

    partition: str | None = None
    """The partition to submit to."""
    account: str | None = None
    """The account to charge."""
    qos: str | None = None
    """The quality of service."""
    constraint: str | None = None
    """The features that a node must have."""
    gres: str | None = None
    """Generic resources. If it names GPUs, as in `gpu:a100:2`, it replaces `sweep.slurm.gpus`."""
    exclude: str | None = None
    """Nodes to avoid."""
    minutes: Annotated[int, POSITIVE] = 240
    """Each job's time limit."""
    gpus: Annotated[int, Field(ge=0, le=1024)] = 1
    """GPUs for each job, all on one node."""
    cpus: Annotated[int, POSITIVE] = 4
    """CPUs for each job."""
    memory_gib: Annotated[int | None, POSITIVE] = None
    """Memory for each job."""
    setup: tuple[str, ...] = ()
    """A shell line to run first, or a list of them such as `['module load cuda', 'export A=1']`."""
    array_limit: Annotated[int, POSITIVE] = 16
    """The most jobs that run at once."""
    array_size: Annotated[int, POSITIVE] = 1000
    """Jobs in each array. Keep it within the site's `MaxArraySize`."""
    requeues: Annotated[int, NATURAL] = 3
    """How often a job may run out of time and go on."""
    options: Flat = {}
    """Any other sbatch option, as in `options.mail-type=END`. `true` gives one with no value."""

    def sbatch(self) -> Flat:
        """The sbatch options, spelled as submitit does. True marks an option with no value."""
        named = {
            "time": self.minutes,
            "gpus_per_node": None if _gpus_in(self.gres) else self.gpus or None,
            "cpus_per_task": self.cpus,
            "mem": self.memory_gib and f"{self.memory_gib}GB",
            **{name: getattr(self, name) for name, key in KEY_OF.items() if name == key != "gpus"},
        }
        return {k: v for k, v in (named | self.options).items() if v is not None and v is not False}


def parse(given: Flat) -> Slurm:
    slurm = Slurm.of(given, PREFIX)
    if gpus := _gpus_in(slurm.gres):
        require(
            "gpus" not in given or slurm.gpus == gpus,
            f"{PREFIX}gres asks for {gpus} GPU(s), unlike {PREFIX}gpus. Unset {PREFIX}gpus.",
        )
    options = dict(_option(name, value) for name, value in slurm.options.items())
    require(len(options) == len(slurm.options), f"{PREFIX}options names one twice. Keep one.")
    slurm = slurm.replace(gpus=gpus or slurm.gpus, options=options)
    for name, value in slurm.sbatch().items():
        require(
            not UNSAFE.search(str(value)),
            f"sbatch cannot be given {name}={value!r}. Keep it to one line of UTF-8 text, with "
            "no backslash.",
        )
    return slurm


def _gpus_in(gres: str | None) -> int:
    """Counts the GPUs in a comma-separated list of NAME[:TYPE][:COUNT]."""
    items = [item.removeprefix("gres/").split(":") for item in (gres or "").split(",")]
    return sum(int(item[-1]) if item[-1].isdecimal() else 1 for item in items if item[0] == "gpu")


def _option(name: str, value: Any) -> tuple[str, Any]:
    key, option = PREFIX + OPTIONS + name, name.replace("-", "_")
    require(
        re.fullmatch("[a-z][a-z0-9_]+", option),
        f"{key} names no sbatch option. Use its long name, as in {PREFIX}{OPTIONS}mail-type.",
    )
    require(option not in KEY_OF, f"{key} has a key of its own. Set {PREFIX}{KEY_OF.get(option)}.")
    require(option not in RESERVED + RESERVED_SIZES, f"The sweep sets {key} itself. Remove it.")
    return option, value if isinstance(value, int | float) else fit(key, value, bool | str | None)
