"""What is evaluated: one of our models with its weights, or any function from tokens to logits."""

import dataclasses
import functools

import numpy as np
from flax import nnx
from jaxtyping import Float
from scipy.special import logsumexp

from posemb.data.examples import Batch, Widths
from posemb.errors import UsageError, require
from posemb.evaluation.evaluator import Model
from posemb.evaluation.examples import Examples
from posemb.evaluation.scoring import Done, Scorer, Sums, summed
from posemb.models.attention import Attention
from posemb.models.parameters import Parameters, rebuilder
from posemb.models.transformer import Transformer

LOGITS_AT_ONCE = 1 << 24
# How far earlier logits may move, relative to later ones. Half-precision rounding stays below it.
LEAK_TOLERANCE = 0.02


@dataclasses.dataclass
class TransformerScorer:
    abstract_model: Transformer
    values: Parameters
    memory_mib: int | None
    split: bool  # whether the weights are sharded over devices

    def __post_init__(self) -> None:
        self.model = rebuilder(self.abstract_model)(self.values)
        self.max_length = self.model.stack.max_length
        self._scorer = Scorer(self.model, self.memory_mib, self.split)
        self.windowed = functools.cache(self._windowed)

    def supports(self, widths: Widths) -> bool:
        return self.model.supports(*widths)

    def __call__(self, examples: Examples, done: Done, keep_tokens: bool) -> Sums:
        return self._scorer(self.values, examples, done, keep_tokens)

    def _windowed(self, window: int, start_distance: int | None) -> "TransformerScorer | None":
        """`start_distance` is how far a start token, if there is one, lies from the last input.

        Each layer that would see that token keeps it: hiding it would raise the loss whatever the
        distant text, and showing it to another layer could lower the loss.
        """
        if self.model.stack.carries_state:
            return None  # which would take text past any window
        narrowed = rebuilder(self.model)(self.values)
        if start_distance is not None:
            narrowed.stack.masks = tuple(
                dataclasses.replace(mask, sinks=mask.sinks or 1)
                if mask.reach is None or mask.reach >= start_distance
                else mask
                for mask in narrowed.stack.masks
            )
            for _, module in nnx.iter_modules(narrowed):
                if isinstance(module, Attention):  # a backend that was named may have no sinks
                    module.backend = "auto"
        narrowed.stack.narrow(window)
        same = narrowed.stack.masks == self.model.stack.masks
        return self if same else dataclasses.replace(self, abstract_model=narrowed)


@dataclasses.dataclass
class FunctionScorer:
    """Scores any causal function from tokens to logits, unjitted and on rows with no padding."""

    model: Model
    vocabulary: int
    max_length: int | None = None

    def supports(self, widths: Widths) -> bool:
        return widths.tokens <= (self.max_length or widths.tokens)

    def windowed(self, window: int, start_distance: int | None) -> None:
        """Returns None, since a plain function's attention cannot be limited to a window."""

    def __call__(self, examples: Examples, done: Done, keep_tokens: bool) -> Sums:
        rows = min(LOGITS_AT_ONCE // (examples.widths.tokens * self.vocabulary) + 1, len(examples))
        scored = (self._score(examples.batch(n, rows)) for n in range(0, len(examples), rows))
        return summed(scored, examples, done, keep_tokens)

    def require_causal(self, tokens: np.ndarray) -> None:
        """Refuses a function whose logits depend on later tokens, as it would see its targets."""
        half, changed = max(len(tokens) // 2, 1), tokens.copy()
        changed[half:] = (changed[half:] + 1) % self.vocabulary
        before, after = self._logits(np.stack([tokens, changed]))
        with np.errstate(invalid="ignore"):
            gaps = np.nan_to_num(np.abs(after - before), posinf=1).max(-1)
        require(
            gaps[:half].max() <= LEAK_TOLERANCE * gaps.max(),
            "The function's logits change when later tokens do, which would flatter its loss. "
            "Give it a causal mask, and turn dropout off.",
        )

    def _score(self, batch: Batch) -> Float[np.ndarray, "batch 3 last"]:
        tokens, targets, scored = (np.asarray(x) for x in batch[:3])
        (rows, width), last = tokens.shape, targets.shape[1]
        starts = np.zeros(rows, int) if batch.segments is None else (batch.segments == 0).sum(1)
        ends = np.full(rows, width) if batch.length is None else np.asarray(batch.length)
        parts = np.zeros((rows, 3, last))
        real = scored.any(1)
        for start, end in set(zip(starts[real].tolist(), ends[real].tolist(), strict=True)):
            alike = np.flatnonzero(real & (starts == start) & (ends == end))
            for row, logits in zip(alike, self._logits(tokens[alike, start:end]), strict=True):
                places = np.flatnonzero(scored[row])
                own = logits[places + width - last - start].astype(np.float64)
                right = np.take_along_axis(own, targets[row, places, None], 1)
                parts[row, 0, places] = logsumexp(own, 1) - right[:, 0]
                parts[row, 1, places] = 1
                parts[row, 2, places] = (own >= right).sum(1) == 1
        return parts

    def _logits(self, tokens: np.ndarray) -> Float[np.ndarray, "batch length vocabulary"]:
        output = self.model(tokens)
        try:
            logits = np.asarray(output).astype(np.float32, copy=False)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"The function must return an array that NumPy can read ({error}). "
                "From PyTorch, return logits.detach().float().cpu()."
            ) from error
        require(
            logits.ndim == 3
            and logits.shape[:2] == tokens.shape
            and logits.shape[2] >= self.vocabulary,
            f"For tokens of shape {tokens.shape}, the function must return logits of shape "
            f"{(*tokens.shape, self.vocabulary)}, not {logits.shape}.",
        )
        return logits


AnyScorer = TransformerScorer | FunctionScorer
