"""Parses the label and the variant of each stored row, and chooses a title for each model."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from posemb.intervals import Lineage
from posemb.runs.results import Row
from posemb.system.text import printable

# A variant's parts, in order. The file's name comes last, as it may contain any of the others.
VARIANT = re.compile(
    r"(?P<own>(?P<changes>.*?)(?: step=(?P<step>[0-9]+))?"
    r"(?P<split>(?: split=\w+)?(?: start_token)?(?: task\.\w+=.*)?))(?P<text> eval_source=.*)?",
    re.DOTALL,
)
# Titles shorten a list of five numbers or more, such as LongRoPE's factors.
LONG_LIST = re.compile(r"\(([-+.\de]+)(?:, [-+.\de]+){3,}, ([-+.\de]+)\)")


@dataclasses.dataclass(frozen=True)
class RunKey:
    """Identifies one model under one evaluation variant. Its seeds all have the same key."""

    label: str
    variant: str
    name: str  # the label without its hash
    options: frozenset[str]  # the method's options that the label shows
    changes: str  # what the variant changes in the method, the mask or the precision
    step: int | None  # set for an earlier checkpoint or an unfinished run
    text: str  # the words that name data.eval_source
    on_validation: bool
    task_options: str  # the words that name those which differ from training
    without_text: str  # the variant without data.eval_source
    without_step: str  # the variant without the step

    @property
    def variant_name(self) -> str:
        """The name that the user gave it in `eval.variants`, unless that is its method's."""
        name, colon, _ = self.changes.partition(": ")
        return name if colon and "=" not in name else ""

    @property
    def as_trained(self) -> bool:
        return not self.changes and self.step is None


@functools.lru_cache(maxsize=1024)
def parse(label: str, variant: str = "") -> RunKey:
    name, words = label.rpartition(" #")[0] or label, VARIANT.fullmatch(f" {variant}")
    assert words is not None
    return RunKey(
        label,
        variant,
        name,
        options=frozenset(re.findall(r" ([\w.]+)=", name)),
        changes=words["changes"][1:],
        step=int(words["step"]) if words["step"] else None,
        text=(words["text"] or "")[1:],
        on_validation="split=validation" in words["split"],
        task_options=words["split"].partition(" task.")[2],
        without_text=words["own"][1:],
        without_step=(words["changes"] + words["split"] + (words["text"] or ""))[1:],
    )


def keyed(rows: Iterable[Row], ancestry: Lineage = ()) -> list[Row]:
    """Adds to one run's rows the `run_key` and `lineage` by which a report groups them."""
    return [
        row | {"run_key": parse(row["label"], row["variant"]), "lineage": (*ancestry, row["seed"])}
        for row in rows
    ]


def stored(rows: Iterable[Row]) -> list[Row]:
    """Removes the columns that a report adds, so that the rows can be written to a file."""
    added = ("run_key", "lineage", "own_metrics")
    return [{c: v for c, v in row.items() if c not in added} for row in rows]


class Title(NamedTuple):
    short: str  # for tables and figures: just enough to tell the models apart
    full: str  # for CSV files


def titles_of(rows: Iterable[Row]) -> dict[RunKey, Title]:
    first_rows = {row["run_key"]: row for row in reversed(list(rows))}
    settings = {key: row.get("unequal") for key, row in first_rows.items()}
    models = {key.label: (key.name, unequal) for key, unequal in settings.items()}
    namesakes = collections.Counter(name for name, _ in models.values())
    lookalikes = collections.Counter(models.values())
    one_text = len({key.text for key in settings}) == 1
    all_on_validation = all(key.on_validation for key in settings)

    def title(key: RunKey, name: str, variant: str) -> str:
        name += f" [{settings[key]}]" if settings[key] else ""
        return printable(" → ".join(filter(None, [name, variant])))

    titles = {}
    for key in settings:
        variant = key.without_text if one_text else key.variant
        full = title(key, key.name if namesakes[key.name] == 1 else key.label, variant)
        rest = variant.removeprefix(key.changes)
        rest = rest.replace("split=validation", "", all_on_validation)
        # An extension's original length is the training length by default, so that goes unsaid.
        usual = f"original_length={first_rows[key].get('train_length')}"
        changes = " ".join(word for word in key.changes.split(" ") if word != usual) or key.changes
        variant = " ".join(filter(None, [key.variant_name or changes, rest.strip()]))
        name = key.name if lookalikes[models[key.label]] == 1 else key.label
        short = title(key, "" if key.variant_name and len(models) == 1 else name, variant)
        titles[key] = Title(LONG_LIST.sub(r"(\1, ..., \2)", short), full)
    uses = collections.Counter(one.short for one in titles.values())
    return {k: t if uses[t.short] == 1 else Title(t.full, t.full) for k, t in titles.items()}
