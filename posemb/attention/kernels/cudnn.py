"""NVIDIA's attention, which takes a bias only as one value per pair."""

import jax

from posemb.attention.operands import Operands
from posemb.attention.walk import toeplitz
from posemb.position import Outputs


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
