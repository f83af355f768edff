"""The linear recurrence of every built-in mixer, computed a chunk of tokens at a time."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from posemb.position import At
from posemb.sequence import unit_lower_inverse

CHUNK = 32  # a power of two
Heads = Float[Array, "batch length heads channels"]
PerHead = Float[Array, "batch length heads"]
Memory = Float[Array, "batch heads key_width value_width"]
# One axis holds every chunk of every row and head, since XLA is slow on a CPU with more.
Chunks = Float[Array, "chunks size channels"]
Pairs = Float[Array, "chunks size size"]


def recurrence(
    q: Heads,
    k: Heads,
    v: Heads,
    log_decay: PerHead | Heads,
    at: At,
    state: Memory | None,
    strength: PerHead | None = None,
) -> tuple[Heads, Memory]:
    """Runs gated linear attention, or the gated delta rule, in linear time and memory.

    Each head has a matrix S, which is zero at the start of a document. Each token first decays it,
    as `S = exp(log_decay) * S`, then adds `outer(k, v)`, and then reads `q @ S`. With a `strength`,
    it adds `strength * outer(k, v - k @ S)` instead, which is the delta rule.

    Args:
        q: The queries, as `[batch, tokens, heads, key_width]`.
        k: The keys, in the same shape. The delta rule needs them to be no longer than 1.
        v: The values, as `[batch, tokens, heads, value_width]`.
        log_decay: Finite and at most 0, as `[batch, tokens, heads]`, or in the shape of `k` to give
            each row of S its own.
        at: Where the tokens are.
        state: `None` at first. While decoding, the state that the previous call returned.
        strength: The delta rule's step, from 0 to 2, as `[batch, tokens, heads]`.

    Returns:
        The float32 outputs, in the shape of `v`, and the next state.
    """
    batch, length, heads, width = v.shape
    size = min(CHUNK, 1 << (length - 1).bit_length())

    def cut(x: Array) -> Chunks:
        """Pads with zeros, which leave S as it is."""
        x = x.astype(jnp.float32).reshape(*x.shape[:3], -1)
        x = jnp.broadcast_to(x, (batch, length, heads, x.shape[-1]))
        x = jnp.pad(x, ((0, 0), (0, -length % size), (0, 0), (0, 0)))
        x = x.reshape(batch, -1, size, heads, x.shape[-1])
        return jax.lax.collapse(x.transpose(1, 0, 3, 2, 4), 0, 3)

    def step(
        memory: Array, chunk: tuple[Array, Array, Array, Array | None]
    ) -> tuple[Array, tuple[Array, Array]]:
        kept, lasting_keys, written, erasing = chunk
        written = written if erasing is None else written - erasing @ memory
        return kept * memory + lasting_keys @ written, (memory, written)

    with jax.default_matmul_precision("highest"):
        q, k, v, lower = cut(q), cut(k), cut(v), jnp.tri(size)
        decayed = jnp.einsum("ij,njc->nic", lower, cut(log_decay))  # since the chunk's start
        starts = cut(at.index[..., None] == 0)
        document = jnp.einsum("ij,njc->nic", lower, starts)  # 0 if it began in an earlier chunk
        sees = (document == document.mT) & (lower > 0)
        from_start = jnp.exp(decayed) * (document == 0)
        to_end = jnp.exp(decayed[:, -1:] - decayed) * (document == document[:, -1:])
        erasing = None
        if strength is not None:
            # What a token writes depends on all earlier writes, which is a triangular system.
            strength = cut(strength)
            solve = unit_lower_inverse(strength * sees * _products(k, k, decayed))
            v, erasing = solve @ (strength * v), solve @ (strength * from_start * k)
        first = jnp.zeros((batch, heads, k.shape[-1], width)) if state is None else state
        chunks = from_start[:, -1:].mT, (to_end * k).mT, v, erasing
        in_order = jax.tree.map(lambda x: x.reshape(-1, batch * heads, *x.shape[1:]), chunks)
        last, each = jax.lax.scan(step, jax.lax.collapse(first, 0, 2), in_order)
        memories, written = (jax.lax.collapse(x, 0, 2) for x in each)
        out = (from_start * q) @ memories + (sees * _products(q, k, decayed)) @ written
    out = out.reshape(-1, batch, heads, size, width).transpose(1, 0, 3, 2, 4)
    return jax.lax.collapse(out, 1, 3)[:, :length], last.reshape(first.shape)


def _products(a: Chunks, b: Chunks, decayed: Chunks) -> Pairs:
    """Each a_i . b_j for j up to i, with b_j decayed from token j to i. Others mean nothing."""
    if decayed.shape[-1] == 1:
        return a @ b.mT * jnp.exp(jnp.where(jnp.tri(a.shape[-2]), decayed - decayed.mT, 0))
    # A decay for each channel must go into a and b, where exp(-decayed) would overflow. So it is
    # measured from a token between j and i: the middle of the smallest block that holds both.
    *rows, size, width = a.shape
    products = (a * b).sum(-1)[..., None, None]
    for half in (1 << level for level in range(size.bit_length() - 1)):
        a_, b_, log = (x.reshape(*rows, -1, 2, half, width) for x in (a, b, decayed))
        middle = log[..., 0, -1:, :]
        later = a_[..., 1, :, :] * jnp.exp(log[..., 1, :, :] - middle)
        earlier = b_[..., 0, :, :] * jnp.exp(middle - log[..., 0, :, :])
        first, second = jnp.unstack(products.reshape(*rows, -1, 2, half, half), axis=-3)
        products = jnp.block([[first, jnp.zeros_like(first)], [later @ earlier.mT, second]])
    return products[..., 0, :, :]
