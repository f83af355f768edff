"""Decides whether a model gets a start token, and how it reads text that spells a special token.

The answers are the resolved `data.start_token` and `data.special_tokens`. Commands get them from an
`Experiment`, whose `tokenizer` and objectives carry them.
"""

import dataclasses

from posemb.config.keys import Flat
from posemb.config.schema import Settings
from posemb.data.objectives import Objective
from posemb.data.tokenizers.base import Tokenizer
from posemb.data.tokenizers.loading import BYTES
from posemb.data.tokenizers.training import TRAINED
from posemb.errors import require

START, SPECIALS, EVAL_START = "data.start_token", "data.special_tokens", "eval.start_token"
KEYS = (START, SPECIALS)


def with_tokens(flat: Flat) -> Flat:
    """Fills in what neither the user nor the model's origin has decided."""
    is_decoder, start, specials = flat["model.architecture"] == "decoder", *map(flat.get, KEYS)
    if start is None:
        start = is_decoder and flat["data.objective"] == "task"
    require(is_decoder or not start, f"{START} is for model.architecture=decoder. Unset it.")
    require(
        not start or flat[EVAL_START] is not False,
        f"A model that is trained with a start token is scored with it. Unset {EVAL_START}, or "
        f"train with {START}=false.",
    )
    if (name := flat["data.tokenizer"]) in (BYTES, *TRAINED):
        require(not specials, f"{SPECIALS} does nothing for data.tokenizer={name}. Unset it.")
        specials = None
    elif specials is None:
        specials = True
    return flat | {START: start, SPECIALS: specials}


def with_tokens_of(tokenizer: Tokenizer, architecture: str, changes: Flat) -> Flat:
    """Adds both keys for weights trained elsewhere, of which only the tokenizer can tell."""
    start, specials = map(changes.get, KEYS)
    if start is None:
        is_wanted = architecture == "decoder" and changes.get(EVAL_START) is not False
        start = is_wanted and bool(tokenizer.start_ids)
        require(
            not start or tokenizer.adds_start or tokenizer.is_bound,
            f"This tokenizer puts the ids {tokenizer.start_ids} before a text, and posemb can add "
            "only one start token, which the model must have. Use a copy whose tokenizer.json adds "
            "one or none.",
        )
    if specials is None:
        as_published = not tokenizer.metadata.config.get("split_special_tokens")
        specials = tokenizer.reads_specials if tokenizer.is_bound else as_published
    return changes | {START: start, SPECIALS: specials}


def as_evaluated(trained: Objective, settings: Settings) -> Objective:
    """The objective under which a model is scored and prompted."""
    if not adds_start(settings):
        return trained
    require(
        trained.own.start is not None,
        f"This tokenizer has no start token. Unset {START if trained.start_token else EVAL_START}.",
    )
    return dataclasses.replace(trained, start_token=True)


def adds_start(settings: Settings) -> bool:
    """Whether inputs get a start token that posemb did not train the model with."""
    if settings.data.start_token:
        return not settings.train.steps
    return bool(settings.eval.start_token)
