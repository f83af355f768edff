"""Checks that a position method or a mixer keeps the interface's rules and does what it declares.

The paths compared here share the method's code, so they cannot show that its formula is right:
also hold it against an outside value or a float64 loop.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from posemb.attention import backends
from posemb.attention.device import true_precision
from posemb.attention.dispatch import aux_means, can_tile, encoded_sides, self_attention
from posemb.attention.hooks import one_strip
from posemb.attention.layout import Layout, lay_out
from posemb.attention.masks import Mask
from posemb.attention.operands import Operands, dense_reference, with_terms
from posemb.attention.spec import HOOKED, SUMMED, Spec
from posemb.attention.tile_schedule import Tiling
from posemb.config.method_options import checked_options, construct, find_method
from posemb.config.plugin_options import of_mixer
from posemb.mixers import MIXERS, Mixer
from posemb.models import mixer_check
from posemb.models.block import mixed
from posemb.models.cache_check import gaps
from posemb.models.parameters import Parameters, named, parameters, rebuilder
from posemb.plugins import Plugin
from posemb.position import Dims, Frozen, Hidden, Position, hook_of
from posemb.system import mesh
from posemb.training import targets

__all__ = ["check", "check_mixer"]

DIMS = Dims(
    width=32,
    heads=4,
    kv_heads=2,
    head_width=8,
    layers=2,
    causal=True,
    train_length=16,
    scale=8**-0.5,
)
SHIFT = 100
WITH_SINKS = Mask(causal=True, window=5, sinks=2)
LONG = 4096
DEVICES = {
    "CPU": ("cpu", "float32"),
    "GPU in bfloat16": ("gpu", "bfloat16"),
    "GPU in float32": ("gpu", "float32"),
    "TPU in bfloat16": ("tpu", "bfloat16"),
}


def check(method: type[Position] | str, /, dims: Dims = DIMS, **options: Any) -> dict[str, str]:
    """Tests that a position method follows the interface's rules and does what it declares.

    The method is run on random inputs under a causal mask, and again without one if it is
    `bidirectional`. The checks are:

    - Strips and tiles equal dense attention, in values and gradients. They are compared with a
      random `key`, as in training.
    - Each of the `KernelForms` agrees with its hook.
    - Decoding from a cache equals one full pass.
    - Nothing leaks in from future tokens, padding or other documents.
    - Every parameter gets a gradient, and no `Frozen` one does.
    - Outputs are finite up to 16 times the training length, and similar in bfloat16.
    - The declarations, such as `shift_invariant` and `pairwise`, are true.

    It cannot tell whether the formula is the one that you meant, so also compare the method with a
    known value.

    Args:
        method: A subclass of `Position`, or a name as in a config, such as `"mine.py:Mine"`.
        dims: The sizes to test at. The default has 2 layers, 4 query heads and 2 key heads of width
            8, and a training length of 16.
        **options: The method's options.

    Returns:
        For each kind of device, the backend that the method gets on 4,096 tokens of one document
        under a causal mask. If its layers differ, it names each of their backends.

    Raises:
        AssertionError: A check failed. The message says which.
    """
    cls = find_method(method).factory if isinstance(method, str) else method
    options = checked_options(cls.__name__, cls, options)

    def checked(causal: bool) -> _Checker:
        checker = _Checker(
            construct(cls, dataclasses.replace(dims, causal=causal), nnx.Rngs(0), options)
        )
        with true_precision(jnp.float32):
            checker.run()
        return checker

    decoder = checked(causal=True)
    if decoder.method.bidirectional:
        checked(causal=False)
    return {device: decoder.backends_on(*kind) for device, kind in DEVICES.items()}


def check_mixer(mixer: type[Mixer] | str, /, dims: Dims = DIMS, **options: Any) -> None:
    """Tests that a mixer follows the interface's rules, on random inputs.

    - Nothing leaks in from future tokens, padding or other documents.
    - Decoding from its state equals one full pass.
    - Every parameter gets a finite gradient.
    - Outputs are finite on 4,096 tokens, and similar in bfloat16.

    It cannot tell whether the formula is the one that you meant, so also compare the mixer with a
    known value.

    Args:
        mixer: A subclass of `Mixer`, or a name as in a config, such as `"mine.py:Mine"`.
        dims: The sizes to test at, as for `check`.
        **options: The mixer's options.

    Raises:
        AssertionError: A check failed. The message says which.
    """
    plugin = MIXERS.load(mixer) if isinstance(mixer, str) else Plugin(mixer.__name__, mixer)
    with plugin.running(), true_precision(jnp.float32):
        built = plugin.factory(dims, nnx.Rngs(0), **of_mixer(options, plugin))
        problem = mixer_check.problem_of(built) or _numerical_problem(built)
    if problem:
        raise AssertionError(f"{problem}.")


def _numerical_problem(mixer: Mixer) -> str | None:
    name, values, rebuild = type(mixer).__name__, mixer_check.awakened(mixer), rebuilder(mixer)
    long = jnp.asarray(np.random.default_rng(0).normal(size=(1, LONG, mixer.dims.width)), "float32")
    x = long[:, : mixer_check.LENGTH]

    @jax.jit
    def outputs(values: Parameters, x: Hidden) -> Hidden:
        return mixed(rebuild(values), x, mixer_check.places(mixer, x), None)[0].astype(jnp.float32)

    gradients = jax.jit(jax.grad(lambda values: (outputs(values, x) * x[:, ::-1]).sum()))(values)
    for parameter, gradient in named(gradients).items():
        if not (np.isfinite(gradient).all() and gradient.any()):
            return f"{name}'s parameter {parameter} gets no gradient, or one that is not finite"
    if not np.isfinite(outputs(values, long)).all():
        return f"{name}'s output is not finite on {LONG:,} tokens"
    half, full = outputs(values, x.astype(jnp.bfloat16)), outputs(values, x)
    if not np.abs(half - full).max() <= 0.1 * np.abs(full).max():
        return f"{name} gives a different result for bfloat16 inputs. Keep its sums in float32"
    return None


class _Checker:
    """Runs a method, with perturbed parameters, in attention layers that have fixed projections."""

    def __init__(self, method: Position) -> None:
        dims = self.dims = method.dims
        self.random = np.random.default_rng(0)
        self.rebuild = rebuilder(method)
        # Parameters that start at zero would switch off the terms that they multiply.
        self.method = self.rebuild(
            jax.tree.map(lambda x: x + 0.2 * self.normal(*x.shape), parameters(method))
        )
        self.method.constrain()
        self.values = parameters(self.method)
        self.length = min(2 * dims.train_length + 5, method.max_length or 1 << 30)
        self.x = self.normal(2, self.length, dims.width)
        self.projections = [
            self.normal(dims.width, heads, dims.head_width) / dims.width**0.5
            for heads in (dims.heads, dims.kv_heads, dims.kv_heads)
        ]
        self.compiled = jax.jit(self.outputs, static_argnames=("dtype", "path", "mask"))
        a, b = self.length // 3, self.length - 2
        self.segments = np.array([[1] * a + [2] * (b - a) + [0] * 2, [0] * 2 + [1] * b])

    def normal(self, *shape: int) -> Array:
        return jnp.asarray(self.random.normal(size=shape), jnp.float32)

    def expect(self, condition: object, problem: str) -> None:
        if not condition:
            where = "with a causal mask" if self.dims.causal else "without a causal mask"
            hint = "" if self.dims.causal else " If it is causal only, set `bidirectional = False`."
            raise AssertionError(f"{type(self.method).__name__}, {where}: {problem}.{hint}")

    def expect_same(
        self, actual: Any, expected: Any, problem: str, tolerance: float = 1e-4
    ) -> None:
        for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            self.expect(np.abs(a - b).max() <= tolerance * max(np.abs(b).max(), 1), problem)

    def query_and_key(self, x: Hidden) -> tuple[Array, Array]:
        q, k = (jnp.einsum("btw,whd->bthd", x, p) for p in self.projections[:2])
        return q, k

    def project(self, method: Position, x: Hidden, layout: Layout) -> list[Array]:
        x = method.embed(x, layout.at)
        x *= jax.lax.rsqrt((x * x).mean(-1, keepdims=True))
        return [*(jnp.einsum("btw,whd->bthd", x, p) for p in self.projections), x]

    def outputs(
        self,
        values: Parameters,
        x: Hidden,
        segments: Any = None,
        path: Any = "dense",
        shift: Any = 0,
        dtype: Any = "float32",
        rounded: Any = False,
        key: Array | None = None,
        mask: Mask | None = None,
    ) -> Float[Array, "batch length layers heads head_width"]:
        method = self.rebuild(values)
        layout = lay_out(method, mask or Mask(self.dims.causal), x.shape, segments, key=key)
        moved = dataclasses.replace(layout.at, position=layout.at.position + shift)
        layout = dataclasses.replace(layout, at=moved, placed=jnp.ndim(shift) > 0)
        q, k, v, x = (
            jnp.where(rounded, jax.lax.reduce_precision(y, 8, 7), y).astype(dtype)
            for y in self.project(method, x, layout)
        )
        layers = []
        for layer in range(self.dims.layers):
            refused = isinstance(path, Tiling) and not can_tile(method, layer, layout.mask)
            backend: Any = "dense" if refused else path
            at = layout.for_layer(layer)
            layers.append(self_attention(method, q, k, v, x, at, None, backend, self.query_and_key))
        return jnp.stack(layers, 2).astype(jnp.float32)

    def evaluate(self, x: Hidden, **how: Any) -> np.ndarray:
        return np.asarray(self.compiled(self.values, x, **how))

    def backends_on(self, platform: str, dtype: str) -> str:
        mask, method = Mask(causal=True), self.method

        def encoded(layer: int) -> tuple[Array, ...]:
            layout = lay_out(method, mask, self.x.shape).for_layer(layer)
            q, k, v, x = self.project(method, self.x, layout)
            queries, keys, _ = encoded_sides(method, q, k, v, x, layout)
            return queries.q, keys.k, keys.v

        def backend(layer: int) -> str:
            heads = tuple(x.shape[2:] for x in jax.eval_shape(lambda: encoded(layer)))
            hooks = method.hooks(layer) | method.kernel_forms(layer)
            with mesh.targeting(targets.unspecified(platform, 1)):
                return backends.route(Spec(mask, hooks, LONG, LONG, heads, dtype))[0]

        return " and ".join(dict.fromkeys(map(backend, range(self.dims.layers))))

    def run(self) -> None:
        plain = self.evaluate(self.x, shift=0)
        self.expect(np.isfinite(plain).all(), f"the output is not finite at length {self.length}")
        self.check_paths_and_gradients()
        self.check_forms()
        self.check_aux_outputs()
        self.check_leaks(plain)
        self.check_declarations(plain)
        # Both runs get inputs rounded to bfloat16, since rounding could cross a method's threshold.
        half, full = (self.evaluate(self.x, dtype=t, rounded=True) for t in ("bfloat16", "float32"))
        self.expect_same(half, full, "bfloat16 inputs give a different result", tolerance=0.1)
        if self.dims.causal:
            layers = range(self.dims.layers)
            cached = gaps(self.method, [Mask(causal=True) for _ in layers]).cached
            self.expect(cached <= 1e-4, "cached decoding differs from one full pass")
            if any(self.method.hooks(layer) & {"score", "weights", "mix"} for layer in layers):
                dense, strips = (
                    self.evaluate(self.x, path=path, mask=WITH_SINKS)
                    for path in ("dense", self.length // 2)
                )
                self.expect_same(strips, dense, "keys that a window hides change the result")

    def check_paths_and_gradients(self) -> None:
        """Passes a random key as training does, in case the method draws its positions."""
        key = jax.random.key(0)
        weights = self.normal(
            2, self.length, self.dims.layers, self.dims.heads, self.dims.head_width
        )

        def results(path: Any) -> Any:
            def run(values: Parameters, x: Hidden) -> Any:
                out, pull_back = jax.vjp(
                    lambda v, x: self.outputs(v, x, self.segments, path, key=key), values, x
                )
                return out, *pull_back(weights)

            return jax.device_get(jax.jit(run)(self.values, self.x))

        dense = results("dense")
        finite = all(np.isfinite(x).all() for x in jax.tree.leaves(dense))
        self.expect(finite, "outputs or gradients are not finite with padding and packed documents")
        frozen = named(nnx.to_pure_dict(nnx.state(self.method, Frozen)))
        for name, gradient in named(dense[1]).items():
            if name in frozen:
                self.expect(not gradient.any(), f"the frozen parameter {name} gets a gradient")
            else:
                self.expect(np.abs(gradient).max() > 1e-5, f"the parameter {name} gets no gradient")
        self.expect_same(results(self.length // 2 + 1), dense, "strips differ from dense attention")
        mask, layers = Mask(self.dims.causal), range(self.dims.layers)
        if any(can_tile(self.method, layer, mask) for layer in layers):
            problem = "tiles differ from dense attention"
            if any(form.endswith("_pairs") for n in layers for form in self.method.kernel_forms(n)):
                problem = f"it declares `pairwise`, but {problem}, so a pair depends on others"
            self.expect_same(results(Tiling(8)), dense, problem)

    def check_forms(self) -> None:
        """Some forms run only on accelerators, so a wrong one would otherwise go unnoticed."""

        def both(layer: int, form: str, x: Hidden) -> tuple[Array, Array]:
            layout = lay_out(self.method, Mask(self.dims.causal), x.shape).for_layer(layer)
            q, k, v, x = self.project(self.method, x, layout)
            queries, keys, _ = encoded_sides(self.method, q, k, v, x, layout)
            bare = Operands(queries.q, keys.k, v, layout.visible, layout.mask, self.dims.scale)
            terms = frozenset({form} | self.method.hooks(layer) & {"bias"} - {hook_of(form)})
            formed = dense_reference(with_terms(bare, self.method, terms, queries, keys))
            return formed, one_strip(self.method, queries, keys, self.query_and_key)

        for layer in range(self.dims.layers):
            hooks = self.method.hooks(layer)
            # Only tiles use some forms, and `check_paths_and_gradients` has compared tiles.
            for form in self.method.kernel_forms(layer) - {"score_as_reflections", *HOOKED}:
                alone = not hooks & {"score", "weights", "mix"} - {hook_of(form)}
                holds = self.dims.causal or form not in SUMMED
                if alone and holds and "positions" not in hooks:
                    actual, expected = jax.jit(both, static_argnums=(0, 1))(layer, form, self.x)
                    self.expect_same(actual, expected, f"`{form}` differs from `{hook_of(form)}`")

    def check_aux_outputs(self) -> None:
        def total(values: Parameters) -> Array:
            method = self.rebuild(values)
            layout = lay_out(method, Mask(self.dims.causal), self.x.shape, self.segments)
            q, k, _, x = self.project(method, self.x, layout)
            means = [aux_means(method, q, k, x, layout.for_layer(n).at) for n in layers]
            return sum((mean.sum() for mean in jax.tree.leaves(means)), jnp.zeros(()))

        layers = range(self.dims.layers)
        if any("aux_outputs" in self.method.hooks(layer) for layer in layers):
            outputs = jax.tree.leaves(jax.jit(jax.value_and_grad(total))(self.values))
            finite = all(np.isfinite(x).all() for x in outputs)
            self.expect(finite, "`aux_outputs` are not finite, or their gradients are not")

    def check_leaks(self, plain: np.ndarray) -> None:
        kept = self.segments == np.array([[2], [1]])
        other = self.normal(*self.x.shape)
        both = jnp.concatenate([self.x, jnp.where(kept[..., None], self.x, other)])
        before, after = np.split(self.evaluate(both, segments=np.tile(self.segments, (2, 1))), 2)
        self.expect_same(after[kept], before[kept], "padding or another document leaks in")
        alone = self.evaluate(self.x[1:, 2:])
        self.expect_same(before[1:, 2:], alone, "padding on the left changes the result")
        if self.dims.causal:
            half = self.length // 2
            changed = self.evaluate(self.x.at[:, half:].set(other[:, half:]), shift=0)
            self.expect_same(changed[:, :half], plain[:, :half], "future tokens leak in")

    def check_declarations(self, plain: np.ndarray) -> None:
        method, half = self.method, self.length // 2
        if method.shift_invariant:
            problem = "it declares `shift_invariant`, but shifting all positions changes the result"
            self.expect_same(self.evaluate(self.x, shift=SHIFT), plain, problem)
        if not method.reads_positions:
            moved = self.evaluate(self.x, shift=np.arange(self.length)[None])
            self.expect_same(moved, plain, "it declares `reads_positions = False`, but reads them")
        if self.dims.causal and not method.length_dependent:
            problem = "the result depends on the total length, so declare `length_dependent = True`"
            self.expect_same(self.evaluate(self.x[:, :half]), plain[:, :half], problem)
        if not self.dims.causal:
            order = self.random.permutation(self.length)
            shuffled = self.evaluate(self.x[:, order], shift=0)
            self.expect(np.abs(shuffled - plain[:, order]).max() > 1e-3, "it is blind to order")
        longest = min(16 * self.dims.train_length, method.max_length or 1 << 30)
        far = self.evaluate(self.normal(1, longest, self.dims.width))
        problem = f"the output is not finite at length {longest}; declare a lower `max_length`"
        self.expect(np.isfinite(far).all(), problem)
        again = self.rebuild(self.values)
        again.constrain()
        self.expect_same(
            parameters(again), self.values, "`constrain` moves values that are in range"
        )
