"""What several commands have in common."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from posemb.errors import require
from posemb.system import hosts

if TYPE_CHECKING:
    from posemb.report.findings import Findings

Overrides = dict[str, str]
CACHE_BYTES = 256 << 20


def keep_compiled_programs() -> None:
    """Turn on JAX's compilation cache, unless the user has placed it already.

    It stays off on several hosts. Only the first would write it, and the next launch could hang.
    """
    import jax

    if jax.config.jax_compilation_cache_dir is None and hosts.count() == 1:  # type: ignore[attr-defined]
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "posemb" / "compiled"))
        if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
            jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
        # Under a limit each write looks at every entry, so quick compilations are left out.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config", metavar="FILE", help="a config: an ml-collections Python file, JSON or YAML"
    )


MODEL_HELP = "a published model: hf:NAME, hf:NAME@REVISION or a checkpoint's folder"


def add_stored_method(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--use-stored-method",
        action="store_true",
        help="execute the copies of user-written code that the run's folder keeps; read them first",
    )


def add_model(parser: ArgumentParser) -> None:
    either = parser.add_mutually_exclusive_group(required=True)
    either.add_argument("--workdir", help="a run's folder")
    either.add_argument("--model", help=MODEL_HELP)
    add_stored_method(parser)


def add_hosts(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts", "Run the same command on each.")
    group.add_argument(
        "--distributed",
        action="store_true",
        help="find the other hosts of a TPU slice, Slurm job or MPI job",
    )
    group.add_argument(
        "--coordinator", metavar="HOST:PORT", help="process 0's address, in place of --distributed"
    )
    group.add_argument(
        "--num-processes", type=int, metavar="N", help="with --coordinator: how many there are"
    )
    group.add_argument(
        "--process-id", type=int, metavar="I", help="with --coordinator: this one's number, from 0"
    )


def add_target(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        metavar="KIND[:COUNT]",
        help="with --dry-run: check for a device that is not here: h100, a100, a100-80gb, l4, tpu",
    )


def check_target(arguments: Namespace) -> None:
    require(arguments.dry_run or arguments.target is None, "--target needs --dry-run. Add it.")
    require(
        arguments.target is None or not (arguments.distributed or arguments.coordinator),
        "One process checks all of --target's devices. Remove --distributed and --coordinator.",
    )


def show_lines(lines: Iterable[tuple[str, str]]) -> None:
    for topic, text in lines:
        print(f"{topic:10}  {text}".rstrip(), flush=True)


def join_hosts(arguments: Namespace) -> None:
    given = arguments.coordinator, arguments.num_processes, arguments.process_id
    if arguments.distributed or given != (None, None, None):
        hosts.join(*given)


def config_of(arguments: Namespace, overrides: Overrides) -> dict[str, Any]:
    """Call it before importing JAX, so that a mistyped key is refused at once."""
    from posemb.config.declaring import under
    from posemb.config.load import read_config, require_known
    from posemb.config.schema import Wandb
    from posemb.runs import compat

    config = {} if arguments.config is None else read_config(arguments.config)
    if compat.VERSION_KEY in config:  # a run's config.json
        from posemb.runs import trust
        from posemb.tracking import client

        config = trust.as_config(compat.config(config, arguments.config), overrides)
        config |= client.destination(overrides, Wandb.of(under(config, client.PREFIX)))
    require_known(config)
    return config


def changes_of(arguments: Namespace, overrides: Overrides) -> dict[str, Any]:
    """Merges --config and the overrides into changes for a model that already has a config."""
    config = config_of(arguments, overrides)
    from posemb.config.references import layers

    config, changes = layers(config, overrides)
    return config | changes


def show(rows: list[dict[str, Any]], folder: str | Path) -> None:
    from posemb.report.load import tables_of_run
    from posemb.report.terminal import print_results, with_unchanged
    from posemb.runs.results import RESULTS
    from posemb.system.storage import locate

    print_results(with_unchanged(rows, tables_of_run(locate(folder))[RESULTS.name]))
    figure, table = (os.path.join(folder, name) for name in ("curves.png", "results.csv"))
    print(f"\nFigure: {figure}\nTable:  {table}")


def show_report(findings: "Findings", folder: str | Path) -> None:
    from posemb.report.terminal import print_findings
    from posemb.report.write import PAGE

    print_findings(findings)
    page, figure, table = (os.path.join(folder, n) for n in (PAGE, "headline.pdf", "scores.csv"))
    print(f"\nPage:   {page}\nFigure: {figure}\nTable:  {table}")
