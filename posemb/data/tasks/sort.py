"""Write the prompt's letters in order."""

import numpy as np

from posemb.data.tasks import Problem
from posemb.data.tasks._letters import LetterTask, draw


class Sort(LetterTask):
    def sample(self, rng: np.random.Generator, length: int) -> Problem:
        prompt = draw(rng, self.letters, length)
        return Problem(prompt, bytes(sorted(prompt)))
