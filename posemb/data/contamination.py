"""Records what a run and its ancestors were trained on, and takes that out of scored text."""

import dataclasses
from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool, Int

from posemb.data import overlap
from posemb.data.cache import Cache, entry_name
from posemb.data.documents import Documents, Pairs
from posemb.data.overlap import Probed
from posemb.data.reading import OF_IDS, Stored, open_stored
from posemb.data.splits import HeldOut, split_documents, split_pairs
from posemb.data.tokenising import tokenised, tokenised_pairs
from posemb.data.tokenizers.base import Tokenizer
from posemb.errors import UsageError, require
from posemb.system import console

# Text counts as a copy if over this share of it was trained on. The rest is then likely to be the
# same text with small changes.
COPY_SHARE = 0.5
REMEDY = "Take it out of the one text or the other, or score other text with data.eval_source."


@dataclasses.dataclass(frozen=True, eq=False)
class Trained:
    """A run's training text. Digests detect whole documents; passages detect text cut otherwise."""

    digests: Int[np.ndarray, " known"] = dataclasses.field(
        default_factory=lambda: np.zeros(0, np.uint64)
    )
    count: int = 0  # documents or pairs; a run's folder may store fewer digests than this
    entry: str | None = None  # where the cache keeps the corpus
    held_out: HeldOut = dataclasses.field(default_factory=HeldOut)
    fingerprint: str | None = None  # of the training split's text
    sketch: overlap.Hashes | None = None  # stands in for that text where the cache lacks it
    content: Documents | Pairs | None = None
    inherited: tuple["Trained", ...] = ()  # the runs that it was fine-tuned from, nearest first
    others: tuple["Trained", ...] = ()  # the other sources of its own mixture
    commit: str | None = None  # of a dataset on the Hub

    @classmethod
    def of(cls, stored: Stored, held_out: HeldOut, cache: Cache) -> "Trained":
        whole = stored.content
        content: Documents | Pairs
        if isinstance(whole, Pairs):
            content = split_pairs(whole, held_out)["train"]
            digests, text = content.digests, content.sides
        else:
            content = text = split_documents(whole, held_out)["train"]
            digests = (whole if held_out.by_range(whole) else text).digests
        # An entry is named after its files, so this finds the text again if they have moved.
        cache.set_alias(_alias(text.fingerprint), stored.entry)
        known, sketch = overlap.distinct(digests), overlap.sketch(text, cache)
        record = known, len(known), stored.entry, held_out, text.fingerprint, sketch
        return cls(*record, content, commit=stored.commit)

    @property
    def is_text(self) -> bool:
        """Whether it is compared as text, and not as token ids."""
        return not (self.entry or "").startswith(OF_IDS)

    def beside(self, mixture: Iterable["Trained"]) -> "Trained":
        return dataclasses.replace(self, others=tuple(one for one in mixture if one is not self))

    def after(self, inherited: tuple["Trained", ...]) -> "Trained":
        return dataclasses.replace(self, inherited=inherited)

    @property
    def lineage(self) -> tuple["Trained", ...]:
        """Each source of this run, then of its ancestors. A published model's are unknown."""
        alone = dataclasses.replace(self, inherited=(), others=())
        return tuple(run for run in (alone, *self.others, *self.inherited) if run.count)

    def in_full(self, cache: Cache) -> "Trained":
        """Restores the text and all digests, which a run does not store, if the cache has them."""
        if self.content is not None:
            return self
        for entry in (self.entry, cache.meaning_of(_alias(self.fingerprint))):
            if (folder := entry and cache.find(entry)) and (stored := open_stored(folder)):
                restored = Trained.of(stored, self.held_out, cache)
                if self.fingerprint in (None, restored.fingerprint):
                    return restored
        return self

    def distinct_runs(self, cache: Cache) -> list["Trained"]:
        """The lineage in full, with one run for each training text."""
        runs: dict[object, Trained] = {}
        for run in self.lineage:
            key = run.fingerprint or run
            if key not in runs or runs[key].content is None:
                runs[key] = run.in_full(cache)
        return list(runs.values())

    def without_copies(self, stored: Stored, key: str, cache: Cache) -> Documents | Pairs:
        """Returns the source that `key` names, without records that were trained on."""
        data, runs = stored.content, self.distinct_runs(cache)
        is_copy = _is_copy(data, runs)
        require(
            stored.of_records or not is_copy.any(),
            f"{_name_of_first(data, is_copy)} in {key} is also training text. Take it out.",
        )
        return _without(data, is_copy, key)

    def unseen(
        self,
        data: Documents | Pairs,
        tokenizer: Tokenizer,
        name: str,
        cache: Cache,
        cuts: bool,
        is_own: bool = False,
    ) -> Documents | Pairs:
        """Tokenises `data`, as it was read, without what this run or an ancestor was trained on.

        Whole copies are always left out, and shared passages if it `cuts`. `is_own` says that
        `data` was held out of this corpus. Two texts are compared as text, and all else as ids.
        """
        runs = self.distinct_runs(cache)
        if isinstance(data, Documents) and not data.is_text:
            # Held-out text has no end token, and its spelling must not count in bits per byte.
            tokens: Documents | Pairs = data.without_last(tokenizer.specials.end)
            runs = [run._as_ids(tokenizer, cache) for run in runs]
        else:
            text = self._unseen(
                data, [run for run in runs if run.is_text], name, cache, cuts, is_own
            )
            tokens, runs = _tokenised(text, tokenizer, cache), [r for r in runs if not r.is_text]
        return self._unseen(tokens, runs, name, cache, cuts, is_own)

    def _as_ids(self, tokenizer: Tokenizer, cache: Cache) -> "Trained":
        if not self.is_text:
            return self
        if self.content is None:  # hashes of text say nothing about ids
            return dataclasses.replace(self, digests=self.digests[:0], sketch=None)
        text = self.content.sides if isinstance(self.content, Pairs) else self.content
        return dataclasses.replace(self, content=tokenised(text, tokenizer, cache))

    def _unseen(
        self,
        data: Documents | Pairs,
        runs: list["Trained"],
        name: str,
        cache: Cache,
        cuts: bool,
        is_own: bool,
    ) -> Documents | Pairs:
        data = _without(data, _is_copy(data, runs), name)
        text = data.targets if isinstance(data, Pairs) else data
        long, short = [], []
        for run in runs:
            is_foreign = not (is_own and run.fingerprint == self.fingerprint)
            if run.content is None:
                run._check_by_record(data, name, cuts)
            elif not (isinstance(run.content, Pairs) and isinstance(data, Pairs)):
                # Pairs are compared with pairs only whole, as many may rightly have one target.
                train = run.content.sides if isinstance(run.content, Pairs) else run.content
                long.append(overlap.probed(train, text, cache))
                if is_foreign and not cuts:
                    _require_no_copy(long[-1].share, name, long[-1])
                if is_foreign and any(map(overlap.is_mostly_short, (train, text))):
                    short.append(overlap.probed(train, text, cache, overlap.SHORT))
        if cuts:
            return _without_passages(data, name, long, short) if long else data
        if long and (shared := _united(long)).share:
            console.note_once(
                f"With data.overlap=score, {_percent(shared.share)} of {name} is scored although "
                f"the training text has it too, such as {shared.example}."
            )
        return data

    def _check_by_record(self, data: Documents | Pairs, name: str, cuts: bool) -> None:
        """A sample of passages can show that there is overlap, but not where all of it is."""
        to_restore = "To restore it, run `posemb prepare` with the config of the run that had it."
        checked = f"{len(self.digests):,} of its {self.count:,} documents or pairs"
        if self.sketch is not None and isinstance(data, Documents):
            shared = overlap.in_sketch(self.sketch, data)
            checked += f" and {len(self.sketch):,} of its passages"
            if shared.share:
                require(
                    not cuts,
                    f"About {_percent(shared.share)} of {name} was trained on, such as "
                    f"{shared.example}. To leave that out, posemb needs the training text, which "
                    f"is not in the cache. {to_restore}",
                )
                _require_no_copy(shared.share, name, shared)
        console.note_once(
            f"A training text is not in the cache, so {name} is compared with only {checked}. "
            + to_restore
        )


def repeats(text: Documents, other: Documents, tokenizer: Tokenizer, cache: Cache) -> bool:
    """Whether `text` has a document of `other`, or is mostly made of its passages."""
    if text.is_text != other.is_text:
        text, other = tokenised(text, tokenizer, cache), tokenised(other, tokenizer, cache)
    has_copy = bool(np.isin(text.digests, other.digests).any())
    return has_copy or overlap.probed(other, text, cache).share > COPY_SHARE


def _tokenised(data: Documents | Pairs, tokenizer: Tokenizer, cache: Cache) -> Documents | Pairs:
    if isinstance(data, Pairs):
        return tokenised_pairs(data, tokenizer, cache)
    tokens = tokenised(data, tokenizer, cache)
    # Scores are summed by document, which is spelled exactly only if all its parts are.
    np.minimum.at(tokens.index["exact"], tokens.owners, tokens.index["exact"].copy())
    return tokens


def _alias(fingerprint: str | None) -> str:
    return entry_name("training", fingerprint)


def _is_copy(data: Documents | Pairs, runs: list[Trained]) -> Bool[np.ndarray, " rows"]:
    is_copy = np.zeros(len(data), bool)
    for run in runs:
        is_copy |= np.isin(data.digests, run.digests)
    return is_copy


def _name_of_first(data: Documents | Pairs, chosen: Bool[np.ndarray, " rows"]) -> str:
    return (data.sources if isinstance(data, Pairs) else data).name(int(chosen.argmax()))


def _without(
    data: Documents | Pairs, is_trained: Bool[np.ndarray, " rows"], name: str
) -> Documents | Pairs:
    if not is_trained.any():
        return data
    unit = "pair" if isinstance(data, Pairs) else "document"
    first = _name_of_first(data, is_trained)
    require(
        not is_trained.all(), f"Every {unit} of {name} was trained on, such as {first}. {REMEDY}"
    )
    console.note_once(
        f"Left out {is_trained.sum():,} {unit}(s) of {name} that were trained on, such as {first}."
    )
    return data.take(~is_trained)


def _united(answers: list[Probed]) -> Probed:
    return answers[0]._replace(seen=np.any([answer.seen for answer in answers], 0))


def _without_passages(
    data: Documents | Pairs, name: str, long: list[Probed], short: list[Probed]
) -> Documents | Pairs:
    """Cuts long passages out. Unrelated texts share short ones, so those only expose copies."""
    shared = evidence = _united(long)
    is_copy = shared.shares > COPY_SHARE
    if short and (is_short_copy := _united(short).shares > COPY_SHARE).any():
        is_copy, evidence = is_copy | is_short_copy, _united(short)
    if not evidence.share:
        return data
    kept: Documents | Pairs
    if isinstance(data, Pairs):
        kept = data.take(~is_copy & (shared.shares == 0))
        left = kept.targets.total
    else:
        kept = _unshared_parts(shared, is_copy)
        left = kept.total
    lost = 1 - left / shared.text.total
    _require_no_copy(lost, name, evidence)
    console.note_once(
        f"Left out {_percent(lost)} of {name} that the training text has too, such as "
        f"{evidence.example}."
    )
    return kept


def _unshared_parts(shared: Probed, is_copy: Bool[np.ndarray, " rows"]) -> Documents:
    """The stretches between the shared passages, in each document that is not a copy."""
    text, seen = shared.text, shared.seen
    # The passage may go on for a stride either way, and a cut may move by 3 bytes to a character.
    probe = overlap.LONG.of(text)
    margin = probe.stride + (3 if text.is_text else 0)
    every, rows, offsets = np.arange(len(text)), shared.rows[seen], shared.offsets[seen]
    # A part starts with its document or after a passage, and ends before a passage or with it.
    starts = np.append(np.zeros_like(every), offsets + probe.size + margin)
    starts = starts[np.argsort(np.append(every, rows), kind="stable")]
    ends = np.append(offsets - margin, text.sizes)[
        np.argsort(np.append(rows, every), kind="stable")
    ]
    rows = np.sort(np.append(every, rows))
    kept = (starts < ends) & ~is_copy[rows]
    return text.parts(rows[kept], starts[kept], ends[kept])


def _require_no_copy(share: float, name: str, evidence: Probed) -> None:
    if share > COPY_SHARE:
        raise UsageError(
            f"Too little of {name} is left to score: {_percent(share)} of it is training text, "
            f"such as {evidence.example}. {REMEDY}"
        )


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"
