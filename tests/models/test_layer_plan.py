import jax
import numpy as np
import pytest

import posemb
from posemb.config.resolve import resolve
from tests.helpers import METHOD, OPTION, SMALL, close

PLAN, BASE = "model.position_layers", "model.plain_rope_base"
TOKENS = np.arange(12)[None]


def logits(changes):
    return jax.jit(lambda: resolve(SMALL | {"model.layers": 2}, changes).build()(TOKENS))()


@pytest.mark.parametrize(
    ("plan", "mixed"),
    [
        ({PLAN: "MN", METHOD: "alibi"}, {"inner": "alibi"}),
        ({PLAN: "RM", BASE: 3, METHOD: "alibi"}, {"inner_options.base": 3, "other": "alibi"}),
    ],
)
def test_a_plan_equals_the_same_layers_under_interleave(plan, mixed):
    options = {OPTION + name: value for name, value in mixed.items()}
    close(logits(plan), logits({METHOD: "interleave"} | options), 1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({PLAN: "MX"}, "cannot be 'MX'"),
        ({PLAN: "NNM"}, "an M among these 2 layers"),
        ({PLAN: "RM"}, "Set both or neither"),
        ({BASE: 100}, "Set both or neither"),
        ({PLAN: "MN", METHOD: "sinusoidal"}, "acts on the input"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(changes, message):
    with pytest.raises(posemb.UsageError, match=message):
        logits(changes)
