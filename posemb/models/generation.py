"""Generation: one compiled program reads the prompts, and another loops over the new tokens."""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from posemb.attention import device
from posemb.errors import RunError, UsageError, needing_memory, require
from posemb.models.cache_check import REMEDY, fault_of
from posemb.models.decoding import Decoding, Prompts, advance, prefill
from posemb.models.parameters import Parameters, Structure, parameters
from posemb.models.prompts import Ids, Rows, batched
from posemb.models.sampling import Sampling
from posemb.models.transformer import Transformer
from posemb.system import mesh

GREEDY = Sampling()
STREAM_TOKENS = 4


class NonFiniteError(RunError):
    """The model gave logits from which no token can be chosen."""


@dataclasses.dataclass(frozen=True)
class _Plan:
    """Everything that a compiled program depends on, apart from array shapes."""

    structure: Structure
    sampling: Sampling
    allowed: int
    new_tokens: int
    on_mesh: bool  # whether the weights are placed on the device mesh
    split: bool  # whether they are sharded there


class _Generated(NamedTuple):
    tokens: Int[Array, "batch new_tokens"]
    steps: Int[Array, ""]
    lengths: Int[Array, " batch"]
    stopped: Bool[Array, " batch"]
    finite: Bool[Array, ""]


class _Request(NamedTuple):
    values: Parameters
    key: PRNGKeyArray
    stops: Bool[Array, " allowed"]


def generate(
    model: Transformer,
    prompts: Rows,
    max_new_tokens: int,
    *,
    sources: Rows | None = None,
    prefixes: Ids | None = None,
    sampling: Sampling = GREEDY,
    stop: Collection[int] = (),
    allowed: int | None = None,
    seed: int = 0,
) -> list[np.ndarray]:
    """Generates tokens after a batch of prompts, with a KV cache.

    A method that depends on the document's length, such as `dynamic_ntk`, is given the prompt's
    length plus `max_new_tokens` - 1 throughout, even if the row stops early.

    The first call compiles. Later calls reuse that work, even with other weights, if the model's
    structure, the number of rows, `max_new_tokens`, `sampling`, `allowed` and the padded lengths
    are the same.

    Args:
        model: A decoder, a prefix LM or an encoder-decoder, as `posemb.load` returns.
        prompts: Sequences of token ids, of any lengths but 0. Each begins with the tokenizer's
            `start_ids` or, for an encoder-decoder, with its decoder's start token.
        max_new_tokens: The most tokens to generate for each prompt.
        sources: For an encoder-decoder, one sequence of token ids for each prompt.
        prefixes: For a prefix LM, how many of each prompt's first tokens see each other. By default
            the whole prompt does.
        sampling: How each token is chosen. The default is greedy.
        stop: Token ids that end a row. The one that ends it is included in its result.
        allowed: Only ids below this are chosen, for a vocabulary that has unused rows.
        seed: The seed for sampling. A draw depends only on it, the row's number and the step.

    Returns:
        For each prompt, an array of the new token ids.

    Raises:
        UsageError: The request is invalid or might exceed the method's `max_length`, or the method
            cannot decode from a cache.
        RunError: The logits are not finite, or memory ran out.
    """
    batch = batched(model, prompts, max_new_tokens, sources, prefixes)
    plan, request = _checked(model, max_new_tokens, sampling, stop, allowed, seed)
    return next(_pieces(plan, request, batch, max_new_tokens))


def stream(
    model: Transformer,
    prompts: Rows,
    max_new_tokens: int,
    *,
    sources: Rows | None = None,
    prefixes: Ids | None = None,
    sampling: Sampling = GREEDY,
    stop: Collection[int] = (),
    allowed: int | None = None,
    seed: int = 0,
) -> Iterator[list[np.ndarray]]:
    """Generates the same tokens as `generate`, from the same arguments, a few at a time.

    Returns:
        An iterator of lists, each with an array of up to four new token ids for every prompt. A row
        that has stopped gets empty arrays.
    """
    batch = batched(model, prompts, max_new_tokens, sources, prefixes)
    plan, request = _checked(model, max_new_tokens, sampling, stop, allowed, seed)
    return _pieces(plan, request, batch, STREAM_TOKENS)


def _checked(
    model: Transformer,
    new_tokens: int,
    sampling: Sampling,
    stop: Collection[int],
    allowed: int | None,
    seed: int,
) -> tuple[_Plan, _Request]:
    vocabulary = model.config.vocabulary
    allowed = vocabulary if allowed is None else allowed
    require(0 < allowed <= vocabulary, f"allowed must be from 1 to {vocabulary}, not {allowed}.")
    for token in stop:
        require(
            isinstance(token, Integral) and 0 <= token < allowed,
            f"The stop token {token!r} can never be chosen. Give ids from 0 to {allowed - 1}.",
        )
    require(0 <= seed < 2**32, f"seed must be from 0 to below {2**32}, not {seed}.")
    if fault := fault_of(model):
        raise UsageError(f"{fault.problem}, so this model cannot generate. {REMEDY}")
    stops = jnp.asarray(np.isin(np.arange(allowed), list(stop)))
    request = _Request(parameters(model), jax.random.key(seed), stops)
    weights = jax.tree.leaves(request.values)
    on_mesh = all(map(mesh.holds, weights))
    split = on_mesh and not all(x.is_fully_replicated for x in weights)
    return _Plan(Structure(model), sampling, allowed, new_tokens, on_mesh, split), request


def _pieces(
    plan: _Plan, request: _Request, batch: Prompts, size: int
) -> Iterator[list[np.ndarray]]:
    begin, extend = _programs()
    state, done = None, 0
    while True:
        with needing_memory(
            "Generation", "Give fewer or shorter prompts, or ask for fewer tokens."
        ):
            state = state or begin(plan, request, batch)
            state = extend(plan, request, state, min(done + size, plan.new_tokens))
            # Copies, since the next call reuses the state's memory.
            tokens, steps, lengths, stopped, finite = map(np.array, state[1])
        if not finite:
            raise NonFiniteError(
                f"The model's logits for new token {steps} are not finite. Check its weights, "
                "and that its position method works at this length."
            )
        yield [row[done:length] for row, length in zip(tokens, lengths, strict=True)]
        done = int(steps)
        if stopped.all() or done == plan.new_tokens:
            return


@functools.cache
def _programs() -> tuple[Any, Any]:
    begin = device.jit(_begin, static_argnums=0)
    return begin, device.jit(_extend, static_argnums=0, donate_argnums=2)


def _begin(plan: _Plan, request: _Request, batch: Prompts) -> tuple[Decoding, _Generated]:
    specs = mesh.weight_specs(request.values, plan.split)

    def read(values: Parameters, batch: Prompts) -> tuple[Array, Decoding]:
        return prefill(plan.structure.rebuild(mesh.gathered(values, specs)), batch, plan.new_tokens)

    # XLA cannot split a fused kernel, so each device reads the whole of the prompts.
    reading = mesh.per_device(read, (specs, mesh.WHOLE), mesh.WHOLE) if plan.on_mesh else read
    logits, decoding = reading(request.values, batch)
    tokens = jnp.zeros((len(logits), plan.new_tokens), jnp.int32)
    none = tokens[:, 0]
    nothing = _Generated(tokens, none[0], none, none.astype(bool), jnp.asarray(True))
    return decoding, _append(plan, request, nothing, logits)


def _extend(
    plan: _Plan, request: _Request, state: tuple[Decoding, _Generated], until: Int[Array, ""]
) -> tuple[Decoding, _Generated]:
    def unfinished(state: tuple[Decoding, _Generated]) -> Bool[Array, ""]:
        _, generated = state
        return (generated.steps < until) & ~generated.stopped.all() & generated.finite

    def step(state: tuple[Decoding, _Generated]) -> tuple[Decoding, _Generated]:
        decoding, generated = state
        latest = generated.tokens[:, generated.steps - 1, None]
        logits, decoding = advance(plan.structure.rebuild(request.values), decoding, latest)
        return decoding, _append(plan, request, generated, logits[:, 0])

    return jax.lax.while_loop(unfinished, step, state)


def _append(
    plan: _Plan, request: _Request, generated: _Generated, logits: Float[Array, "batch vocabulary"]
) -> _Generated:
    """Chooses and appends each row's next token. A draw depends only on seed, row and step."""
    logits, key = logits[:, : plan.allowed], jax.random.fold_in(request.key, generated.steps)
    keys = jax.vmap(functools.partial(jax.random.fold_in, key))(jnp.arange(len(logits)))
    chosen = jax.vmap(plan.sampling.choose)(logits, keys)
    return _Generated(
        generated.tokens.at[:, generated.steps].set(chosen),
        generated.steps + 1,
        generated.lengths + ~generated.stopped,
        generated.stopped | request.stops[chosen],
        (jnp.isfinite(logits).all(1) | generated.stopped).all(),
    )
