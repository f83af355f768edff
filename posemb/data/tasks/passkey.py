"""Random letters, with `#` and the key somewhere among them, then `?`."""

import numpy as np

from posemb.data.tasks import Problem
from posemb.data.tasks._letters import DIGITS, LetterTask, draw

KEY_DIGITS = 5


class Passkey(LetterTask):
    shortest = KEY_DIGITS + 2

    def sample(self, rng: np.random.Generator, length: int) -> Problem:
        key, filler = draw(rng, DIGITS, KEY_DIGITS), draw(rng, self.letters, length - self.shortest)
        place = int(rng.integers(len(filler) + 1))
        prompt = filler[:place] + b"#" + key + filler[place:] + b"?"
        return Problem(prompt, key, distance=len(filler) - place + 1)
