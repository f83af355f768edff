"""Checks which keys may be given to a model that already has weights."""

import dataclasses
from collections.abc import Iterable

from posemb.config.declaring import Change
from posemb.config.schema import Settings, change_of
from posemb.errors import require


@dataclasses.dataclass(frozen=True)
class Use:
    """The keys that one use of a model takes: by their declared `Change`, or by how they start."""

    refusal: str  # it may name the {key}, and its {trained} value
    changes: tuple[Change, ...] = ()
    prefixes: tuple[str, ...] = ()
    except_for: tuple[str, ...] = ()

    def takes(self, key: str) -> bool:
        is_named = change_of(key) in self.changes or key.startswith(self.prefixes)
        return is_named and not key.startswith(self.except_for)

    def and_also(self, *prefixes: str) -> "Use":
        return dataclasses.replace(self, prefixes=self.prefixes + prefixes)


VARIANT = Use(
    "{key} cannot vary. Variants are scored on the same targets, so they may change only the "
    "method, its options, the mask and the precision.",
    changes=(Change.VARIANT,),
    prefixes=("eval.mask",),
)
EVALUATION = Use(
    "{key} was fixed when this model was trained. Unset it, or train a new run.",
    changes=(Change.VARIANT, Change.MOVED, Change.ANY_TIME),
)
OF_PUBLISHED = EVALUATION.and_also("name", "data.")  # its training data is unknown
FINE_TUNING = Use(
    "{key} is {trained!r} in train.init_from, and its weights need that. Unset it.",
    changes=(Change.FINE_TUNING, Change.VARIANT, Change.RESUMING, Change.ANY_TIME),
    prefixes=("seed", "data.", "train."),
    except_for=("data.tokenizer", "data.vocabulary_size"),
)
# A published model may misstate its length, or lack its tokenizer.
LOADING = Use(
    "{key} has no effect on a loaded model. Remove it.",
    prefixes=("model.", "eval.mask", "train.length", "data.tokenizer"),
)
GENERATION = LOADING.and_also("eval.start_token")
HARNESS = GENERATION.and_also("data.special_tokens", "eval.memory_mib")
SEARCH = dataclasses.replace(
    HARNESS.and_also("data.eval_", "data.cache_dir", "data.overlap"), changes=(Change.MOVED,)
)
OUTSIDE = Use(
    "{key} has no effect on a model that is given as it is. Remove it.",
    prefixes=("data.", "eval.", "wandb.", "seed", "train.length", "train.source_length"),
    except_for=("eval.mask", "eval.variants.", "data.tokenizer", "data.vocabulary_size"),
)
BENCHMARK = Use(
    "{key} has no effect on the benchmark. Remove it.",
    prefixes=("model.", "train.length", "train.batch_size", "train.micro_batches"),
)


def check_overrides(
    keys: Iterable[str], use: Use, trained: Settings | None = None, wanted: Settings | None = None
) -> None:
    """Given both settings, a key that this use does not take may still repeat its trained value."""
    for key in keys:
        value = trained and trained.get(key)
        is_repeat = wanted is not None and _held(wanted, key) == _held(trained, key)
        require(use.takes(key) or is_repeat, use.refusal.format(key=key, trained=value))


def _held(settings: Settings | None, key: str) -> object:
    """A mixer's file may have moved, so its path is left out. Loading it checks its code."""
    value = settings and settings.get(key)
    return str(value).rpartition(":")[1:] if key == "model.mixer" else value
