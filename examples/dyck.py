"""A task of your own: close the brackets that are open.

posemb train --workdir runs/dyck --config.data.source=task:examples/dyck.py:Dyck \
    --config.data.task_options.depth=4 --config.train.length=16
"""

import posemb

PARTNER = {"(": ")", "[": "]", "{": "}"}


class Dyck(posemb.Task):
    shortest = 4

    def __init__(self, depth: int = 3):
        self.depth = depth

    def sample(self, rng, length):
        prompt, to_close = "", []
        while len(prompt) < length:
            # The last token leaves a bracket open, so that there is an answer.
            may_close = len(to_close) > (len(prompt) == length - 1)
            if may_close and (len(to_close) == self.depth or rng.random() < 0.5):
                prompt += to_close.pop()
            else:
                prompt += rng.choice(list(PARTNER))
                to_close.append(PARTNER[prompt[-1]])
        return posemb.Problem(prompt, "".join(reversed(to_close)))

    def longest_answer(self, length):
        return self.depth
