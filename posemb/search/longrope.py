"""`posemb search`: checks the request, runs the search and keeps its progress in a folder."""

import contextlib
import dataclasses
import itertools
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import nnx

from posemb.config.declaring import Flat, under
from posemb.config.load import checked
from posemb.config.resolve import Experiment
from posemb.config.schema import METHOD, OPTIONS, names_source
from posemb.data.cache import Cache, fingerprint
from posemb.data.contamination import repeats
from posemb.data.documents import Documents
from posemb.data.reading import read_source
from posemb.errors import RunError, require, require_positive
from posemb.evaluation.examples import with_start
from posemb.evaluation.windows import Nonoverlapping, Text, say_if_short
from posemb.experiment.plan import held_out_data
from posemb.methods._rotary import Rotary
from posemb.methods._wrapper import Wrapper, innermost
from posemb.methods.ntk import NTK
from posemb.methods.yarn import YaRN
from posemb.position import At, Dims
from posemb.runs.corpus import source_of
from posemb.runs.loading import LoadedModel, open_model
from posemb.runs.overrides import SEARCH, VARIANT
from posemb.runs.stored import Stored
from posemb.search.evolution import ONE, Candidate, Evolution, budget
from posemb.search.fitness import NAME, Fitness
from posemb.system import console, hosts, lock, mesh, storage

RESULT, CANDIDATES = "longrope.json", "candidates.json"
WINDOWS, TARGETS = 5, 8192  # by default the authors' five windows, or more if those are short
SOURCE = "data.validation_source"
SAVE_SECONDS = 2


class Searched(NamedTuple):
    config: Flat  # the `model.*` keys that give the model these factors
    losses: dict[str, float]  # on the validation windows: each starting point's, then the best


def search(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    length: int,
    overrides: Mapping[str, Any] | None = None,
    *,
    windows: int | None = None,
    population: int = 64,
    rounds: int = 40,
    seed: int = 0,
    use_stored_method: bool = False,
) -> Searched:
    """The factors under which a run or a published model has the least loss at `length`."""
    hosts.check()
    require_positive(windows=windows)
    changes = checked(overrides or {})
    is_placed = _options_prefix(changes) is not None
    changes = changes if is_placed else {METHOD: NAME} | changes
    prefix = _options_prefix(changes)
    require(prefix, f"The search is for {NAME}. Remove {METHOD}, or set its option inner={NAME}.")
    for key in (f"{prefix}factor", f"{prefix}long_factor"):
        require(key not in changes, f"The search sets {key}. Remove it.")
    stand_in = {f"{prefix}long_factor": "linear"}  # until the search has factors
    loaded = open_model(model, changes | stand_in, use_stored_method, SEARCH)
    objective = loaded.experiment.as_evaluated
    require(
        objective.name == "causal_lm",
        f"The search needs a causal language model, not one of {objective.name}.",
    )
    flat = loaded.experiment.settings.flat
    options = under(flat, _options_prefix(flat) or OPTIONS)
    dims, original = loaded.experiment.build_position("decoder").dims, options["original_length"]
    _require_rope(loaded.origin.experiment({}), is_placed)
    require(length > original, f"The length must be past the model's own, {original:,}. Raise it.")
    factor = length / original
    starts = starting_points(dims, options, factor)
    evolution = Evolution([*starts.values()], round(ONE * (factor + 1)), population, rounds, seed)

    text = Text(validation_text(loaded), length, "validation", "the length")
    count = windows or max(WINDOWS, -(-TARGETS // length))
    spans = Nonoverlapping(text, count * length)
    say_if_short("The validation text", len(spans.starts), count, "windows")
    opening = objective.opening

    config = {key: value for key, value in changes.items() if VARIANT.takes(key)}
    if "train.length" in changes:  # the factors suit only this original length
        config[f"{prefix}original_length"] = original
    config[f"{prefix}factor"] = factor
    loaded = open_model(model, changes | config | stand_in, use_stored_method, SEARCH)
    examples = with_start(spans.windows(length), opening)
    fitness = Fitness(loaded.variants[0].experiment, loaded.values, examples)
    console.note_once(f"Devices: {mesh.describe()}.")
    console.note(f"Each candidate is scored on {len(examples):,} windows of {length:,} tokens.")

    weights = loaded.origin.identity()
    request = [weights.label, weights.revision, sorted(config.items()), spans.fingerprint]
    folder, total = storage.locate(out), budget(population, rounds)
    with (
        lock.held(folder),
        _cached_on_disk(
            fitness, folder / CANDIDATES, fingerprint([*request, opening]), total
        ) as loss,
    ):
        best = evolution.run(loss)
        if math.isinf(evolution.losses[best]):
            raise RunError("No candidate has a finite loss. Set model.dtype=float32.")
        config[f"{prefix}long_factor"] = _factors(best)
        storage.write_json(folder / RESULT, config)
    named = starts | {"searched": best}
    return Searched(config, {name: evolution.losses[one] for name, one in named.items()})


def _require_rope(trained: Experiment, is_placed: bool) -> None:
    """`is_placed` says whether the user chose where LongRoPE goes, inside a wrapper or not."""
    method = trained.build_position("decoder")
    require(
        isinstance(innermost(method), Rotary),
        f"The search rescales RoPE's frequencies, but this model's {METHOD} is "
        f"{trained.method_name}, which is not built on RoPE. Choose a RoPE model.",
    )
    require(
        is_placed or not isinstance(method, Wrapper),
        f"This model has RoPE inside {trained.method_name}. Set {OPTIONS}inner={NAME} to keep that "
        f"wrapper, or {METHOD}={NAME} to drop it.",
    )


def validation_text(loaded: LoadedModel) -> Documents:
    """Tokenises `data.validation_source` or the validation split, refusing any test text in it."""
    origin, settings, is_given = loaded.origin, loaded.experiment.settings, SOURCE in loaded.changes
    cache, tokenizer = Cache.at(settings.data.cache_dir), loaded.tokenizer
    own = origin.experiment({key: v for key, v in loaded.changes.items() if key != SOURCE})
    has_corpus = isinstance(origin, Stored) or names_source(loaded.changes)
    corpus, trained = origin.corpus(own) if has_corpus else None, origin.trained
    parts = [part.corpus.untokenised for part in corpus.parts] if corpus else []
    if corpus and isinstance(origin, Stored):
        trained = corpus.trained_digests.after(trained.inherited)
    tests = []
    if settings.data.eval_source:
        stored = read_source(source_of(settings.data, "eval"), cache, tokenizer=tokenizer)
        tests.append(("data.eval_source", stored.content))
    if is_given:
        stored = read_source(source_of(settings.data, "validation"), cache, tokenizer=tokenizer)
        texts = [trained.without_copies(stored, SOURCE, cache)]
        tests += [("the test split", splits["test"]) for splits in parts]
        cuts = settings.data.overlap == "skip"
        tokens = trained.unseen(texts[0], tokenizer, "the validation text", cache, cuts)
    else:
        require(corpus, f"A published model has no validation text. Set {SOURCE}.")
        assert corpus is not None
        texts = [splits["validation"] for splits in parts]
        corpus = dataclasses.replace(
            corpus, trained_digests=corpus.trained_digests.after(trained.inherited)
        )
        tokens = held_out_data(settings, corpus, "validation")
    for text, (name, test) in itertools.product(texts, tests):
        assert isinstance(text, Documents)
        assert isinstance(test, Documents)
        require(
            not repeats(text, test, tokenizer, cache),
            f"The validation text overlaps {name}, so the factors would be fitted to the test. "
            f"Set {SOURCE} to other text.",
        )
    assert isinstance(tokens, Documents)
    return tokens


def starting_points(dims: Dims, options: Flat, factor: float) -> dict[str, Candidate]:
    """The factors of three other extensions, and the authors' own start."""
    shared = {name: options[name] for name in ("base", "rotary_percentage", "original_length")}
    methods = [cls(dims, nnx.Rngs(0), factor=factor, **shared) for cls in (NTK, YaRN)]
    anywhere = At(*[jnp.zeros((1, 1), jnp.int32)] * 5)  # a fixed factor reads no length
    ntk, yarn = (method.unscaled / method.frequencies(anywhere) for method in methods)
    ramp = (1 - 1 / yarn) / (1 - 1 / factor)  # YaRN mixes frequencies by it; the authors, factors
    points = {"linear": np.full_like(ntk, factor), "ntk": ntk, "yarn": yarn}
    points["yarn's ramp"] = 1 + (factor - 1) * ramp
    return {name: tuple(round(ONE * x) for x in point.tolist()) for name, point in points.items()}


def _factors(candidate: Candidate) -> list[float]:
    return [hundredths / ONE for hundredths in candidate]


def _options_prefix(flat: Flat) -> str | None:
    """The prefix of LongRoPE's option keys, if it is the method or a wrapper's inner method."""
    for key in (key for key, value in flat.items() if value == NAME):
        if key == METHOD or key.startswith(OPTIONS):
            return OPTIONS if key == METHOD else f"{key}_options."
    return None


@contextlib.contextmanager
def _cached_on_disk(
    fitness: Fitness, path: epath.Path, request: str, total: int
) -> Iterator[Callable[[Candidate], float]]:
    """A search resumes by starting again, and looking up the losses that it has already."""
    known: dict[Candidate, float] = {}
    if path.exists():
        stored = storage.read_json(path)
        require(
            isinstance(stored, dict) and stored.get("request") == request,
            f"{path.parent} holds a search of another model, text or length. Choose another.",
        )
        for factors, value in stored["losses"]:
            known[tuple(round(ONE * x) for x in factors)] = math.inf if value is None else value
        console.note(f"Resuming with the losses of {len(known):,} candidates.")
    began = saved = time.monotonic()
    before, done, least = len(known), 0, math.inf

    def save() -> None:
        losses = [[_factors(one), None if math.isinf(x) else x] for one, x in known.items()]
        storage.write_bytes(path, json.dumps({"request": request, "losses": losses}).encode())

    def loss(candidate: Candidate) -> float:
        nonlocal saved, done, least
        if is_new := candidate not in known:
            known[candidate] = fitness(_factors(candidate))
        done, least, now = done + 1, min(least, known[candidate]), time.monotonic()
        if is_new:
            progress.update(done, f"best loss {least:.4f}", (len(known) - before) / (now - began))
            if now - saved >= SAVE_SECONDS:
                save()
                saved = now
        return known[candidate]

    with console.Progress("candidate", total) as progress:
        try:
            yield loss
        finally:
            if len(known) > before:
                save()
