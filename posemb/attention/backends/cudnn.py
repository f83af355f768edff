"""NVIDIA's attention, which takes a bias only as one value per pair."""

import jax

from posemb.attention.operands import Operands
from posemb.attention.spec import Backend, Spec
from posemb.attention.tile_schedule import toeplitz
from posemb.position import Outputs

LONGEST_BIAS = 2048


def attend(x: Operands) -> Outputs:
    bias = x.pair_bias
    if x.table is not None:
        bias = toeplitz(x.table)[None] + (0 if bias is None else bias)
    window = x.mask.window
    return jax.nn.dot_product_attention(
        x.q,
        x.k,
        x.v,
        bias=None if bias is None else bias.astype(x.q.dtype),
        scale=x.scale,
        is_causal=x.mask.causal,
        local_window_size=(window - 1, 0) if window else None,  # cuDNN does not count the query
        implementation="cudnn",
    )


def _limit(spec: Spec, forms: frozenset[str]) -> str | None:
    widths = {width for _, width in spec.heads}
    if len(widths) > 1 or any(width % 8 or width > 256 for width in widths):
        return "it needs q, k and v of one width, a multiple of 8 up to 256"
    if forms and (spec.keys % 2 or spec.keys > LONGEST_BIAS):
        return f"it takes a bias only at even lengths up to {LONGEST_BIAS:,}"
    return None


BACKEND = Backend(
    platforms={"gpu"},
    features={"causal_window", "automatic_sharding", "typed_sharding"},
    kernel=attend,
    forms={"bias", "score_as_bias"},
    dtypes={"bfloat16"},
    oldest_card=(8, 0),
    limit=_limit,
)
