"""A sweep's config: an ordinary one, with a `sweep` section that says what varies."""

import collections
import dataclasses
import hashlib
import itertools
import json
import math
import re
from collections.abc import Mapping
from typing import Any, Literal

from posemb.config import references, stages
from posemb.config.declaring import Flat, under
from posemb.config.load import checked, flatten
from posemb.config.schema import ALIASES, KEYS, METHOD, SWEEP, is_method_key
from posemb.config.values import fit
from posemb.errors import require, suggest
from posemb.sweeps import slurm_keys
from posemb.sweeps.slurm_keys import Slurm
from posemb.system import storage

PREFIX = SWEEP
MOST_POINTS, MOST_WORKERS, LONGEST_NAME = 10_000, 1024, 120
TOO_MANY = f"A sweep may have {MOST_POINTS:,} points. Split it."
SECTIONS = ("grid.", "tune.", "slurm.")


@dataclasses.dataclass(frozen=True)
class Sweep:
    """What `posemb sweep` varies, and where it runs."""

    base: Flat
    """The keys outside `sweep`, which all points share."""
    points: tuple[Flat, ...]
    """Lists what to run, each as a dictionary of overrides. `sweep.grid.KEY` lists values of one
    key, and every point is run with every cell of that grid."""
    seeds: tuple[int, ...]
    """The seeds that each point is run with. Unset, there is only `seed`."""
    tune: dict[str, tuple[Any, ...]]
    """Values of a `train` or `model` key to try for each point. The best on validation is used."""
    runs: tuple[str, ...]
    """Runs, or folders of runs, to evaluate under each point in place of training."""
    executor: str
    """`local`, which is the default, or `slurm`."""
    workers: int | None
    """Local processes. Unset, there is one for each GPU, or else about one for each core, as far
    as half of the memory allows."""
    slurm: Slurm

    @property
    def trials(self) -> list[Flat]:
        return _product(self.tune) if self.tune else []


TYPES: Flat = {
    "seeds": tuple[int, ...],
    "runs": tuple[str, ...],
    "executor": Literal["local", "slurm"],
    "workers": int,
}


def merged(config: Any, overrides: Mapping[str, Any]) -> Flat:
    """The file and the command line as plain JSON, which is how the sweep's folder keeps them."""
    flat, changes = references.following(config, overrides), flatten(overrides)
    base = checked({k: v for k, v in flat.items() if not k.startswith(PREFIX)})
    given = checked({k: v for k, v in changes.items() if not k.startswith(PREFIX)})
    own = {k: v for k, v in (flat | changes).items() if k.startswith(PREFIX)}
    for key, read in ((PREFIX + "runs", _folders), (PREFIX + "slurm.setup", _shell_lines)):
        if isinstance(own.get(key), str):
            own[key] = read(key, own[key])
    whole = json.loads(
        json.dumps(references.without_replaced(base, given) | given | own, default=_plain)
    )
    sweep = parse(whole)
    varied = {*itertools.chain(*sweep.points), *sweep.tune, *["seed"] * (PREFIX + "seeds" in own)}
    for key in given:
        require(
            key not in varied,
            f"The sweep sets {key} itself, so the override would be lost. Set it under `sweep`.",
        )
    for point in sweep.points:
        references.require_none_lost(whole | point, given)

    def followers(point: Flat) -> Flat:
        """The keys that refer to those which this point sets."""
        now = references.following(config, changes | point)
        moved = checked({k: v for k, v in now.items() if not k.startswith(PREFIX)})
        return {k: v for k, v in moved.items() if v != base.get(k) and k not in given | point}

    for trial in (*sweep.trials, *({"seed": seed} for seed in sweep.seeds)):
        require(
            not (moved := followers(trial).keys() - varied),
            f"{min(moved, default='')} refers to {' or '.join(trial)}, and cannot follow it "
            "through sweep.tune or sweep.seeds. Give it a plain value, or use sweep.grid.",
        )
    points = [point | followers(point) for point in sweep.points]
    if points != list(sweep.points):
        whole = {key: v for key, v in whole.items() if not key.startswith(PREFIX + "grid.")}
        whole[PREFIX + "points"] = json.loads(json.dumps(points))
    return whole


def _folders(key: str, text: str) -> list[str]:
    """Runs have commas in their names, so a comma divides only where a folder's name follows."""
    names: list[str] = []
    for part in reversed(fit(key, text, tuple[str, ...])):
        if names and not storage.locate(names[-1]).is_dir():
            part = f"{part},{names.pop()}"
        names.append(part)
    return names[::-1]


def _shell_lines(key: str, text: str) -> tuple[Any, ...]:
    """Commas and brackets belong to the shell, unless the text is a list as Python writes it."""
    listed = fit(key, text, Any)
    return listed if isinstance(listed, tuple) else (text,)


def _plain(value: Any) -> Any:
    if hasattr(value, "items"):
        return dict(value.items())
    if isinstance(value, range):
        require(not value[MOST_POINTS:], TOO_MANY)
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def parse(flat: Flat) -> Sweep:
    section = under(flat, PREFIX)
    base = checked({k: v for k, v in flat.items() if not k.startswith(PREFIX)})
    grid, tune = (_axes(section, name) for name in ("grid", "tune"))
    listed = section.get("points", [{}])
    require(
        isinstance(listed, list) and listed and all(isinstance(p, dict) for p in listed),
        "sweep.points must be a list of mappings from config keys to values, in a config file.",
    )
    options = {}
    for key, value in section.items():
        if key != "points" and not key.startswith(SECTIONS):
            valid = [
                PREFIX + name for name in (*TYPES, "points", *(f"{one}KEY" for one in SECTIONS))
            ]
            require(
                key in TYPES, f"There is no key {PREFIX + key!r}. {suggest(PREFIX + key, valid)}"
            )
            options[key] = fit(PREFIX + key, value, TYPES[key])
    seeds = options.get("seeds", (base.get("seed", 0),))
    require(seeds, "sweep.seeds is empty. List a seed, or unset it.")
    sizes = [len(listed), len(seeds), *map(len, (grid | tune).values())]
    require(math.prod(sizes) <= MOST_POINTS, TOO_MANY)
    listed = [checked(point) for point in listed]
    varied = collections.Counter([*{*itertools.chain(*listed)}, *grid, *tune, "seed"])
    for key, places in varied.items():
        require(places == 1, f"{key} is varied in two places. Keep one; seeds go in sweep.seeds.")
    sweep = Sweep(
        base=base,
        points=tuple(point | cell for point in listed for cell in _product(grid)),
        seeds=seeds,
        tune=tune,
        runs=options.get("runs", ()),
        executor=options.get("executor", "local"),
        workers=options.get("workers"),
        slurm=slurm_keys.parse(under(section, "slurm.")),
    )
    _check(sweep, section)
    return sweep


def _axes(section: Flat, name: str) -> dict[str, tuple[Any, ...]]:
    axes = {}
    for key, listed in under(section, f"{name}.").items():
        # Each value is read once, as its key's type, so that text such as 2024 stays text.
        own = stages.own_key(key)
        kind = KEYS[own].kind if own in KEYS else Any
        values = fit(f"{PREFIX}{name}.{key}", listed, tuple[kind, ...])  # type: ignore[valid-type]
        require(values, f"{PREFIX}{name}.{key} is empty. List its values, or remove it.")
        key = ALIASES.get(key, key)
        checked({key: values[0]})  # refuses a key that does not exist
        require(key not in axes, f"{PREFIX}{name} lists {key} under two names. Keep one.")
        axes[key] = values
    return axes


def _product(axes: dict[str, tuple[Any, ...]]) -> list[Flat]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _check(sweep: Sweep, given: Flat) -> None:
    on_slurm = sweep.executor == "slurm"
    require(
        sweep.runs or any(sweep.points) or sweep.tune or len(sweep.seeds) > 1,
        "Nothing varies. Set sweep.grid.KEY, sweep.points or sweep.seeds, as in "
        f"--config.sweep.grid.{METHOD}=rope,alibi.",
    )
    require(
        not sweep.runs or not (sweep.tune or "seeds" in given),
        "A sweep over sweep.runs trains nothing. Unset sweep.tune and sweep.seeds.",
    )
    require(on_slurm or not under(given, "slurm."), "sweep.slurm needs sweep.executor=slurm.")
    require(
        not (on_slurm and sweep.workers), "Slurm has sweep.slurm.array_limit, not sweep.workers."
    )
    require(
        sweep.workers is None or 0 < sweep.workers <= MOST_WORKERS,
        f"sweep.workers must be from 1 to {MOST_WORKERS:,}, not {sweep.workers}.",
    )
    for key in sweep.tune:
        section, _, name = stages.own_key(key).partition(".")
        require(
            section in ("train", "model") and name not in ("length", "source_length"),
            f"Trials that differ in {key} have no common validation loss. Move it to sweep.grid.",
        )


def name_of(overrides: Flat) -> str:
    """A folder's name. It depends on these overrides alone, so it outlives edits to the sweep."""
    words, is_named = {}, "name" in overrides
    for key, value in sorted(overrides.items(), key=_order):
        own = stages.own_key(key)
        stage = key.removesuffix(own).removeprefix(stages.PREFIX)
        short = own.removeprefix("model.").removeprefix("train.").replace("position_options.", "")
        short = (stage + short).removesuffix("position_embedding_type").rstrip(".")
        shown = "+".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
        words[key] = f"{short}={shown}" if short else shown
    exact = ",".join(words.values())
    # A point's name stands for its stages.
    brief = ",".join(
        w for key, w in words.items() if not (is_named and key.startswith(stages.PREFIX))
    )
    # A path is shown by its last part.
    name = re.sub(r"[^\w.,=+-]", "_", re.sub(r"[^,=]*/", "", brief), flags=re.ASCII).lstrip(".-")
    if name == exact and len(name) <= LONGEST_NAME:
        return name
    digest = hashlib.sha256(exact.encode(errors="surrogatepass"))  # a path need not be UTF-8
    return f"{name[:LONGEST_NAME]}-{digest.hexdigest()[:6]}"


def _order(item: tuple[str, Any]) -> tuple[bool, bool, bool, str]:
    key = item[0]
    return key == "seed", not (key == "name" or key.endswith("_type")), not is_method_key(key), key
