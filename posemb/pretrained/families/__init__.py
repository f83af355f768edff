"""One file for each `model_type`. Adding a family adds that file and edits nothing else."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any, Protocol, cast

from posemb.config.declaring import Flat
from posemb.config.plugin_options import mixer_defaults
from posemb.config.schema import Model
from posemb.errors import require
from posemb.mixers import MIXERS
from posemb.models.config import ModelConfig
from posemb.pretrained.fields import Fields
from posemb.pretrained.layout import Sources

NAMES = sorted(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))
TRAINED_LENGTH = "posemb_train_length"  # an export has it, since no other field must hold that


class Family(Protocol):
    """What a family's module defines.

    To be exported, it also needs `config(shape, flat)`, its nearest config.json to our model. If
    it is part of a larger model, its `text_name(stored)` strips the prefixes of tensors' names.
    Unless it is a causal language model, its `objective(name, config)` says what it is.
    If it has a mixer, `mixer_sources(layers, options)` adds to `sources`.
    """

    PREFIX: str  # of every tensor's name but the head's
    START: int | None  # transformers' default token ids
    END: int | None

    def settings(self, fields: Fields) -> Flat:
        """The `model.*` keys without that prefix, and `length`, the training length."""

    def sources(self, model_config: ModelConfig) -> Sources:
        """The checkpoint's module for each of ours."""


def find(model_type: Any) -> Family:
    require(
        model_type in NAMES,
        f"Its config.json has model_type={model_type!r}, and posemb reads {', '.join(NAMES)}.",
    )
    return cast(Family, importlib.import_module(f"{__name__}.{model_type}"))


def sources(family: Family, model_config: ModelConfig, model: Model) -> Sources:
    own = family.sources(model_config)
    if model.mixer and (of_mixer := getattr(family, "mixer_sources", None)):
        options = mixer_defaults(MIXERS.load(model.mixer)) | model.mixer_options
        return {**own, **of_mixer(model.layers, options)}
    return own


def unprefixed(family: Family, stored: str) -> str | None:
    """A tensor's name may have the prefix or not, as a model was saved with or without a head."""
    if text_name := getattr(family, "text_name", None):
        return text_name(stored)
    return stored.removeprefix(family.PREFIX)


def translate(values: Mapping[str, Any]) -> tuple[Family, Flat]:
    """Translates config.json into posemb's config keys, and returns them with the family."""
    fields = Fields(values)
    family = find(fields.raw("model_type"))
    settings: Flat = {"architecture": "decoder"} | family.settings(fields)
    length = fields.size(TRAINED_LENGTH, settings.pop("length"))
    problems = fields.problems()
    require(
        not problems, "\n  ".join(["Its config.json could give other results here:", *problems])
    )
    return family, {f"model.{key}": v for key, v in settings.items()} | {"train.length": length}
