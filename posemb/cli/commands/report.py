"""Put runs in one table and one figure."""

from argparse import ArgumentParser, Namespace

from posemb.cli.shared import Overrides, show

TAKES_OVERRIDES = False


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", metavar="FOLDER", help="runs, or folders of runs")
    parser.add_argument("--out", default="runs/report", help="default: %(default)s")
    parser.add_argument("--wandb", action="store_true", help="upload the runs and a summary")


def run(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.report import merge, upload
    from posemb.runs.storage import locate

    runs, out = merge.find_runs(arguments.folders), locate(arguments.out)
    show(merge.report(runs, out), arguments.out)
    if arguments.wandb:
        upload.upload(runs, out)
