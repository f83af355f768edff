"""Each method against outside implementations, as recorded by fixtures/make_*oracles.py."""

import json
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posemb
from tests.helpers import FIXTURES, METHODS, QUICK_METHODS, close, make

FILES = [dict(np.load(FIXTURES / name)) for name in ("oracles.npz", "paper_oracles.npz")]
CASES = [
    case | {"arrays": arrays, "number": number}
    for arrays in FILES
    for number, case in enumerate(json.loads(str(arrays["cases"])))
]
# What the outside implementations use where a case gives no value. Their heads are 8 wide.
IMPLICIT = {
    "relative": {"num_buckets": 32, "max_distance": 128, "gain": 1},
    "sandwich": {"width": 8, "first_frequency": 1},
}


def oracle(number, case):
    """The quick suite takes only the last case of each method that it otherwise leaves out."""
    name = case["method"]
    slow = name not in QUICK_METHODS and any(c["method"] == name for c in CASES[number + 1 :])
    return pytest.param(case, id=f"{name} - {case['source']}", marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize("case", [oracle(*item) for item in enumerate(CASES)])
def test_method_matches_outside_implementation(case):
    arrays, number = case["arrays"], case["number"]
    q, k, v = (arrays[name] for name in "qkv")
    _, length, heads, width = q.shape
    options = IMPLICIT.get(case["method"], {}) | case["options"]
    method = make(case["method"], heads, width, case["causal"], **options)
    for name in case["parameters"]:
        operator.attrgetter(name)(method)[...] = jnp.asarray(arrays[f"{number}.{name}"])

    def project(x):
        return [(x @ arrays[f"layer.{name}"]).reshape(*x.shape[:2], heads, width) for name in "qk"]

    if case["kind"] == "embedding":
        found = posemb.embed(method, jnp.zeros((1, length, heads * width)))
    else:
        x, layer = arrays["x"], case.get("layer", 0)
        found = jax.jit(lambda *given: posemb.attend(method, *given, layer, project=project))(
            q, k, v, x
        )
    close(np.asarray(found)[0, case["rows"]], arrays[f"{number}.expected"], 3e-5)


def test_fope_starts_with_as_much_noise_as_the_authors_code():
    case = next(c for c in CASES if c["method"] == "fope" and c["parameters"])
    theirs = case["arrays"][f"{case['number']}.mixture"]
    ours = make("fope", 6, layers=20, **case["options"]).mixture[...]
    dominant = make("fope", 6, **case["options"] | {"gain": 0}).mixture[...]
    # Their 72 values give a deviation to within 8%. One matrix per head would have 1.9 times this.
    assert np.std(ours - dominant) == pytest.approx(np.std(theirs - dominant), rel=0.25)


def test_every_method_with_an_outside_implementation_has_an_oracle():
    """test_loops.py and test_wrappers.py hold the others against float64 loops and identities."""
    without = {"nope", "rerope", "self_extend", "streaming", "fire", "dape"}
    without |= {"randomized", "pose", "logn", "scalable_softmax", "scale_invariant"}
    assert {case["method"] for case in CASES} == set(METHODS) - without
