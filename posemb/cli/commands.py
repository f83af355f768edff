"""What each command does. Each imports only what it needs, so that a report starts no JAX."""

import json
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from posemb.report.tables import print_results, print_table

Overrides = dict[str, str]


def keep_compiled_programs() -> None:
    """Turn on JAX's compilation cache, unless the user has placed it already."""
    import jax

    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "posemb" / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _config(arguments: Namespace) -> dict[str, Any]:
    from posemb.config.files import read_config

    return {} if arguments.config is None else read_config(arguments.config)


def _show(rows: list[dict[str, Any]], folder: str | Path) -> None:
    print_results(rows)
    print(f"\nFigure: {Path(folder, 'curves.png')}\nTable:  {Path(folder, 'results.csv')}")


def demo(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.sweeps import demo

    keep_compiled_programs()
    _show(demo.demo(arguments.workdir, overrides), arguments.workdir)


def train(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.training import run

    keep_compiled_programs()
    _show(run.train(_config(arguments), arguments.workdir, overrides), arguments.workdir)


def evaluate(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.config.keys import checked
    from posemb.evaluation import run

    keep_compiled_programs()
    changes = checked(_config(arguments)) | checked(overrides)
    rows = run.evaluate(arguments.workdir, changes, use_stored_method=arguments.use_stored_method)
    _show(rows, arguments.workdir)


def report(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.report import merge

    _show(merge.report(merge.find_runs(arguments.folders), arguments.out), arguments.out)


def methods(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.config.catalogue import catalogue

    entries = catalogue()
    if arguments.json:
        print(json.dumps(entries, indent=2))
        return
    rows = [
        [
            entry["name"],
            entry["paper"],
            ", ".join(entry["masks"]),
            "\n".join(f"{name}={value}" for name, value in entry["options"].items()),
        ]
        for entry in entries
    ]
    print_table("Built-in methods", ["name", "paper", "attention", "options"], rows, text=4)


def bench(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.benchmark import suite

    rows = suite.bench(
        _config(arguments),
        overrides,
        arguments.methods,
        arguments.lengths,
        arguments.work,
        arguments.repeats,
    )
    if arguments.json:
        print(json.dumps(rows, indent=2))
    else:
        print_table(*suite.as_table(rows), text=2)


COMMANDS = {
    "demo": demo,
    "train": train,
    "eval": evaluate,
    "report": report,
    "methods": methods,
    "bench": bench,
}
