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
CODE_HASH = re.compile(r"#[0-9a-f]{8}")  # in a variant, after the name of a user's method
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
    added = ("run_key", "lineage", "name", "sums", "units")
    return [{c: v for c, v in row.items() if c not in added} for row in rows]


class Title(NamedTuple):
    short: str  # for tables and figures: just enough to tell the models apart
    full: str  # for CSV files


def titles_of(rows: Iterable[Row]) -> dict[RunKey, Title]:
    first_rows: dict[RunKey, Row] = {}
    for row in rows:
        first_rows.setdefault(row["run_key"], row)
    names = _model_names({key.label: row for key, row in reversed(first_rows.items())})
    one_text = len({key.text for key in first_rows}) == 1
    all_on_validation = all(key.on_validation for key in first_rows)

    def title(*parts: str) -> str:
        return printable(" → ".join(filter(None, parts)))

    titles = {}
    for key, row in first_rows.items():
        variant = key.without_text if one_text else key.variant
        rest = variant.removeprefix(key.changes)
        rest = rest.replace("split=validation", "") if all_on_validation else rest
        # An extension's original length is the training length by default, so that goes unsaid.
        usual = f"original_length={row.get('train_length')}"
        changes = " ".join(word for word in key.changes.split(" ") if word != usual) or key.changes
        changes = key.variant_name or CODE_HASH.sub("", changes)
        model = "" if key.variant_name and len(names) == 1 else names[key.label]
        short = title(model, f"{changes} {rest.strip()}".strip())
        titles[key] = Title(
            LONG_LIST.sub(r"(\1, ..., \2)", short), title(names[key.label], variant)
        )
    uses = collections.Counter(one.short for one in titles.values())
    return {k: t if uses[t.short] == 1 else Title(t.full, t.full) for k, t in titles.items()}


def _model_names(first_rows: dict[str, Row]) -> dict[str, str]:
    """By label, the first of a model's possible names that no other model has."""
    candidates = {}
    for number, label in enumerate(sorted(first_rows), 1):
        row, given = first_rows[label], first_rows[label].get("name")
        described = row["run_key"].name + (f" [{row['unequal']}]" if row.get("unequal") else "")
        described = f"{given}: {described}" if given else described
        others = [described, f"{described} (in {row.get('run')})", f"{described} ({number})"]
        candidates[label] = [given, *others] if given else others
    uses = collections.Counter(name for names in candidates.values() for name in names)
    return {
        label: next((name for name in names if uses[name] == 1), names[-1])
        for label, names in candidates.items()
    }
