"""Chooses which of the variants in a run's config a later evaluation scores again."""

import copy

from posemb import console
from posemb.config import keys
from posemb.config.keys import Flat
from posemb.errors import UsageError
from posemb.runs import trust
from posemb.runs.loading import open_for_evaluation
from posemb.runs.weights import WeightSource


def without_stale_variants(origin: WeightSource, changes: Flat) -> Flat:
    """The saved config, less each variant that no longer applies or whose code may not run."""
    plain = {key: v for key, v in origin.saved.items() if not key.startswith(keys.VARIANTS)}
    saved: dict[str, Flat] = {}
    for dotted, value in keys.under(origin.saved, keys.VARIANTS).items():
        saved.setdefault(dotted.partition(".")[0], {})[keys.VARIANTS + dotted] = value

    def check(variant: Flat, overrides: Flat) -> None:
        trust.require_own_code(variant, overrides)
        trial = copy.copy(origin)
        trial.saved = plain | variant
        open_for_evaluation(trial, overrides)

    others = {key: v for key, v in changes.items() if not key.startswith(keys.VARIANTS)}
    if saved:
        check({}, others)  # a mistake in the command is no variant's fault
    usable = dict(plain)
    for name, variant in saved.items():
        if keys.under(changes, f"{keys.VARIANTS}{name}."):
            trust.require_own_code(variant, changes)  # it is asked for, so its faults are errors
        else:
            try:
                check(variant, others)
            except UsageError as error:
                console.note_once(f"Leaving out the run's variant {name}. {error}")
                continue
        usable |= variant
    return usable
