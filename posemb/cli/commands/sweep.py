"""Do one run per point of a grid, then report; run it again to resume."""

from argparse import ArgumentParser, Namespace

from posemb import hosts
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
        "--dry-run", action="store_true", help="check the points and say what they take"
    )
    only.add_argument("--status", action="store_true", help="show each point's progress")
    only.add_argument("--index", type=int, metavar="N", help="do just this point, here")
    add_target(parser)
    add_hosts(parser)


def run(arguments: Namespace, overrides: Overrides) -> None:
    check_target(arguments)
    from posemb.runs.storage import locate
    from posemb.sweeps import run, spec

    join_hosts(arguments)
    root = locate(arguments.workdir)
    given = arguments.config is not None or overrides
    flat = spec.merged(config_of(arguments), overrides) if given else run.stored_sweep(root)
    if arguments.dry_run:
        keep_compiled_programs()
        worker, lines = run.dry_run(flat, root, arguments.target)
        run.print_status(worker.board)
        return show_lines(lines)
    if arguments.index is not None or hosts.count() > 1:
        keep_compiled_programs()
    else:
        run.keep_off_accelerators()
    if arguments.index is not None:
        if findings := run.do_one(flat, root, arguments.index, reports=True):
            show_report(findings, root)
        return
    worker = run.checked_worker(flat, root, every_point=not arguments.status)
    if arguments.status:
        run.print_status(worker.board)
        return
    findings = run.do_all(worker, flat)
    run.print_status(worker.board)
    if findings:
        show_report(findings, root)
    if findings or worker.sweep.executor == "local":
        run.require_success(worker.board)
