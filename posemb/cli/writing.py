"""Continues a text with a loaded model, in the form that the model was trained on."""

from collections.abc import Iterator

import numpy as np

from posemb.errors import require
from posemb.evaluation.prompting import Prompting
from posemb.models.generation import stream
from posemb.models.sampling import Sampling
from posemb.runs.loading import LoadedModel
from posemb.system import console, mesh

UNFINISHED = "\ufffd"  # what half of a character decodes as


def write(
    loaded: LoadedModel,
    prompt: str,
    count: int,
    sampling: Sampling,
    seed: int,
    special_tokens: bool | None = None,
) -> Iterator[str]:
    """The new text, in pieces as it is made."""
    objective, tokenizer = loaded.experiment.as_evaluated, loaded.tokenizer
    require(
        objective.architecture != "encoder", "An encoder cannot generate. Choose another model."
    )
    require(
        tokenizer.markers or special_tokens is None,
        "This tokenizer has no special tokens. Remove --special-tokens or --no-special-tokens.",
    )
    ids, stops = tokenizer.encode(prompt, special_tokens=special_tokens), set(loaded.end_tokens)
    tokens, source = Prompting(objective, tokenizer).prompt(ids)
    require(len(tokens), "The prompt is empty. Give it some text.")
    pieces = stream(
        loaded.model,
        [tokens],
        count,
        sources=None if source is None else [source],
        sampling=sampling,
        stop=stops,
        allowed=max(objective.target_vocabulary, *(stop + 1 for stop in stops), 0),
        seed=seed,
    )
    console.note_once(f"Devices: {mesh.describe()}.")
    written = ids.tolist() if objective.continues else []  # spacing may depend on what came before
    shown = len(tokenizer.decode(written))
    for (piece,) in pieces:
        written += [token for token in np.asarray(piece).tolist() if token not in stops]
        text = tokenizer.decode(written).rstrip(UNFINISHED)
        yield text[shown:]
        shown = max(shown, len(text))
    yield tokenizer.decode(written)[shown:]
