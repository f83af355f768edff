"""A sweep's config: an ordinary one, with a `sweep` section that says what varies."""

import dataclasses
import hashlib
import itertools
import json
import math
import re
import typing
from collections.abc import Mapping
from typing import Any, Literal

from posemb.config import keys, stacks
from posemb.config.keys import Flat
from posemb.config.values import fit
from posemb.errors import require, require_positive, suggest

PREFIX = keys.SWEEP
MOST_POINTS, LONGEST_NAME = 10_000, 120


@dataclasses.dataclass(frozen=True)
class Slurm:
    partition: str | None = None
    account: str | None = None
    minutes: int = 240
    gpus: int = 1
    cpus: int = 4
    memory_gib: int | None = None
    setup: tuple[str, ...] = ()
    array_limit: int = 16
    requeues: int = 3


@dataclasses.dataclass(frozen=True)
class Sweep:
    base: Flat
    points: tuple[Flat, ...]  # overrides: each listed point with each point of the grid
    seeds: tuple[int, ...]
    tune: dict[str, tuple[Any, ...]]
    runs: tuple[str, ...]  # to evaluate, in place of training
    executor: str
    workers: int | None
    slurm: Slurm

    @property
    def trials(self) -> list[Flat]:
        return _product(self.tune) if self.tune else []


TYPES: Flat = {
    "seeds": tuple[int, ...],
    "runs": tuple[str, ...],
    "executor": Literal["local", "slurm"],
    "workers": int,
    **{f"slurm.{name}": kind for name, kind in typing.get_type_hints(Slurm).items()},
}


def merged(config: Any, overrides: Mapping[str, Any]) -> Flat:
    """The file and the command line as plain JSON, which is how workers are given them."""
    flat, changes = keys.flatten(config), keys.flatten(overrides)
    base = keys.checked({k: v for k, v in flat.items() if not k.startswith(PREFIX)})
    given = keys.checked({k: v for k, v in changes.items() if not k.startswith(PREFIX)})
    own = {k: v for k, v in (flat | changes).items() if k.startswith(PREFIX)}
    whole = json.loads(json.dumps(base | given | own, default=_plain))
    sweep = parse(whole)
    varied = {*itertools.chain(*sweep.points), *sweep.tune, *["seed"] * (PREFIX + "seeds" in own)}
    for key in given:
        require(
            key not in varied,
            f"The sweep sets {key} itself, so the override would be lost. Set it under `sweep`.",
        )
    return whole


def _plain(value: Any) -> Any:
    if hasattr(value, "items"):
        return dict(value.items())
    return (
        value.tolist()
        if hasattr(value, "tolist")
        else list(value)
        if isinstance(value, range)
        else str(value)
    )


def parse(flat: Flat) -> Sweep:
    section = keys.under(flat, PREFIX)
    base = keys.checked({k: v for k, v in flat.items() if not k.startswith(PREFIX)})
    grid, tune = (_axes(section, name) for name in ("grid", "tune"))
    listed = section.get("points", [{}])
    require(
        isinstance(listed, list) and listed and all(isinstance(p, dict) for p in listed),
        "sweep.points must be a list of mappings from config keys to values, in a config file.",
    )
    options = {}
    for key, value in section.items():
        if key != "points" and not key.startswith(("grid.", "tune.")):
            valid = [PREFIX + name for name in (*TYPES, "points", "grid.KEY", "tune.KEY")]
            require(
                key in TYPES, f"There is no key {PREFIX + key!r}. {suggest(PREFIX + key, valid)}"
            )
            options[key] = fit(PREFIX + key, value, TYPES[key])
    seeds = options.get("seeds", (base.get("seed", 0),))
    require(seeds, "sweep.seeds is empty. List a seed, or unset it.")
    sizes = [len(listed), len(seeds), *map(len, (grid | tune).values())]
    require(math.prod(sizes) <= MOST_POINTS, f"A sweep may have {MOST_POINTS:,} points. Split it.")
    listed = [keys.checked(point) for point in listed]
    varied = [*{*itertools.chain(*listed)}, *grid, *tune, "seed"]
    for key in varied:
        require(
            varied.count(key) == 1,
            f"{key} is varied in two places. Keep one; seeds go in sweep.seeds.",
        )
    sweep = Sweep(
        base=base,
        points=tuple(point | cell for point in listed for cell in _product(grid)),
        seeds=seeds,
        tune=tune,
        runs=options.get("runs", ()),
        executor=options.get("executor", "local"),
        workers=options.get("workers"),
        slurm=Slurm(**keys.under(options, "slurm.")),
    )
    _check(sweep, section)
    return sweep


def _axes(section: Flat, name: str) -> dict[str, tuple[Any, ...]]:
    axes = {}
    for key, listed in keys.under(section, f"{name}.").items():
        values = fit(f"{PREFIX}{name}.{key}", listed, tuple)
        require(values, f"{PREFIX}{name}.{key} is empty. List its values, or remove it.")
        checked = [keys.checked({key: value}).popitem() for value in values]
        axes[checked[0][0]] = tuple(value for _, value in checked)
    return axes


def _product(axes: dict[str, tuple[Any, ...]]) -> list[Flat]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _check(sweep: Sweep, section: Flat) -> None:
    slurm, on_slurm = sweep.slurm, sweep.executor == "slurm"
    require(
        sweep.runs or any(sweep.points) or sweep.tune or len(sweep.seeds) > 1,
        "Nothing varies. Set sweep.grid.KEY, sweep.points or sweep.seeds, as in "
        f"--config.sweep.grid.{keys.METHOD}=rope,alibi.",
    )
    require(
        not sweep.runs or not (sweep.tune or "seeds" in section),
        "A sweep over sweep.runs trains nothing. Unset sweep.tune and sweep.seeds.",
    )
    require(
        on_slurm or not keys.under(section, "slurm."), "sweep.slurm needs sweep.executor=slurm."
    )
    require(
        not (on_slurm and sweep.workers), "Slurm has sweep.slurm.array_limit, not sweep.workers."
    )
    positive = {
        f"slurm.{n}": getattr(slurm, n) for n in ("minutes", "cpus", "memory_gib", "array_limit")
    }
    require_positive(**{PREFIX + k: v for k, v in (positive | {"workers": sweep.workers}).items()})
    require(
        min(slurm.gpus, slurm.requeues) >= 0, "sweep.slurm.gpus and .requeues must be 0 or more."
    )
    for key in sweep.tune:
        require(
            key.startswith(("train.", "model."))
            and key not in ("train.length", "train.source_length"),
            f"Trials that differ in {key} have no common validation loss. Move it to sweep.grid.",
        )


def name_of(overrides: Flat) -> str:
    """A folder's name. It depends on these overrides alone, so it outlives edits to the sweep."""
    words = []
    for key, value in sorted(overrides.items(), key=_order):
        short = key.removeprefix("model.").removeprefix("train.").replace("position_options.", "")
        short = short.removesuffix("position_embedding_type").rstrip(".")
        shown = "+".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
        words.append(f"{short}={shown}" if short else shown)
    exact = ",".join(words)
    # A path is shown by its last part.
    name = re.sub(r"[^\w.,=+-]", "_", re.sub(r"[^,=]*/", "", exact), flags=re.ASCII).lstrip(".-")
    if name == exact and len(name) <= LONGEST_NAME:
        return name
    return f"{name[:LONGEST_NAME]}-{hashlib.sha256(exact.encode()).hexdigest()[:6]}"


def _order(item: tuple[str, Any]) -> tuple[bool, bool, bool, str]:
    key = item[0]
    return key == "seed", not key.endswith("_type"), not stacks.is_method_key(key), key
