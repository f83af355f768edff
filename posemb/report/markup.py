"""Writes tables as Markdown and as LaTeX, escaping every name."""

import re
import textwrap
from collections.abc import Sequence

import jinja2

from posemb.report.tables import Cell, Table

LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "→": r"$\rightarrow$",
    # After \\ or a rule, these would be read as its arguments.
    "[": "{[}",
    "*": "{*}",
}
# So that a table fits the page, a wide one has its intervals under their values, and wraps names.
WIDE_TABLE, LONG_NAME = 86, 28  # characters


def _one_line(text: str) -> str:
    return " ".join(text.split())


def markdown_text(text: str) -> str:
    # An underscore inside a word is no emphasis, and brackets need "(" to make a link.
    special = r"[\\`*|<>&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\("
    return re.sub(special, r"\\\g<0>", _one_line(text))


def markdown_table(table: Table) -> str:
    rule = ["---" if n in table.words else "--:" for n in range(len(table.header))]
    header, *rows = ([*map(markdown_text, row)] for row in (table.header, *table.texts()))
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def markdown(cautions: Sequence[str], sections: Sequence[tuple[str, Sequence[Table]]]) -> str:
    parts = ["".join(f"- {markdown_text(line)}\n" for line in cautions)]
    for title, tables in sections:
        parts.append(f"## {markdown_text(title)}\n")
        for table in tables:
            parts += [f"### {markdown_text(table.title)}\n"] if table.title != title else []
            parts += [table.note and f"{markdown_text(table.note)}\n", markdown_table(table)]
    return "\n".join(filter(None, parts))


def latex_text(text: str) -> str:
    escaped = "".join(LATEX.get(character, character) for character in _one_line(text))
    return re.sub(r"(?:^|(?<=[ }]))-(?=\d)", "$-$", escaped)


def _latex_cell(cell: Cell, stacked: bool) -> str:
    if isinstance(cell, str):
        return latex_text(cell)
    value, interval = map(latex_text, cell.parts())
    value = rf"\textbf{{{value}}}" if cell.is_best else value
    if interval and stacked:
        return rf"\raisebox{{-2.4ex}}{{\shortstack[r]{{{value}\\\scriptsize {interval}}}}}"
    return rf"{value} {{\scriptsize {interval}}}" if interval else value


def _latex_heading(name: str) -> str:
    lines = r"\\".join(map(latex_text, textwrap.wrap(name, 10, break_long_words=False)))
    return rf"\shortstack[r]{{{lines}}}"


def latex(cautions: Sequence[str], table: Table) -> str:
    # Jinja's own delimiters are full of braces, as LaTeX is.
    loader = jinja2.PackageLoader("posemb.report", ".")
    templates = jinja2.Environment("<%", "%>", "<<", ">>", loader=loader, trim_blocks=True)
    templates.filters |= {"tex": latex_text, "one_line": _one_line}
    templates.filters |= {"cell": _latex_cell, "heading": _latex_heading}
    widths = [max(map(len, column)) for column in zip(*table.texts(), strict=True)]
    layout = {"is_wide": sum(widths) > WIDE_TABLE, "has_long_names": widths[0] > LONG_NAME}
    template = templates.get_template("tables.tex.jinja")
    return template.render(cautions=cautions, table=table, **layout) + "\n"
