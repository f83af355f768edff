"""The interface that every evaluator implements: which examples to score, and what to report."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from posemb.data.cache import Cache
from posemb.data.documents import Documents, Pairs
from posemb.data.objectives import ARCHITECTURES, Objective
from posemb.data.tasks import Problem
from posemb.data.tokenizers.base import Tokenizer
from posemb.evaluation.examples import Examples, Scores, Series
from posemb.evaluation.lm_examples import OnText
from posemb.plugins import Kind, subclass_of

Metrics = Mapping[str, tuple[ArrayLike, ArrayLike]]
Model = Callable[..., Any]  # from token ids to logits


@dataclasses.dataclass(frozen=True)
class OtherModel:
    """A second language model that an evaluator consults, such as a judge or a reference."""

    identity: str  # changes with anything that changes its scores
    tokenizer: Tokenizer
    length: int  # its training length
    score: Callable[..., Scores]  # of examples; `start_token=False` leaves their first input alone


@dataclasses.dataclass(frozen=True)
class Setup:
    """An evaluator's inputs. The fields from `lengths` to `memory_mib` are `eval.*` keys."""

    objective: Objective  # with a start token, if inputs are to have one
    tokenizer: Tokenizer
    data: Documents | Pairs | None  # a task has none
    lengths: tuple[int, ...]
    split: str
    targets: int | None = None
    targets_per_window: int | None = None
    stride: int | None = None
    examples: int | None = None
    memory_mib: int | None = None
    cache: Cache = dataclasses.field(default_factory=Cache.at)
    # Opens a second model, given a run's folder or hf:NAME, and optionally a dtype.
    open_model: Callable[..., OtherModel] | None = None

    @property
    def text(self) -> OnText:
        assert isinstance(self.data, Documents)
        sizes = self.lengths, self.targets or 0, self.targets_per_window
        return OnText(self.objective, self.data, self.split, *sizes)


class Need(enum.Enum):
    """When a control is scored, unless `eval.controls` is set."""

    ALWAYS = enum.auto()
    TO_CONFIRM = enum.auto()  # only where the loss is lower than at every shorter length
    ON_REQUEST = enum.auto()


class Control(NamedTuple):
    """The same targets, in a condition that takes distant context away."""

    examples: Examples
    window: int | None = None  # how far the model may see
    needed: Need = Need.ALWAYS


class Evaluator:
    """A way to evaluate a model at each of `eval.lengths`. Subclass it to write your own.

    Name a subclass with `eval.protocols=FILE.py:Class`. The keywords of its constructor are its
    options, set with `eval.protocol_options.Class.*`. Its code and options are part of its rows'
    `targets` fingerprint, so rows from different versions are never pooled.

    Every evaluator gets the loss and perplexity at each length. Override `metrics` to add
    figures, and `examples` to choose what is scored.
    """

    setup: Setup
    """The evaluation's `tokenizer`, `lengths`, `data` and `cache`, set after the constructor runs.

    `setup.open_model(name)` opens a second language model from `hf:NAME` or a run's folder. The
    result has a `tokenizer`, its training `length`, an `identity` that changes with its weights,
    and `score(examples)`, which returns scores like those that `metrics` gets.
    """
    objectives: tuple[str, ...] = tuple(ARCHITECTURES)
    """The values of `data.objective` that it can score. By default, it can score all."""
    higher_is_better: tuple[str, ...] = ()
    """The metrics for which higher is better. For the others, lower is."""
    rates: tuple[str, ...] = ()
    """The metrics that are shares, such as an accuracy or an error rate.

    They are shown in percent, and a score of 0% or 100% still gets an interval of some width.
    """
    has_answers: bool = False
    """Whether to report accuracy and exact match on text too, as for tasks and pairs."""
    reads_data: bool = True
    """Set it to False if the evaluator makes its own examples and needs no corpus."""
    reads_keys: tuple[str, ...] = ("targets_per_window",)
    """The optional `eval.*` keys that it uses. A key that no evaluator uses is refused."""
    default_for: tuple[str, ...] = ()
    """For a built-in evaluator, the objectives for which it runs by default."""
    control_for: str | None = None
    """The encoder-decoder protocol that this is a control for, and whose `gain` it measures."""

    def examples(self, length: int) -> Examples | Sequence[Problem]:
        """Return what to score at this length. The same call must always give the same examples.

        The default is the examples of the objective's default protocol, which for a language model
        is `fixed_targets`. To choose your own, return a list of `posemb.Problem` whose prompts have
        at most `length` tokens. Their text goes through the run's tokenizer.
        """
        return self.series.at(length)

    def paired(self, length: int) -> Examples | Sequence[Problem]:
        """Return a second input for each example, to compare two conditions.

        Return a list of `posemb.Problem`, one for each of `examples(length)` and in their order.
        `metrics` then gets the scores of these inputs too, as in
        `metrics(self, model, examples, scores, paired_scores)`.
        """
        return ()

    def metrics(self, model: Model, examples: Examples, scores: Scores) -> Metrics:
        """Return figures to report beside the loss, each with an interval and a curve.

        Args:
            model: `model(tokens)` gives logits.
            examples: What was scored. `examples.batch(first, rows).tokens` gives the inputs, with
                the start token if the model gets one.
            scores: `.loss` (in nats), `.correct`, `.mask` and `.targets`, which are NumPy arrays
                of shape `[examples, targets]`. The others are zero where `.mask` is false.

        Returns:
            A dict from each metric's name to `(sums, counts)`: one sum for each example, and one
            count for each example or a single one for all. The metric's value is the total of the
            sums over the total of the counts. The first metric is also written to `results.csv`,
            as `metric` and `metric_value`. Two names fill existing columns instead: `exact_match`,
            which must be 0 or 1 for each example, and `repeats`, the loss on far repeats.
        """
        return {}

    def controls(self, length: int) -> Mapping[str, Control]:
        """Return the same targets with distant context taken away, by the condition's name.

        It is called for each length past the training length. Each `Control` holds examples and,
        optionally, the `window` that attention is limited to. Results go to `documents.csv`.
        """
        return {}

    @functools.cached_property
    def series(self) -> Series:
        """The examples at every length and their fingerprint. Built-in evaluators override it."""
        name = default_protocols(self.setup.objective.name)[0]
        return self.built_in(name).series

    def built_in(self, name: str) -> "Evaluator":
        """Return the built-in evaluator of this name, with the same `setup`."""
        other: Evaluator = EVALUATORS.built_in(name)()
        other.setup = self.setup
        return other


EVALUATORS = Kind(
    "protocol",
    "posemb.evaluation.evaluators",
    subclass_of(Evaluator),
    "subclass of posemb.Evaluator",
)


def default_protocols(objective: str, architecture: str = "") -> tuple[str, ...]:
    """The protocols that run by default, each control after the protocol that it controls."""
    order = {}
    for name in EVALUATORS.names:
        cls = EVALUATORS.built_in(name)
        if objective in cls.default_for and (
            not cls.control_for or architecture == "encoder_decoder"
        ):
            order[name] = (cls.control_for or name, bool(cls.control_for))
    return tuple(sorted(order, key=order.__getitem__))
