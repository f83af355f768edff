"""Finds position parameters that longer inputs use, but inputs of the training length do not.

They keep their initial values, so a result past the training length partly measures those. A value
that no length uses, such as half of a two-sided table in a decoder, does no harm and is left out.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from posemb.attention.dispatch import encoded_sides
from posemb.attention.hooks import take, weigh
from posemb.attention.layout import lay_out
from posemb.models.cache_check import stand_in_qkv
from posemb.models.parameters import Parameters, named, parameters, rebuilder
from posemb.models.stack import Stack
from posemb.models.transformer import Transformer
from posemb.position import Hidden, Keys, Queries
from posemb.system import console

FURTHER = 4  # times the training length
QUERIES = 64  # taken from each end of the input, which covers every distance in linear time


def warn_if_unreached(model: Transformer) -> None:
    for role, stack in (("encoder", model.source_stack), ("decoder", model.decoder)):
        if stack is None:
            continue
        name, length = type(stack.position).__name__, stack.position.dims.train_length
        name += f" in the {role}" if model.source_stack and model.decoder else ""
        try:
            untrained = unreached(stack)
        except Exception as error:  # a user's method may fail here and still train
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            console.note_once(f"Could not check that training reaches all of {name} ({cause}).")
            continue
        if untrained:
            counts = " and ".join(
                f"{x.sum():,} of {x.size:,} values in `{key}`" for key, x in untrained.items()
            )
            console.note_once(
                f"Warning: {name} has {counts} that longer inputs use, but that got no gradient "
                f"from a random input of {length:,} tokens. Results past the training length will "
                "partly rest on untrained values. Shorten the method's range in its options, or "
                "raise train.length."
            )


def unreached(stack: Stack) -> dict[str, np.ndarray]:
    """Maps each parameter's name to a mask of the values that only longer inputs use, if any."""
    method, length = stack.position, stack.position.dims.train_length
    longer = min(FURTHER * length, method.max_length or FURTHER * length)
    # A method that draws its positions reaches other values at every step.
    if not parameters(method) or longer == length or "positions" in method.hooks(0):
        return {}
    trained = _used(stack, length)
    if all(x.all() for x in trained.values()):
        return {}
    missed = {key: x & ~trained[key] for key, x in _used(stack, longer).items()}
    return {key: x for key, x in missed.items() if x.any()}


def _used(stack: Stack, length: int) -> dict[str, np.ndarray]:
    """Marks the values that get a gradient when every layer attends over one random input."""
    dims, rebuild, count = stack.position.dims, rebuilder(stack.position), min(QUERIES, length)
    random = np.random.default_rng(0)

    def project(x: Hidden) -> tuple[Queries, Keys]:
        return stand_in_qkv(dims, x)[:2]

    def total(values: Parameters, x: Hidden) -> Array:
        position = rebuild(values)
        layouts = stack.layouts(lay_out(position, stack.mask, x.shape))
        x = position.embed(x, layouts[0].at)
        outputs = [x]
        x *= jax.lax.rsqrt((x * x).mean(-1, keepdims=True))
        for layer in stack.config.attention_layers:
            method, layout = stack.method(layer, position), layouts[layer]
            queries, keys, _ = encoded_sides(method, *stand_in_qkv(dims, x), x, layout)
            ends = (take(queries, start, count) for start in (0, length - count))
            both = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), *ends)
            strip, _, scores, weights = weigh(method, both, keys, project)
            # The scores count too. A term that the softmax cancels has only rounding as gradient.
            seen = jnp.where(strip.mask & jnp.isfinite(scores), scores, 0)
            outputs += [seen, method.mix(strip, weights)]
        return sum((jnp.sin(y).sum() for y in outputs), jnp.zeros(()))

    # A parameter that starts at zero would block the gradient of what it multiplies.
    values = jax.tree.map(
        lambda x: np.where(x == 0, random.normal(0, 0.02, x.shape), x).astype(np.float32),
        jax.device_get(parameters(stack.position)),
    )
    x = random.standard_normal((1, length, dims.width), np.float32)
    gradients = jax.jit(jax.grad(total))(values, x)
    return {key: np.asarray(gradient) != 0 for key, gradient in named(gradients).items()}
