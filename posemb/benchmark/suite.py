"""`posemb bench`: every method at every length, with about the same tokens per batch."""

from collections.abc import Mapping
from typing import Any

import jax

from posemb.benchmark import work
from posemb.benchmark.timing import check_repeats, matmul_rate, median_seconds
from posemb.config import references
from posemb.config.declaring import Flat
from posemb.config.resolve import Experiment, resolve
from posemb.config.schema import LONGEST, METHOD, is_method_key, method_key
from posemb.config.values import fit
from posemb.errors import OutOfMemoryError, UsageError, needing_memory, require, require_at_most
from posemb.runs.overrides import BENCHMARK, check_overrides
from posemb.runs.results import Row
from posemb.system import console, mesh
from posemb.training.memory import check_sizes

METHODS = ("rope", "alibi", "kerple", "relative")
WORKS = {"train": work.training, "eval": work.evaluation}


def bench(
    config: Any,
    overrides: Mapping[str, Any],
    methods: str | None,
    lengths: str | None,
    only: str | None,
    repeats: int,
) -> list[Row]:
    check_repeats(repeats)
    points = _points(*references.layers(config, overrides), methods, lengths)
    jax.config.update("jax_enable_compilation_cache", False)  # it would hide the compile time
    rate = matmul_rate(points[0][0].settings.model.dtype)
    console.note(f"Devices: {mesh.describe()}.")
    rows = []
    for name in [only] if only else WORKS:
        for experiments in points:
            console.note(f"Measuring {name} at length {experiments[0].settings.train.length}.")
            rows += _measure(name, experiments, rate, repeats)
    return rows


def _points(
    config: Flat, changes: Flat, methods: str | None, lengths: str | None
) -> list[list[Experiment]]:
    """Returns one experiment per length and method, so that all are checked before any is run."""
    check_overrides(changes, BENCHMARK)
    require(
        methods is None or METHOD not in changes,
        f"Give either --methods or {METHOD}, not both.",
    )
    base = resolve(config, changes).settings
    require(not base.train.init_from, "The benchmark uses fresh weights. Unset train.init_from.")
    require(
        base.data.objective == "causal_lm",
        "The benchmark measures a causal decoder. Use a config of one.",
    )
    names: tuple[str, ...] = METHODS
    if methods is not None:
        names = fit("--methods", methods, tuple[str, ...])
    elif any(is_method_key(key) for key in config | changes):
        names = (base.model.position_embedding_type,)
    sizes = tuple(base.train.length * n for n in (1, 4, 16))
    if lengths is not None:
        sizes = fit("--lengths", lengths, tuple[int, ...])
    require(names and sizes and min(sizes) > 0, "Give at least one method, and lengths above 0.")
    require_at_most("A length", max(sizes), LONGEST)

    def point(method: str, length: int) -> Experiment:
        parts = base.train.micro_batches
        rows = max(base.train.batch_size * base.train.length // (length * parts), 1) * parts
        sized = {
            METHOD: method,
            method_key("decoder"): None,
            "train.length": length,
            "train.batch_size": rows,
        }
        return resolve(config, changes | sized)

    return [[point(method, length) for method in names] for length in sizes]


def _measure(name: str, experiments: list[Experiment], rate: float, repeats: int) -> list[Row]:
    train = experiments[0].settings.train
    common = {
        "work": name,
        "length": train.length,
        "batch_size": train.batch_size,
        "device": jax.devices()[0].device_kind,
        "matmul_gflops": rate / 1e9,
    }
    unmeasured = [
        {"method": e.method_name, "status": "out_of_memory"} | common for e in experiments
    ]
    try:
        check_sizes(experiments[0], training=name == "train")
    except UsageError as error:
        console.note(str(error))
        return unmeasured
    try:
        with needing_memory("The benchmark"):
            works = [WORKS[name](experiment) for experiment in experiments]
            seconds = median_seconds(dict(enumerate(w.call for w in works)), repeats)
    except OutOfMemoryError:
        return unmeasured
    return [
        {"method": experiment.method_name, "status": "ok"}
        | common
        | {
            "tokens_per_second": done.tokens / taken,
            "peak_mib": done.peak_bytes / 2**20,
            "compile_seconds": done.compile_seconds,
            "matmul_share": done.flops / taken / rate,
            "attention": done.attention,
        }
        for experiment, done, taken in zip(experiments, works, seconds.values(), strict=True)
    ]


def as_table(rows: list[Row]) -> tuple[str, list[str], list[list[str]]]:
    formats = {
        "work": ("work", ""),
        "method": ("method", ""),
        "length": ("length", ","),
        "batch_size": ("rows", ""),
        "tokens_per_second": ("tokens/s", ",.0f"),
        "peak_mib": ("peak MiB", ",.0f"),
        "compile_seconds": ("compile s", ".1f"),
        "matmul_share": ("of matmul rate", ".0%"),
        "attention": ("attention", ""),
    }
    cells = [
        [
            format(row[key], spec) if key in row else row["status"]
            for key, (_, spec) in formats.items()
        ]
        for row in rows
    ]
    title = f"{rows[0]['device']}: a matrix product runs at {rows[0]['matmul_gflops']:,.0f} GFLOP/s"
    return title, [header for header, _ in formats.values()], cells
