"""What several commands have in common."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

Overrides = dict[str, str]


def keep_compiled_programs() -> None:
    """Turn on JAX's compilation cache, unless the user has placed it already."""
    import jax

    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "posemb" / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config", metavar="FILE", help="an ml-collections Python file, JSON or YAML"
    )


def config_of(arguments: Namespace) -> dict[str, Any]:
    from posemb.config.files import read_config

    return {} if arguments.config is None else read_config(arguments.config)


def show(rows: list[dict[str, Any]], folder: str | Path) -> None:
    from posemb.report.tables import print_results

    print_results(rows)
    print(f"\nFigure: {Path(folder, 'curves.png')}\nTable:  {Path(folder, 'results.csv')}")
