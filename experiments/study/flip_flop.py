"""Our flip-flop errors beside table 1 of PaTH (Yang et al. 2025, arXiv 2505.16381)."""

from posemb.report.tables import Table, score

TESTS = {"": "in distribution", "task.ignore=0.98": "sparse", "task.ignore=0.1": "dense"}
PUBLISHED = {
    "rope": ("6.9%", "40.3%", "0.01%"),
    "stick_breaking": ("9.6%", "38.9%", "0%"),
    "fox": ("8.3%", "36.3%", "0%"),
    "path": ("0%", "0.0001%", "0%"),
}


def _name(entry):
    return entry.curve.method + ", shifted keys" * ("kv_shift" in entry.runs[0].setup["Model"])


def errors(findings):
    """The share of wrong reads, by model and test."""
    return {
        (_name(entry), TESTS[entry.curve.key.variant]): score(one.panel.metric, found)
        for one in findings.comparisons
        if one.panel.metric.name == "error_rate"
        for entry in one.entries
        for found in entry.curve.scores.values()
    }


def beside_the_paper(findings):
    found, rows = errors(findings), []
    for model in dict.fromkeys([*PUBLISHED, *(model for model, _ in found)]):
        rows.append([model, "ours", *(found.get((model, test), "") for test in TESTS.values())])
        if model in PUBLISHED:
            rows.append(["", "paper", *PUBLISHED[model]])
    note = "Wrong reads. Ours are from one seed, with 95% intervals over sequences."
    return Table("Flip-flop", note, ["model", "from", *TESTS.values()], rows, words=(0, 1))
