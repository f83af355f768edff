"""No position term: the causal mask alone supplies order.

Paper: Kazemnejad et al. 2023, arXiv 2305.19466
"""

from posemb.position import Position


class NoPE(Position):
    bidirectional = False  # without a causal mask, the model could not see order at all
    shift_invariant = True
