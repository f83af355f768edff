"""The share of the time that training, with its prefetching, waits for its next batches.

python experiments/benchmarks/input_wait.py data.source=CORPUS data.tokenizer=bpe
"""

import sys
import time

import jax

from posemb.config.resolve import resolve
from posemb.data.batches import TrainingBatches
from posemb.models.parameters import parameters
from posemb.runs.corpus import prepare_corpus
from posemb.system import mesh
from posemb.training.parallel import stepper
from posemb.training.prefetch import Prefetcher

TIMED_STEPS = 100


def waiting_share(config: dict[str, str]) -> float:
    experiment = resolve(config)
    corpus = prepare_corpus(experiment.settings)
    experiment = experiment.with_tokenizer(corpus.tokenizer)
    train, model = experiment.settings.train, experiment.build()
    steps = stepper(model, experiment)
    batches = TrainingBatches(corpus, experiment.objective, train.batch_size, 0)
    feed = Prefetcher(batches, steps.steps_per_call, steps.place)
    steps.compile(feed.stacked(range(1))[1])
    state = steps.start(mesh.place_weights(parameters(model), split=False))
    began = asked = time.perf_counter()
    waited = 0.0
    for numbers, group in feed.ahead(0, TIMED_STEPS, ()):
        waited += time.perf_counter() - asked
        # Training does not wait for the device here, so this overstates its waits.
        state, _ = jax.block_until_ready(steps(state, group, len(numbers)))
        asked = time.perf_counter()
    return waited / (time.perf_counter() - began)


if __name__ == "__main__":
    print(f"{waiting_share(dict(word.split('=', 1) for word in sys.argv[1:])):.2%}")
