"""Pairs of a key and a value, then one key, which appears in exactly one pair."""

import numpy as np

from posemb.data.tasks import Problem
from posemb.data.tasks._letters import LetterTask, draw


class AssociativeRecall(LetterTask):
    shortest = 3

    def __init__(self, symbols: int = 16) -> None:
        super().__init__(symbols)
        self.classes = self.letters.upper()

    def sample(self, rng: np.random.Generator, length: int) -> Problem:
        count, query = (length - 1) // 2, draw(rng, self.letters, 1)
        keys = bytearray(draw(rng, self.letters.replace(query, b""), count))
        values, place = draw(rng, self.letters.upper(), count), int(rng.integers(count))
        keys[place] = query[0]
        pairs = bytes(token for pair in zip(keys, values, strict=True) for token in pair)
        return Problem((pairs + query).rjust(length, b"."), values[place : place + 1])
