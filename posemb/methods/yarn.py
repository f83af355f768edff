"""YaRN: interpolates RoPE's slow pairs, keeps the fast ones, and sharpens attention.

Paper: Peng et al. 2023, arXiv 2309.00071

With s = `factor`, pair k's frequency becomes:

    w'_k = w_k (1 - t_k + t_k / s)

The ramp t_k rises linearly in k. It is 0 at the pair that turns `beta_fast` times within
`original_length`, and 1 at the pair that turns `beta_slow` times. `truncate` rounds those two ends
outward to whole pairs. This follows the authors' code; in the paper's text, the ramp is linear in
the number of turns instead. Below 201 tokens no pair makes 32 turns, so the ramp starts at the
fastest pair.

The rotated channels of both q and k are multiplied by `attention_factor`, by default 1 + 0.1 ln s.
`factor=auto` means s = max(1, T / `original_length`) in a document of T tokens.

Checked against: transformers (`yarn`)
"""

import numpy as np

from posemb import rotary
from posemb.methods._rotary import Ramped
from posemb.position import At


class YaRN(Ramped):
    def frequencies(self, at: At) -> rotary.AnyFrequencies:
        pair = np.arange(self.rotary_width // 2)
        share = np.clip((pair - self.low) / (self.high - self.low or 0.001), 0, 1)
        return self.unscaled * (1 - share + share / self.stretch(at))
