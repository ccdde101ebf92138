"""Charts and tables as files for a paper.

A LaTeX table is laid out here, so that it fits the article class's page with booktabs alone. No
standard package continues a wide table in a second one, scaling makes it unreadable, and longtable
fails in two columns and in a float.
"""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from minrank.render.charts import Charts
from minrank.render.tables import Table, cell, in_numbers
from minrank.render.view import Spec, View, for_paper
from minrank.store.files import FORMAT, csv_text
from minrank.store.owned import OwnedFiles

FigureFormat = Literal["pdf", "svg", "png"]
TableFormat = Literal["csv", "tex"]

_PRINT_PPI = 300

# The article class's lines are 345 points long, and tables are set in 8 point type.
_LINE, _GAP, _NARROWEST_TEXT = 340, 8, 100
_STYLE = r"\footnotesize\setlength{\tabcolsep}{4pt}"
_WIDTH_AT_8_POINTS = 0.855
_MOST_LINES = 44
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # After a row's closing \\, a bare [ or * would be read as its option.
    | {character: f"{{{character}}}" for character in "[*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)
_NUMBER = re.compile(r"(\(?)([+-]?\d+(?:\.\d+)?)(?:e([+-]\d+))?(%?\)?)")
_HEADINGS = {
    "run_id": "run",
    "seq_len": "length",
    "optimizer.lr": "learning rate",
    "trainer.max_steps": "step budget",
    "train_loss": "training loss",
    "rank_99": "99% rank",
}


def export_figure(spec: Spec, kind: FigureFormat) -> bytes:
    import vl_convert

    # A chart holds all its data, so no address is ever needed.
    if kind == "svg":
        return vl_convert.vegalite_to_svg(spec, allowed_base_urls=[]).encode()
    if kind == "png":
        return vl_convert.vegalite_to_png(spec, ppi=_PRINT_PPI, allowed_base_urls=[])
    return vl_convert.vegalite_to_pdf(spec, allowed_base_urls=[])


def export_table(table: Table, kind: TableFormat) -> str:
    if kind == "tex":
        return latex_table(table)
    header, *rows = in_numbers(table)
    return csv_text([dict(zip(header, row, strict=True)) for row in rows], first=header)


def export_all(
    folder: Path, charts: Charts, tables: dict[str, Table], kinds: Collection[str]
) -> int:
    """Write figures/NAME.KIND and tables/NAME.KIND, and return how many files that was."""
    files: dict[Path, bytes | str] = {}
    for kind in (kind for kind in get_args(FigureFormat) if kind in kinds):
        files |= {
            folder / "figures" / f"{name}.{kind}": export_figure(for_paper(draw(), View()), kind)
            for name, draw in charts.items()
        }
    for kind in (kind for kind in get_args(TableFormat) if kind in kinds):
        files |= {
            folder / "tables" / f"{name}.{kind}": export_table(rows, kind)
            for name, rows in tables.items()
        }
    OwnedFiles(folder).write(files)
    return len(files)


@dataclass
class _LatexColumn:
    heading: str
    cells: list[str]
    width: float
    is_numeric: bool

    @classmethod
    def of(cls, name: str, cells: Sequence[str]) -> "_LatexColumn":
        heading = _HEADINGS.get(name) or re.sub("[._]", " ", name).strip()
        heading = heading[:1].upper() + heading[1:]
        # A heading takes up to three lines before it widens its column.
        needs = [*map(_width, [*heading.split(), *cells]), _width(heading) / 3]
        is_numeric = all(_NUMBER.fullmatch(text) for text in cells if text not in ("", "-"))
        return cls(heading, list(cells), min(math.ceil(max(needs)), _LINE - _GAP), is_numeric)

    def typeset(self, text: str, anchor: str = "t") -> str:
        written = " ".join(_word(word, self.width) for word in text.split())
        if _width(text) <= self.width:
            return written
        ragged = r"\raggedleft" if self.is_numeric else r"\raggedright"
        return rf"\parbox[{anchor}]{{{self.width:.0f}pt}}{{{ragged}\strut {written}\strut}}"


def latex_table(table: Table) -> str:
    """A table that is too wide or too long becomes several. Each repeats the first column."""
    header, *rows = table
    columns = [
        _LatexColumn.of(str(name), [" ".join(cell(row[index]).split()) for row in rows])
        for index, name in enumerate(header)
    ]
    _narrow(columns)
    parts = [_tabular(panel, page) for panel in _panels(columns) for page in _pages(panel)]
    comment = f"% minrank format {FORMAT}. Needs \\usepackage{{booktabs}}.\n"
    return comment + "\\par\\medskip\n".join(parts)


def _narrow(columns: Sequence[_LatexColumn]) -> None:
    """Wrap the widest columns until the table fits, or they are as narrow as still reads well."""
    while _total(columns) > _LINE:
        widest = max(columns, key=lambda column: column.width)
        if widest.width <= _NARROWEST_TEXT:
            break
        widest.width -= 1


def _total(columns: Sequence[_LatexColumn]) -> float:
    return sum(column.width + _GAP for column in columns)


def _panels(columns: Sequence[_LatexColumn]) -> list[list[_LatexColumn]]:
    panels = [list(columns[:1])] if columns else []
    for column in columns[1:]:
        if _total([*panels[-1], column]) > _LINE:
            panels.append([columns[0]])
        panels[-1].append(column)
    return panels


def _pages(panel: Sequence[_LatexColumn]) -> Iterator[range]:
    """Yield the rows of each page. Ragged lines are taken to be three quarters full."""
    start, lines, count = 0, 0, len(panel[0].cells)
    for index in range(count):
        fill = max(_width(column.cells[index]) / max(column.width, 1) for column in panel)
        own = 1 if fill <= 1 else math.ceil(fill / 0.75)
        if lines and lines + own > _MOST_LINES:
            yield range(start, index)
            start, lines = index, 0
        lines += own
    yield range(start, count)


def _tabular(panel: Sequence[_LatexColumn], rows: range) -> str:
    alignment = "".join("r" if column.is_numeric else "l" for column in panel)
    lines = [
        rf"\noindent{{{_STYLE}%",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        " & ".join(column.typeset(column.heading, "b") for column in panel) + r" \\",
        r"\midrule",
        *(" & ".join(c.typeset(c.cells[row]) for c in panel) + r" \\" for row in rows),
        r"\bottomrule",
        r"\end{tabular}}",
    ]
    return "\n".join(lines) + "\n"


def _word(word: str, room: float) -> str:
    r"""Write a word as text. One that is longer than a line may break anywhere.

    >>> print(_word("50%_b", 99), _word("(-1.5e-05", 99))
    50\%\_b ($-1.5{\times}10^{-5}$
    """
    if _width(word) > room:
        return r"\hspace{0pt}".join(letter.translate(_ESCAPES) for letter in word)
    if (number := _NUMBER.fullmatch(word)) and (number[3] or number[2][0] in "+-"):
        power = rf"{{\times}}10^{{{int(number[3])}}}" if number[3] else ""
        return f"{number[1]}${number[2]}{power}${number[4].translate(_ESCAPES)}"
    return word.translate(_ESCAPES)


def _width(text: str) -> float:
    """Return a little more than the text's width in Computer Modern."""
    numbers = [found for word in text.split() if (found := _NUMBER.fullmatch(word))]
    formulas = sum(4.5 * (number[2][0] == "-") + 10 * bool(number[3]) for number in numbers)
    return _WIDTH_AT_8_POINTS * (formulas + sum(map(_letter_width, text)))


def _letter_width(letter: str) -> float:
    """In 10 point type."""
    if letter in "il.,:;!'[]|":
        return 3.4 if letter in "il" else 4.0
    if letter in " -fjrst()I":
        return 4.0
    if letter.isascii() and (letter.isdigit() or letter.islower()) and letter not in "mw":
        return 5.0 if letter in "0123456789acegoz" else 5.6
    return 8.4 if letter.isascii() and letter not in "MW" else 10.3
