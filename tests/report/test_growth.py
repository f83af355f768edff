"""A report's work, counted in lines of its code that are run, is linear in the number of runs."""

import sys
from pathlib import Path

import pytest

import posemb.report
from posemb.report import csv_rows, markup
from posemb.report.findings import findings_of
from tests.report.simulated import write_run

SOURCE = str(Path(posemb.report.__file__).parent)
RUNS = {
    "seeds": lambda n: {"method": "ab"[n % 2], "seed": n // 2},
    "methods": lambda n: {"method": f"m{n}", "seed": 0},
    "rivals of many seeds": lambda n: {"method": f"m{n}" if n % 2 else "rope", "seed": n},
    "diverged": lambda n: {"method": f"m{n}", "seed": 0, "status": ("ok", "non_finite")[n % 2]},
}


def lines_run(runs):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace if frame.f_code.co_filename.startswith(SOURCE) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        findings = findings_of(runs)
        markup.markdown(findings.cautions, findings.sections)
        list(csv_rows.scores(findings.comparisons))
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("kind", RUNS)
def test_the_last_runs_cost_no_more_than_the_first(tmp_path, kind):
    runs = [write_run(tmp_path, units=2, **RUNS[kind](n)) for n in range(32)]
    lines_run(runs)  # fills the caches
    first, second, last_but_one, last = (lines_run(runs[:n]) for n in (12, 16, 28, 32))
    assert last - last_but_one <= 1.005 * (second - first)
