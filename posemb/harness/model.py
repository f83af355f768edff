"""Answers lm-evaluation-harness's requests in the same way as its transformers back end."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from posemb.data.examples import Ids, Widths
from posemb.data.objectives import joined
from posemb.errors import require
from posemb.evaluation.prompting import Prompt, Prompting, by_shape
from posemb.evaluation.scorers import TransformerScorer
from posemb.evaluation.scoring import progress_bar
from posemb.experiment.recording import scorer_of
from posemb.models.generation import NonFiniteError
from posemb.models.sampling import Sampling
from posemb.runs.loading import open_model
from posemb.runs.overrides import HARNESS
from posemb.runs.published import Published
from posemb.system import console, hosts

NEUTRAL_OPTIONS = {
    "num_beams": 1,
    "repetition_penalty": 1,
    "top_k": 0,
    "top_p": 1,
}  # these change nothing


class PosembLM(TemplateLM):
    """A posemb model that can be passed to `lm_eval.simple_evaluate`.

    Inputs are never truncated. One that the position method is not defined for raises an error,
    as does a score that is not finite or a lack of memory. Generation reads a task's
    `temperature`, `top_k` and `top_p`, and refuses other options, such as beams.

    Args:
        model: A run's folder, `hf:NAME`, or the folder of a Hugging Face checkpoint.
        overrides: As for `posemb.load`, and also `eval.start_token`, `data.special_tokens` and
            `eval.memory_mib`, which sets the size of a batch.
        window: How many tokens of a document are read at a time, in tasks that measure
            perplexity. The default is the training length.
        use_stored_method: As for `posemb.load`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        overrides: Mapping[str, Any] | None = None,
        *,
        window: int | None = None,
        use_stored_method: bool = False,
    ) -> None:
        super().__init__()
        hosts.check()
        loaded = open_model(model, overrides, use_stored_method, HARNESS)
        objective, options = loaded.experiment.as_evaluated, loaded.experiment.settings.eval
        require(
            objective.architecture != "encoder",
            "An encoder neither scores nor writes a continuation. Choose another model.",
        )
        require(window is None or window > 1, f"The window must be 2 or more, not {window}.")
        self._found, self._is_published = loaded, isinstance(loaded.origin, Published)
        self._prompting = Prompting(objective, loaded.tokenizer, options.memory_mib)
        self.window, self._window = window, window or objective.length
        self.backend = "causal" if objective.continues else "seq2seq"  # how a pair is tokenised

    @functools.cached_property
    def _scorer(self) -> TransformerScorer:
        """The weights are read on first use."""
        return scorer_of(self._found.variants[0].experiment, self._found.values)

    def get_model_info(self) -> dict[str, Any]:
        """The model's label, variant and window, which the harness adds to its results."""
        _ = self._scorer  # a run's step is settled when its weights are read
        weights, variant = self._found.origin.identity(), self._found.variants[0].name
        return {
            "name": weights.name,
            "label": weights.label,
            "revision": weights.revision,
            "variant": variant,
            "window": self._window,
            "start_token": self._prompting.objective.start_token,
            "special_tokens": self._prompting.tokenizer.reads_specials,
        }

    @property
    def eot_token_id(self) -> int | None:
        """The tokenizer's end token, if it has one."""
        return self._prompting.tokenizer.specials.end

    @functools.cached_property
    def prefix_token_id(self) -> int:
        """The token that stands in for an empty context."""
        objective, specials = self._prompting.objective, self._prompting.tokenizer.specials
        if objective.architecture == "encoder_decoder":
            return objective.end
        for token in (objective.opening, specials.start, specials.end):
            if token is not None and token < objective.vocabulary:
                return token
        console.note_once("This tokenizer has no start token, so a newline is the empty context.")
        return int(self._prompting.tokenizer.encode(".\n")[-1])

    def tok_encode(self, string: str, add_special_tokens: Any = None, **_: Any) -> list[int]:
        """Tokenises text and adds no token. Those are added when the prompt is built."""
        ids = self._prompting.tokenizer.encode(string).tolist()
        if self._prompting.tokenizer.unknown in ids:
            console.note_once("Warning: this tokenizer reads some of the text as unknown tokens.")
        return ids

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        for (_context, text), _ids, answer in requests:
            require(answer, f"The continuation {text!r} adds no token to its context. Change it.")
        return self._scores(
            [(self._prompt(context), np.array(answer, np.int32)) for _, context, answer in requests]
        )

    def loglikelihood_rolling(self, requests: list[Instance], **_: Any) -> list[float]:
        """Each document's log-likelihood, summed over windows of `window` tokens."""
        prompting, opening = self._prompting, self._prompting.objective.opening
        require(
            prompting.objective.name == "causal_lm",
            "Rolling log-likelihood needs a causal language model. Choose another task.",
        )
        console.note_once(f"Documents are scored in windows of {self._window:,} tokens.")
        # transformers' back end scores a start token as a document's first, and opens no later
        # window with one. A run that takes a start token gets it in every window.
        reopens = opening is not None and not self._is_published
        pairs, owners = [], []
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            ids = ids if reopens or opening is None else self._prompt(ids).tokens.tolist()
            windows = get_rolling_token_windows(
                ids, self.prefix_token_id, self._window - reopens, 1
            )
            for context, answer in map(make_disjoint_window, windows):
                prompt = self._prompt(context) if reopens else Prompt(joined(*context))
                pairs.append((prompt, np.array(answer, np.int32)))
                owners.append(number)
        sums = [value for value, _ in self._scores(pairs)]
        return np.bincount(np.array(owners, int), sums, len(requests)).tolist()

    def generate_until(self, requests: list[Instance], **_: Any) -> list[str]:
        """The text generated after each prompt, up to an end token or a stop string."""
        groups: dict[str, list[int]] = {}
        for number, request in enumerate(requests):
            groups.setdefault(json.dumps(request.args[1], sort_keys=True), []).append(number)
        jobs = []
        for given, numbers in groups.items():  # all are checked before any is written
            new_tokens, until, sampling = _generation_options(json.loads(given))
            prompts = [self._prompt(self.tok_encode(requests[n].args[0])) for n in numbers]
            self._grouped([prompt.widths(new_tokens) for prompt in prompts])
            jobs.append((numbers, (prompts, new_tokens, until, sampling)))
        texts: dict[int, str] = {}
        for numbers, job in jobs:
            seed = int(np.random.randint(1 << 30))  # the harness seeds this generator
            written = self._prompting.write(self._scorer.model, *job, seed)
            texts.update(zip(numbers, written, strict=True))
        return [texts[number] for number in range(len(requests))]

    def _prompt(self, ids: Sequence[int]) -> Prompt:
        return self._prompting.prompt(np.array(ids or [self.prefix_token_id], np.int32))

    def _grouped(self, widths: list[Widths]) -> dict[Widths, list[int]]:
        groups = by_shape(self._scorer.model, widths)
        trained = max(self._prompting.objective.widths)
        if (longest := max(map(max, widths), default=0)) > trained:
            console.note_once(
                f"Inputs take up to {longest:,} tokens, past the training length of {trained:,}. "
                "They are read whole."
            )
        return groups

    def _scores(self, pairs: list[tuple[Prompt, Ids]]) -> list[tuple[float, bool]]:
        """Each answer's log-probability, and whether greedy decoding would write it."""
        groups = self._grouped([prompt.widths(len(answer)) for prompt, answer in pairs])
        by_request: dict[int, tuple[float, bool]] = {}
        with progress_bar("scoring", len(pairs), "requests") as done:
            for widths, numbers in groups.items():
                examples = self._prompting.examples([pairs[n] for n in numbers], widths)
                totals = self._scorer(
                    examples, lambda n: done(len(by_request) + n), False
                ).by_example
                if not np.isfinite(totals.loss_sum).all():
                    raise NonFiniteError(
                        f"A log-likelihood is not finite at up to {max(widths):,} tokens. Check "
                        "the weights, and that the position method works at this length."
                    )
                results = zip((-totals.loss_sum).tolist(), totals.exact.tolist(), strict=True)
                by_request.update(zip(numbers, results, strict=True))
        return [by_request[number] for number in range(len(pairs))]


def _generation_options(given: dict[str, Any]) -> tuple[int, list[str], Sampling]:
    options = {k: v for k, v in normalize_gen_kwargs(given).items() if v != NEUTRAL_OPTIONS.get(k)}
    new_tokens, until = options.pop("max_gen_toks"), options.pop("until")
    names = ("temperature", "top_k", "top_p")
    sampling = {name: options.pop(name) for name in names if name in options}
    is_greedy = not options.pop("do_sample") or not sampling.get("temperature")
    require(
        not options,
        f"posemb cannot generate with {', '.join(options)}. Take that out of the task's "
        "generation_kwargs.",
    )
    return new_tokens, until, Sampling() if is_greedy else Sampling(**sampling)
