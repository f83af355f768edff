"""Chooses which of the variants in a run's config a later evaluation scores again."""

import copy

from posemb.config.declaring import Flat, under
from posemb.config.schema import VARIANTS, Settings
from posemb.errors import UsageError
from posemb.runs import trust
from posemb.runs.loading import open_for_evaluation
from posemb.runs.weights import WeightSource
from posemb.system import console


def without_stale_variants(origin: WeightSource, changes: Flat) -> Settings:
    """The saved settings, less each variant that no longer applies or whose code may not run."""
    saved: dict[str, Flat] = {}
    for dotted, value in origin.saved.eval.variants.items():
        saved.setdefault(dotted.partition(".")[0], {})[dotted] = value
    named = under(changes, VARIANTS)
    others = {key: value for key, value in changes.items() if not key.startswith(VARIANTS)}

    def check(variant: Flat) -> None:
        trust.require_own_code(variant, within=VARIANTS)
        trial = copy.copy(origin)
        trial.saved = origin.saved.replace(eval={"variants": variant})
        open_for_evaluation(trial, others)

    if saved:
        check({})  # a mistake in the command is no variant's fault
    usable: Flat = {}
    for name, variant in saved.items():
        if under(named, f"{name}."):  # it is asked for, so its faults are errors
            trust.require_own_code(variant, named, within=VARIANTS)
        else:
            try:
                check(variant)
            except UsageError as error:
                console.note_once(f"Leaving out the run's variant {name}. {error}")
                continue
        usable |= variant
    return origin.saved.replace(eval={"variants": usable})
