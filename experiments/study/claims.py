"""The published claims, tested as RULES.md says."""

from flip_flop import errors
from sweeps import SEEDS

from posemb.intervals import difference, estimate
from posemb.report.tables import Table, gap, score

MARGIN, POINTS, LEARNED = 0.01, 0.05, 0.8
SOLVED = 0.01  # the share of wrong reads under which flip-flop counts as solved
COPIES = 0.9  # the exact match over which a length counts as copied
PASSES, FAILS, OPEN = "passes", "fails", "open"


def latest(findings):
    """The first protocol's comparison, on the targets that were evaluated last."""
    first = findings.comparisons[0].panel
    kind = first.protocol, first.metric
    return [c for c in findings.comparisons if (c.panel.protocol, c.panel.metric) == kind][-1]


def _judged(words, found, sign, bound, bound_text):
    """A test's result and words: whether the whole interval lies on that side of the bound."""
    result = OPEN
    if found is not None and found.excludes(bound):
        result = PASSES if sign * (found.value - bound) > 0 else FAILS
    return result, f"{words}, to be {'above' if sign > 0 else 'below'} {bound_text}"


class Evidence:
    """One sweep's curves, as trained or under the blockwise mask, if they have every seed."""

    def __init__(self, findings):
        comparison = latest(findings)
        self.panel, self.entries = comparison.panel, {}
        self.longest = self.panel.axis[-1] // comparison.baseline.curve.train_length  # a multiple
        for entry in comparison.entries:
            curve = entry.curve
            prefixes = {"": "", f"block: mask_block={curve.train_length // 2}": "masked "}
            if curve.key.variant in prefixes and curve.seeds == tuple((seed,) for seed in SEEDS):
                self.entries[prefixes[curve.key.variant] + curve.method] = entry

    def sample(self, name, multiple):
        if name not in self.entries:
            return None
        curve = self.entries[name].curve
        return curve.sample(round(multiple * curve.train_length))

    def text(self, sample):
        return str(score(self.panel.metric, sample.value))

    def test(self, words, a, b, sign, share=0.0, offset=0.0):
        """Whether `a` minus `b` lies on that side of a share of `b`, plus an offset."""
        if a is None or b is None:
            return OPEN, f"{words}: no number for some seed"
        found, bound = difference(a, b), share * b.value + offset
        metric = self.panel.metric
        return _judged(f"{words}: {gap(metric, found)}", found, sign, bound, gap(metric, bound))

    def between(self, a, b, multiple, sign, where="", **bound):
        pair = self.sample(a, multiple), self.sample(b, multiple)
        return self.test(f"{where}{a} - {b} at {multiple}x", *pair, sign, **bound)

    def rise(self, name, sign):
        pair = self.sample(name, self.longest), self.sample(name, 1)
        return self.test(f"{name}, {self.longest}x - 1x", *pair, sign, share=MARGIN)


def _between_the_groups(evidence):
    sides = {"alibi": 1, "kerple": 1, "sinusoidal": -1, "rope": -1}
    return [evidence.between("relative", name, evidence.longest, s) for name, s in sides.items()]


def _of_decoders(main):
    yield (
        "ALiBi is flat while sinusoids and RoPE fail",
        [main.rise("alibi", -1), main.rise("sinusoidal", 1), main.rise("rope", 1)],
    )
    yield (
        "KERPLE-log is at least as good as ALiBi",
        [main.between("kerple", "alibi", main.longest, -1, share=MARGIN)],
    )
    yield "T5's bias lies between the two groups", _between_the_groups(main)
    for words, own, others in (
        ("it alone has the blockwise mask", "masked ", ""),
        ("all have the mask", "masked ", "masked "),
        ("none has the mask", "", ""),
    ):
        tests = [main.between(f"{own}xpos", others + name, 4, -1) for name in ("rope", "alibi")]
        yield f"xPos leads when {words}", tests


def _of_tasks(tasks):
    tests = []
    for task, evidence in tasks.items():
        for other in ("sinusoidal", "rope", "alibi", "relative"):
            offset = -POINTS * (other == "relative")
            result, words = evidence.between("nope", other, 1.25, 1, f"{task}, ", offset=offset)
            rates = [evidence.sample(name, 1.25) for name in ("nope", other)]
            if all(rates):
                words += f"; {evidence.text(rates[0])} against {evidence.text(rates[1])}"
            for name in ("nope", other):
                if (trained := evidence.sample(name, 1)) and trained.value < LEARNED:
                    result, words = OPEN, f"{words}; {name} has {evidence.text(trained)} at 1x"
            tests.append((result, words))
    yield "NoPE generalises best on algorithmic tasks", tests


def _of_axial(axial):
    for other, words in (("learned_absolute", "a learned table"), ("rope", "RoPE")):
        yield f"Axial has lower perplexity than {words}", [axial.between("axial", other, 1, -1)]
    sizes = {name: entry.runs[0].parameters for name, entry in axial.entries.items()}
    if len(sizes) < 3:
        return
    own, table = (sizes[name] - sizes["rope"] for name in ("axial", "learned_absolute"))
    words = f"{own:,} against {table:,} parameters saves {1 - own / table:.2%}"
    words += f" of the table, and {(table - own) / sizes['learned_absolute']:.1%} of the model"
    yield (
        "32 x 32 saves 93.75% of a 1,024-row table",
        [(PASSES if 16 * own == table else FAILS, words)],
    )


def _of_flip_flop(findings):
    found, tests = errors(findings), []
    for name, sign in {"path": -1, "rope": 1, "stick_breaking": 1, "fox": 1}.items():
        rate = found.get((name, "sparse"))
        words = f"{name}, sparse: {rate or 'no number'}"
        tests.append(_judged(words, rate and rate.value, sign, SOLVED, f"{SOLVED:.0%}"))
    yield "With one layer, PaTH solves flip-flop and the others do not", tests


def _of_hard_alibi(evidence):
    tests = []
    for multiple in (2, 4):
        sample = evidence.sample("hard_alibi", multiple)
        found = sample and estimate(sample)
        words = f"at {multiple}x: {score(evidence.panel.metric, found) if found else 'no number'}"
        tests.append(_judged(words, found, 1, COPIES, f"{COPIES:.0%}"))
    yield "Hard-ALiBi copies strings longer than it was trained on", tests


def outcome(tests):
    results = {result for result, _ in tests}
    return "not held" if FAILS in results else "held" if results == {PASSES} else "undecided"


def claims(findings):
    """From the findings of whichever sweeps have run, by name."""
    evidence = {name: Evidence(found) for name, found in findings.items()}
    found = []
    for name in ("code_no_shift", "books_no_shift"):
        found += _of_decoders(evidence[name]) if name in evidence else []
    if {"copy", "reverse"} <= set(evidence):
        found += _of_tasks({name: evidence[name] for name in ("copy", "reverse")})
    if "axial" in evidence:
        found += _of_axial(evidence["axial"])
    if "hard_alibi" in evidence:
        found += _of_hard_alibi(evidence["hard_alibi"])
    if "flip_flop" in findings:
        found += _of_flip_flop(findings["flip_flop"])
    rows = [
        [*([claim, outcome(tests)] if number == 0 else ["", ""]), words, result]
        for claim, tests in found
        for number, (result, words) in enumerate(tests)
    ]
    return Table(
        "Published claims",
        "Differences are in nats per target, or for tasks in points of exact match, with paired "
        "95% intervals.",
        ["claim", "at this scale", "test", "result"],
        rows,
        words=(0, 1, 2, 3),
    )
