"""Every stated limit works, and a value past it is refused before anything is built from it."""

import itertools

import jax
import numpy as np
import optax
import pytest

import posemb
from posemb.cli.main import main
from posemb.config.load import read_config
from posemb.config.method_options import LARGEST_OPTIONS
from posemb.config.resolve import Experiment, resolve
from posemb.config.schema import INT32, KEYS
from posemb.data.objectives import Objective, Spans
from posemb.data.sampler import Sampler
from posemb.evaluation.windows import Sliding, Text
from posemb.models.parameters import count, parameters, rebuilder
from posemb.system import mesh
from tests.data.helpers import prepared
from tests.helpers import (
    FIXTURES,
    METHOD,
    METHODS,
    OPTION,
    ROOT,
    SMALL,
    close,
    flags,
    make,
    method_config,
    normal,
)

# These are limited by the corpus, by another key or by nothing that is built.
UNBUILT = """
seed data.max_tokens data.symbols data.test_documents data.validation_documents
train.micro_batches train.warmup_steps train.log_every train.validate_every train.checkpoint_every
train.validation_targets eval.targets eval.targets_per_window eval.position_windows eval.stride
eval.diagnostic_windows eval.memory_mib data.min_length
""".split()  # noqa: SIM905
RANGES = {f"model.{name}_scale": (1e-6, 1e6) for name in ("embedding", "attention", "output")}
RANGES |= {f"model.{name}_softcap": (1e-6, 1e30) for name in ("attention", "output")}
RANGES |= {"model.norm_epsilon": (1e-20, 1e6), "model.balance_weight": (0, 1e6)}


def test_every_whole_number_key_has_a_stated_limit():
    sizes = {
        key: declared.most for key, declared in KEYS.items() if declared.kind in (int, int | None)
    }
    assert {key for key, most in sizes.items() if most is None} == set(UNBUILT)
    stated = (ROOT / "docs/reference/config.md").read_text("utf-8").partition("## Limits")[2]
    for key in sizes.keys() - UNBUILT:
        assert f"`{key}`" in stated
        with pytest.raises(posemb.UsageError, match=f"{key}.*{sizes[key]}"):
            resolve({key: sizes[key] + 1})


def logits(changes):
    model = posemb.build({"model.width": 16, "model.layers": 1, "model.heads": 2} | changes)
    return np.asarray(jax.jit(lambda tokens: model(tokens))(np.arange(12)[None]))


@pytest.mark.parametrize("backend", ["dense", "strips", "tiles", "splash"])
@pytest.mark.parametrize("causal", [True, False])
def test_the_largest_masks_hide_nothing(backend, causal):
    method, x, most = make("rope", causal=causal), normal(1, 40, 4, 8), INT32
    masks = [{"window": most}, {"block": most}, {"window": 2, "sinks": most}]

    def attend(x, backend, **sizes):
        return posemb.attend(method, x, x, x, mask=posemb.Mask(causal, **sizes), backend=backend)

    masks = masks[:1] if backend == "splash" else masks
    plain, *masked = jax.jit(
        lambda x: [attend(x, "dense"), *(attend(x, backend, **m) for m in masks)]
    )(x)
    for out in masked:
        close(out, plain, 1e-5)


def test_the_largest_caps_and_window_change_nothing():
    caps = dict.fromkeys(
        ("model.attention_softcap", "model.output_softcap", "model.clip_qkv"), 1e30
    )
    close(logits(caps | {"model.window": INT32}), logits({}), 1e-5)


@pytest.mark.parametrize("end", [0, 1])
def test_a_model_at_the_ends_of_its_ranges_has_finite_gradients(end):
    config = {key: ends[end] for key, ends in RANGES.items()}
    model = posemb.build(config | {"model.width": 16, "model.layers": 1, "model.experts": 2})
    rebuild, tokens = rebuilder(model), np.arange(12)[None]
    gradient = jax.grad(lambda values: jax.nn.log_softmax(rebuild(values)(tokens))[..., 0].mean())
    assert np.isfinite(optax.tree.norm(jax.jit(gradient)(parameters(model))))


@pytest.mark.parametrize(
    ("method", "option"),
    [("dual_chunk", "original_length"), ("yarn", "attention_factor"), ("fope", "gain")],
)
def test_an_option_works_at_its_limit_and_is_refused_past_it(method, option):
    most = LARGEST_OPTIONS[option]
    assert np.isfinite(logits({METHOD: method, OPTION + option: most})).all()
    with pytest.raises(posemb.UsageError, match=option):
        resolve({METHOD: method, OPTION + option: most + 1})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, 2 * most) for key, (_, most) in RANGES.items()),
        *((key, least / 2) for key, (least, _) in RANGES.items() if least),
        ("model.clip_qkv", 1e39),
        ("train.learning_rate", 1e-50),
        (OPTION + "base", 1e39),
    ],
)
def test_a_number_outside_its_range_is_refused(key, value):
    with pytest.raises(posemb.UsageError, match=key.rpartition(".")[2]):
        resolve({key: value, "model.experts": 2})


def test_recall_takes_as_many_ids_as_a_model_may_have():
    most, key = KEYS["model.vocabulary_size"].most, "data.task_options.vocabulary"
    task = resolve({"data.source": "task:recall", key: most}).task
    assert most // 2 <= task.draw(np.random.default_rng(0), "test", 64, 64).prompt.max() < most
    for size in (most + 1, 10**20):
        with pytest.raises(posemb.UsageError, match="vocabulary"):
            resolve({"data.source": "task:recall", key: size})


@pytest.fixture
def _small_machine(monkeypatch):
    """It has 1 GiB, and fails the test if a model or a task's problem is made."""

    def built(*_):
        raise AssertionError("It was built before it was checked.")

    for name in ("device_bytes", "host_bytes"):
        monkeypatch.setattr(mesh, name, lambda: 1 << 30, raising=False)
    for owner, name in ((Experiment, "abstract_model"), (Experiment, "build"), (Sampler, "draw")):
        monkeypatch.setattr(owner, name, built)


@pytest.mark.usefixtures("_small_machine")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.layers": 10_000, "model.width": 128}, "parameters, their gradients"),
        ({"train.batch_size": 10**7}, "A training step needs over"),
        ({"eval.examples": 10**7, "eval.protocols": "passkey"}, "Lower eval.examples"),
        ({"data.source": "task:copy", "eval.examples": 10**7}, "Lower eval.examples"),
        ({"data.source": "task:copy", "eval.lengths": 10**7}, "or eval.lengths"),
        ({METHOD: "shaw", OPTION + "max_distance": 10**9}, "shaw's .* parameters need"),
        (
            {
                METHOD: "logn",
                OPTION + "inner": "relative",
                OPTION + "inner_options.num_buckets": 10**6,
            },
            "at most 65,536",
        ),
    ],
)
def test_what_memory_cannot_hold(corpus, tmp_path, change, message):
    with pytest.raises(posemb.UsageError, match=message):
        posemb.train(SMALL | {"data.source": corpus} | change, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("_small_machine")
def test_other_ways_in(tiny, capsys, monkeypatch):
    large = {"model.layers": 10_000, "model.width": 128}
    with pytest.raises(posemb.UsageError, match="parameters need"):
        posemb.build(large)
    assert main(["train", "--dry-run", *flags(tiny | large)]) == 2
    for more in ([], ["--check"]):
        for flag in ("--lengths", "--repeats"):
            assert main(["bench", *more, flag, "1000000000"]) == 2
            assert "can be at most" in capsys.readouterr().err
    monkeypatch.setattr("posemb.benchmark.suite.matmul_rate", lambda dtype: 1.0)
    monkeypatch.setattr("jax.config.update", lambda *_: None)
    assert main(["bench", "--json", "--methods=rope", "--lengths=64", *flags(large)]) == 0
    assert capsys.readouterr().out.count("out_of_memory") == 2


@pytest.mark.usefixtures("_small_machine")
@pytest.mark.parametrize(("count", "message"), [(10**9, "can be at most"), (10**7, "KV cache")])
def test_more_new_tokens_than_can_be_kept(capsys, monkeypatch, count, message):
    monkeypatch.setattr(mesh, "device_bytes", lambda: 1 << 28)
    words = ["--workdir", str(FIXTURES / "runs" / "v1"), "--prompt=a", f"--max-new-tokens={count}"]
    assert main(["generate", *words]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("preset", ["gpt2", "mixtral", "t5", "bert"])
def test_the_count_from_the_settings_is_never_too_high(preset):
    experiment = resolve({"model.preset": f"{preset}-tiny"})
    assert 0.7 < experiment.least_parameters / count(parameters(experiment.abstract_model())) <= 1


@pytest.mark.slow
def test_every_method_can_be_measured_before_it_is_built(monkeypatch):
    monkeypatch.setattr("posemb.config.resolve.SMALL_TABLE", 0)
    for name in METHODS:
        assert resolve(method_config(name, layers=2)).method_name == name


@pytest.mark.parametrize("level", ["&{0} [{1}]", "&{0} {{<<: [{1}]}}"])
def test_yaml_aliases_count_as_written_out(tmp_path, level):
    lines = ["a0: &a0 {b: 1}"]
    for n in range(1, 8):
        lines.append(f"a{n}: " + level.format(f"a{n}", ", ".join([f"*a{n - 1}"] * 7)))
    (tmp_path / "a.yaml").write_text("\n".join(lines))
    with pytest.raises(posemb.UsageError, match="aliases written out"):
        read_config(tmp_path / "a.yaml")
    (tmp_path / "a.yaml").write_text("train: {length: &n 32}\neval: {lengths: [*n, 64]}")
    assert resolve(read_config(tmp_path / "a.yaml")).settings.eval.lengths == (32, 64)


@pytest.mark.parametrize(("rate", "span"), [(0.15, 3), (0.5, 1), (0.9, 20), (0.01, 2.5)])
def test_spans_are_those_that_trying_every_region_finds(rate, span):
    for length in range(3, 60):
        every = (Spans.of(n, rate, span) for n in itertools.count(2))
        *_, last = itertools.takewhile(lambda s: s.region - s.removed <= length, every)  # noqa: B023
        assert Objective("span_corruption", "encoder_decoder", length, 0, rate, span).spans == last


def test_asking_for_more_than_the_corpus_has_gives_all_of_it(corpus):
    whole = prepared(corpus)
    assert prepared(corpus, max_tokens=10**30).fingerprint == whole.fingerprint
    text = Text(whole.splits["train"], 8, "training", "")
    assert Sliding(text, 10**30, 4).fingerprint == Sliding(text, 0, 4).fingerprint
