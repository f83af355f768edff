"""What needs no lm-evaluation-harness."""

import importlib.util
import sys

import jax
import numpy as np
import pytest

import posemb
from posemb import UsageError
from posemb.cli.main import main
from posemb.data.examples import Widths
from posemb.data.objectives import Objective
from posemb.data.tokenizers.base import ByteTokenizer
from posemb.errors import OutOfMemoryError
from posemb.evaluation import prompting
from posemb.evaluation.prompting import Prompting, UnsupportedLengthError, by_shape, rounded_up
from tests.helpers import close, small_model


def test_lengths_are_padded_to_two_sizes_an_octave_and_never_past_a_table():
    lengths = np.arange(1, 4097)
    padded = np.array([rounded_up(int(length)) for length in lengths])
    assert (lengths <= padded).all()
    assert (padded <= np.maximum(1.5 * lengths, lengths + 15)).all()
    assert len(set(padded)) == 16
    model = small_model("learned_absolute")
    assert by_shape(model, [Widths(3), Widths(8)]) == {Widths(8): [1, 0]}
    with pytest.raises(UnsupportedLengthError, match="up to 8 tokens, and an input takes 9"):
        by_shape(model, [Widths(3), Widths(9)])


@pytest.mark.parametrize(
    ("name", "tokens", "inputs"),
    [("prefix_lm", list(b"abcd"), {"prefix": 3}), ("pairs", [*b"abc", 256, *b"d"], {})],
)
def test_a_padded_prompt_has_the_form_that_its_objective_trains_on(name, tokens, inputs):
    sources = {"data.source": "a", "data.target_source": "b"} if name == "pairs" else {}
    model = small_model("alibi", **{"data.objective": name, "model.layers": 2} | sources)
    asking = Prompting(Objective(name, "decoder", 8), ByteTokenizer())
    pair = asking.prompt(asking.tokenizer.encode("abc")), asking.tokenizer.encode("de")
    batch = asking.examples([pair], Widths(16)).batch(0, 1)
    padded = jax.jit(lambda: model.score(**batch.inputs).nats)()[batch.scored]
    plain = jax.jit(lambda: model.score(np.array([tokens]), pair[1][None], **inputs).nats)()
    close(padded, plain[0])


def test_writing_goes_on_with_fewer_rows_when_memory_runs_out(monkeypatch):
    def echo(model, prompts, new_tokens, **options):
        if len(prompts) > 2:
            raise OutOfMemoryError("full")
        yield [ids[:new_tokens] for ids in prompts]

    monkeypatch.setattr(prompting, "stream", echo)
    asking = Prompting(Objective("causal_lm", "decoder", 8), ByteTokenizer())
    prompts = [
        asking.prompt(asking.tokenizer.encode(text))
        for text in ("a", "bc.d", "efghij", "k", "l" * 40)
    ]
    assert asking.write(small_model(), prompts, 4, ["."]) == ["a", "bc", "efgh", "k", "llll"]


def test_without_the_extra_both_ways_in_say_what_to_install(run, monkeypatch, capsys):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "lm_eval" else find(n))
    monkeypatch.delitem(sys.modules, "posemb.harness", raising=False)
    assert main(["harness", f"--workdir={run}", "--tasks=piqa"]) == 2
    assert 'pip install ".[harness]"' in capsys.readouterr().err
    with pytest.raises(UsageError, match="pip install"):
        posemb.evaluate(run, {"eval.protocols": "ruler"})
