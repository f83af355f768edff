"""Each method against outside implementations, as recorded by fixtures/make_oracles.py."""

import json
import operator

import jax.numpy as jnp
import numpy as np
import pytest

import posemb
from tests.helpers import FIXTURES, METHODS, close, make

ARRAYS = dict(np.load(FIXTURES / "oracles.npz"))
CASES = json.loads(str(ARRAYS["cases"]))


@pytest.mark.parametrize(
    "number", range(len(CASES)), ids=[f"{case['method']} - {case['source']}" for case in CASES]
)
def test_method_matches_outside_implementation(number):
    case, (q, k, v) = CASES[number], (ARRAYS[name] for name in "qkv")
    _, length, heads, width = q.shape
    method = make(case["method"], heads, width, case["causal"], **case["options"])
    for name in case["parameters"]:
        operator.attrgetter(name)(method)[...] = jnp.asarray(ARRAYS[f"{number}.{name}"])

    def project(x):
        return [(x @ ARRAYS[f"layer.{name}"]).reshape(*x.shape[:2], heads, width) for name in "qk"]

    if case["kind"] == "embedding":
        found = posemb.embed(method, jnp.zeros((1, length, heads * width)))
    else:
        found = posemb.attend(method, q, k, v, project=project)
    close(np.asarray(found)[0, case["rows"]], ARRAYS[f"{number}.expected"], 3e-5)


def test_every_method_with_a_formula_has_an_oracle():
    assert {case["method"] for case in CASES} == set(METHODS) - {"nope"}
