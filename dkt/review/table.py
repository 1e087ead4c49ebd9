"""The table of a classification review. Lines that are not labelled again stay as they were."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from ftfy import guess_bytes

from dkt.classify.suggest import relative_paths
from dkt.core.errors import InputError
from dkt.core.text import fold, some, tidy
from dkt.io.cells import as_text, split_text
from dkt.io.images import is_image_name
from dkt.io.label_files import open_labels
from dkt.io.label_tables import LabelTable, read_label_table
from dkt.io.labels import LABEL_HEADERS, PATH_HEADERS, refuse_several, several_labels, without_marks
from dkt.io.namesakes import match_paths
from dkt.io.paths import FileRef, is_file, is_url, read_bytes
from dkt.io.tables import Table, read_text
from dkt.review.label_file import LabelFile, State, is_same_place, mark_of

FIELDS = "label", "decision", "guess", "reason"
BLANK: State = dict.fromkeys(FIELDS, "")

_OWN = {field: f"dkt_{field}" for field in ("decision", "guess", "reason", "checksum")}
_NEEDS_QUOTES = re.compile(r'[\t;|,"\n]')


class Photos(NamedTuple):
    """A pool's photos: their `names` within its `root`, `paths` from the table, and `files`."""

    root: str
    names: Sequence[str]
    paths: Sequence[str]
    files: Sequence[FileRef]


class Sheet:
    """The text of a table, in which cells can be set and rows added, in the table's own style.

    Rows go by the numbers of the lines on which they ended when it was read.
    """

    def __init__(self, path: Path, table: Table | None) -> None:
        self.separator = "\t" if path.suffix.lower() == ".tsv" else ","
        self.encoding, self.start, self.newline = "utf-8", "", "\n"
        self.header, self.top = ["path", "label"], 0
        self.cells: dict[int, list[str]] = {}
        self.lines, self.tail = {0: self._joined(self.header)}, [""]
        if table:
            self._take(path, table)
        self.last = max(self.lines)

    def _take(self, path: Path, table: Table) -> None:
        raw, self.encoding = guess_bytes(read_bytes(path))
        self.start, self.newline = "\ufeff" * (raw[:1] == "\ufeff"), "\r\n" if "\r" in raw else "\n"
        lines = (text := read_text(path)).split("\n")
        cells, first = split_text(text, path, False), table.line or min(table.rows)
        if len(cells[first]) < len(table.rows.get(first, table.header)):
            raise InputError(f"{path} has columns between spaces. Save it as CSV.")
        end = max(table.rows, default=first)
        self.lines, self.tail = {}, lines[end:] or [""]
        for number, line in enumerate(lines[:end], 1):
            if number == first and not table.line:
                self.lines[0] = ""
            breaks = sum(cell.count("\n") for cell in cells.get(number, ()))
            above = [self.lines.pop(n) for n in range(number - breaks, number)]
            self.lines[number] = "\n".join([*above, line])
        outside = re.sub(r'"[^"]*"', "", self.lines[first])
        fitting = (mark for mark in ",;\t|" if outside.count(mark) == len(cells[first]) - 1)
        self.separator = next(fitting, self.separator)
        self.cells = {number: cells[number] for number in table.rows}
        self.header, self.top = list(table.header), table.line
        if not table.line:
            self.lines[0] = self._joined(self.header)

    def add_columns(self, names: Sequence[str]) -> None:
        """Put empty columns at the right."""
        width, blanks = len(self.header), [""] * len(names)
        self.header += names
        self.lines[self.top] += self.separator + self._joined(names)
        for row, cells in self.cells.items():
            self.cells[row] = [*cells, *[""] * width][:width] + blanks
            if len(cells) == width:
                self.lines[row] += self.separator * len(names)
            else:
                self.lines[row] = self._joined(self.cells[row])

    def set(self, row: int | None, values: Mapping[int, str]) -> int:
        """Set cells of a `row` by their places, or of a new one. Return the row."""
        if row is None:
            row = self.last = self.last + 1
        cells = self.cells.setdefault(row, [])
        cells += [""] * (len(self.header) - len(cells))
        for place, value in values.items():
            cells[place] = str(as_text(value))
        self.lines[row] = self._joined(cells)
        return row

    def remove(self, row: int) -> None:
        """Take out a row."""
        del self.lines[row], self.cells[row]

    def content(self) -> bytes:
        """Return it in its own encoding, or else in the UTF-8 that spreadsheets know."""
        text = "\n".join([*self.lines.values(), *self.tail]).replace("\n", self.newline)
        try:
            return (self.start + text).encode(self.encoding)
        except UnicodeEncodeError:
            return text.encode("utf-8-sig", "backslashreplace")

    def _joined(self, cells: Iterable[str]) -> str:
        def quoted(cell: str) -> str:
            is_plain = not (_NEEDS_QUOTES.search(cell) or cell.startswith(("#", "```")))
            return cell if is_plain else '"' + cell.replace('"', '""') + '"'

        return self.separator.join(map(quoted, cells))


class LabelsTable(LabelFile):
    """A ``path,label`` table. A key is a path from its folder, and a state has the `FIELDS`.

    Attributes
    ----------
    places
        The place in the pool of each of the pool's keys.
    needs_pool
        Whether rows name photos from the pool's folder, so that ``train`` needs that too.
    label_column
        The column that ``train`` has to be told, if any.
    """

    def __init__(
        self, path: Path, pool: Photos, declared: Iterable[str], label_column: str | None
    ) -> None:
        if path.suffix.lower() not in (".csv", ".tsv", ".txt"):
            raise InputError(f"The labels are a CSV file. Give --out such a name, not {path}.")
        self.pool, self.label_column, self.needs_pool = pool, label_column, False
        self.places = {key: place for place, key in enumerate(pool.paths)}
        self._mark = cache(lambda key: mark_of(self.file_of(key)))
        super().__init__(path, declared)

    def knows(self, key: str) -> bool:
        return key in self.places

    def file_of(self, key: str) -> FileRef:
        """Return where a photo is."""
        if key in self.places:
            return self.pool.files[self.places[key]]
        return key if is_url(key) else str(self.path.parent / key)

    def check_name(self, name: str) -> None:
        if as_classes([name]) != [name] or several_labels([name]):
            raise InputError(
                f"Training does not take {name!r} for the name of a class. Choose another, such "
                "as 'other', or skip the photo."
            )
        try:
            refuse_several([name, *self.counts], self.path)
        except InputError:
            raise InputError(
                f"With {name!r}, one name would list two classes. Choose another."
            ) from None

    def _labels(self) -> Iterable[str]:
        return filter(None, (state["label"] for state in self.states.values()))

    def _renamed(self, state: State, names: Mapping[str, str]) -> State:
        return state | {
            field: names.get(state[field], state[field]) for field in ("label", "guess")
        }

    def _content(self) -> bytes:
        return self._sheet.content()

    def _put(self, key: str, state: State | None) -> None:
        old, rows = self.states.get(key, BLANK), self._rows.pop(key, [])
        if state is None:
            self.states.pop(key, None)
            for row in rows:
                self._sheet.remove(row)
            return
        values = {field: state[field] for field in FIELDS if state[field] != old[field]}
        if "decision" in values:
            values["checksum"] = state["decision"] and self._mark(key)
        if not rows:
            is_bare = self.needs_pool and self.knows(key)
            values["path"] = self.pool.names[self.places[key]] if is_bare else key
        cells = {self._columns[field]: value for field, value in values.items()}
        self._rows[key] = [self._sheet.set(row, cells) for row in rows] or [
            self._sheet.set(None, cells)
        ]
        self.states[key] = state

    def _read(self) -> None:
        table = None if self.is_blank else open_labels(self.path, self.label_column)[0]
        read = self._read_labels() if table and table.rows else None
        sheet = Sheet(self.path, table)
        table = table or Table(str(self.path), list(sheet.header), 0, {})
        path_place, paths = self._path_column(table, read)
        columns = {"path": path_place, "label": self._label_place(table, read)}
        columns |= {field: table.find(name) for field, name in _OWN.items()}
        if lacking := [field for field, place in columns.items() if place is None]:
            sheet.add_columns([_OWN.get(field, field) for field in lacking])
        added = {field: n for n, field in enumerate(lacking, len(sheet.header) - len(lacking))}
        self._columns = {field: place or 0 for field, place in columns.items()} | added

        own = {field: table.get(name) for field, name in _OWN.items()}
        keys = self._keys(paths[paths != ""].to_dict(), own["checksum"].to_dict(), sheet)
        values: list[Iterable[str]] = [
            read.rows["label"] if read else [],
            *(own[field] for field in FIELDS[1:]),
        ]
        self._sheet, self.states = sheet, {}
        self._rows: dict[str, list[int]] = {}
        for row, *cells in zip(table.rows, *values, strict=True):
            if key := keys.get(row):
                self._rows.setdefault(key, []).append(row)
                if not self.states.get(key, BLANK)["label"]:
                    self.states[key] = dict(zip(FIELDS, cells, strict=True))

    def _read_labels(self) -> LabelTable:
        remedy = "Choose another --out, and give this file as --labelled."
        try:
            read = read_label_table(self.path, label_column=self.label_column)
        except InputError as error:
            if "lists several classes" not in str(error):
                raise
            cause = str(error).partition(" Pass --multi-label")[0]
            raise InputError(
                f"{cause} A review gives each photo one. Choose another --out."
            ) from None
        if read.is_export:
            raise InputError(f"{self.path} is an export of {read.format}'s. {remedy}")
        return read

    def _label_place(self, table: Table, read: LabelTable | None) -> int | None:
        if self.label_column and self.label_column != "label":
            return table.named(self.label_column)
        if not read or read.label_source.startswith("no column"):
            return table.find(*LABEL_HEADERS)
        named = (
            n for n, name in enumerate(table.header) if read.label_source.startswith(repr(name))
        )
        if (place := next(named, None)) is None:
            raise InputError(
                f"{self.path} has its labels in {read.label_source}. Choose another --out, and "
                "give this file as --labelled."
            )
        if len(table.filled.intersection(table.places(*LABEL_HEADERS))) > 1:
            self.label_column = table.header[place]  # the others will stop agreeing with it
        return place

    def _path_column(self, table: Table, read: LabelTable | None) -> tuple[int | None, pd.Series]:
        self._is_joined = False
        if not read or not read.paths:
            return table.find(*PATH_HEADERS), table.get()
        name = max(read.paths, key=lambda name: sum(map(is_image_name, read.paths[name])))
        self._is_joined = name.startswith("folder + ")
        return table.header.index(name.removeprefix("folder + ")), read.paths[name]

    def _keys(self, paths: dict[int, str], marks: dict[int, str], sheet: Sheet) -> dict[int, str]:
        """Return the key of each row, and mend the paths of the photos that have moved."""
        keys = {row: self._tidied.get(path, "") for row, path in paths.items()}
        others = {row: paths[row] for row, key in keys.items() if not key}
        files = [p if is_url(p) else posixpath.join(self.path.parent, p) for p in others.values()]
        absent = {}
        for row, file, key in zip(others, files, relative_paths(files, self.path), strict=True):
            keys[row] = self._tidied.get(key, key)
            if not (self.knows(keys[row]) or is_url(file) or is_file(file)):
                absent[row] = others[row]
        found, are_bare = self._seek(absent, marks)
        # A path that stands in two columns is not mended.
        are_bare |= bool(found) and self._is_joined
        self.needs_pool = are_bare or not all(isinstance(f, str) for f in self.pool.files)
        taken = set(keys.values())
        found = {row: key for row, key in found.items() if self.needs_pool or key not in taken}
        for row, key in {} if self.needs_pool else found.items():
            sheet.set(row, {self._columns["path"]: key})
            self._moved += 1
        if lost := [path for row, path in absent.items() if row not in found]:
            notice = f"{len(lost):,} of the rows name no photo that is here: {some(lost, 3)}."
            self.notices += [notice] * (notice not in self.notices)
        return keys | found

    def _seek(self, absent: dict[int, str], marks: dict[int, str]) -> tuple[dict[int, str], bool]:
        """Return the pool's keys for paths that lead nowhere, and whether some start in the pool.

        Cameras repeat their names. So a photo that has moved is known by its checksum, or if it has
        none, by its own name and its folder's.
        """
        found, are_bare = {}, False
        names = match_paths(absent.values(), self.pool.names, self.pool.root) if absent else []
        keys = dict(zip(self.pool.names, self.pool.paths, strict=True)) if absent else {}
        for (row, path), name in zip(absent.items(), names, strict=True):
            likely = [keys[name]] if name else []
            if marks[row]:
                namesakes = (*likely, *self._namesakes.get(fold(posixpath.basename(path)), ()))
                likely = [next((key for key in namesakes if self._mark(key) == marks[row]), "")]
            elif name and path.count("/") <= name.count("/"):
                are_bare = True
            elif name and not is_same_place(path, f"{self.pool.root}/{name}"):
                continue
            if any(likely):
                found[row] = likely[0]
        return found, are_bare

    @cached_property
    def _tidied(self) -> dict[str, str]:
        """The pool's keys, by what is left of them when a table is read."""
        return {tidy(key): key for key in self.places}

    @cached_property
    def _namesakes(self) -> dict[str, list[str]]:
        keys = defaultdict(list)
        for key in self.places:
            keys[fold(posixpath.basename(key))].append(key)
        return keys


def as_classes(names: Sequence[str]) -> list[str]:
    """Return classes under names that a table can hold. In one, ``unknown`` means no label."""
    pairs = zip(names, without_marks(names, "The classes"), strict=True)
    return [name if kept and fold(name) != "none" else f"{name} (class)" for name, kept in pairs]
