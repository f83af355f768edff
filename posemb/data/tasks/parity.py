"""Say whether the number of ones is odd."""

import numpy as np

from posemb.data.tasks import Problem, Task
from posemb.data.tasks._letters import draw


class Parity(Task):
    classes = b"01"

    def sample(self, rng: np.random.Generator, length: int) -> Problem:
        bits = draw(rng, b"01", length)
        return Problem(bits, b"%d" % (bits.count(b"1") % 2))
