"""Mixers against transformers' own layers, whose outputs make_fixtures.py recorded."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

from posemb.mixers import MIXERS
from posemb.models.mixer_check import places
from posemb.models.parameters import named, parameters, rebuilder
from posemb.testing import DIMS
from tests.helpers import close

FIXTURES = Path(__file__).parent / "fixtures"
SHARED = {"query": "q_proj", "key": "k_proj", "value": "v_proj"}
SHARED |= {"strength": "b_proj", "output": "o_proj"}
# Our mixer, its options, their names for its other matrices, and their prefix for its decay.
CASES = {
    "kimi_linear": (
        "kda",
        {"heads": 3, "key_width": 6, "norm_epsilon": 0.02},
        {"step_down": "forget_gate.f_a_proj", "step_up": "forget_gate.f_b_proj"}
        | {"gate_down": "g_a_proj", "gate_up": "g_b_proj"},
        "forget_gate.",
    ),
    "olmo_hybrid": (
        "gated_deltanet",
        {"heads": 4, "key_heads": 2, "key_width": 6, "value_width": 5}
        | {"reflections": True, "norm_epsilon": 1e-5},
        {"step": "a_proj", "gate": "g_proj"},
        "",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_layer_matches_transformers(case):
    (name, options, matrices, decay), theirs = CASES[case], np.load(FIXTURES / f"{case}.npz")
    x, keys = theirs["input"], len(theirs["k_proj.weight"])
    dims = dataclasses.replace(DIMS, width=x.shape[-1])
    mixer = nnx.eval_shape(lambda: MIXERS.load(name).factory(dims, nnx.Rngs(0), **options))
    taps = np.split(theirs["conv1d.weight"][:, 0, ::-1].T, [keys, 2 * keys], axis=1)
    ours = {
        **{
            f"{n}.kernel": theirs[f"{stored}.weight"].T for n, stored in (SHARED | matrices).items()
        },
        **dict(zip(("query.taps", "key.taps", "value.taps"), taps, strict=True)),
        "decay.log_rate": theirs[f"{decay}A_log"].ravel(),
        "decay.offset": theirs[f"{decay}dt_bias"],
        "norm.scale": theirs["o_norm.weight"],
    }
    like, rebuild = parameters(mixer), rebuilder(mixer)
    assert {n: w.shape for n, w in ours.items()} == {n: w.shape for n, w in named(like).items()}
    weights = jax.tree.unflatten(jax.tree.structure(like), [ours[n] for n in named(like)])
    out, _ = jax.jit(lambda weights, x: rebuild(weights)(x, places(mixer, x), None))(weights, x)
    close(out, theirs["output"], 2e-5)
