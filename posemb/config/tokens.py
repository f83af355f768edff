"""Decides whether a model gets a start token, and how it reads text that spells a special token.

The answers are the resolved `data.start_token` and `data.special_tokens`. Commands get them from an
`Experiment`, whose `tokenizer` and objectives carry them.
"""

import dataclasses

from posemb.config.schema import BYTES, Settings
from posemb.data.objectives import Objective
from posemb.data.tokenizers.base import Tokenizer
from posemb.data.tokenizers.training import TRAINED
from posemb.errors import require


def with_tokens(settings: Settings) -> Settings:
    """Fills in what neither the user nor the model's origin has decided."""
    data, is_decoder = settings.data, settings.model.architecture == "decoder"
    start = (
        is_decoder and data.objective == "task" if data.start_token is None else data.start_token
    )
    require(
        is_decoder or not start, "data.start_token is for model.architecture=decoder. Unset it."
    )
    require(
        not start or settings.eval.start_token is not False,
        "A model that is trained with a start token is scored with it. Unset eval.start_token, or "
        "train with data.start_token=false.",
    )
    is_loaded = data.tokenizer not in (BYTES, *TRAINED)
    require(
        is_loaded or not data.special_tokens,
        f"data.special_tokens does nothing for data.tokenizer={data.tokenizer}. Unset it.",
    )
    specials = data.special_tokens is not False if is_loaded else None
    return settings.replace(data={"start_token": start, "special_tokens": specials})


def with_tokens_of(tokenizer: Tokenizer, settings: Settings) -> Settings:
    """Fills in both keys for weights trained elsewhere, of which only the tokenizer can tell."""
    is_wanted = settings.model.architecture == "decoder" and settings.eval.start_token is not False
    start = settings.data.start_token is None and is_wanted and bool(tokenizer.start_ids)
    require(
        not start or tokenizer.adds_start or tokenizer.is_bound,
        f"This tokenizer puts the ids {tokenizer.start_ids} before a text, and posemb can add "
        "only one start token, which the model must have. Use a copy whose tokenizer.json adds "
        "one or none.",
    )
    as_published = not tokenizer.metadata.config.get("split_special_tokens")
    specials = tokenizer.reads_specials if tokenizer.is_bound else as_published
    return settings.filled(data={"start_token": start, "special_tokens": specials})


def as_evaluated(trained: Objective, settings: Settings) -> Objective:
    """The objective under which a model is scored and prompted."""
    if not adds_start(settings):
        return trained
    require(
        trained.own.start is not None,
        "This tokenizer has no start token. "
        f"Unset {'data' if trained.start_token else 'eval'}.start_token.",
    )
    return dataclasses.replace(trained, start_token=True)


def adds_start(settings: Settings) -> bool:
    """Whether inputs get a start token that posemb did not train the model with."""
    if settings.data.start_token:
        return not settings.train.steps
    return bool(settings.eval.start_token)
