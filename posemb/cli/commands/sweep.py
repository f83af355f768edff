"""Train several models and compare them in a report. Run it again to resume."""

from argparse import ArgumentParser, Namespace

from posemb.cli.commands.report import show_link
from posemb.cli.shared import (
    Overrides,
    add_config,
    add_hosts,
    add_target,
    check_target,
    config_of,
    join_hosts,
    keep_compiled_programs,
    show_lines,
    show_report,
)

TAKES_OVERRIDES = True


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--workdir", required=True, help="the sweep's folder")
    add_config(parser)
    only = parser.add_mutually_exclusive_group()
    only.add_argument(
        "--dry-run",
        action="store_true",
        help="list and check the points, with their FLOPs, memory and time; write nothing",
    )
    only.add_argument("--status", action="store_true", help="show each point's progress")
    only.add_argument(
        "--index", type=int, metavar="N", help="run only this point, for a launcher of your own"
    )
    add_target(parser)
    add_hosts(parser)


def run(arguments: Namespace, overrides: Overrides) -> None:
    check_target(arguments)
    join_hosts(arguments)
    config = config_of(arguments, overrides)
    from posemb.sweeps import run, spec
    from posemb.system import mesh
    from posemb.system.storage import locate

    root = locate(arguments.workdir)
    given = arguments.config is not None or overrides
    flat = spec.merged(config, overrides) if given else run.stored_sweep(root)
    board = run.board_of(flat, root)
    if arguments.status:
        return run.print_status(board)
    if not given:
        run.require_own(flat, root)
    keep_compiled_programs()
    if arguments.dry_run:
        mesh.open_cores()
        lines = run.dry_run(board, arguments.target)
        run.print_status(board)
        return show_lines(lines)
    if arguments.index is not None:
        mesh.open_cores()
        if findings := run.do_index(board, flat, arguments.index):
            show_report(findings, root)
            show_link(run.publish(board, findings))
        return
    ended = run.do_all(board, flat)
    run.print_status(board)
    if ended:
        if findings := run.report(board):
            show_report(findings, root)
            show_link(run.publish(board, findings))
        run.require_success(board)
