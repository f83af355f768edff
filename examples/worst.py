"""An evaluator of your own: the loss of each window's worst target, and the share of easy ones.

posemb eval --workdir RUN --config.eval.protocols=fixed_targets,examples/worst.py:Worst \
    --config.eval.protocol_options.Worst.easy=0.5
"""

import posemb


class Worst(posemb.Evaluator):
    higher_is_better = ("easy_share",)

    def __init__(self, easy: float = 1.0):
        self.easy = easy

    def metrics(self, model, examples, scores):
        is_easy = (scores.loss < self.easy) & scores.mask
        return {
            "worst_loss": ((scores.loss * scores.mask).max(1), 1),
            "easy_share": (is_easy.sum(1), scores.mask.sum(1)),
        }
