"""Compare runs, with intervals and verdicts: tables, figures and a page."""

from argparse import ArgumentParser, Namespace

from posemb.cli.shared import Overrides, show_report

TAKES_OVERRIDES = False


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="FOLDER", help="runs, or folders of runs")
    parser.add_argument(
        "--out", default="runs/report", help="the folder for the report; default: %(default)s"
    )
    parser.add_argument(
        "--baseline",
        metavar="NAME",
        help="the method, run or name in the report to compare the others with; default: rope",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        default=0.01,
        help="the share by which a stable method's loss may rise; default: %(default)s",
    )
    parser.add_argument(
        "--x",
        metavar="KEY",
        help="compare methods within each size, and draw the result against it: a swept key, "
        "parameters, tokens or flops",
    )
    parser.add_argument(
        "--wandb", action="store_true", help="upload the runs and a summary to wandb"
    )


def run(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.report import write
    from posemb.system.storage import locate
    from posemb.tracking import upload

    runs, out = write.find_runs(arguments.folders), locate(arguments.out)
    destinations = upload.destinations(runs) if arguments.wandb else None
    findings = write.report(runs, out, arguments.baseline, arguments.tolerance, x=arguments.x)
    show_report(findings, arguments.out)
    if destinations:
        show_link(upload.upload(destinations, out, findings))


def show_link(link: str | None) -> None:
    if link:
        print(f"wandb:  {link}")
