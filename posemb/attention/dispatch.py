"""Runs a layer's attention on the backend that was chosen for it."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from posemb.attention import backends, skipping
from posemb.attention.cross import no_positions
from posemb.attention.dropout import NO_DROPOUT, Dropout
from posemb.attention.hooks import KeySide, QuerySide, take
from posemb.attention.layout import Layout
from posemb.attention.masks import Mask, Visible
from posemb.attention.operands import Operands, with_terms
from posemb.attention.softmax import PLAIN, Softmax
from posemb.attention.spec import Call, Spec
from posemb.attention.tile_schedule import Tiling
from posemb.errors import located, require
from posemb.position import (
    At,
    Dims,
    Hidden,
    Keys,
    Mixed,
    Outputs,
    Position,
    Project,
    Queries,
    State,
    Values,
)
from posemb.system import mesh

# Checks can also name strips by their size, and tiles by their tiling.
Choice = str | int | Tiling


def can_tile(method: Position, layer: int, mask: Mask) -> bool:
    spec = Spec(mask, _hooks(method, layer), 0, 0, (), "float32")
    return not backends.refusal("tiles", spec)


def _hooks(method: Position, layer: int) -> frozenset[str]:
    return method.hooks(layer) | method.kernel_forms(layer)


def self_attention(
    method: Position,
    q: Queries,
    k: Keys,
    v: Values,
    x: Hidden | None,
    layout: Layout,
    last: int | None = None,
    backend: Choice = "auto",
    project: Project | None = None,
) -> Outputs:
    """Encodes q and k with the method, then attends from every query or only the `last` ones."""
    queries, keys, _ = encoded_sides(method, q, k, v, x, layout)
    return attend_sides(method, queries, keys, layout, last, backend, project)


def encoded_sides(
    method: Position,
    q: Queries,
    k: Keys,
    v: Values,
    x: Hidden | None,
    layout: Layout,
    state: State = None,
    softmax: Softmax = PLAIN,
) -> tuple[QuerySide, KeySide, State]:
    """Applies the method's `mix_tokens` and `encode`. Also returns the state for later tokens."""
    if "mix_tokens" in method.hooks(layout.at.layer):
        q, k, v, state = _mixed(method, q, k, v, x, layout.at, state)
    encoded = method.encode(q, k, x, layout.at)
    require(
        len(encoded) == 3,
        f"{type(method).__name__}.encode must return q, k and extras, which may be None.",
    )
    q, k, extras = encoded
    queries = QuerySide(q, extras, layout.at, layout.visible, softmax)
    return queries, KeySide(k, v, extras, layout.at), state


def _mixed(
    method: Position, q: Queries, k: Keys, v: Values, x: Hidden | None, at: At, state: State
) -> Mixed:
    hook = method.mix_tokens
    mixed = hook(q, k, v, x, at, state)
    shapes = [*map(jnp.shape, mixed[:3])] if isinstance(mixed, tuple) and len(mixed) == 4 else []
    require(  # k may have extra channels, for `encode` to split off
        shapes[::2] == [q.shape, v.shape] and shapes[1][:-1] == k.shape[:-1],
        f"{located(hook)} must return q, k and v in the shapes that it was given, then its state.",
    )
    require(
        state is None or jax.tree.map(jnp.shape, state) == jax.tree.map(jnp.shape, mixed[3]),
        f"{located(hook)} must return a state of one shape, however many tokens it is given.",
    )
    # A float32 parameter would otherwise take bfloat16 attention off its kernel.
    return *(y.astype(v.dtype) for y in mixed[:3]), mixed[3]  # type: ignore[return-value]


def aux_means(
    method: Position, q: Queries, k: Keys, x: Hidden | None, at: At
) -> dict[str, Float[Array, " batch"]]:
    """Returns the method's auxiliary outputs, averaged over each row's real tokens."""
    if "aux_outputs" not in method.hooks(at.layer):
        return {}
    hook, real = method.aux_outputs, at.segment != 0
    outputs = hook(q, k, x, at)
    require(
        isinstance(outputs, dict)
        and all(isinstance(n, str) and jnp.shape(y) == q.shape[:2] for n, y in outputs.items()),
        f"{located(hook)} must return a dict of named [batch, tokens] arrays, here {q.shape[:2]}. "
        "Average over any other axes.",
    )
    count = jnp.maximum(real.sum(1), 1)
    return {n: jnp.where(real, y, 0).sum(1, dtype=jnp.float32) / count for n, y in outputs.items()}


def cross_attention(
    dims: Dims, q: Queries, k: Keys, v: Values, visible: Visible, backend: Choice = "auto"
) -> Outputs:
    """Attention from one sequence to another, with no position term."""
    queries = QuerySide(q, None, no_positions(q.shape[1]), visible)
    keys = KeySide(k, v, None, no_positions(k.shape[1]))
    return attend_sides(Position(dims, nnx.Rngs()), queries, keys, None, backend=backend)


def attend_sides(
    method: Position,
    queries: QuerySide,
    keys: KeySide,
    layout: Layout | None,
    last: int | None = None,
    backend: Choice = "auto",
    project: Project | None = None,
    dropout: Dropout = NO_DROPOUT,
) -> Outputs:
    """Attention on what the method's `encode` returned. With no layout, it is cross-attention."""
    q, k, v = queries.q, keys.k, keys.v
    queries = queries._replace(noise=dropout.fold_in(0).noise(q.shape[1], q.shape[2]))
    keys = keys._replace(noise=dropout.fold_in(1).noise(k.shape[1], q.shape[2]))
    hooks = _hooks(method, keys.at.layer)
    if layout is None or layout.placed:
        hooks |= {"positions"}  # tiles and kernels assume that distances are differences of slots
    spec = Spec(
        mask=layout.mask.within(k.shape[1]) if layout else Mask(causal=False),
        hooks=hooks,
        queries=last or q.shape[1],
        keys=k.shape[1],
        heads=tuple(x.shape[2:] for x in (q, k, v)),
        dtype=v.dtype.name,
        segmented=layout is None or layout.segmented,
        prefix=layout is not None and layout.prefix is not None,
        cross=layout is None,
        cross_sinks=layout is None and queries.visible.sinks is not None,
        dropout=keys.noise is not None,
        capped=queries.softmax.cap is not None,
        learned_sinks=queries.softmax.sink is not None,
        partitioned=mesh.partitions(q),
        typed=_has_sharded_type(q),
    )
    call = Call(method, queries, keys, spec.mask, project, "positions" not in hooks)
    return _attend(call, spec, backend)[:, -spec.queries :]


def _has_sharded_type(x: Array) -> bool:
    kind = jax.typeof(x)
    return bool(kind.manual_axis_type.varying) or any(kind.sharding.spec)


def _attend(call: Call, spec: Spec, choice: Choice) -> Outputs:
    method, queries, keys, *_ = call
    wanted = (
        choice if isinstance(choice, str) else "tiles" if isinstance(choice, Tiling) else "strips"
    )
    name = backends.choose(spec, wanted)
    backend, sizes = backends.named(name), [] if isinstance(choice, str) else [choice]
    if backend.with_hooks and backend.calls_hooks(spec):
        if spec.few_queries:
            call = call._replace(queries=take(queries, spec.keys - spec.queries, spec.queries))
        return backend.with_hooks(call, *sizes)
    assert backend.kernel is not None
    q, k, v = queries.q, keys.k, keys.v
    if name in backends.FUSED:  # `encode` may have promoted them
        q, k = q.astype(v.dtype), k.astype(v.dtype)
    segments = keys.at.segment if spec.segmented else None
    x = Operands(q, k, v, queries.visible, spec.mask, method.dims.scale, segments, queries.softmax)
    x = with_terms(x, method, backend.forms_for(spec), queries, keys)
    if skipping.worthwhile(spec.mask, spec.keys):
        x = skipping.with_kept_keys(x)
    return backend.kernel(x, *sizes)
