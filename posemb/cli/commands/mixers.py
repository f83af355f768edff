"""List the built-in mixers and their options, or check one of your own."""

import inspect
from argparse import ArgumentParser, Namespace

from posemb.cli.shared import Overrides
from posemb.errors import RunError

TAKES_OVERRIDES = False


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--check", metavar="FILE.py:CLASS", help="test a mixer, with its default options"
    )


def check(mixer: str) -> None:
    from posemb import testing

    try:
        testing.check_mixer(mixer)
    except AssertionError as fault:
        raise RunError(str(fault)) from None
    print(f"{mixer} passes the checks. Also compare its formula with a known value.")


def run(arguments: Namespace, overrides: Overrides) -> None:
    from posemb.config.plugin_options import mixer_defaults
    from posemb.mixers import MIXERS

    if arguments.check is not None:
        return check(arguments.check)
    for plugin in map(MIXERS.load, MIXERS.names):
        options = " ".join(f"{name}={value}" for name, value in mixer_defaults(plugin).items())
        text = inspect.getdoc(inspect.getmodule(plugin.factory))
        print(f"{plugin.name}\n{'-' * len(plugin.name)}\n{text}\n\nOptions: {options}\n")
