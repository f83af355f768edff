"""Sends finished runs, and a summary run with their report, to wandb from their files."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from posemb.config.schema import Wandb
from posemb.errors import RunError, UsageError, require
from posemb.report.findings import Findings
from posemb.runs.metrics import Metrics
from posemb.runs.provenance import Provenance
from posemb.runs.results import RESULTS
from posemb.system import console, hosts, storage
from posemb.system.text import printable
from posemb.tracking import client, results, summary
from posemb.tracking.tracker import History, Line

FINISH_SECONDS = 300
MOST_FAILURES_IN_A_ROW = 3
COMPLETE = "upload_complete"  # in a wandb run's summary


def options_of(run: epath.Path, given: Mapping[str, Any]) -> Wandb:
    stored = storage.read_json(run / "config.json")["wandb"]
    return client.chosen_for(Wandb.of(stored, client.PREFIX), given)


def destinations(runs: Sequence[epath.Path]) -> dict[epath.Path, Wandb]:
    """Each run's options under `--wandb`, which means online unless WANDB_MODE says otherwise."""
    mode = client.chosen_for(Wandb(), {}).mode if os.environ.get("WANDB_MODE") else "online"
    require(mode != "disabled", "WANDB_MODE=disabled contradicts --wandb. Remove one of them.")
    return {run: options_of(run, {f"{client.PREFIX}mode": mode}) for run in runs}


def upload(runs: Mapping[epath.Path, Wandb], report: epath.Path, findings: Findings) -> str | None:
    """Uploads each finished run, then the summary run. Returns the summary's link, if online.

    A run that fails does not stop the others, unless so many fail in a row that wandb must be down.
    """
    failures, in_a_row = [], 0
    for run, options in runs.items():
        if not _is_finished(run):
            console.note(f"{run} is unfinished, so its history is not uploaded.")
            continue
        try:
            _upload_run(run, options, report, findings.tolerance)
            in_a_row = 0
        except Exception as error:  # wandb has many kinds, with no common base
            failures.append(printable(f"{run.name}: {error}"))
            in_a_row += 1
            if in_a_row == MOST_FAILURES_IN_A_ROW:
                raise _failure("; ".join(failures), report) from error
    link = upload_summary(list(runs.values()), report, findings)
    if failures:
        raise _failure("; ".join(failures), report)
    return link


def publish(
    runs: Sequence[epath.Path], given: Mapping[str, Any], report: epath.Path, findings: Findings
) -> str | None:
    """Ends a sweep or the demo: if every run is online, sends the summary and returns its link."""

    def send() -> str | None:
        try:
            options = [options_of(run, given) for run in runs]
            if all(one.mode == "online" for one in options):
                return upload_summary(options, report, findings)
        except (UsageError, RunError) as error:  # the runs and the report are safe on disk
            console.note(f"Warning: {error}")
        return None

    return hosts.on_host_zero(send)


def upload_summary(runs: Sequence[Wandb], report: epath.Path, findings: Findings) -> str | None:
    """Sends the summary to the first run's project, in the runs' group if they share one."""
    groups = {options.group for options in runs}
    options = runs[0].replace(group=groups.pop() if len(groups) == 1 else None)
    answer, tables = "\n\n".join(findings.answer), summary.tables_of(findings)
    try:
        return _send(
            options,
            report,
            lines=[],
            figures={"answer": answer},
            log_media=lambda run: summary.log_report(run, report, findings),
            id=f"summary-{_digest(report.name, tables, findings.cautions)}",
            name=f"{printable(report.name)} summary",
            job_type="summary",
            notes=answer,
        )
    except Exception as error:  # wandb has many kinds, with no common base
        raise _failure(str(error), report) from error


def _is_finished(run: epath.Path) -> bool:
    last = Metrics(run).read()[-1:]
    steps = Provenance.read(run).steps
    ended = not last or last[0]["step"] == steps or "status" in last[0]
    return ended and bool(RESULTS.read(run))


def _upload_run(run: epath.Path, options: Wandb, report: epath.Path, tolerance: float) -> None:
    provenance, config = Provenance.read(run), storage.read_json(run / "config.json")
    rows = results.latest_targets(RESULTS.read(run), "variant", "protocol")
    scores, figures = results.results_of(run, rows, tolerance=tolerance)
    lines = [*map(Line.of_step, Metrics(run).read()), *scores]
    where = "wandb" if options.mode == "online" else f"{report / 'wandb'}, as wandb is offline"
    console.note(printable(f"Sending {run.name} to {where}."))
    _send(
        options,
        report,
        lines,
        figures,
        lambda started: results.log_media(started, results.figures_of(run)),
        id=f"{provenance.wandb_id}-{_digest(lines)}",
        name=printable(run.name),
        job_type="upload",
        config=config | {"wandb": vars(options), "label": provenance.label},
    )


def _digest(*contents: Any) -> str:
    """The same files get the same id, so that uploading again adds nothing."""
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:8]


def _send(
    options: Wandb,
    report: epath.Path,
    lines: Sequence[Line],
    figures: dict[str, Any],
    log_media: Callable[[Any], None],
    **arguments: Any,
) -> str | None:
    """Sends whatever the server does not yet have of one wandb run, and returns its link."""
    start = functools.partial(_session, options, report, **arguments)
    mark, receipt = _digest(figures), f"pending {os.urandom(4).hex()}"
    with start(resume="allow") as run:
        link = None if run.offline else run.url
        if run.summary.get(COMPLETE) == mark:
            return link
        run.log({}, commit=False)  # until its first `log`, a resumed run says that it is at step 0
        history, received = History(run), run.step
        for line in lines[:received]:
            history.define(line)
        for line in lines[received:]:
            history.log(line)
        log_media(run)
        run.summary.update(figures | {COMPLETE: receipt})
    if link:
        # Files travel apart from the summary, and wandb raises nothing if its lines are refused.
        # So only a later session can say that all has arrived.
        with start(resume="must") as run:
            if run.summary.get(COMPLETE) != receipt:
                raise RunError(f"its server lacks the end of {run.name}")
            run.summary[COMPLETE] = mark
    return link


@contextlib.contextmanager
def _session(options: Wandb, report: epath.Path, **arguments: Any) -> Iterator[Any]:
    """Starts a wandb run and finishes it. On an error, wandb's own `with` prints a traceback."""
    run = client.start(options, report, FINISH_SECONDS, **arguments)
    try:
        yield run
    except BaseException:
        with contextlib.suppress(Exception):  # report the first error, not this one
            run.finish(exit_code=1)
        raise
    run.finish()


def _failure(cause: str, report: epath.Path) -> RunError:
    return RunError(
        f"wandb failed ({cause}). The report is in {report}. Check the network, then run the "
        "command again: it sends what is missing."
    )
