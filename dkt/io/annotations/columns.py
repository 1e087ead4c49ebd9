"""The columns of a table of boxes: the role of each, and the box that they give.

A column's name gives its role, or the user does. Where two columns could have one role, or could
give two different boxes, the table is refused.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, islice, pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from dkt.core.boxes import CORNERS
from dkt.core.errors import InputError
from dkt.core.text import choices, fold, some
from dkt.io.annotations.records import MAX_FRACTION, MISSING
from dkt.io.cells import Rows
from dkt.io.pictures import without_suffix
from dkt.io.tables import load_rows, parse_number, read_text, to_numbers, with_header

# What each role's column may be called, without case, spaces or punctuation; the best name first.
_NAMES = {
    "image": "image filename file imagename imagefilename imagefile imagepath filepath picture "
    "photo img imgname imgpath imageid video clip videoname imageurl url source",
    "path": "path",
    "folder": "relativepath folder subfolder directory dir",
    "frame": "frame framenumber framenum frameno frameid frameindex frameidx",
    "track": "id track trackid trackerid targetid objectid",
    "label": "label class category species classname labelname categoryname speciesname classlabel "
    "commonname scientificname vernacularname taxon objectclass cls classid categoryid labelid",
    "name": "name object objectname objecttype type tag animal",
    "score": "score confidence conf probability prob confidencescore detectionconfidence detconf",
    "flag": "flag notignored",
    "ignore": "ignore ignored isignore isignored",
    "difficult": "difficult isdifficult",
    "crowd": "crowd iscrowd isgroupof",
    "split": "split subset",
    "burst": "burst burstid seqid sequenceid eventid",
    "image_width": "imagewidth imgwidth imgw imagew framewidth originalwidth",
    "image_height": "imageheight imgheight imgh imageh frameheight originalheight",
}
# Those of the box itself, with the axis left out. Any may follow a word such as "bbox".
_SIDES = {
    "1": "{}min min{} {}tl tl{} {}topleft topleft{} {}start start{} {}corner {}upperleft",
    "2": "{}max max{} {}br br{} {}bottomright bottomright{} {}end end{}",
    "c": "c{} {}c {}centre {}center centre{} center{} {}mid mid{} {}cen {}ctr "
    "{}centroid centroid{} {}midpoint",
    "3": "{}tr tr{} {}topright topright{}",
    "4": "{}bl bl{} {}bottomleft bottomleft{}",
    "": "{}",
}
_SIDE_ROLES = {
    name.format(axis): f"c{axis}" if side == "c" else f"{axis}{side}"
    for side, names in _SIDES.items()
    for name in names.split()
    for axis in "xy"
} | {"left": "x1", "top": "y1", "right": "x2", "bottom": "y2", "xleft": "x1", "ytop": "y1"}
_SIDE_ROLES |= {"xright": "x2", "ybottom": "y2", "w": "w", "h": "h", "width": "w", "height": "h"}
IMAGE_RANKS = {name: rank for rank, name in enumerate(_NAMES["image"].split())}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
_SIDE = re.compile(
    r"(?P<before>norm(?:ali[sz]ed)?|rel(?:ative)?)?(?P<box>boundingbox|bndbox|bbox|box|bb|rect|roi)?"
    r"(?P<side>.+?)(?:coord(?:inate)?)?(?:(?<!m)in)?"
    r"(?P<unit>%|percent(?:age)?|pct|norm(?:ali[sz]ed)?|rel(?:ative)?|frac(?:tions?)?|px|pixels?)?"
)
_AXES = {"width": "height", "w": "h", "x": "y"}
_CONVENTION = re.compile("unit|format|mode$|origin$|anchor|coord")
_UNUSUAL = re.compile("%|percent|cxcy|cent(er|re)|bottom.?left|lower.?left", re.IGNORECASE)
_OPTION = "as the option ending in -columns"
ROLES: tuple[str, ...] = (
    *("image", "folder", "frame", "label", "score", "ignore", "crowd", "split", "burst", "angle"),
    *(*CORNERS, "cx", "cy", "w", "h", "xywh", "xyxy", "flag"),
)
"""The roles for which a user may name a column."""


class Geometry(NamedTuple):
    """The boxes of a table, and how it gives them."""

    corners: np.ndarray
    """Those of each row, or NaN."""
    note: str
    fractions: bool | None = None
    has_sizes: bool = False
    maybe_centres: bool = False


class BoxTable:
    """A table's columns, and the role of each."""

    def __init__(self, file: str, given: Mapping[str, str]) -> None:
        rows, wanted = rows_of(file), set(map(_key, given.values())) - {""}
        line = max(
            islice(rows, 50),
            key=lambda line: sum(bool(_role(c)) or _key(c) in wanted for c in set(rows[line])),
        )
        plain = with_header(file, rows, line)
        self.file, self.given, self.line = file, given, line
        self.header, self.rows, self.filled = plain.header, plain.rows, plain.filled
        self.keys = list(map(_key, self.header))
        self.used: dict[str, int] = {}
        named = {role: self.place(name) for role, name in given.items() if name}
        self.roles: dict[str, list[int]] = defaultdict(list, {r: [p] for r, p in named.items()})
        for place, name in enumerate(self.header):
            if place not in named.values() and (role := _role(name)) not in given:
                self.roles[role].append(place)

    def place(self, name: str) -> int:
        """Return where the column of a name is."""
        for spelling in str, fold, _key:
            found = [n for n, cell in enumerate(self.header) if spelling(cell) == spelling(name)]
            if len(found) == 1:
                return found[0]
        raise InputError(
            f"{self.file} needs one column named {name}. It has: {choices(name, self.header)}."
        )

    def cells(self, place: int, most: int | None = None) -> list[str]:
        """Return a column's cells, or the first `most` of them."""
        return [row[place] if place < len(row) else "" for row in islice(self.rows.values(), most)]

    def numbers(self, places: Sequence[int]) -> np.ndarray:
        """Return columns as numbers, with NaN where there is none."""
        columns = (["" if c.lower() in MISSING else c for c in self.cells(p)] for p in places)
        rows = list(zip(*columns, strict=True))
        cells = pd.DataFrame(rows, list(self.rows), [self.header[p] for p in places], dtype=object)
        return to_numbers(cells, self.file, blank=np.nan)

    def is_numeric(self, place: int) -> bool:
        """Whether a column starts with nothing but numbers and blanks."""
        return all(not cell or math.isfinite(parse_number(cell)) for cell in self.cells(place, 200))

    def is_measure(self, place: int) -> bool:
        """Whether a column has numbers that are not whole, which no class is."""
        return any(parse_number(cell) % 1 > 0 for cell in self.cells(place, 200) if cell)

    def names_files(self, place: int) -> bool:
        """Whether a column has names of photos or clips."""
        return any(without_suffix(cell) != cell for cell in self.cells(place, 20))

    def one(self, role: str, places: Sequence[int] | None = None, note: bool = True) -> int | None:
        """Return the column with a role, if there is one. Several have to be alike."""
        places = self.roles[role] if places is None else places
        places = [place for place in places if place in self.filled] or places[:1]
        columns = ([*map(fold, self.cells(place))] for place in places if len(places) > 1)
        if any(first != second for first, second in pairwise(columns)):
            names = [self.header[place] for place in places]
            raise InputError(
                f"{self.file}: the {role} could be in any of the columns {some(names)}. "
                f"Give one, such as {role}={names[-1]}, {_OPTION}."
            )
        if places and note:
            self.used[role] = places[0]
        return next(iter(places), None)

    def column(self, role: str) -> list[str]:
        """Return the cells of the column with a role, or empty ones."""
        place = self.used[role] if role in self.used else self.one(role)
        return [""] * len(self.rows) if place is None else self.cells(place)

    def values(self, role: str) -> np.ndarray:
        """Return the numbers in the column with a role, or NaN for each row."""
        place = self.one(role)
        return np.full(len(self.rows), np.nan) if place is None else self.numbers([place])[:, 0]

    def doubt(self, role: str, places: Sequence[int]) -> None:
        """Refuse the table if it has `places` that may have a role, and the user has not said."""
        if places and role not in self.given:
            names = [self.header[place] for place in places]
            meaning = " (degrees about the centre)" if role == "angle" else ""
            raise InputError(
                f"{self.file}: dkt cannot tell whether {some(names)} holds the {role}{meaning}. "
                f"Give {role}={names[0]}, or {role}= if there is none, {_OPTION}."
            )


def rows_of(file: str) -> Rows:
    """Return the rows of a table, or of its sheet of boxes. Spaces separate if nothing does."""
    rows = load_rows(file, {role: [role] for role in _SIDE_ROLES})[1]
    if all(len(row) == 1 for row in rows.values()):
        rows = {line: row[0].split() for line, row in rows.items()}
    if min(rows) > 1 and ".xls" not in file[-5:].lower() and not has_header(rows):
        return ({1: header} if (header := commented_header(read_text(file))) else {}) | rows
    return rows


def commented_header(text: str) -> list[str]:
    """Return the header that a text has as its first comment, as NumPy writes it, if any."""
    first = text.lstrip().partition("\n")[0]
    names = re.split(r"\s*[,;\t]\s*" if re.search("[,;\t]", first) else " +", first.strip("# "))
    return names if first.startswith("#") and is_header(names) else []


def has_header(rows: Rows) -> bool:
    """Whether one of the top rows names the sides of a box."""
    return any(map(is_header, islice(rows.values(), 50)))


def is_header(row: Sequence[str]) -> bool:
    """Whether a row names the sides of a box."""
    return len({role for cell in row if (role := _role(cell)) and role not in _NAMES}) >= 3


def _key(name: str) -> str:
    """Return a name without case, spaces and punctuation. What is in brackets counts."""
    return re.sub(r"[^\w%]|_", "", re.sub(r"\b0 ?(-|\.\.|to) ?1\b", "norm", fold(name)))


def _role(name: str) -> str:
    """Return the role that a column's name gives it, or nothing. A numbered corner is a point."""
    key = _key(name)
    side = match["side"] if (match := _SIDE.fullmatch(key)) else ""
    side = re.sub(r"^(?:p|pt|point|corner)(\d+)([xy])$", r"\2\1", side)
    if re.fullmatch(r"[xy]\d{1,2}", side):
        return f"point {side}"
    plain = _key(re.sub(r"\(.*\)|\[.*\]", "", name))
    return _SIDE_ROLES.get(side) or _ROLES.get(key) or _ROLES.get(plain, "")


def read_geometry(table: BoxTable) -> Geometry:
    """Return the boxes. If several sets of columns give them, all have to agree."""
    if packed := [role for role in ("xywh", "xyxy") if table.given.get(role)]:
        return Geometry(_unpacked(table, packed[0]), "the box is in one cell")
    if not (ways := _ways(table)):
        lists = [name for name in table.header if _key(name) in ("bbox", "box", "boundingbox")]
        remedy = f"xywh={lists[0]} or xyxy={lists[0]}" if lists else "x1=NAME,y1=NAME,w=NAME,h=NAME"
        raise InputError(
            f"{table.file} needs the columns x1, y1, x2 and y2, or a corner or centre with w and "
            f"h. Line {table.line} has: {some(table.header, 12)}. Give {remedy} {_OPTION}."
        )
    (kind, places), *others = ways
    values, fractions = _values(table, places)
    small = np.nanmax(values, initial=0) <= MAX_FRACTION and np.nansum(values % 1) > 0
    unsaid = kind == "plain" and not others
    if kind == "plain":
        doubtful = unsaid and small and _unit(table.header[places[0]]) != "%"
        kind = _corner_or_centre(table, places, values) if doubtful else "corner"
    corners, names = _as_corners(kind, values), some((table.header[p] for p in places), 8)
    for other, its in others:
        readings = ("corner", "centre") if other == "plain" else (other,)
        gaps = (abs(_as_corners(way, _values(table, its)[0]) - corners) for way in readings)
        if all((gap > (0.01 if small else 1.01)).any() for gap in gaps):
            raise InputError(
                f"{table.file} gives one box by {names} and another by "
                f"{some((table.header[place] for place in its), 8)}. Name the four columns that "
                f"count, as in x1=NAME,y1=NAME,w=NAME,h=NAME, {_OPTION}."
            )
    if not any(table.given.get(role) for role in _SIDE_ROLES.values()):
        _refuse_other_meanings(table, values if kind != "points" else None)
    _find_picture_size(table, {place for _, its in ways for place in its}, corners)
    note = f"{kind if kind == 'points' else kind + ' and size'} from {names}"
    return Geometry(corners, note, fractions, kind != "points", unsaid and not small)


def _refuse_other_meanings(table: BoxTable, boxes: np.ndarray | None) -> None:
    """Refuse columns without a role that state a unit, or fit in the x, y, w, h of `boxes`."""
    unknown = {table.keys[place]: place for place in table.roles[""] if place in table.filled}
    for key, place in islice(unknown.items(), 200):
        name, pair = table.header[place], [place, unknown.get(_other_axis(key), place)]
        if _CONVENTION.search(key) and any(map(_UNUSUAL.match, table.cells(place))):
            raise InputError(
                f"{table.file}: {name} says what the numbers mean. Remove it, and say that in "
                "their header, as in x (centre) or x (%)."
            )
        if boxes is not None and pair[0] != pair[1] and all(map(table.is_numeric, pair)):
            sizes = table.numbers(pair)
            fits = (sizes > 0) & (boxes[:, :2] + sizes <= 1.02 * boxes[:, 2:4])
            if fits.any() and (fits | np.isnan(boxes[:, :2])).all():
                raise InputError(
                    f"{table.file}: the width and height may be the picture's, and {name} the "
                    f"box's. Name the box's, as in w={name},h={table.header[pair[1]]}, {_OPTION}."
                )


def _other_axis(key: str) -> str:
    return re.sub(r"width|^[wx]|[wx]$", lambda m: _AXES[m[0]], key, count=1)


def _find_picture_size(table: BoxTable, taken: set[int], corners: np.ndarray) -> None:
    """Take a width or height that is not the box's for the picture's, if the boxes fit in it."""
    for side, role, far in (
        ("w", "image_width", corners[:, 2]),
        ("h", "image_height", corners[:, 3]),
    ):
        spare = [place for place in table.roles[side] if place not in taken][:1]
        if spare and not table.roles[role] and table.is_numeric(spare[0]):
            table.roles[role] = [] if (table.numbers(spare)[:, 0] < far / 1.05).any() else spare


def _ways(table: BoxTable) -> list[tuple[str, list[int]]]:
    """Return each set of columns that gives a box: points, or a place and a size."""
    roles = table.roles
    named = {roles[role][0] for role in _SIDE_ROLES.values() if table.given.get(role)}

    def pairs(x: str, y: str) -> list[list[int]]:
        if len(roles[x]) != len(roles[y]):
            table.one(x, note=False)
            table.one(y, note=False)
        xs, ys = (sorted(roles[role], key=lambda p: table.keys[p]) for role in (x, y))
        return [list(pair) for pair in zip(xs, ys, strict=False)]

    near, far, plain = pairs("x1", "y1"), pairs("x2", "y2"), pairs("x", "y")
    numbered = {int(role[7:]): None for role in roles if role.startswith("point ")}
    points = {n: pairs(f"point x{n}", f"point y{n}") for n in sorted(numbered)}
    if not named and any(len(point) != 1 for point in points.values()):
        odd = [name for name in table.header if _role(name).startswith("point ")]
        raise InputError(
            f"{table.file}: the columns {some(odd, 12)} do not pair up as points. Name those of "
            f"the box, as in x1=NAME,y1=NAME,x2=NAME,y2=NAME, {_OPTION}."
        )
    ways = []
    if len(points) > 2:
        ways.append(("points", [place for pair in points.values() for p in pair for place in p]))
    else:
        for n, point in points.items():
            (far if n > 1 or n > min(points) else near).extend(point)
    rest = [] if named else [*chain(*pairs("x3", "y3"), *pairs("x4", "y4"))]
    ways += [("points", first + second + rest) for first in near or plain for second in far]
    anchors = {"corner": near, "centre": pairs("cx", "cy"), "plain": plain}
    if (far and not near) or ("z" in table.keys and near):
        del anchors["plain"]  # They are the first corner, or MOT's place in the world.
    sizes = pairs("w", "h")
    bare = [s for s in sizes if table.keys[s[0]].startswith("width") and s[0] not in named]
    if (ways and not named) or len(sizes) > len(bare):  # A bare width is then the picture's.
        own = [size for size in sizes if size not in bare]
        too_small = (
            s for s in bare if not ways and (table.numbers(s) < table.numbers(own[0])).any()
        )
        sizes = [*own, *too_small]
    ways += [(kind, at + size) for kind, ats in anchors.items() for at in ats for size in sizes]
    ways = [way for way in ways if named <= set(way[1])]
    return ways[:1] if named else ways


def _unit(name: str) -> str:
    """Return the unit that a column's name states: ``%``, ``px``, ``1`` or nothing."""
    match = _SIDE.fullmatch(_key(name))
    word = (match["unit"] or match["before"] or "") if match else ""
    return "%" if word[:2] in ("%", "pe", "pc") else "px" if word[:1] == "p" else word and "1"


def _values(table: BoxTable, places: Sequence[int]) -> tuple[np.ndarray, bool | None]:
    """Return the numbers of a box, and whether their names say that they are fractions."""
    values = table.numbers(places)
    units = {_unit(table.header[place]) for place in places}
    if len(units - {"px"}) > 1 or ("px" in units and units & {"%", "1"}):
        names = some((table.header[place] for place in places), 8)
        raise InputError(f"{table.file}: {names} are in different units. Give all in one.")
    absent = np.isnan(values[:, :4])
    if (partly := absent.any(axis=1) & ~absent.all(axis=1)).any():
        row = int(np.argmax(partly))
        raise InputError(
            f"{table.file}, line {list(table.rows)[row]}: "
            f"{table.header[places[int(np.argmax(absent[row]))]]} is missing. Fill in the box."
        )
    return values / (100 if "%" in units else 1), None if units == {""} else "px" not in units


def _as_corners(kind: str, values: np.ndarray) -> np.ndarray:
    if kind == "points":
        points = values.reshape(len(values), values.shape[1] // 2, 2)
        return np.hstack([np.fmin.reduce(points, axis=1), np.fmax.reduce(points, axis=1)])
    near = values[:, :2] - (values[:, 2:4] / 2 if kind == "centre" else 0)
    return np.hstack([near, near + values[:, 2:4]])


def _corner_or_centre(table: BoxTable, places: list[int], values: np.ndarray) -> str:
    """Tell what fractions called x and y are, by which reading keeps the boxes in the picture."""
    readings = {way: _as_corners(way, values) for way in ("corner", "centre")}
    fitting = [way for way, box in readings.items() if not (abs(box - 0.5) > 0.52).any()]
    x, y = (table.header[place] for place in places[:2])
    if len(fitting) == 1:
        return fitting[0]
    if _key(x) != "x" and "box" in _key(x):
        return "corner"
    raise InputError(
        f"{table.file}: the fractions {x} and {y} may be each box's centre, as in YOLO, or its "
        f"corner. Give cx={x},cy={y} or x1={x},y1={y} {_OPTION}."
    )


def _unpacked(table: BoxTable, role: str) -> np.ndarray:
    """Return the corners of boxes that are written like ``[10, 20, 30, 40]`` in one cell."""
    rows = []
    for line, cell in zip(table.rows, table.column(role), strict=True):
        values = [parse_number(part) for part in re.findall(r"[^\s,;\[\]()]+", cell)]
        if values and not (len(values) == 4 and np.isfinite(values).all()):
            raise InputError(f"{table.file}, line {line}: {cell[:40]!r} is not four numbers.")
        rows.append(values or [np.nan] * 4)
    return _as_corners("corner" if role == "xywh" else "points", np.reshape(rows, (-1, 4)))
