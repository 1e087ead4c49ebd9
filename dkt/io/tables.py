"""Users' text, tables and lists of names, as spreadsheets and people save them."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import compress, count, islice
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from dkt.core.errors import InputError
from dkt.core.text import fold, some
from dkt.io.cells import (
    Rows,
    as_text,
    at_spaces,
    count_filled,
    rectangle,
    split_text,
    trimmed,
    used_places,
    visible_sheets,
)
from dkt.io.output import atomic_write
from dkt.io.paths import read_bytes

logger = logging.getLogger(__name__)

_WORKBOOKS = (".xlsx", ".xlsm")
_OTHER_WORKBOOKS = (".xls", ".ods", ".numbers")
TABLE_SUFFIXES = (".csv", ".tsv", *_WORKBOOKS, *_OTHER_WORKBOOKS)

Columns = Mapping[str, Sequence[str]]
"""Each wanted column's name, and its other names, the better ones first."""

_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_NAME_HEADERS = ("class name", "class names", "class", "classes", "names", "label", "labels")
_TITLE_WORDS = re.compile(r"(?i)\b(classes|species|names|labels|list|report|export(ed)?|\d{4})\b")


@dataclass(frozen=True, eq=False)
class Table:
    """The `rows` below a `header`, which is on `line`, or on line 0 if the file has none.

    Rows are as long as they were written, so that a table costs no more than its file.
    """

    where: str
    header: list[str]
    line: int
    rows: Rows

    @cached_property
    def filled(self) -> set[int]:
        """The places of the columns that hold a value."""
        return {place for row in self.rows.values() for place in compress(count(), row)}

    @cached_property
    def index(self) -> pd.Index:
        """The numbers of the rows' lines."""
        return pd.Index(list(self.rows), name="line", dtype=int)

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        return _places_by_key(self.header)

    def places(self, *names: str) -> list[int]:
        """Return where the columns with these names are, in the order of the names."""
        keys = dict.fromkeys(map(column_key, names))
        return [place for key in keys for place in self._places.get(key, ())]

    def has(self, names: str) -> bool:
        """Whether it has all the columns, named between spaces with bars between alternatives."""
        return all(self.places(*name.split("|")) for name in names.split())

    def column(self, place: int) -> pd.Series:
        """Return a column's cells, by line number."""
        cells = [row[place] if place < len(row) else "" for row in self.rows.values()]
        return pd.Series(cells, self.index, object)

    def get(self, *names: str) -> pd.Series:
        """Return the column with the first of these names that the table has, or else blanks."""
        place = self.find(*names)
        return pd.Series("", self.index, object) if place is None else self.column(place)

    def find(self, *names: str) -> int | None:
        """Return the place of the column with the first of these names that the table has."""
        name = next((name for name in names if self.places(name)), None)
        return None if name is None else self.one_of(self.places(name), name)

    def named(self, name: str) -> int:
        """Return the place of the column that the user asks for by name."""
        exact = [place for place, cell in enumerate(self.header) if fold(cell) == fold(name)]
        if not (places := exact or self.places(name)):
            raise self.lacks(name)
        return self.one_of(places, name)

    def one_of(self, places: Sequence[int], role: str, option: str = "") -> int:
        """Return the first of the columns that could have a role, unless they differ."""
        first, *others = [place for place in places if place in self.filled] or places[:1]
        if others and (
            len(others) > 20 or not all(map(self.column(first).equals, map(self.column, others)))
        ):
            names = some((repr(self.header[place]) for place in (first, *others)), 12)
            remedy = f"Name the right one with {option}" if option else "Rename all but one"
            raise InputError(
                f"{self.where} has several columns that could be the {role}: {names}. {remedy}."
            )
        return first

    def select(self, columns: Columns, *, optional: Collection[str] = ()) -> pd.DataFrame:
        """Return the wanted columns, by line number. The `optional` ones may be absent."""
        places = {name: self.find(name, *others) for name, others in columns.items()}
        if missing := [name for name in columns if places[name] is None and name not in optional]:
            raise self.lacks(missing[0], *columns[missing[0]])
        found = {name: self.column(place) for name, place in places.items() if place is not None}
        return pd.DataFrame(found, self.index, dtype=object)

    def lacks(self, *names: str) -> InputError:
        """Return what to raise for want of a column with one of these names."""
        has = f"Line {self.line} has" if self.line else "It has"
        return InputError(
            f"{self.where} has no column named {' or '.join(names)}. "
            f"{has}: {some(filter(None, self.header), 12)}. Name the columns in a header row."
        )


def column_key(name: str) -> str:
    """Return a column's name without case, spaces, punctuation and remarks in brackets."""
    return re.sub(r"\([^()]*\)|[\W_]", "", fold(name))


def read_text(path: str | PathLike[str]) -> str:
    """Return the text of a user's file, with every line ending in a line feed."""
    from ftfy import guess_bytes  # Slow to import, and workers seldom need it.

    try:
        text, encoding = guess_bytes(read_bytes(path))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not text, or is cut short. Save it as UTF-8.") from None
    if not encoding.startswith("utf"):
        _warn_of_encoding(str(path))
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


@lru_cache(maxsize=1000)  # Once, however often the file is read.
def _warn_of_encoding(path: str) -> None:
    logger.warning(
        "%s is not UTF-8, and is read as Western European text. If names come out garbled, "
        "save it as UTF-8.",
        path,
    )


def read_rows(path: str | PathLike[str], *, spaces: bool = False) -> list[list[str]]:
    """Return the cells of a table, in rows of equal length. See `read_numbered_rows`."""
    return list(read_numbered_rows(path, spaces=spaces).values())


def read_numbered_rows(path: str | PathLike[str], *, spaces: bool = False) -> Rows:
    """Return the cells of a text table or a workbook, in rows of equal length, by line number.

    Empty rows and columns, ``#`` comments and titles above the table are left out. With `spaces`,
    a file that has no tabs, semicolons, bars or commas is split at runs of spaces.
    """
    return rectangle(_read(path, {}, spaces)[1], path)


def read_table(
    source: str | PathLike[str] | pd.DataFrame,
    columns: Columns,
    *,
    optional: Collection[str] = (),
    headerless: bool = False,
    what: str = "",
) -> pd.DataFrame:
    """Return the wanted columns of a table as text, indexed by line number.

    Parameters
    ----------
    source, columns, headerless
        As for `open_table`.
    optional
        The columns that may be absent. The result then lacks them too.
    what
        What the table is, such as "a hierarchy", for the line that tells how it was read.
    """
    table = open_table(source, columns, optional=optional, headerless=headerless)
    found = table.select(columns, optional=optional)
    if what:
        places = {name: table.find(name, *columns[name]) or 0 for name in found}
        how = ", ".join(
            f"{name} from {repr(table.header[place]) if table.line else f'column {place + 1}'}"
            for name, place in places.items()
        )
        logger.info("Read %s as %s: %s; %s rows.", table.where, what, how, f"{len(found):,}")
    return found


def open_table(
    source: str | PathLike[str] | pd.DataFrame,
    columns: Columns,
    *,
    optional: Collection[str] = (),
    headerless: bool = False,
) -> Table:
    """Read a table, whose header is the line that names the most of `columns`.

    Parameters
    ----------
    source
        A text table, a workbook or a data frame.
    headerless
        Whether a table that names none of the columns holds them in the order of `columns`, and
        after them at most numbers. Spaces then separate too, if nothing else does and every line
        has as many.
    """
    where, rows = load_rows(source, columns)
    line, named = find_header(rows, columns)
    required = {name for name in columns if name not in optional}
    # A row further down that has only some of the names is data, such as "person,child".
    if headerless and (not named or (line != min(rows) and not required <= named)):
        table = without_header(where, rows, list(columns))
        if required <= set(table.header):
            return table
    return with_header(where, rows, line)


def load_rows(source: str | PathLike[str] | pd.DataFrame, columns: Columns) -> tuple[str, Rows]:
    """Return what messages call a table, and its rows. `columns` choose a workbook's sheet."""
    if isinstance(source, pd.DataFrame):
        cells = source.astype(object).where(source.notna(), "").to_numpy().tolist()
        where = "The table"
        rows = trimmed({n: list(map(str, row)) for n, row in enumerate([source, *cells], 1)})
    else:
        where, rows = _read(source, columns, False)
    if not rows:
        raise InputError(f"{where} is empty.")
    return where, rows


def find_header(rows: Rows, columns: Columns) -> tuple[int, set[str]]:
    """Return the first of the top lines that names the most of `columns`, and those it names."""
    keys = {name: set(map(column_key, (name, *others))) for name, others in columns.items()}
    named = {}
    for line in islice(rows, 50):
        present = _places_by_key(rows[line])
        named[line] = {name for name in columns if not keys[name].isdisjoint(present)}
    return max(named.items(), key=lambda item: len(item[1]), default=(0, set()))


def without_header(where: str, rows: Rows, names: list[str]) -> Table:
    """Return rows as a table of the columns `names`, after which they may hold only numbers."""
    rows = at_spaces(rows)
    usual = Counter(map(len, rows.values())).most_common(1)[0][0]
    used = used_places(rows.values())
    header = [""] * max(usual, used[: len(names)][-1] + 1)
    for place, name in zip(used, names, strict=False):
        header[place] = name
    table = _without_surplus(Table(where, header, 0, rows))
    for line, row in rows.items():
        for name, cell in zip(header, row, strict=False):
            if cell and not name and np.isnan(parse_number(cell)):
                raise InputError(
                    f"{where}, line {line}: {some(filter(None, row), 12)} is more than "
                    f"{' and '.join(names)}. Name the columns so in a header row."
                )
    return table


def with_header(where: str, rows: Rows, line: int) -> Table:
    """Return the table below the header on `line`, less any repeats of that header."""
    header = rows[line]
    body = {number: row for number, row in rows.items() if number > line and row != header}
    return _without_surplus(Table(where, header, line, body))


def to_numbers(cells: pd.DataFrame, where: object, *, blank: float | None = None) -> np.ndarray:
    """Return cells that are indexed by line number as finite floats, or name the one at fault.

    An empty cell becomes `blank`, if that is given. A comma is a decimal mark. A mark that may
    separate thousands is refused: 1,234 unless other cells show decimal commas, 1.234 if they do.
    """
    text = cells.to_numpy(dtype=object)
    values = np.array([parse_number(cell) for cell in text.flat]).reshape(text.shape)
    if commas := [cell for cell in text.flat if "," in cell]:
        doubtful = "," if all(map(_THOUSANDS.fullmatch, commas)) else "."
        grouped = [cell for cell in text.flat if doubtful in cell and _THOUSANDS.fullmatch(cell)]
        values[cells.isin(grouped).to_numpy()] = np.nan
    bad = ~np.isfinite(values)
    if blank is not None:
        values[text == ""] = blank
        bad &= text != ""
    if bad.any():
        row, column = np.argwhere(bad)[0]
        raise InputError(
            f"{where}, line {cells.index[row]}: {cells.columns[column]} is {text[row, column]!r}. "
            "Write a plain number, such as 1234.5."
        )
    return values


def to_ids(cells: pd.Series) -> pd.Series:
    """Return ids as text. A column of numbers that has a blank is often saved with 71.0 for 71."""
    return cells.str.replace(r"^(\d+)\.0$", r"\1", regex=True)


def to_seconds(cells: pd.Series) -> pd.Series:
    """Return times that have the year first as seconds since 1970, and NaN for a bare date."""
    start = r"^(\d{4})[-:/.](\d\d)[-:/.](\d\d)[ T](?=\d\d:\d\d)"
    text = cells.where(cells.str.match(start), "").str.replace(start, r"\1-\2-\3T", regex=True)
    times = pd.to_datetime(
        text.str.removesuffix(" UTC"), format="ISO8601", errors="coerce", utc=True
    )
    return (times - pd.Timestamp(0, tz="UTC")).dt.total_seconds()


def parse_number(text: str) -> float:
    """Return the number in a cell, which may have a decimal comma, or NaN if there is none."""
    try:
        return float(text)
    except ValueError:
        plain = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    try:
        return float(plain.replace(",", "."))
    except ValueError:
        return np.nan


def read_names(path: str | PathLike[str], *, header: bool = True) -> list[str]:
    """Return a list of names: one a line, all on one line, or a column of a table.

    With `header`, a list may start with a word such as ``class`` that is not one of its names.
    """
    if _suffix(path) in TABLE_SUFFIXES:
        rows = read_numbered_rows(path)
    else:
        lines = read_text(path).split("\n")
        separators = "[\t;,]" if sum(bool(line.strip()) for line in lines) == 1 else "\t"
        cells = {n: re.split(separators, line) for n, line in enumerate(lines, 1)}
        rows = rectangle(trimmed(cells), path)
    for line in list(rows)[:5] if header else []:
        table = Table(str(path), rows[line], line, {n: rows[n] for n in rows if n > line})
        places = table.places("name", *_NAME_HEADERS[:2]) or table.places(*_NAME_HEADERS)
        if places and (line - 1 not in rows or count_filled(rows[line]) > 1):
            return [name for name in table.column(table.one_of(places, "names")) if name]
    if len(rows) == 1:
        return [name for row in rows.values() for name in row if name]
    if _has_title(rows):
        logger.warning("%s: %r is taken for a title.", path, rows.pop(min(rows))[0])
    columns = list(zip(*rows.values(), strict=True))
    words = [cells for cells in columns if not all(cell.rstrip(".").isdigit() for cell in cells)]
    if len(words) > 1:
        logger.info("Read %s as a list: the names are in its first column of text.", path)
    return [name for name in next(iter(words or columns), ()) if name]


def write_table(frame: pd.DataFrame, path: str | PathLike[str]) -> None:
    """Write a CSV file in which no text is a formula to a spreadsheet.

    Text that starts like a formula gets an apostrophe in front, which the readers here remove.
    """
    safe = frame.rename(columns=as_text)
    for name in safe.select_dtypes(exclude=["number", "bool"]):
        safe[name] = safe[name].map(as_text)
    try:
        with atomic_write(Path(path)) as draft:
            safe.to_csv(draft, index=False, errors="backslashreplace")
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another.") from None


def _suffix(path: str | PathLike[str]) -> str:
    return Path(path).suffix.lower()


def _has_title(rows: Rows) -> bool:
    """Whether a list's first line is a heading: with a colon, or apart and unlike a name."""
    if len(rows) < 3:
        return False
    first, second, *_, last = rows
    set_apart = second > first + 1 and last - second == len(rows) - 2
    top = rows[first][0]
    unlike = _TITLE_WORDS.search(top) or (top[:1].isupper() and rows[second][0].islower())
    return top.endswith(":") or bool(set_apart and " " in top and unlike)


def _places_by_key(header: Sequence[str]) -> dict[str, list[int]]:
    places: dict[str, list[int]] = {}
    for place in compress(count(), header):
        places.setdefault(column_key(header[place]), []).append(place)
    return places


def _without_surplus(table: Table) -> Table:
    """Refuse a row that a separator within a cell has made longer than the header."""
    width, rows = len(table.header), table.rows
    longer = {line: row for line, row in rows.items() if len(row) > width}
    # A blank may be all that was pushed out, where the last column is blank in other rows.
    shifted = (
        bool(longer)
        and len(longer) < len(rows)
        and not any(row[-1] for row in rows.values() if len(row) == width)
        and any(len(row) == width for row in rows.values())
    )
    for line, row in longer.items():
        if any(row[width:]) or (shifted and row[width - 1]):
            raise InputError(
                f"{table.where}, line {line}: there are {len(row)} cells for {width} columns. "
                "Put a cell that holds the separator in quotation marks, or name every column."
            )
    return table


def _read(path: str | PathLike[str], columns: Columns, spaces: bool) -> tuple[str, Rows]:
    """Return what messages call a file's table, and its rows as long as they were written."""
    if _suffix(path) in _OTHER_WORKBOOKS:
        raise InputError(f"{path}: dkt cannot read this kind of workbook. Save it as .xlsx or CSV.")
    if _suffix(path) not in _WORKBOOKS:
        return str(path), trimmed(split_text(read_text(path), path, spaces))
    sheets = {title: sheet for title, sheet in visible_sheets(path).items() if any(sheet)}
    if not sheets:
        return str(path), {}
    title = _best_sheet(path, {title: sheet.rows for title, sheet in sheets.items()}, columns)
    where = f"{path}, sheet {title}" if len(sheets) > 1 else str(path)
    if cell := sheets[title].uncalculated:
        raise InputError(
            f"{where}: the formula in {cell} has no stored result. Open the workbook in a "
            "spreadsheet program, recalculate and save it; or write values in place of formulas."
        )
    return where, sheets[title].rows


def _best_sheet(path: object, sheets: Mapping[str, Rows], columns: Columns) -> str:
    """Return the title of the sheet that has the `columns`, or else of the largest."""
    titles, sheets = list(sheets), {title: rows for title, rows in sheets.items() if rows}
    if len(sheets) < 2:
        return next(iter(sheets), titles[0])
    named = {title: len(find_header(rows, columns)[1]) for title, rows in sheets.items()}
    best = max(
        sheets, key=lambda title: (named[title], sum(map(count_filled, sheets[title].values())))
    )
    tops = {title: _places_by_key(rows[min(rows)]).keys() for title, rows in sheets.items()}
    for title, rows in sheets.items():
        alike = named[title] > 1 if columns else 2 * len(tops[title] & tops[best]) > len(tops[best])
        if alike and len(rows) > 1 and rows != sheets[best]:
            raise InputError(
                f"{path} has such a table on the sheets {best!r} and {title!r}. "
                "Hide the sheet that is not meant, or join them."
            )
    logger.info("%s has several sheets, of which %r is read.", path, best)
    return best
