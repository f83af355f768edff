"""What can be shown about GPUs and TPUs without one, and the real kernels where there is one."""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import posemb
from posemb.attention import backends, device, probe
from posemb.attention.backends import _ranges as ranges
from posemb.attention.backends import cudnn, splash
from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask, Visible
from posemb.attention.operands import dense_reference, running_sum
from posemb.attention.spec import Spec
from posemb.config.resolve import resolve
from posemb.data.examples import Batch
from posemb.methods.alibi import ALiBi
from posemb.methods.fox import FoX
from posemb.system import console, mesh
from posemb.training import targets
from posemb.training.parallel import stepper
from tests.attention.reference import allowed, dense, random_segments, with_gradients
from tests.helpers import METHOD, backend_of, close, make, normal, replace_kernels

GROUPED = ((4, 16), (2, 16), (2, 16))
CAUSAL = Mask(True)


def case(*hooks, mask=CAUSAL, length=200, dtype="float32", heads=GROUPED, **more):
    return Spec(mask, frozenset(hooks), length, length, heads, dtype, **more)


def absent(platform, capability=None):
    target = targets.unspecified(platform, 1)
    return mesh.targeting(dataclasses.replace(target, capability=capability))


@pytest.mark.parametrize(
    ("name", "how", "on_gpu", "on_tpu"),
    [
        ("rope", {}, "cudnn", "splash"),
        ("rope", {"length": 128}, "cudnn", "splash"),
        ("rope", {"length": 16}, "dense", "dense"),
        ("rope", {"packed": True}, "pallas", "splash"),
        ("rope", {"mask": Mask(True, block=8)}, "pallas", "tiles"),
        ("rope", {"mask": Mask(True, 8, sinks=2)}, "tiles", "tiles"),
        ("rope", {"dtype": "float32"}, "tiles", "splash"),
        ("rope", {"dtype": "float32", "length": 512}, "dense", "dense"),
        ("rope", {"last": 8}, "strips", "strips"),
        ("pope", {}, "pallas", "splash"),
        ("alibi", {}, "pallas", "splash"),
        ("alibi", {"mask": Mask(False)}, "pallas", "tiles"),
        ("sandwich", {}, "pallas", "splash"),
        ("kerple", {}, "pallas", "tiles"),
        ("relative", {"length": 512}, "pallas", "dense"),
        ("fox", {}, "pallas", "splash"),
        ("fox", {"mask": Mask(True, 8, sinks=2)}, "strips", "strips"),
        ("fire", {"length": 2048}, "cudnn", "tiles"),
        ("fire", {"length": 2047}, "tiles", "tiles"),
        ("fire", {}, "tiles", "tiles"),
        ("xpos", {}, "tiles", "tiles"),
        ("cope", {}, "strips", "strips"),
    ],
    ids=str,
)
def test_the_route(name, how, on_gpu, on_tpu):
    for platform, expected in (("gpu", on_gpu), ("tpu", on_tpu)):
        with absent(platform):
            assert backend_of(make(name), **{"dtype": "bfloat16"} | how) == expected


def passed_over(capsys):
    """The backends that the notes since the last call name, one for each note."""
    console.note_once.cache_clear()
    lines = capsys.readouterr().err.splitlines()
    return [name for line in lines for name in backends.FUSED if f"{name} attention" in line]


@pytest.mark.parametrize(
    ("platform", "capability", "name", "expected"),
    [
        ("cpu", None, "alibi", []),
        ("cpu", None, "xpos", []),
        ("gpu", (8, 9), "alibi", []),
        ("gpu", (8, 9), "fire", []),
        ("gpu", (8, 9), "xpos", ["cudnn", "pallas"]),
        ("gpu", (7, 5), "rope", ["cudnn", "pallas"]),
        ("tpu", None, "kerple", ["splash"]),
    ],
)
def test_a_fallback_is_said_once(capsys, platform, capability, name, expected):
    passed_over(capsys)
    with absent(platform, capability):
        used = {backend_of(make(name), length, dtype="bfloat16") for length in (1024, 2048)}
    assert sorted(passed_over(capsys)) == expected
    assert not (expected and used & set(backends.FUSED))


@pytest.mark.parametrize("backend", ["cudnn", "pallas"])
def test_a_card_before_ampere_refuses_a_named_kernel(backend):
    with absent("gpu", (7, 5)), pytest.raises(posemb.UsageError, match=rf"{backend}.*7\.5"):
        backend_of(make("rope"), dtype="bfloat16", backend=backend)


@pytest.mark.parametrize(("length", "expected"), [(1024, "cudnn"), (4096, "tiles")])
def test_a_jax_without_triton_takes_the_next_backend(monkeypatch, capsys, length, expected):
    for package, name in (
        ("posemb.attention.backends", "pallas"),
        ("posemb.attention.backends", "_triton"),
        ("jax.experimental.pallas", "triton"),
    ):
        monkeypatch.delitem(sys.modules, f"{package}.{name}", raising=False)
        monkeypatch.delattr(sys.modules[package], name, raising=False)
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    passed_over(capsys)
    with absent("gpu"):
        assert backend_of(make("alibi"), length, dtype="bfloat16") == expected
        assert passed_over(capsys).count("pallas") == 1
        with pytest.raises(posemb.UsageError, match="pallas"):
            backend_of(make("alibi"), length, dtype="bfloat16", backend="pallas")


def test_splash_takes_large_blocks_and_only_lengths_whose_tables_fit():
    assert [splash.block_for(n) for n in (128, 500, 640, 32_896)] == [128, 512, 128, 512]
    for length, expected in ((1 << 18, "splash"), ((1 << 18) + 1, "tiles"), (1 << 19, "tiles")):
        with absent("tpu"):
            assert backends.choose(case(length=length, dtype="bfloat16")) == expected


@pytest.mark.parametrize("mask", [Mask(True), Mask(True, 257), Mask(False, 256)], ids=str)
def test_splash_is_right_across_hidden_cut_and_visible_blocks(mask):
    x = probe.sample(case(mask=mask, length=600, heads=((1, 16),) * 3))
    close(jax.jit(splash.attend)(x), jax.jit(dense_reference)(x), 1e-4)


def test_a_form_lapses_when_its_hook_is_changed():
    class Steeper(ALiBi):
        def bias(self, distance, layer):
            return 2 * super().bias(distance, layer)

    class Sharper(FoX):
        def score(self, strip):
            return 2 * super().score(strip)

    class Unbacked(posemb.Position):
        def score_as_gates(self, extras, at): ...

    changed = [make(Steeper), make(Sharper), make(Unbacked), make("alibi", asymmetric=True)]
    assert not any(method.kernel_forms(0) for method in (*changed, make("dape", inner="fox")))
    assert make("logn", inner="fox").kernel_forms(0) == {"score_as_gates"}


def test_the_public_check_finds_a_wrong_form():
    class Shallow(ALiBi):
        def bias_as_slopes(self, layer):
            return super().bias_as_slopes(layer) / 2

    with pytest.raises(AssertionError, match="`bias_as_slopes` differs from `bias`"):
        posemb.testing.check(Shallow)


@pytest.mark.parametrize(
    ("backend", "name", "how", "reason"),
    [
        ("cudnn", "rope", {}, "does not run on a CPU"),
        ("tiles", "cope", {}, "cannot run the method's `score` hook"),
        ("pallas", "rope", {"mask": Mask(True, 8, sinks=2)}, "no sinks"),
        ("splash", "kerple", {}, "cannot run the method's `bias` hook"),
        ("splash", "rope", {"mask": Mask(True, block=8)}, "no mask of blocks"),
    ],
)
def test_a_named_backend_that_cannot_serve_says_why(backend, name, how, reason):
    with absent("cpu"), pytest.raises(posemb.UsageError, match=f"{backend} backend.*{reason}"):
        backend_of(make(name), backend=backend, **how)


def right(x):
    return jax.nn.dot_product_attention(x.q, x.k, x.v, scale=x.scale, is_causal=True)


def ignores_the_scale(x):
    return jax.nn.dot_product_attention(x.q, x.k, x.v, is_causal=True)


def wrong_gradient(x):
    return right(dataclasses.replace(x, k=jax.lax.stop_gradient(x.k)))


def raises(x):
    raises.count += 1
    raise RuntimeError("no such instruction\nand a long trace")


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (right, ""),
        (ignores_the_scale, "its output differs from the reference"),
        (wrong_gradient, "its gradient for k differs from the reference"),
        (raises, "no such instruction."),
    ],
    ids=["right", "wrong output", "wrong gradient", "raises"],
)
def test_a_kernel_is_used_only_if_it_matches(monkeypatch, capsys, kernel, said):
    console.note_once.cache_clear()
    monkeypatch.setattr(device, "platform", lambda: "tpu")
    replace_kernels(monkeypatch, kernel)
    raises.count, inputs, method = 0, normal(3, 1, 600, 2, 16), make("nope", 2, 16)
    expected = with_gradients(
        lambda *qkv: dense(*qkv, np.tri(600, dtype=bool)[None], 0.25), *inputs
    )
    close(with_gradients(lambda *qkv: posemb.attend(method, *qkv), *inputs), expected, 1e-4)
    assert backend_of(method, 600) == ("tiles" if said else "splash")
    error = capsys.readouterr().err
    assert said in error
    assert error.count("Not using splash") == bool(said)
    if said:
        with pytest.raises(posemb.UsageError, match=said):
            backend_of(method, 600, backend="splash")
    assert raises.count == (kernel is raises)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "tried"),
    [
        ("pallas", case("bias", mask=Mask(False, 500), length=4096, segmented=True, prefix=True)),
        ("pallas", case("score_as_gates", length=1 << 20, segmented=True)),
        ("pallas", case(mask=Mask(False), length=33, segmented=True, cross=True)),
        ("splash", case("bias_as_product", segmented=True)),
        ("splash", case("bias_as_slopes", mask=Mask(True, 100))),
    ],
)
def test_a_sound_kernel_passes_the_probe_in_bfloat16(backend, tried):
    half = dataclasses.replace(tried, dtype="bfloat16")
    assert probe.probe(backends.named(backend).kernel, half, half.hooks, None) is None


def test_the_probe_starts_the_gates_sum_where_a_long_input_ends(monkeypatch):
    def in_one_float(x):
        return splash.attend(x)

    long, form = case("score", length=1 << 23), frozenset({"score_as_gates"})
    assert probe.probe(splash.attend, long, form, None) is None
    monkeypatch.setattr(splash, "running_sum", lambda gates: (0 * gates, gates.cumsum(1)))
    assert "differs" in probe.probe(in_one_float, long, form, None)


@pytest.mark.parametrize(
    "tried",
    [case(mask=Mask(True, 3)), case("bias"), case("score_as_bias")],
    ids=["window", "table", "pairs"],
)
def test_cudnn_is_asked_the_right_question(monkeypatch, tried):
    library = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *a, implementation, **k: library(*a, **k)
    )
    errors = probe.relative_errors(cudnn.attend, dense_reference, probe.sample(tried))
    assert max(errors.values()) < 1e-5


def test_the_gates_sum_keeps_near_differences_after_a_million_tokens():
    gates = -np.logaddexp(0, normal(1, 1 << 20, 1))
    coarse, fine = (np.asarray(part, float) for part in jax.jit(running_sum)(gates))
    found, exact = np.diff((coarse + fine)[0, -2000:, 0]), gates[0, -1999:, 0]
    assert np.abs(found - exact).max() < 1e-4


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "mask",
    [Mask(True), Mask(False), Mask(True, 30), Mask(False, 30), Mask(True, None, 16)],
    ids=str,
)
def test_the_gpu_kernel_skips_hidden_tiles_and_masks_only_cut_ones(mask, packed):
    segments = random_segments(np.random.default_rng(0), 2, 96) if packed else np.ones((2, 96), int)
    sees = allowed(segments, mask)
    visible = Visible(
        *jax.jit(lambda: lay_out(make("alibi"), mask, (2, 96), segments).visible)()[:2]
    )
    some = sees.reshape(2, 12, 8, 24, 4).any((2, 4))
    every = (sees | ~sees.any(2, keepdims=True)).reshape(2, 12, 8, 24, 4).all((2, 4))
    both = jax.jit(lambda v: (ranges.by_query_tile(v, 8, 4), ranges.by_key_tile(v, 8, 4, 96)))
    for ends, axes in zip(both(visible), ((0, 1, 2), (0, 2, 1)), strict=True):
        needed, whole = some.transpose(axes), every.transpose(axes)
        begin, unmasked, cut, end = np.moveaxis(ends, -1, 0)[..., None]
        tile = np.arange(needed.shape[-1])
        visited, bare = (begin <= tile) & (tile < end), (unmasked <= tile) & (tile < cut)
        assert (visited >= needed).all()
        assert (bare <= whole).all()
        if not packed:
            assert (visited == needed).all()
            assert (bare == whole).all()


def lowered_step(monkeypatch, platform, config):
    monkeypatch.setattr(device, "platform", lambda: platform)
    monkeypatch.setattr(backends, "probe", lambda *_: None)  # it would need the device
    monkeypatch.setattr(
        "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000
    )
    experiment = resolve({"model.width": 128, "model.heads": 2, "model.layers": 1} | config)
    ids = np.zeros((2, experiment.settings.train.length), np.int32)
    steps = stepper(experiment.abstract_model(), experiment)
    traced = jax.jit(steps.step).trace(steps.like, Batch(ids, ids, ids == 0))
    return traced.lower(lowering_platforms=({"gpu": "cuda"}.get(platform, platform),)).as_text()


@pytest.mark.parametrize(
    ("platform", "method", "length", "marker"),
    [
        ("gpu", "rope", 512, "__cudnn$fmhaSoftmaxBackward"),
        ("gpu", "fire", 512, "__cudnn$fmhaScaleBiasSoftmaxBackward"),
        ("gpu", "xpos", 1024, "stablehlo.while"),
        ("tpu", "rope", 512, "tpu_custom_call"),
        ("tpu", "alibi", 512, "tpu_custom_call"),
        ("tpu", "sandwich", 512, "tpu_custom_call"),
        ("tpu", "fox", 512, "tpu_custom_call"),
        ("tpu", "relative", 1024, "stablehlo.while"),
    ],
)
def test_the_training_step_lowers(monkeypatch, platform, method, length, marker):
    config = {METHOD: method, "train.length": length, "model.dtype": "bfloat16"}
    config["model.feed_forward_width"] = 64
    text = lowered_step(monkeypatch, platform, config)
    assert marker in text
    assert (f"{length}x{length}x" in text) <= (method == "fire")


@pytest.mark.parametrize(("key", "name"), [(None, "HIGHEST"), ("tensorfloat32", "HIGH")])
def test_every_product_has_the_precision_of_the_key(monkeypatch, key, name):
    config = {"train.length": 1024, "model.experts": 2, "model.matmul_precision": key}
    with jax.default_matmul_precision("bfloat16"):  # no run would record it
        text = lowered_step(monkeypatch, "gpu", config)
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(products) > 20
    assert all(f"precision = [{name}, {name}]" in line for line in products)


def test_attend_keeps_the_precision_that_its_caller_set():
    method, x = make("rope"), normal(1, 4, 4, 8)
    for given, name in ((None, "HIGHEST"), ("tensorfloat32", "HIGH")):
        with jax.default_matmul_precision(given):
            text = jax.jit(lambda x: posemb.attend(method, x, x, x)).lower(x).as_text()
        assert text.count(f"precision = [{name}, {name}]") == 2


@pytest.mark.parametrize("spread", ["by XLA", "checked shard_map", "plain shard_map"])
def test_a_kernel_serves_on_a_mesh_only_where_each_device_has_its_own_call(spread):
    method = make("alibi", 2, 64)

    def attend(x):
        return posemb.attend(method, x, x, x)

    with mesh.targeting(targets.unspecified("tpu", 2)), backends.recording() as used:
        if spread != "by XLA":
            specs = {"in_specs": mesh.BY_ROWS, "out_specs": mesh.BY_ROWS}
            attend = jax.shard_map(attend, **specs, check_vma=spread.startswith("checked"))
        x = jax.ShapeDtypeStruct((2, 256, 2, 64), jnp.bfloat16, sharding=mesh.on_mesh(mesh.BY_ROWS))
        device.compiled(jax.jit(attend), x)
    assert used == {"causal+bias": "splash" if spread == "plain shard_map" else "dense"}


@pytest.mark.parametrize("name", ["alibi", "shaw", "dape"])
@pytest.mark.parametrize("spread", ["explicit axes", "checked shard_map"])
def test_long_attention_has_a_gradient_where_sharding_is_part_of_a_type(name, spread):
    method, rows = make(name), jax.sharding.PartitionSpec("rows")
    kind = jax.sharding.AxisType.Explicit if "explicit" in spread else jax.sharding.AxisType.Auto
    devices = jax.sharding.AbstractMesh((2,), ("rows",), (kind,))

    def attend(x):
        return posemb.attend(method, x, x, x)

    if spread == "checked shard_map":
        attend = jax.shard_map(attend, mesh=devices, in_specs=rows, out_specs=rows)
    x = jax.ShapeDtypeStruct((2, 256, 4, 8), "f", sharding=jax.NamedSharding(devices, rows))
    with jax.sharding.use_abstract_mesh(devices), backends.recording() as used:
        jax.jit(jax.grad(lambda x: attend(x).sum())).trace(x)
    assert [*used.values()] == ["strips"]


def test_a_kernel_takes_queries_that_a_method_has_promoted():
    class Gain(posemb.Position):
        def encode(self, q, k, x, at):
            return q * jnp.full(8, 2, jnp.float32), k, None

    x = jnp.asarray(normal(1, 20, 4, 8), jnp.bfloat16)
    found, expected = (posemb.attend(make(Gain), x, x, x, backend=b) for b in ("pallas", "dense"))
    close(np.float32(found), np.float32(expected), 0.02)


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs a GPU or TPU")
@pytest.mark.parametrize("mask", [Mask(True), Mask(True, 48), Mask(False)], ids=str)
def test_this_devices_kernels_match_the_reference(mask):
    tried = case(mask=mask, dtype="bfloat16", heads=((4, 64), (2, 64), (2, 64)))
    for name in backends.FUSED:
        if not backends.refusal(name, tried):
            assert probe.probe(backends.named(name).kernel, tried, frozenset(), None) is None
