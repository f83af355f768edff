"""The reference of config keys, from the dataclasses that define them."""

import dataclasses
import typing
from pathlib import Path

import griffe

import posemb
from posemb.config.declaring import Change, Section
from posemb.config.load import MOST_KEYS
from posemb.config.method_options import LARGEST_OPTIONS
from posemb.config.schema import (
    ALIASES,
    INT32,
    KEYS,
    LONGEST,
    Data,
    Eval,
    Model,
    Settings,
    Train,
    Wandb,
)
from posemb.sweeps.slurm_keys import Slurm
from posemb.sweeps.spec import Sweep

SECTIONS = {
    "model": (Model, "[The model](model.md) gives the formulas."),
    "data": (Data, "[Data](data.md) defines the sources, splits and tokenizers."),
    "train": (Train, ""),
    "eval": (Eval, "[Evaluation](evaluation.md) defines the protocols."),
    "wandb": (Wandb, "See [Log to wandb](../guides/wandb.md)."),
    "sweep": (Sweep, "See [Compare methods](../guides/compare-methods.md)."),
    "sweep.slurm": (Slurm, "See [Run on Slurm](../guides/slurm.md)."),
}
OPEN_ENDED = {"sweep.tune": ".KEY", "sweep.slurm.options": ".NAME", "eval.variants": ".NAME.KEY"}
OPEN_ENDED = {key: ".NAME" for key, declared in KEYS.items() if declared.is_open} | OPEN_ENDED
HEADER = "| key | default | meaning |\n|---|---|---|\n"
INTRODUCTION = """# Config keys

[Write a config](../guides/config.md) shows how to set these. A key with a blank default is unset.

A resumed run may change the keys that are marked †, since they do not affect its weights.

"""
STAGES = (
    "| `stages` |  | A list of overrides, each for a training that starts from the weights of the "
    "one before. See [Train in stages](../guides/stages.md). |\n"
)
LIMITS = f"""
## Keys that you set

Keys that you set override those of a preset, or of the model named by `train.init_from`. A key
that you only refer to, with `get_ref`, does not count as set.

A copy of a config, such as `to_dict()` makes, holds every key. To remember which ones you set to
their default values, posemb lists them under `assigned_defaults` in their section. If you write
such a complete dictionary yourself, add that list too.

## Limits

- A config file may have 1 MiB, {MOST_KEYS:,} keys and 16 levels of nesting.
- A length in `eval.lengths`, `posemb bench` or `posemb generate` can be at most {LONGEST:,}.
- A built-in method's whole-number option can be at most {INT32:,}, except for
  {", ".join(f"`{name}` ({most:,})" for name, most in LARGEST_OPTIONS.items())}.
- A key that asks for part of a corpus, such as `eval.targets`, takes all of it if there is less.

Memory usually sets a lower limit. posemb estimates the least that the settings need, and refuses
what the machine cannot hold.

| keys | at most |
|---|--:|
"""
PACKAGE = griffe.load("posemb", search_paths=[Path(posemb.__file__).parents[1]])


def described(cls):
    """Each field's name, type and default, and the text of the docstring below it."""
    kinds = typing.get_type_hints(cls)
    fields = (
        cls.model_fields
        if issubclass(cls, Section)
        else {f.name: f for f in dataclasses.fields(cls)}
    )
    for owner in cls.__mro__[: -3 if issubclass(cls, Section) else -1]:
        source = PACKAGE[f"{owner.__module__.removeprefix('posemb.')}.{owner.__name__}"]
        for name in (name for name in source.members if name in fields):
            docstring = source[name].docstring
            yield (
                name,
                kinds[name],
                fields[name].default,
                docstring and " ".join(docstring.value.split()),
            )


def shown(value):
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def choices(kind):
    if typing.get_origin(kind) is typing.Literal:
        return typing.get_args(kind)
    return tuple(choice for part in typing.get_args(kind) for choice in choices(part))


def row(key, kind, default, meaning):
    default = "" if default in (None, (), {}, dataclasses.MISSING) else shown(default)
    if len(values := choices(kind)) > 1:
        meaning += f" Choices: {', '.join(map(shown, values))}."
    free = " †" if key in KEYS and KEYS[key].change in (Change.RESUMING, Change.ANY_TIME) else ""
    return f"| `{key}{OPEN_ENDED.get(key, '')}`{free} | {default} | {meaning} |\n"


def rows(cls, prefix):
    for name, kind, default, meaning in described(cls):
        key = prefix + name
        if key in SECTIONS or key == "sweep.base":  # which holds the keys of the other sections
            continue
        if isinstance(default, Section):
            yield from rows(kind, f"{key}.")
        else:
            assert meaning, f"Describe {key} in a docstring below its definition."
            yield row(key, kind, default, meaning)


def page():
    text = INTRODUCTION + HEADER + "".join(rows(Settings, "")) + STAGES
    for name, (cls, more) in SECTIONS.items():
        text += f"\n## {name}\n\n{f'{cls.__doc__} {more}'.strip()}\n\n{HEADER}"
        text += "".join(rows(cls, f"{name}."))
    text += "\n## Other spellings\n\nThese come from NeMo and GPT-Neo.\n\n"
    text += "| key | stands for |\n|---|---|\n"
    text += "".join(f"| `{alias}` | `{key}` |\n" for alias, key in ALIASES.items())
    text += LIMITS
    largest = {key: declared.most for key, declared in KEYS.items() if (declared.most or 0) > 1}
    for most in sorted(set(largest.values())):
        names = (shown(key) for key, limit in largest.items() if limit == most)
        text += f"| {', '.join(names)} | {most:,.0f} |\n"
    return text
