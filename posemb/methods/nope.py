"""No position term: the causal mask alone supplies order.

Paper: Kazemnejad et al. 2023, arXiv 2305.19466
"""

from posemb.position import Position


class NoPE(Position):
    bidirectional = False
    causal_reason = "nothing else would tell the model the order of its tokens"
    shift_invariant = True
