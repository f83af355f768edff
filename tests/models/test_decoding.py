"""Cached decoding against one full pass, past the training length of 8."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import posemb
from posemb.attention.cache import (
    LayerCache,
    RollingCache,
    WholeCache,
    by_index,
    cached_attention,
    start_cache,
)
from posemb.attention.dispatch import encoded_sides
from posemb.attention.hooks import take
from posemb.attention.layout import lay_out
from posemb.attention.masks import Mask
from posemb.config.method_options import declared_options, find_method
from posemb.models.decoding import Prompts, advance, prefill
from posemb.models.parameters import parameters, rebuilder
from posemb.models.transformer import Transformer
from tests.helpers import METHODS, OPTION, SMALL, close, make, perturbed, small_model, tokens

slow = pytest.mark.slow
SINKS = {"model.window": 3, "model.sinks": 2}
# Two layers, of which only the second has a rolling cache.
ALTERNATING = SINKS | {"model.layers": 2, "model.window_layers": "odd"}
EVEN = ALTERNATING | {"model.window_layers": "even"}  # `interleave` leaves out the second layer


def decoded_and_whole(model, prompt=5, chunks=(1, 3, 3), padding=(0, 4), **inputs):
    """Logits from the prompt's last token on. The second row's prompt is a single token."""
    rebuild, length = rebuilder(model), prompt + sum(chunks)
    ids = jnp.asarray(tokens(2, length))
    segments = (jnp.arange(length) >= jnp.array(padding)[:, None]).astype(jnp.int32)

    def compiled(function):
        """Unoptimised, since these programs take far longer to compile than to run."""
        declared_options = {"xla_backend_optimization_level": 0}
        run = jax.jit(
            lambda values, *x: function(rebuild(values), *x), compiler_options=declared_options
        )
        return functools.partial(run, parameters(model))

    prompts = Prompts(ids[:, :prompt], segments[:, :prompt], **inputs)
    first, state = compiled(lambda model: prefill(model, prompts, sum(chunks) + 1))()
    parts, step = [first[:, None]], compiled(advance)
    for chunk in np.split(ids[:, prompt:], np.cumsum(chunks)[:-1], 1):
        logits, state = step(state, chunk)
        parts.append(logits)
    whole = compiled(lambda model: model(ids, segments=segments, **inputs))()
    return np.concatenate(parts, 1), np.asarray(whole)[:, prompt - 1 :]


@pytest.mark.parametrize(
    "name", [n if n == "xpos" else pytest.param(n, marks=slow) for n in METHODS]
)
def test_every_method_with_a_whole_and_a_rolling_cache(name):
    known = declared_options(find_method(name).factory)
    wanted = {"overflow": "wrap", "factor": 2.0, "long_factor": (1.0, 2.0, 3.0, 4.0)}
    given = {OPTION + key: value for key, value in wanted.items() if key in known}
    close(*decoded_and_whole(small_model(name, **EVEN, **given)), 2e-5)


@pytest.mark.parametrize(
    "config",
    [
        pytest.param({"model.mask_block": 2}, marks=slow),
        pytest.param({"model.window": 1, "model.sinks": 1}, marks=slow),
        pytest.param({"model.window": 50, "model.sinks": 2}, marks=slow),
        pytest.param({"model.mask_block": 2, "model.window": 3, "model.sinks": 6}, marks=slow),
        pytest.param({"model.experts": 4, "model.kv_heads": 1, "model.qk_norm": True}, marks=slow),
        pytest.param({"model.norm_placement": "post", "model.remat": True}, marks=slow),
        pytest.param({"model.attention_softcap": 1.0, "model.output_softcap": 1.0}, marks=slow),
        pytest.param({"model.learned_sinks": True} | SINKS, marks=slow),
        pytest.param({OPTION + "dynamic_linear": True}, marks=slow),
    ],
    ids=str,
)
def test_masks_and_blocks(config):
    close(*decoded_and_whole(small_model(**config)), 2e-5)


@slow
@pytest.mark.parametrize("name", ["alibi", "xpos"])
def test_a_prompt_long_enough_for_tiles_and_strips(name):
    model = small_model(name, **ALTERNATING | {"model.layers": 3})
    close(*decoded_and_whole(model, 300, (1, 3), padding=(0, 131)), 1e-4)


@slow
def test_bfloat16():
    close(*decoded_and_whole(small_model(**ALTERNATING, **{"model.dtype": "bfloat16"})), 0.1)


@slow
@pytest.mark.parametrize("mask", [{}, SINKS])
def test_a_prefix_lm(mask):
    model = small_model("alibi", **{"data.objective": "prefix_lm", "model.layers": 2}, **mask)
    close(*decoded_and_whole(model, padding=(0, 1), prefix=jnp.array([5, 2])), 2e-5)


@slow
def test_an_encoder_decoder_with_unequal_sources():
    model = small_model("relative", **{"model.architecture": "encoder_decoder"})
    segments = jnp.array([[1] * 7, [0] * 3 + [1] * 4])
    source = jnp.asarray(tokens(2, 7, seed=1))
    close(*decoded_and_whole(model, chunks=(3, 3), source=source, source_segments=segments), 2e-5)


class Demanding(posemb.Position):
    """Widens q and k, keeps extras, and reads every field of At and the keys' order."""

    def positions(self, index, key):
        assert key is None
        return index + index.max(1, keepdims=True) // 2 * (index > 2)

    def encode(self, q, k, x, at):
        place = (at.position / at.length + jnp.log(at.count))[..., None, None]
        q, k = (jnp.concatenate([y, y * place], -1) for y in (q, k))
        return q, k, {"gate": jnp.tanh(x[..., 0])}

    def score(self, strip):
        gates = jnp.where(strip.mask, strip.extras["gate"][:, None, None], 0)
        own = strip.q_extras["gate"][:, None, :, None]
        return super().score(strip) + own * jnp.cumsum(gates, -1)


def test_hooks_see_what_they_would_in_a_full_pass():
    model_config = posemb.build(SMALL | ALTERNATING).config
    method = Demanding(model_config.dims(True, 8), nnx.Rngs(0))
    close(
        *decoded_and_whole(perturbed(Transformer(model_config, {"decoder": method}, nnx.Rngs(0)))),
        2e-5,
    )


@pytest.mark.parametrize(
    ("mask", "expected"),
    [(Mask(True), 3), (Mask(True, 2), 4), (Mask(True, 1, sinks=1), 3.5)],
    ids=str,
)
def test_a_new_query_averages_exactly_the_values_that_it_may_see(mask, expected):
    method, zeros = make("nope", 1, 4), jnp.zeros((1, 3, 1, 4))

    @jax.jit
    def last(v):
        layout = by_index(lay_out(method, mask, zeros.shape))
        _, keys, _ = encoded_sides(method, zeros, zeros, v, None, layout)
        cache = start_cache(LayerCache(take(keys, 0, 2), None), mask, 3)
        new = take((zeros, zeros, v), 2, 1)
        return cached_attention(method, *new, None, layout.part(2, 1), cache, None)[0]

    assert last(jnp.array([1.0, 2, 6]).reshape(1, 3, 1, 1)).item() == pytest.approx(expected)


def prefilled(model, length, new_tokens):
    ids = jax.ShapeDtypeStruct((1, length), jnp.int32)
    return jax.jit(lambda prompts: prefill(model, prompts, new_tokens)).trace(Prompts(ids, ids))


def test_only_a_layer_with_a_window_has_a_cache_of_constant_size():
    model = posemb.build(SMALL | ALTERNATING)
    whole, rolling = (cache.keys for cache in prefilled(model, 100, 901).out_info[1].caches)
    assert (type(whole), type(rolling)) == (WholeCache, RollingCache)
    assert [x.k.shape[-1] for x in (whole.keys, rolling.recent, rolling.sinks)] == [1000, 2, 2]


@slow
@pytest.mark.parametrize("name", ["alibi", "xpos"])
def test_prefill_takes_linear_memory(name):
    compiled = prefilled(small_model(name, **ALTERNATING), 1 << 16, 8).lower().compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 512 << 20


def test_a_fifth_write_to_a_cache_of_four_is_refused():
    model, ids = posemb.build(SMALL), jnp.ones((1, 4), jnp.int32)
    _, state = jax.jit(lambda: prefill(model, Prompts(ids, ids), 1))()
    with pytest.raises(posemb.UsageError, match="past a cache of 4"):
        advance(model, state, ids[:, :1])
