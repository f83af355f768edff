"""What can be shown about GPUs and TPUs without one, and the real kernel where there is one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posemb
from posemb import console
from posemb.attention import device, fused
from posemb.attention.masks import Mask
from posemb.config.experiment import resolve
from posemb.data.examples import Batch
from posemb.training.parallel import stepper
from tests.attention.reference import allowed, dense, with_gradients
from tests.helpers import METHOD, close, make, normal

interpreted_splash = functools.partial(fused.splash, interpret=True)


@pytest.fixture
def pretend(monkeypatch):
    """Choose paths as if on another platform, with this kernel."""
    console.note_once.cache_clear()

    def on(platform, kernel=None):
        monkeypatch.setattr(device, "platform", lambda: platform)
        if kernel:
            monkeypatch.setitem(fused.KERNELS, platform, ("test", kernel))

    return on


@pytest.mark.parametrize(
    ("mask", "segmented"),
    [(Mask(True), False), (Mask(True, 40), True), (Mask(False, 40), False), (Mask(False), True)],
    ids=str,
)
def test_splash_matches_the_reference(mask, segmented):
    segments = np.array(
        [[0] * 9 + [1] * 60 + [2] * 131, [1] * 200] if segmented else [[1] * 200] * 2
    )
    inputs = normal(2, 200, 4, 32), *normal(2, 2, 200, 2, 32)
    expected = with_gradients(lambda *qkv: dense(*qkv, allowed(segments, mask), 0.3), *inputs)
    given = jnp.asarray(segments) if segmented else None
    close(
        with_gradients(lambda *qkv: interpreted_splash(*qkv, given, mask, 0.3), *inputs),
        expected,
        1e-4,
    )


def right(q, k, v, segments, mask, scale):
    return jax.nn.dot_product_attention(q, k, v, scale=scale, is_causal=True)


def ignores_the_scale(q, k, v, segments, mask, scale):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def wrong_gradient(q, k, v, segments, mask, scale):
    return right(q, jax.lax.stop_gradient(k), v, segments, mask, scale)


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (right, ""),
        (interpreted_splash, ""),
        (ignores_the_scale, "its output differs from the reference"),
        (wrong_gradient, "its dk differs from the reference"),
        (fused.cudnn, "it needs model.dtype=bfloat16"),
    ],
    ids=["right", "splash", "wrong output", "wrong gradient", "unsupported"],
)
def test_a_kernel_is_used_only_if_it_matches(pretend, capsys, kernel, said):
    pretend("gpu", kernel)
    inputs, method = normal(3, 1, 600, 2, 16), make("nope", 2, 16)
    expected = with_gradients(
        lambda *qkv: dense(*qkv, np.tri(600, dtype=bool)[None], 0.25), *inputs
    )
    close(with_gradients(lambda *qkv: posemb.attend(method, *qkv), *inputs), expected, 1e-4)
    program = str(jax.make_jaxpr(lambda *qkv: posemb.attend(method, *qkv))(*inputs))
    assert ("name=_attend" in program) == bool(said)
    error = capsys.readouterr().err
    assert said in error
    assert error.count("using tiles") == bool(said)


def test_cudnn_is_asked_for_the_same_window(monkeypatch):
    library = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *a, implementation, **k: library(*a, **k)
    )
    assert (
        fused.probe(fused.cudnn, ((4, 16), (2, 16), (2, 16)), jnp.bfloat16, False, Mask(True, 3))
        is None
    )
    fused.probe.cache_clear()


@pytest.mark.parametrize(
    ("platform", "target", "method", "marker"),
    [
        ("gpu", "cuda", "rope", "__cudnn$fmhaSoftmaxBackward"),
        ("gpu", "cuda", "kerple", "stablehlo.while"),
        ("gpu", "cuda", "xpos", "stablehlo.while"),
        ("tpu", "tpu", "rope", "tpu_custom_call"),
        ("tpu", "tpu", "relative", "stablehlo.while"),
    ],
)
def test_the_training_step_lowers(pretend, monkeypatch, platform, target, method, marker):
    pretend(platform)
    monkeypatch.setattr(fused, "probe", lambda *_: None)  # it would need the device
    monkeypatch.setattr(
        "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000
    )
    sizes = {"model.width": 128, "model.heads": 2, "model.layers": 1, "train.length": 1024}
    experiment = resolve(sizes | {METHOD: method, "model.dtype": "bfloat16"})
    model, ids = experiment.build(), np.zeros((2, 1024), np.int32)
    steps = stepper(model, experiment.settings.train, 0, experiment.objective.widths)
    traced = jax.jit(steps.step).trace(steps.like, Batch(ids, ids, ids == 0))
    text = traced.lower(lowering_platforms=(target,)).as_text()
    assert marker in text
    assert "1024x1024x" not in text


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs a GPU or TPU")
@pytest.mark.parametrize("mask", [Mask(True), Mask(True, 48), Mask(False)], ids=str)
def test_this_devices_kernel_matches_the_reference(mask):
    _, kernel = fused.KERNELS[device.platform()]
    assert fused.probe(kernel, ((4, 64), (2, 64), (2, 64)), jnp.bfloat16, False, mask) is None


@pytest.mark.parametrize("kernel", [fused.cudnn, fused.splash])
@pytest.mark.parametrize("mask", [Mask(True, 8, sinks=2), Mask(True, block=8)], ids=str)
def test_fused_kernels_refuse_sinks_and_blocks(kernel, mask):
    x = jnp.zeros((1, 128, 1, 8), jnp.bfloat16)
    with pytest.raises(NotImplementedError, match="mask"):
        kernel(x, x, x, None, mask, 1.0)
