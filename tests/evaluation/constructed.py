"""One-layer models with weights set by formula, and text on which their behaviour is known."""

import jax
import jax.numpy as jnp
import numpy as np

import posemb
from posemb.experiment.job import Job
from posemb.experiment.recording import scorer_of
from posemb.experiment.request import Request
from posemb.experiment.session import Session
from posemb.models.parameters import count, parameters
from posemb.runs.folder import RunFolder

LETTERS, FIRST, PERIOD, TRAINED = 16, ord("a"), 44, 16
CONFIG = {
    "model.width": 2 * LETTERS,
    "model.layers": 1,
    "model.heads": 1,
    "model.norm": "rms",
    "model.position_embedding_type": f"{__file__}:Pointer",
    "data.test_documents": 6,
    "train.length": TRAINED,
    "eval.lengths": (16, 32, 64, 128),
    "eval.targets": 2048,
    "eval.position_windows": 0,
    "wandb.mode": "disabled",
}


class Pointer(posemb.Position):
    """Attends to one distance if it can, and else to the query itself. -1 attends evenly."""

    def __init__(self, dims, rngs, distance: int = 0):
        super().__init__(dims, rngs)
        self.distance = distance

    def bias(self, distance, layer):
        wanted = 60.0 * (distance == self.distance) + 30.0 * (distance == 0)
        return wanted[None] if self.distance >= 0 else jnp.zeros((1, *distance.shape))


def write_text(folder):
    """A letter mostly repeats the one PERIOD back, and otherwise follows its neighbour."""
    folder.mkdir()
    for number in range(8):
        random = np.random.default_rng(number)
        letters = list(random.integers(LETTERS, size=PERIOD))
        for draw in random.random(1500):
            follower = (letters[-1] + 1) % LETTERS
            other = follower if draw < 0.95 else random.integers(LETTERS)
            letters.append(letters[-PERIOD] if draw < 0.8 else other)
        (folder / f"{number}.txt").write_bytes(bytes(int(FIRST + n) for n in letters))
    return folder


def evaluated(workdir, text, shift, overrides):
    """A run that bets on the letter that it attends to, plus `shift`."""
    asked = Request.of(CONFIG | {"data.source": str(text)}, overrides, RunFolder(workdir))
    job = Job(asked, asked.corpus())
    values = jax.tree.map(
        lambda x: np.zeros(x.shape, np.float32), parameters(job.experiment.abstract_model())
    )
    block, eye, letters = (
        values["decoder"]["blocks"][0],
        np.eye(LETTERS),
        slice(FIRST, FIRST + LETTERS),
    )
    values["tokens"]["embedding"][letters, :LETTERS] = eye
    block["attention_norm"]["scale"][:] = (2 * LETTERS) ** -0.5
    block["attention"]["value"]["kernel"][:LETTERS, :LETTERS] = eye
    block["attention"]["output"]["kernel"][:LETTERS, LETTERS:] = eye
    values["decoder"]["norm"]["scale"][:] = LETTERS**-0.5
    values["head"]["kernel"][:LETTERS, letters] = 20  # letters only
    values["head"]["kernel"][LETTERS:, letters] = 1.5 * np.roll(eye, shift, 1)
    job.folder.begin(job.experiment, job.corpus, {"step": 0}, parameters=count(values))
    with Session(job.folder) as session:
        session.start(job.experiment.settings)
        session.measure(job.variants, job.plan, lambda experiment: scorer_of(experiment, values))
    return job.folder.path
