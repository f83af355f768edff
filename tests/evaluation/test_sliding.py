import math

import numpy as np
import pytest

import posemb
from posemb.config.resolve import resolve
from posemb.data.tokenizers.base import ByteTokenizer
from posemb.experiment.plan import plan_evaluation
from tests.helpers import softmax

SLIDING = {"eval.protocols": "sliding", "eval.targets": 0, "eval.position_windows": 0}


@pytest.mark.parametrize("stride", [1, 2, 3, 4])
def test_every_target_is_scored_once_with_all_the_context_there_is(tmp_path, stride):
    (tmp_path / "ten.txt").write_text("012345678\n")
    config = SLIDING | {"data.eval_source": tmp_path / "ten.txt", "eval.lengths": 4}
    experiment = resolve(config | {"eval.stride": stride})
    windows = (
        plan_evaluation(experiment.with_tokenizer(ByteTokenizer()), None)
        .protocols["sliding"]
        .series.at(4)
    )
    batch = windows.batch(0, len(windows) + 1)
    assert bytes(batch.targets[batch.scored].tolist()) == b"12345678\n"
    contexts = np.nonzero(batch.scored)[1] + 1
    assert all(seen >= min(target, 4 - stride + 1) for target, seen in enumerate(contexts, 1))


def test_the_loss_is_that_of_a_plain_loop_and_the_row_says_how_it_was_got(run, tmp_path):
    text = "the cat sat on the mat and then ran\n"
    (tmp_path / "text.txt").write_text(text)
    config = SLIDING | {"data.eval_source": tmp_path / "text.txt", "eval.lengths": 8}
    (row,) = posemb.evaluate(run, config | {"eval.stride": 3})
    model, ids, nats = posemb.load(run)[0], np.array(list(text.encode())), {}
    starts = range(0, len(ids) - 6, 3)
    logits = model(np.stack([np.pad(ids, (0, 8))[start : start + 8] for start in starts]))
    for start, rows in zip(starts, softmax(np.float64(logits)), strict=True):
        for place in range(start + 1, min(start + 9, len(ids))):
            nats.setdefault(place, -math.log(rows[place - start - 1, ids[place]]))
    assert row["loss"] == pytest.approx(np.mean(list(nats.values())), abs=1e-5)
    assert (row["tokens"], row["stride"], row["start_token"]) == (len(ids) - 1, 3, "none")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eval.stride": 4}, "needs the sliding protocol"),
        ({"eval.stride": 9, "eval.protocols": "sliding"}, "would skip tokens at length 8"),
        ({"eval.start_token": True}, "has no start token"),
    ],
)
def test_settings_that_cannot_apply_are_refused(run, change, message):
    with pytest.raises(posemb.UsageError, match=message):
        posemb.evaluate(run, change)
