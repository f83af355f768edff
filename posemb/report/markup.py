"""Sheets as Markdown and as LaTeX. Names stay text in both."""

import dataclasses
import re
from collections.abc import Sequence

from posemb.report.sheets import Sheet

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
PAGE_CHARACTERS = 80  # a wider table is scaled to the page
PAGE_ROWS = 40  # a longer one is split


def _one_line(text: str) -> str:
    return " ".join(text.split())


def markdown_text(text: str) -> str:
    # An underscore inside a word is no emphasis, and brackets need "(" to make a link.
    special = r"[\\`*|<>&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\("
    return re.sub(special, r"\\\g<0>", _one_line(text))


def markdown_table(sheet: Sheet) -> str:
    rule = ["---" if n in sheet.words else "--:" for n in range(len(sheet.header))]
    header, *rows = ([*map(markdown_text, row)] for row in (sheet.header, *sheet.rows))
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def markdown(cautions: Sequence[str], sections: Sequence[tuple[str, Sequence[Sheet]]]) -> str:
    parts = ["".join(f"- {markdown_text(line)}\n" for line in cautions)]
    for title, sheets in sections:
        parts.append(f"## {markdown_text(title)}\n")
        for sheet in sheets:
            parts += [f"### {markdown_text(sheet.title)}\n"] * (sheet.title != title)
            parts += [f"{markdown_text(sheet.note)}\n", markdown_table(sheet)]
    return "\n".join(filter(None, parts))


def latex_text(text: str) -> str:
    escaped = "".join(LATEX.get(character, character) for character in _one_line(text))
    return re.sub(r"(?:^|(?<=[ }]))-(?=\d)", "$-$", escaped)


def _latex_table(title: str, sheet: Sheet) -> str:
    rows = [sheet.header, *sheet.rows]
    header, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in rows)
    columns = "".join("l" if n in sheet.words else "r" for n in range(len(sheet.header)))
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *body]
    lines += [r"\bottomrule", r"\end{tabular}"]
    if sum(max(map(len, column)) + 2 for column in zip(*rows, strict=True)) > PAGE_CHARACTERS:
        lines = [r"\resizebox{\linewidth}{!}{%", *lines[:-1], lines[-1] + "}"]
    caption = latex_text(". ".join(dict.fromkeys([sheet.title, title, sheet.note])))
    opening = [r"\begin{table}[htbp]", r"\centering\small", rf"\caption{{{caption}}}"]
    return "\n".join([*opening, *lines, r"\end{table}", ""])


def latex(cautions: Sequence[str], sections: Sequence[tuple[str, Sequence[Sheet]]]) -> str:
    notes = ["Needs the packages booktabs and graphicx.", *cautions]
    tables = [
        _latex_table(title, dataclasses.replace(sheet, rows=sheet.rows[first : first + PAGE_ROWS]))
        for title, sheets in sections
        for sheet in sheets
        for first in range(0, len(sheet.rows), PAGE_ROWS)
    ]
    return "\n".join(["".join(f"% {_one_line(note)}\n" for note in notes), *tables])
