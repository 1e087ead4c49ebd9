"""From text and workbooks to rows of cells, before anything is known of their columns."""

import csv
import io
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress, count, product, repeat
from operator import is_not
from os import PathLike
from typing import Any, NamedTuple

from dkt.core.errors import InputError
from dkt.core.text import tidy
from dkt.io.paths import read_bytes

MAX_WORKBOOK_BYTES = 2**30
"""The most that a workbook may hold once unzipped."""
MAX_SHEET_CELLS = 50_000_000
"""The most cells that a sheet's rows may span, empty ones included."""
MAX_MISSING_CELLS = 1_000_000
"""How many cells the rows of a grid may lack in all, beyond ten for each that they have."""

Rows = dict[int, list[str]]
"""Cells by the number of their line, from 1."""

_SEPARATORS = "\t;|,"  # On a tie the comma loses, as it may be a decimal mark.
_FORMULA = re.compile(r"'*\s*[=+\-@]|[\t\r]")
_QUOTED = re.compile(r'(?<![^\n\t;|, ])"(?:[^"]|"")*+"(?= *(?:[\n\t;|,]|$))')
_UNTIDY = re.compile(r"[^!-&(-~]")  # A space, an apostrophe, or anything but printable ASCII.
_COMMENT = re.compile(r"#(\s|$)|```")
_MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3}\d+:[A-Z]{1,3}\d+)"')
_HAS_FORMULA = re.compile(rb"<(\w+:)?f[\s>]")
_TO_CALCULATE = re.compile(rb'fullCalcOnLoad="(1|true)"')


class Sheet(NamedTuple):
    """A workbook's sheet, and the first of its cells, if any, whose formula has no result."""

    rows: Rows
    uncalculated: str | None


def split_text(text: str, path: object, spaces: bool) -> Rows:
    """Split text at the separator that gives the most rows of one length."""
    lines = ["" if _COMMENT.match(line) else line for line in text.split("\n")]
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.IGNORECASE):
        return _parse(["", *lines[1:]], declared[1], path)
    unquoted = _QUOTED.sub("x", "\n".join(lines[:500]))
    sample = [line for line in unquoted.split("\n") if line.strip()]

    def agreement(separator: str) -> int:
        counts = (line.count(separator) for line in sample)
        return max(Counter(filter(None, counts)).values(), default=0)

    separator = max(_SEPARATORS, key=agreement)
    decimal = spaces and separator == "," and all(re.search(r"\d +\d+,\d", s) for s in sample)
    if 3 * agreement(separator) >= len(sample) and not decimal:
        return _parse(lines, separator, path)
    if spaces:
        return {number: line.split() for number, line in enumerate(lines, 1)}
    return _parse(lines, "\t", path)


def at_spaces(rows: Rows) -> Rows:
    """Return rows split at spaces, if nothing else separates them and all have as many."""
    if any(len(row) > 1 for row in rows.values()):
        return rows
    words = {line: row[0].split() for line, row in rows.items()}
    return words if len(set(map(len, words.values()))) == 1 else rows


def _parse(lines: list[str], separator: str, path: object) -> Rows:
    tabs = {line.count("\t") for line in lines if line}
    if separator == "\t" and len(tabs) == 1 and 0 not in tabs:
        # Every line is one whole row. GBIF and others leave quotation marks in cells as they are.
        return {n: list(map(_unquoted, line.split("\t"))) for n, line in enumerate(lines, 1)}
    ended = (line.rstrip(" ") + "\n" for line in lines)
    reader = csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=True)
    rows: Rows = {}
    try:
        for row in reader:
            rows[reader.line_num] = row
    except csv.Error as error:
        raise InputError(
            f"{path}, line {max(rows, default=0) + 1}: {error}. Check its quotation marks."
        ) from None
    return rows


def _unquoted(cell: str) -> str:
    quoted = '"' in cell and re.fullmatch(r' *"((?:[^"]|"")*)" *', cell)
    return quoted[1].replace('""', '"') if quoted else cell


def visible_sheets(path: str | PathLike[str]) -> dict[str, Sheet]:
    """Return the visible sheets. pandas' reader tells neither those nor the merged cells."""
    import openpyxl  # Slow to import, and seldom needed.

    data, sheets = io.BytesIO(read_bytes(path)), {}
    try:
        archive = zipfile.ZipFile(data)
        size = sum(member.file_size for member in archive.infolist())
        if size > MAX_WORKBOOK_BYTES:
            raise ValueError(f"it unzips to {size:,} bytes; the limit is {MAX_WORKBOOK_BYTES:,}")
        books = (archive.read(n) for n in archive.namelist() if n.endswith("workbook.xml"))
        pending = any(map(_TO_CALCULATE.search, books))
        with warnings.catch_warnings(action="ignore"):  # About styles, which are not read.
            for sheet in openpyxl.load_workbook(data, read_only=True, data_only=True).worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # The size that a sheet claims is often wrong.
                    # openpyxl lists merged cells only if it holds every cell as an object.
                    ranges = _MERGED.findall(xml := archive.read(sheet._worksheet_path))
                    merged = [openpyxl.utils.range_boundaries(each.decode()) for each in ranges]
                    rows = _sheet_rows(sheet.values, merged)
                    sheets[sheet.title] = Sheet(rows, _uncalculated(xml, pending))
    except (zipfile.BadZipFile, zlib.error, LookupError, ValueError, SyntaxError, OSError) as error:
        raise InputError(f"{path} is not a readable workbook: {error}. Save it as CSV.") from None
    return sheets


def _uncalculated(xml: bytes, pending: bool) -> str | None:
    """Return the first cell whose formula has no result, which openpyxl takes for an empty text.

    In a workbook whose calculation is `pending`, 0 stands for none too.
    """
    from openpyxl.xml.functions import iterparse

    for _, row in iterparse(io.BytesIO(xml)) if _HAS_FORMULA.search(xml) else ():
        if row.tag.endswith("}row"):
            for cell in row.iterfind("{*}c[{*}f]"):
                value = cell.findtext("{*}v")
                is_text = value == "" and cell.get("t") == "str"
                if not (value or is_text) or (pending and value == "0"):
                    return str(cell.get("r", "a cell"))
            row.clear()
    return None


def _sheet_rows(values: Iterable[Sequence[Any]], merged: list[Any]) -> Rows:
    """Return a sheet's rows. A merged cell fills all that it spans, unless it is a title."""
    cells: dict[int, dict[int, str]] = {}
    spanned = sum((right - left + 1) * (bottom - top + 1) for left, top, right, bottom in merged)
    for line, row in enumerate(values, 1):
        if (spanned := spanned + len(row)) > MAX_SHEET_CELLS:
            raise ValueError(f"a sheet spans more than the limit of {MAX_SHEET_CELLS:,} cells")
        if places := list(compress(count(1), map(is_not, row, repeat(None)))):
            cells[line] = {place: str(row[place - 1]) for place in places}
    used = sorted(set().union(*cells.values()))
    wide = {top for left, top, right, _ in merged if right > left}
    header = next((line for line, row in cells.items() if len(row) > 1 and line not in wide), 0)
    for left, top, right, bottom in merged:
        if value := cells.get(top, {}).get(left):
            across = top > header and len(cells[top]) > 1
            places = list(range(left, right + 1)) if across else [left]
            for line, place in product(range(top, bottom + 1), places):
                if line in cells:
                    cells[line][place] = value
    if len(cells) * len(used) > MAX_SHEET_CELLS:
        raise ValueError(f"a sheet spans more than the limit of {MAX_SHEET_CELLS:,} cells")
    return trimmed({line: list(map(row.get, used, repeat(""))) for line, row in cells.items()})


def _clean(cell: str) -> str:
    return as_written(cell.strip() if cell.isascii() and cell.isprintable() else tidy(cell))


def _is_comment(row: list[str]) -> bool:
    return bool(_COMMENT.match(row[0])) and not any(row[1:])


def used_places(rows: Iterable[list[str]]) -> list[int]:
    """Return the places at which any row has a value."""
    return sorted({place for row in rows for place in compress(count(), row)})


def trimmed(raw: Rows) -> Rows:
    """Tidy the cells in place; drop empty rows, comments, and titles above a wider table."""
    for row in raw.values():
        if _UNTIDY.search("".join(row)):
            row[:] = [cell and _clean(cell) for cell in row]
    rows = {line: row for line, row in raw.items() if any(row) and not _is_comment(row)}
    if 3 * sum(count_filled(row) > 1 for row in rows.values()) >= len(rows) > 0:
        first = min(next(compress(count(), row)) for row in rows.values())
        for line, row in list(rows.items()):
            if any(row[first + 1 :]):
                break
            del rows[line]
    return rows


def rectangle(rows: Rows, path: object) -> Rows:
    """Drop empty columns, and fill short rows with blanks."""
    used = used_places(rows.values())
    if len(rows) * len(used) > MAX_MISSING_CELLS + 11 * sum(map(len, rows.values())):
        longest = max(rows, key=lambda line: len(rows[line]))
        raise InputError(
            f"{path}, line {longest}: there are {len(rows[longest]):,} cells, and other lines have "
            f"far fewer. They lack more than the limit of {MAX_MISSING_CELLS:,}. Mend that line."
        )
    return {
        line: [row[place] if place < len(row) else "" for place in used]
        for line, row in rows.items()
    }


def as_written(cell: str) -> str:
    """Return the text of a cell without the apostrophe that `as_text` may have added."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell


def as_text(value: object) -> object:
    """Return a cell, with an apostrophe in front if a spreadsheet would take it for a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def count_filled(row: Sequence[str]) -> int:
    """Return how many cells hold a value."""
    return len(row) - row.count("")
