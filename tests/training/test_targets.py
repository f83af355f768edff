"""The memory that `--target` allows is what JAX would use on that card."""

import jax
import pytest
from jaxlib import xla_client

import posemb
from posemb.system import mesh
from posemb.training import targets

CARD = targets.GPUS["a100"].memory_mib << 20


@pytest.fixture(autouse=True)
def _no_plugin(monkeypatch):
    monkeypatch.setattr(targets, "_devices", lambda gpu, count: jax.devices()[:1])
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    for name in ("CLIENT_MEM_FRACTION", "PYTHON_CLIENT_MEM_FRACTION", "PYTHON_CLIENT_PREALLOCATE"):
        monkeypatch.delenv(f"XLA_{name}", raising=False)


def fits(share):
    with mesh.targeting(targets.named("a100")):
        return share * CARD <= mesh.device_bytes()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [True, False, False]),
        ({"memory_fraction_policy": "0.75+"}, [True, True, False]),
        ({"memory_fraction_policy": "0.75+", "preallocate": False}, [True, False, False]),
    ],
    ids=["fixed pool", "growing pool", "no preallocation"],
)
def test_the_default_follows_this_jax(monkeypatch, options, expected):
    options = {"allocator": "default"} | options
    monkeypatch.setattr(xla_client, "generate_pjrt_gpu_plugin_options", lambda: options)
    assert [fits(share) for share in (0.7, 0.8, 0.99)] == expected


def test_a_fraction_in_the_environment_is_the_limit(monkeypatch):
    for fraction, expected in (("0.75", False), ("0.9", True)):
        monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", fraction)
        assert fits(0.8) == expected
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "most")
    with pytest.raises(posemb.UsageError, match="XLA_CLIENT_MEM_FRACTION"):
        fits(0.8)
