"""Why a decoder fails: where its heads look, and which inputs move its prediction.

Only a window's last few queries are examined, so memory is linear in length.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Array, Float, Int

from posemb.attention import device
from posemb.attention.hooks import Weighed
from posemb.attention.layout import lay_out
from posemb.errors import OutOfMemoryError, needing_memory
from posemb.evaluation.examples import Examples
from posemb.evaluation.totals import Row
from posemb.models.parameters import Parameters, parameters, rebuilder
from posemb.models.transformer import Transformer
from posemb.system import hosts, mesh

MOST_QUERIES = 32
FIELD_SHARE = 0.99  # the receptive field is the span that holds this share of the gradient


class AttentionSums(NamedTuple):
    """Attention statistics by distance bin, summed over one window's last queries."""

    entropy: Float[Array, "*layers heads"]
    mass: Float[Array, "*layers heads bins"]
    score: Float[Array, "*layers heads bins"]  # of visible pairs, minus the score at distance 0
    bias: Float[Array, "*layers heads bins"]  # likewise
    pairs: Float[Array, "*layers heads bins"]


def bin_edges(length: int, train_length: int) -> list[int]:
    """Bins of distance that double in size, with an extra edge at the training length."""
    edges = {0, length, train_length, *(2**n for n in range(length.bit_length()))}
    return sorted(edge for edge in edges if edge <= length)


def _attention_sums(weighed: Weighed, edges: list[int]) -> AttentionSums:
    strip, weights = weighed.strip, weighed.weights[0]
    distance = strip.q_at.index[0, :, None] - strip.k_at.index[0, None, :]
    visible = strip.mask[0, 0]
    inside = jnp.stack(
        [visible & (a <= distance) & (distance < b) for a, b in itertools.pairwise(edges)], -1
    )

    shown = visible & ~jnp.isneginf(weighed.scores[0])  # a bias may hide keys from one head

    def binned(x: Float[Array, "heads queries keys"]) -> Float[Array, "heads bins"]:
        return jnp.einsum("hqk,qkn->hn", jnp.where(shown, x, 0), inside.astype(jnp.float32))

    def from_nearest(x: Float[Array, "heads queries keys"]) -> Float[Array, "heads bins"]:
        return binned(x - jnp.where(distance == 0, x, 0).sum(-1, keepdims=True))

    # Stick-breaking's weights may sum to less than 1.
    shares = weights / jnp.maximum(weights.sum(-1, keepdims=True), 1e-30)
    bias = jnp.zeros_like(weights) if weighed.bias is None else weighed.bias[0]
    return AttentionSums(
        entr(shares).sum((1, 2)),
        binned(weights),
        from_nearest(weighed.scores[0]),
        from_nearest(bias),
        binned(jnp.ones_like(weights)),
    )


def examine(
    model: Transformer,
    tokens: Int[Array, "1 length"],
    target: Int[Array, ""],
    queries: int,
    edges: list[int],
) -> tuple[AttentionSums, Float[Array, " length"]]:
    """Attention statistics, and the last target's gradient norm at each input, nearest first."""
    stack, x = model.stack, model.embed(tokens)
    layouts = stack.layouts(lay_out(stack.position, stack.mask, x.shape))

    def log_probability(x: Array) -> Array:
        logits = model.logits(stack(x, layouts, last=1, tokens=tokens))
        return jax.nn.log_softmax(logits[0, 0])[target]

    with model.config.precision():
        layers = list(stack.weighed(x, layouts, queries, tokens))
        gradient = jax.grad(log_probability)(x)
    with jax.default_matmul_precision("highest"):
        sums = jax.tree.map(lambda *x: jnp.stack(x), *(_attention_sums(w, edges) for w in layers))
    return sums, jnp.linalg.norm(gradient[0, ::-1], axis=-1)


def diagnose(
    model: Transformer, values: Parameters, windows: Examples, train_length: int, split: bool
) -> tuple[list[Row], list[Row]] | str:
    """Rows for attention.csv and receptive_field.csv, or the status that says why not."""
    length, rebuild = windows.widths.tokens, rebuilder(model)
    queries = min(windows.batch(0, 1).targets.shape[1], MOST_QUERIES)
    edges, specs = bin_edges(length, train_length), mesh.weight_specs(parameters(model), split)

    def one_window(
        values: Parameters, tokens: Array, targets: Array
    ) -> tuple[AttentionSums, Array]:
        whole = rebuild(mesh.gathered(values, specs))
        measured = examine(whole, tokens, targets[0, -1], queries, edges)
        return jax.tree.map(lambda x: x[None], measured)

    spread = mesh.per_device(one_window, (specs, mesh.BY_ROWS, mesh.BY_ROWS), mesh.BY_ROWS)
    program = device.jit(spread, out_shardings=mesh.on_mesh(mesh.WHOLE))
    mine, parts = hosts.share(mesh.mesh().size), []
    try:
        with needing_memory("Diagnosis"):
            for first in range(0, len(windows), mesh.mesh().size):
                batch = windows.batch(first + mine.start, mine.stop - mine.start)
                inputs = mesh.place_rows((batch.tokens, batch.targets))
                parts.append(jax.device_get(program(values, *inputs)))
    except OutOfMemoryError:
        return "out_of_memory"
    sums, norms = jax.tree.map(lambda *x: np.concatenate(x, dtype=float)[: len(windows)], *parts)
    if not all(np.isfinite(x).all() for x in (*sums, norms)) or not norms.any():
        return "non_finite"
    means = AttentionSums(*(x.mean(0) / queries for x in sums))
    return _attention_rows(model, means, edges), _field_rows(norms, edges)


def _attention_rows(model: Transformer, means: AttentionSums, edges: list[int]) -> list[Row]:
    rows = []
    for at in np.ndindex(means.mass.shape):
        layer, head, number = model.config.attention_layers[at[0]], *at[1:]
        pairs = float(means.pairs[at])
        has_bias = pairs and "bias" in model.stack.method(layer).hooks(layer)
        rows.append(
            {"layer": layer, "head": head, "first": edges[number], "last": edges[number + 1] - 1}
            | {"mass": float(means.mass[at]), "entropy": float(means.entropy[at[:2]])}
            | {"score": float(means.score[at]) / pairs if pairs else None}
            | {"bias": float(means.bias[at]) / pairs if has_bias else None}
        )
    return rows


def _field_rows(norms: Float[np.ndarray, "windows length"], edges: list[int]) -> list[Row]:
    moved = norms[norms.any(1)]  # a certain prediction has no gradient to share out
    shares = (moved / moved.sum(1, keepdims=True)).mean(0)
    reach = int(np.searchsorted(np.cumsum(shares), FIELD_SHARE)) + 1
    return [
        {"first": a, "last": b - 1, "share": float(shares[a:b].sum()), "reach": reach}
        for a, b in itertools.pairwise(edges)
    ]
