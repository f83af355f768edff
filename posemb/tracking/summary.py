"""Logs a report's answer, charts, tables, figures and page to a summary run in wandb.

A logged metric cannot ask for a log axis or a band, so the charts use our own Vega-Lite preset.
"""

import functools
import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from etils import epath

from posemb.intervals import Estimate
from posemb.report import csv_rows
from posemb.report.answer import headlines
from posemb.report.comparison import Comparison
from posemb.report.curves import Curve, Panel, panels
from posemb.report.findings import Findings
from posemb.report.keys import stored
from posemb.report.ladder import Ladder
from posemb.report.plots.style import STYLES
from posemb.report.scores import LOSS
from posemb.report.tables import Number, Table
from posemb.report.training import TRAINING
from posemb.report.write import PAGE, report_files
from posemb.runs.results import POSITIONS, Row
from posemb.system import console
from posemb.tracking import client
from posemb.tracking.results import SIZES, VERDICTS, log_media

MOST_ROWS = 10_000  # wandb cuts a run's tables and charts here
EXISTS = 409
# Vega cycles through both lists. With ten colours and seven shapes, 70 curves all look different.
COLOURS = list(dict.fromkeys(colour for colour, _ in STYLES.values()))
SHAPES = ["circle", "square", "triangle-up", "diamond", "cross", "triangle-down", "triangle-left"]


def tables_of(findings: Findings) -> dict[str, list[Row]]:
    tables = {
        f"answer/{_key(one.panel.protocol)}": list(_ranking(one, findings.tolerance))
        for one in headlines(findings.comparisons)
    }
    tables |= {"results": stored(findings.rows), "tables/training": findings.tables[TRAINING.name]}
    for number, (_, some) in enumerate(findings.sections, 1):
        for table in some:
            tables[f"tables/{number}_{table.key}"] = _as_numbers(table)
    return tables


def log_report(run: Any, report: epath.Path, findings: Findings) -> None:
    wandb, preset_for = client.imported(), functools.cache(functools.partial(_preset, run))
    media = {"report": wandb.Html((report / PAGE).read_bytes().decode(), inject=False)}
    for key, rows in tables_of(findings).items():
        media.update(_in_parts(key, rows))
    intervals = {e.curve: e.curve.scores for one in findings.comparisons for e in one.entries}
    positions = panels(findings.tables[POSITIONS.name], "by_position")
    for panel in [*(one.panel for one in findings.comparisons), *positions]:
        key = _key(f"{panel.protocol}_{panel.metric.name}_{panel.targets}")
        x, y = columns_of(panel)
        title = f"{panel.metric.title}, {panel.protocol}, {panel.caption}"
        for name, table in _in_parts(key, points(panel, intervals)):
            if preset := preset_for("log" if panel.metric == LOSS else "linear"):
                media[name] = wandb.plot_table(preset, table, {"x": x, "y": y}, {"title": title})
            else:
                media[name] = wandb.plot.line(table, f"log2 {x}", y, stroke="curve", title=title)
    if ladder := findings.ladder:
        media |= dict(_ladder_charts(ladder))
    figures = {path.stem: path for path in report_files(report) if path.suffix == ".png"}
    log_media(run, figures, media)


def _ladder_charts(ladder: Ladder) -> Iterator[tuple[str, Any]]:
    metric, x = ladder.comparison.panel.metric, _field(ladder.key)
    y, rows = _field(metric.title), []
    for point in ladder.points():
        row = {x: point.x, "curve": point.line, y: point.score and metric.shown(point.score.value)}
        rows.append(row | csv_rows.columns("gain", point.gain))
    length = ladder.comparison.panel.deciding_length
    for column in (y, "gain") if any(row["gain"] is not None for row in rows) else (y,):
        for name, table in _in_parts(_key(f"ladder_{column}"), rows):
            title = f"{column} at {length:,} tokens"
            yield name, client.imported().plot.line(table, x, column, stroke="curve", title=title)


def _field(name: str) -> str:
    """Removes the dots and brackets that Vega reads as paths."""
    return re.sub(r"[^\w ()]", "_", name)


def _key(name: str) -> str:
    """Escapes a name, since wandb uses it in a file's path."""
    return quote(name, safe=" ,()")


def _ranking(comparison: Comparison, tolerance: float) -> Iterator[Row]:
    """One row for each model, best first, with its verdicts and its score at each length."""
    metric, ranked = comparison.panel.metric, comparison.ranked
    verdicts = {row["model"]: row for row in csv_rows.verdicts([comparison], tolerance)}
    longest = comparison.panel.deciding_length
    scores = {
        row["model"]: row for row in csv_rows.scores([comparison]) if row["length"] == longest
    }
    last = [entry.curve.points[longest] for entry in ranked]  # equal scores share a rank
    for entry in comparison.entries:
        curve = entry.curve
        row: Row = {"rank": last.index(curve.points[longest]) + 1 if entry in ranked else None}
        row |= {"model": curve.title, "seeds": len(entry.runs)}
        for length in comparison.panel.axis:
            value, name = curve.points.get(length, ""), f"{metric.title} at {length}"
            row[name] = None if isinstance(value, str) else metric.shown(value)
        if verdict := verdicts.get(curve.full_title):
            row |= {size: scores.get(curve.full_title, {}).get(size) for size in SIZES}
            row |= {column: verdict[column] for column in VERDICTS}
        yield row | {"unequal": ", ".join(entry.unequal)}


def _as_numbers(table: Table) -> list[Row]:
    """Gives an interval's ends, and the reason for a missing number, columns of their own."""
    rows: list[Row] = [{} for _ in table.rows]
    for row, cells in zip(rows, table.rows, strict=True):
        for n, (name, cell) in enumerate(zip(table.header, cells, strict=True)):
            if not isinstance(cell, Number):
                status = {f"{name}_status": cell} if cell else {}
                row |= {name: cell} if n in table.words else {name: None} | status
            elif isinstance(cell.value, Estimate):
                row |= csv_rows.columns(name, cell.value)
            else:
                row[name] = cell.value
    return rows


def _in_parts(key: str, rows: list[Row]) -> Iterator[tuple[str, Any]]:
    """Yields named wandb tables, split so that none exceeds wandb's limit on rows."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    for start in range(0, len(rows), MOST_ROWS):
        data = [list(map(row.get, columns)) for row in rows[start : start + MOST_ROWS]]
        name = f"{key}_{start // MOST_ROWS + 1}" if start else key
        yield name, client.imported().Table(columns=columns, data=data)


def columns_of(panel: Panel) -> tuple[str, str]:
    axis = "position" if panel.protocol == "by_position" else "length"
    return axis, _field(panel.metric.title)


def points(panel: Panel, intervals: Mapping[Curve, Mapping[int, Estimate]]) -> list[Row]:
    """A point with no number is kept, so that no line is drawn through it."""

    def shown(value: float | str) -> float | None:
        number = math.nan if isinstance(value, str) else panel.metric.shown(value)
        return number if math.isfinite(number) else None

    (x, y), rows = columns_of(panel), []
    for curve in panel.curves:
        for place, value in curve.points.items():
            seeds, score = curve.by_seed.get(place, [value]), intervals.get(curve, {}).get(place)
            low, high = (score.low, score.high) if score and score.bounded else ("", "")
            spread = {"seeds_min": min(seeds), "seeds_max": max(seeds), "low": low, "high": high}
            row = {x: place, y: shown(value), "curve": curve.name}
            row |= {name: shown(end) for name, end in spread.items()}
            rows.append(row | {f"log2 {x}": math.log2(place), "train_length": curve.train_length})
    return rows


def specification(y_scale: str) -> dict[str, Any]:
    def number(field: str, **more: Any) -> dict[str, Any]:
        return {"field": field, "type": "quantitative", **more}

    def on(scale: str, title: str) -> dict[str, Any]:
        tight = {"type": scale, "nice": False, "zero": False, "padding": 10}
        return {"title": f"{title} ({scale} scale)", "scale": tight}

    x, y = "${field:x}", "${field:y}"
    along = on("log", x) | {"axis": {"values": [2**n for n in range(31)]}}
    model: dict[str, Any] = {"field": "curve", "type": "nominal", "title": "model"}
    model |= {"scale": {"range": COLOURS}, "legend": {"labelLimit": 400, "symbolOpacity": 1}}
    shape = model | {"scale": {"range": SHAPES}}
    # wandb adds the run's id to each row. Two summaries in one workspace must not share a line.
    each = {"x": number(x, **along), "color": model, "detail": {"field": "id", "type": "nominal"}}
    line = each | {"y": number(y, **on(y_scale, y))}
    band = each | {"y": number("seeds_min", **on(y_scale, y)), "y2": {"field": "seeds_max"}}
    ends = [number(end, title=f"95% {end}") for end in ("low", "high")]
    tooltip = [{"field": "curve"}, number(x), number(y), *ends]
    return {
        "$schema": "https://vega.github.io/schema/vega-lite/v5.json",
        "data": {"name": "wandb"},
        "title": "${string:title}",
        "layer": [
            {
                "mark": {"type": "rule", "strokeDash": [4, 4], "color": "gray"},
                "encoding": {"x": number("train_length", **along)},
            },
            {"mark": {"type": "area", "opacity": 0.15}, "encoding": band},
            {"mark": "line", "encoding": line},
            {
                "mark": {"type": "point", "filled": True, "size": 50, "opacity": 1},
                "encoding": line | {"shape": shape, "tooltip": tooltip},
            },
        ],
    }


def _preset(run: Any, y_scale: str) -> str | None:
    """Saves the chart preset under the run's entity and returns its name, or None on failure."""
    if run.offline:
        return None
    text = json.dumps(specification(y_scale))
    # The client cannot change a preset, so a changed one has another name.
    name = f"posemb-{y_scale}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    try:
        api = client.imported().Api(timeout=client.REQUEST_SECONDS)
        return api.create_custom_chart(run.entity, name, name, "vega2", "private", text)
    except Exception as error:
        if client.http_status(error) == EXISTS:
            return f"{run.entity}/{name}"
        console.note_once(
            f"wandb did not save posemb's chart preset ({error}). The charts are plain lines "
            "against log2 of the length."
        )
        return None
