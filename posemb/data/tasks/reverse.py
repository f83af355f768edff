"""Write the prompt backwards."""

import numpy as np

from posemb.data.tasks import Problem
from posemb.data.tasks._letters import LetterTask, draw


class Reverse(LetterTask):
    def sample(self, rng: np.random.Generator, length: int) -> Problem:
        prompt = draw(rng, self.letters, length)
        return Problem(prompt, prompt[::-1])
