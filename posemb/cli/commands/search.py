"""Search validation text for LongRoPE's factors."""

import os
from argparse import ArgumentParser, Namespace

from posemb.cli.shared import Overrides, add_config, add_model, changes_of, keep_compiled_programs

TAKES_OVERRIDES = True


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_config(parser)
    parser.add_argument("--length", type=int, required=True, help="the length to extend to")
    parser.add_argument("--out", required=True, help="a folder for the result and the progress")
    parser.add_argument(
        "--windows",
        type=int,
        help="windows to score each candidate on; default: 5, or enough for 8,192 targets",
    )
    parser.add_argument(
        "--population", type=int, default=64, help="candidates at the start; default: %(default)s"
    )
    parser.add_argument(
        "--rounds", type=int, default=40, help="rounds of evolution; default: %(default)s"
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="the search's seed; default: %(default)s"
    )


def run(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.report.terminal import print_table
    from posemb.search.longrope import RESULT, search

    keep_compiled_programs()
    result = search(
        arguments.model or arguments.workdir,
        arguments.out,
        arguments.length,
        changes_of(arguments, overrides),
        windows=arguments.windows,
        population=arguments.population,
        rounds=arguments.rounds,
        seed=arguments.seed,
        use_stored_method=arguments.use_stored_method,
    )
    rows = [[name, f"{loss:.4f}"] for name, loss in result.losses.items()]
    print_table("Validation loss, with LongRoPE's attention_factor", ["factors", "nats"], rows)
    path = os.path.join(arguments.out, RESULT)
    print(f"\nWrote {path}. Give it to `posemb eval` or `posemb export` as --config.")
