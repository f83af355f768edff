"""A top-k mixture of experts, as in Mixtral. No token is dropped, and no idle expert is run.

Tokens are sorted by expert into groups of one size, and each group is one matrix product.
`jax.lax.ragged_dot` would be shorter, but on a CPU it multiplies every token by every expert.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from posemb.attention import device
from posemb.models.config import ModelConfig
from posemb.models.layers import INIT_DEVIATION, Linear, activate, with_full_kernel
from posemb.position import Hidden

# Each expert's last group is partly empty, so the waste is at most one part in this many.
GROUPS_PER_EXPERT = 4

Owners = Int[Array, " groups"]
Kernels = Float[Array, "experts inputs outputs"]


def _product(spec: str, a: Array, b: Array, dtype: Any, precision: str | None) -> Array:
    return jnp.einsum(spec, a, b.astype(a.dtype), precision=precision).astype(dtype)


def _by_group(
    spec: str, x: Array, kernels: Kernels, owners: Owners, precision: str | None
) -> Array:
    return lax.map(
        lambda group: _product(spec, group[0], kernels[group[1]], x.dtype, precision), (x, owners)
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def grouped_product(
    x: Float[Array, "groups size inputs"], kernels: Kernels, owners: Owners, precision: str | None
) -> Float[Array, "groups size outputs"]:
    """Multiplies each group by its expert's kernel.

    The gradient is custom, since autodiff would add a whole array of kernels for every group.
    """
    return _by_group("ti,io->to", x, kernels, owners, precision)


def _gradients(
    precision: str | None, saved: tuple[Array, Kernels, Owners], d_out: Array
) -> tuple[Array, Kernels, None]:
    x, kernels, owners = saved

    def add(total: Kernels, group: tuple[Array, Array, Array]) -> tuple[Kernels, None]:
        x, d_out, owner = group
        summed = total[owner] + _product("ti,to->io", x, d_out, total.dtype, precision)
        return lax.dynamic_update_index_in_dim(total, summed, owner, 0), None

    d_kernels, _ = lax.scan(add, jnp.zeros_like(kernels), (x, d_out, owners))
    return _by_group("to,io->ti", d_out, kernels, owners, precision), d_kernels, None


grouped_product.defvjp(lambda *inputs: (grouped_product(*inputs), inputs[:3]), _gradients)


class ExpertLinear(nnx.Module):
    def __init__(
        self, config: ModelConfig, sizes: tuple[int, int, int], rngs: nnx.Rngs, gain: float
    ) -> None:
        self.dtype, self.sizes, self.remat = config.dtype, sizes, config.remat
        self.kernel = nnx.Param(gain * INIT_DEVIATION * jax.random.normal(rngs.params(), sizes))

    def __call__(self, x: Float[Array, "groups size inputs"], owners: Owners) -> Array:
        precision = device.precision(x.dtype)
        return with_full_kernel(
            self, lambda x, kernels: grouped_product(x, kernels, owners, precision), x
        )


def _assign_slots(chosen: Int[Array, " choices"], experts: int) -> tuple[Array, Owners, int]:
    """Returns each choice's slot in the groups, each group's expert, and the size of a group."""
    size = max(len(chosen) // (GROUPS_PER_EXPERT * experts), 1)
    groups = (len(chosen) + experts * (size - 1)) // size
    so_far = jnp.cumsum(jax.nn.one_hot(chosen, experts, dtype=jnp.int32), axis=0)
    needed = -(-so_far[-1] // size)
    ends = jnp.cumsum(needed)
    rank = jnp.take_along_axis(so_far, chosen[:, None], 1)[:, 0] - 1
    owners = (jnp.arange(groups)[:, None] >= ends[:-1]).sum(1)
    return (ends - needed)[chosen] * size + rank, owners, size


class Experts(nnx.Module):
    def __init__(
        self, config: ModelConfig, rngs: nnx.Rngs, inner_gain: float, outer_gain: float
    ) -> None:
        assert config.experts
        self.config = config
        self.router = Linear(config, config.width, config.experts, rngs)
        self.router.dtype = "float32"  # rounded logits would tie, and favour the first experts
        sizes = (config.experts, config.width, config.feed_forward_width)
        self.up = ExpertLinear(config, sizes, rngs, inner_gain)
        self.gate = ExpertLinear(config, sizes, rngs, inner_gain) if config.gated else None
        self.down = ExpertLinear(config, (sizes[0], sizes[2], sizes[1]), rngs, outer_gain)

    def __call__(
        self, x: Hidden, real: Bool[Array, "#batch length"]
    ) -> tuple[Hidden, Float[Array, " batch"]]:
        """Returns the output, and each row's load-balancing loss over its `real` tokens."""
        probabilities = jax.nn.softmax(self.router(x))
        shares, chosen = lax.top_k(probabilities, self.config.active_experts)
        shares /= shares.sum(-1, keepdims=True)
        slots, owners, size = _assign_slots(chosen.ravel(), probabilities.shape[-1])
        flat = x.reshape(-1, x.shape[-1]).astype(self.config.dtype)
        token_of_choice = jnp.arange(chosen.size) // self.config.active_experts
        token_of_slot = jnp.zeros(len(owners) * size, jnp.int32).at[slots].set(token_of_choice)
        groups = flat[token_of_slot].reshape(len(owners), size, -1)
        gate = self.gate(groups, owners) if self.gate else None
        out = self.down(activate(self.config.activation, self.up(groups, owners), gate), owners)
        outputs = out.reshape(len(token_of_slot), -1)[slots].reshape(*chosen.shape, -1)
        return (outputs * shares[..., None]).sum(2), _balance_loss(probabilities, chosen, real)


def _balance_loss(
    probabilities: Float[Array, "batch length experts"],
    chosen: Int[Array, "batch length active"],
    real: Bool[Array, "#batch length"],
) -> Float[Array, " batch"]:
    """Switch Transformer's loss, which is 1 when the load is even."""
    experts = probabilities.shape[-1]
    weight = (real / jnp.maximum(real.sum(1, keepdims=True), 1))[..., None]
    load = (jax.nn.one_hot(chosen, experts).mean(2) * weight).sum(1)
    return experts * (load * (probabilities * weight).sum(1)).sum(-1)
