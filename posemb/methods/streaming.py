"""StreamingLLM: RoPE that numbers the visible keys consecutively, skipping hidden ones.

Paper: Xiao et al. 2023, arXiv 2309.17453

The mask has a window of W = `model.window` tokens and S = `model.sinks` sinks. Keys in the window
keep their true distances. The sinks move closer, as if the hidden tokens had never been there:

    distance from query i to sink j = min(i, S + W - 1) - j

If `model.sinks` is unset, the model gets the mask that `eval.mask=sinks` describes: S is 4, and no
layer sees more keys than the training length. With `model.sinks=0`, this is plain RoPE. W includes
the query itself, so the authors' `recent_size` is W - 1.

Checked against: a float64 loop over a cache that evicts and renumbers its keys
"""

import dataclasses

import jax.numpy as jnp

from posemb import rotary
from posemb.methods._rotary import Rotary
from posemb.position import Scores, Strip


class Streaming(Rotary):
    bidirectional = False
    causal_reason = "it numbers the keys of a decoder's cache"
    reads_sinks = True

    def score(self, strip: Strip) -> Scores:
        at = strip.q_at
        hidden = at.index + 1 - at.count
        rank = jnp.cumsum(strip.mask, axis=-1) - 1
        before_the_gap = rank == strip.k_at.index[:, None, None]
        nearer = rotary.rotate(strip.q, rotary.angles(-hidden, self.unscaled), self.pairing)
        to_sinks = super().score(dataclasses.replace(strip, q=nearer))
        return jnp.where(before_the_gap, to_sinks, super().score(strip))
