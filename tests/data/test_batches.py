import jax
import numpy as np

from posemb.data.batches import TrainingBatches
from posemb.data.corpus import Corpus
from posemb.data.documents import Documents
from posemb.data.objectives import Objective
from tests.data.helpers import documents_of
from tests.helpers import close, small_model

CAUSAL = Objective("causal_lm", "decoder", 4)


def batches(*texts, seed=0, rows=2, packed=False, objective=CAUSAL):
    corpus = Corpus("", splits={"train": documents_of(*texts)}, packed=packed)
    return TrainingBatches(corpus, objective, rows, seed)


def counting(seed):
    return batches(bytes(range(7)), bytes(range(7, 41)), seed=seed)


def test_batches_are_a_pure_function_of_seed_and_step_and_cover_each_epoch():
    forward = [batch.tokens for batch in map(counting(0), range(15))]
    backward = [batch.tokens for batch in map(counting(0), range(14, -1, -1))]
    np.testing.assert_array_equal(forward[::-1], backward)
    epochs = np.reshape(forward, (3, 40))
    assert all(sorted(epoch) == list(range(40)) for epoch in epochs)
    other_seed = np.reshape([batch.tokens for batch in map(counting(1), range(15))], (3, 40))
    assert len({epoch.tobytes() for epoch in [*epochs, *other_seed]}) == 6
    np.testing.assert_array_equal(counting(0)(7).targets, forward[7] + 1)
    assert counting(0).describe(15) == "30 examples, 3 epochs"


def test_a_host_gets_its_rows_of_the_same_batch_and_touches_no_others(monkeypatch):
    masked = Objective("masked_lm", "encoder", 8, mask_rate=0.3)
    source = batches(bytes(range(200)), rows=6, objective=masked)
    whole, touched, real = source(9), [], Documents.stretches
    monkeypatch.setattr(Documents, "stretches", lambda *a: touched.append(a) or real(*a))
    part = source(9, slice(2, 4))
    assert len(touched) == 2
    for name in ("tokens", "targets", "scored"):
        np.testing.assert_array_equal(getattr(part, name), getattr(whole, name)[2:4])


def test_packing_scores_no_target_across_a_boundary_and_keeps_zero_bytes():
    texts, objective = (b"\5\0\7", b"\0\0\1"), Objective("causal_lm", "decoder", 5)
    batch = batches(*texts, rows=1, packed=True, objective=objective)(0)
    assert batch.segments.tolist() == [[1, 1, 1, 2, 2]]
    assert batch.scored.tolist() == [[True, True, False, True, True]]
    joined = batches(*texts, rows=1, objective=objective)(0)
    assert joined.segments is None
    assert joined.scored.all()


def test_a_packed_document_scores_as_it_would_alone():
    model, objective = small_model("sinusoidal"), Objective("causal_lm", "decoder", 7)
    packed = batches(b"abcd", b"wxyz", rows=1, packed=True, objective=objective)(0)
    alone = batches(b"wxyz", rows=1, objective=Objective("causal_lm", "decoder", 3))(0)
    score = jax.jit(lambda batch: model.score(**batch.inputs).nats)
    close(score(packed)[:, -3:], score(alone))
