"""The names that the manual shows, one per line. Defaults are left out: a wrong one must change.

At a release, `python -m tests.surface` writes them to fixtures/released.txt. A line may leave that
file only with an upgrade step in CHANGELOG.md.
"""

import argparse
import functools
import inspect
import pkgutil
import typing

import posemb
from posemb.cli.main import parser
from posemb.config import presets
from posemb.config.method_options import declared_options, find_method
from posemb.config.plugin_options import mixer_defaults
from posemb.config.schema import ALIASES, KEYS
from posemb.data.tasks import TASKS
from posemb.evaluation.evaluator import EVALUATORS
from posemb.mixers import MIXERS
from posemb.optimizers import OPTIMIZERS
from posemb.runs.results import TABLES
from posemb.sweeps import spec
from posemb.sweeps.slurm_keys import Slurm
from tests.helpers import FIXTURES, METHODS

RELEASED = FIXTURES / "released.txt"
DOCUMENTED = (
    "posemb.testing.check",
    "posemb.testing.check_mixer",
    "posemb.methods.Wrapper",
    "posemb.models.generation.generate",
    "posemb.models.generation.stream",
    "posemb.models.sampling.Sampling",
    "posemb.models.transformer.Transformer.__call__",
    "posemb.data.tokenizers.base.Tokenizer.encode",
    "posemb.data.tokenizers.base.Tokenizer.decode",
)


def arguments(name, function):
    yield name
    for number, p in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else number
        yield f"{name} argument {place} {p.name}"


def of_object(name):
    value = pkgutil.resolve_name(name)
    if not inspect.isclass(value):
        yield from arguments(name, value) if callable(value) else [name]
        return
    if issubclass(value, Exception):
        yield f"{name} is a {value.__base__.__name__}"
        return
    yield from arguments(name, value.__init__)
    interfaces = (posemb.Position, posemb.Strip, posemb.Evaluator, posemb.Task, posemb.Mixer)
    members = vars(value) | (vars(value.__base__) if value is posemb.Position else {})
    for member, held in members.items() if value in interfaces else ():
        if not member.startswith("_"):
            dotted = f"{name}.{member}"
            yield from arguments(dotted, held) if inspect.isfunction(held) else [dotted]


def of_methods():
    for name in METHODS:
        cls = find_method(name).factory
        yield f"posemb.methods.{name}.{cls.__name__}"
        for option, parameter in declared_options(cls).items():
            yield from of_setting(f"option {name} {option}", parameter.annotation)


def of_mixers():
    for name in MIXERS.names:
        yield f"key model.mixer takes {name}"
        yield from (f"option {name} {option}" for option in mixer_defaults(MIXERS.load(name)))


def choices(kind):
    if typing.get_origin(kind) is typing.Literal:
        return typing.get_args(kind)
    return [choice for part in typing.get_args(kind) for choice in choices(part)]


def of_setting(name, kind):
    yield name
    yield from (f"{name} takes {choice}" for choice in choices(kind))


def of_config():
    slurm = {f"sweep.slurm.{key}": declared for key, declared in Slurm.declared().items()}
    for key, declared in (KEYS | slurm).items():
        yield from of_setting(f"key {key}", declared.kind)
    yield from (f"key {alias} means {key}" for alias, key in ALIASES.items())
    yield from (f"key model.preset takes {name}" for name in presets.NAMES)
    yield from (f"key eval.protocols takes {name}" for name in EVALUATORS.names)
    yield from (f"key train.optimizer takes {name}" for name in OPTIMIZERS.names)
    yield from (f"key data.source takes task:{name}" for name in TASKS.names)
    for key, kind in spec.TYPES.items():
        yield from of_setting(f"key sweep.{key}", kind)


def of_commands():
    (commands,) = [a for a in parser()._actions if isinstance(a, argparse._SubParsersAction)]
    for command, arguments in commands.choices.items():
        name = f"command {command}"
        yield name
        if arguments.get_default("module").TAKES_OVERRIDES:
            yield f"{name} --config.KEY"
        for action in arguments._actions[1:]:
            for flag in action.option_strings or [action.dest]:
                yield f"{name} {flag}"
                yield from (f"{name} {flag} takes {choice}" for choice in action.choices or ())


@functools.cache
def surface():
    lines = {*of_methods(), *of_mixers(), *of_config(), *of_commands()}
    for name in (*(f"posemb.{name}" for name in posemb.__all__), *DOCUMENTED):
        lines |= {*of_object(name)}
    for table in TABLES:
        lines |= {f"column {table.name} {column}" for column in table.columns}
    return lines


def released():
    return set(RELEASED.read_text().splitlines())


if __name__ == "__main__":
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(surface())))
