"""No position term: the causal mask alone supplies order.

Paper: Kazemnejad et al. 2023, arXiv 2305.19466

The logit is q_i . k_j / sqrt(d), wherever i and j are.

Checked against: a float64 loop
"""

from posemb.position import Position


class NoPE(Position):
    reads_positions = False
    bidirectional = False
    causal_reason = "nothing else would tell the model the order of its tokens"
    shift_invariant = True
