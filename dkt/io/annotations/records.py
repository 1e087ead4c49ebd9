"""What every format's reader is asked and gives back, before any picture has been found."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dkt.core.errors import InputError
from dkt.core.text import fold, some
from dkt.io.tables import parse_number

EVERY_CLASS = ""
"""The label of a region in which no class was labelled."""
NO_OBJECT = ("empty", "blank", "none", "nothing", "background", "negative")
"""What labellers write in place of a class, on a picture that they found empty."""
MISSING = ("", "na", "n/a", "nan", "null", "<na>", "#n/a")
"""What tables hold in place of a value."""
MAX_FRACTION = 1.5
"""A fraction may lie past the picture's edge, but a number above this is in pixels."""
MAX_FRAME = 10**9
"""The end of a range of frames that lasts as long as its clip."""

_FLAGS = ("iscrowd", "difficult", "ignore")
_SPLIT_ALIASES = {"valid": "val", "validation": "val", "training": "train", "testing": "test"}

Record = dict[str, Any]
Names = tuple[str, ...]
"""What a photo or clip may be called, the most trusted first. Extensions do not matter."""


@dataclass(frozen=True)
class Request:
    """Which labels to read."""

    path: str
    """The file or folder that the user named."""
    files: Sequence[str]
    """That file, or every file in that folder."""
    split: str | None = None
    reference: str | None = None
    """COCO ground truth that explains the ids in a list of results."""
    format: str | None = None
    """The format, if the user named it."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The column that the user named for a role. An empty name says that there is none."""

    def with_suffix(self, *suffixes: str) -> list[str]:
        """Return the files of one kind. A file that the user named counts whatever its name."""
        return [f for f in self.files if f == self.path or f.lower().endswith(suffixes)]

    def in_split(self, files: Sequence[str]) -> list[str]:
        """Return the files that have the split as a word of their name, or of a folder's."""
        if self.split is None:
            return list(files)
        split = _words(self.split)
        inside = {file: file[len(self.path) :] or base_name(file) for file in files}
        exact = [f for f in files if split in map(_words, inside[f].rpartition(".")[0].split("/"))]
        if chosen := exact or [file for file in files if split in _words(inside[file])]:
            return chosen
        raise InputError(f"{self.path} has no split {self.split!r}. Its labels: {some(files)}.")

    def is_split(self, name: str) -> bool:
        """Whether a name is that of the split, however it is spelt."""
        return _words(name) == _words(self.split or "")

    def one_of(self, files: Sequence[str]) -> str:
        """Return the file to read, for a format that keeps a whole set in one."""
        chosen = self.in_split(files)
        if len(chosen) != 1:
            raise InputError(
                f"{self.path} holds {len(chosen)} sets of labels: {some(chosen)}. "
                "Name one file, or a split."
            )
        return chosen[0]


class Box(NamedTuple):
    """A row of `BoxSet.boxes` without its picture. Its corners may still be swapped."""

    label: str
    x1: float
    y1: float
    x2: float
    y2: float
    score: float = math.nan
    ignore: bool = False
    crowd: bool = False


class Mark(NamedTuple):
    """An object that is labelled without a box: by a point, or somewhere in the picture."""

    label: str
    x: float = math.nan
    y: float = math.nan


@dataclass(frozen=True)
class Entry:
    """One picture that somebody labelled, as a file describes it."""

    names: Names
    frame: int | None = None
    size: tuple[float, float] | None = None
    """The width and height that the file claims."""
    boxes: list[Box] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    burst: str = ""
    steering: str = ""
    tracks: list[float] = field(default_factory=list)
    """The ids of the objects on a frame. A negative one is none."""

    def add(self, shapes: Iterable[Box | Mark]) -> "Entry":
        """Take in boxes and marks, and return the entry."""
        for shape in shapes:
            if isinstance(shape, Box):
                self.boxes.append(shape)
            else:
                self.marks.append(shape)
        return self


@dataclass(frozen=True)
class Labels:
    """All that a reader found."""

    path: str
    """The file or folder that was read. Pictures are looked for near it."""
    entries: Sequence[Entry]
    declared: tuple[str, ...] = ()
    nameless: bool = False
    fractions: bool | None = None
    """Whether corners are fractions of the picture's size. None leaves that to their values."""
    maybe_centres: bool = False
    """Whether nothing but custom says that each box was given by its corner."""
    spans: Mapping[Names, Sequence[range] | None] = field(default_factory=dict)
    """The frames of each clip that were labelled, with a box or not. None: as its boxes show."""
    whole_folders: bool | None = False
    """Whether photos beside the labelled ones are empty. None: unless labelling stopped there."""
    unlabelled: Sequence[str] = ()
    """Pictures that the file lists, but says nothing of."""
    thresholds: Mapping[str, float] = field(default_factory=dict)
    notes: Sequence[str] = ()
    """How the file was understood, a few words each."""
    is_own: bool = False
    """Whether dkt's review wrote the file."""


def around(label: str, points: Sequence[Sequence[float]] | np.ndarray) -> Box:
    """Return the upright box around some points."""
    xs, ys = zip(*points, strict=True)
    return Box(label, min(xs), min(ys), max(xs), max(ys))


def turned(box: Box, degrees: float, where: str, *, ellipse: bool = False) -> Box:
    """Return the upright box around a box, or the `ellipse` in it, once turned about its centre."""
    if not degrees:
        return box
    if max(box[1:5]) <= MAX_FRACTION:
        raise InputError(f"{where}: a rotated box has to be in pixels, not in fractions.")
    cos, sin = (abs(f(math.radians(degrees))) for f in (math.cos, math.sin))
    a, b = abs(box.x2 - box.x1) / 2, abs(box.y2 - box.y1) / 2
    reach = math.hypot if ellipse else lambda *terms: sum(terms)
    across, down = reach(a * cos, b * sin), reach(a * sin, b * cos)
    x, y = (box.x1 + box.x2) / 2, (box.y1 + box.y2) / 2
    return box._replace(x1=x - across, y1=y - down, x2=x + across, y2=y + down)


def region(x1: float, y1: float, x2: float, y2: float) -> Box:
    """Return a region to be ignored for every class."""
    return Box(EVERY_CLASS, x1, y1, x2, y2, ignore=True, crowd=True)


def flagged(box: Box, fields: Mapping[str, Any], where: str) -> Box:
    """Return a box that is ignored if its `fields` say ``iscrowd``, ``difficult`` or ``ignore``."""
    said = [key for key in _FLAGS if fields.get(key) and flag(fields[key], where, key)]
    crowd = "iscrowd" in said and "difficult" not in said
    return box._replace(ignore=True, crowd=crowd) if said else box


def without_gaps(frames: range, gaps: list[range]) -> list[range]:
    """Return the pieces of a range that lie in no gap."""
    pieces = []
    for gap in sorted(gaps, key=lambda gap: gap.start):
        pieces.append(range(frames.start, min(gap.start, frames.stop), frames.step))
        frames = frames[len(range(frames.start, gap.stop, frames.step)) :]
    return [*pieces, frames]


def number(value: object, where: str, what: str) -> float:
    """Return a finite number, or say `where` the `what` is wrong."""
    result = value if type(value) is float or type(value) is int else parse_number(str(value))
    if not abs(result) < 1e100:  # Leaves room to take areas.
        found = "missing" if value in (None, "") else f"{str(value)[:40]!r}"
        raise InputError(f"{where}: {what} is {found}. It has to be a number.")
    return float(result)


def optional_number(value: object, where: str, what: str, absent: float = math.nan) -> float:
    """Return a number that may be left out."""
    return absent if value in (None, "") else number(value, where, what)


def whole_number(value: object, where: str, what: str, least: int = 0) -> int:
    """Return a whole number, which may be written as ``1.0``."""
    result = number(value, where, what)
    if result != int(result) or not least <= result < MAX_FRAME:
        raise InputError(
            f"{where}: {what} is {value}. It has to be a whole number from {least}, "
            f"and below the limit of {MAX_FRAME:,}."
        )
    return int(result)


def flag(value: object, where: str, what: str) -> bool:
    """Return a yes or no, written as a word or a number. Nothing means no, and so does -1."""
    word = fold(str(value)).rstrip(".")
    if word in ("true", "yes", "y", "false", "no", "n", "", "none", "unspecified"):
        return word in ("true", "yes", "y")
    return number(value, where, what) > 0


def class_name(value: object, where: str) -> str:
    """Return a label that is not blank."""
    if not isinstance(value, str | int | float) or not fold(str(value)):
        raise InputError(f"{where} has no label. Give it its class.")
    return str(value)


def claimed_size(width: object, height: object) -> tuple[float, float] | None:
    """Return the size that a file claims for a picture, if it is one."""
    if not (width and height):
        return None
    size = parse_number(str(width)), parse_number(str(height))
    return size if all(1 < side < 1e9 for side in size) else None


def as_record(value: object, where: str) -> Record:
    """Return a JSON object with its keys in lower case. Null stands for an empty one."""
    if not isinstance(value, dict | None):
        raise InputError(f"{where} has to be a JSON object. Export the file again.")
    return {key.strip().lower(): item for key, item in (value or {}).items()}


def as_list(value: object, where: str, what: str) -> list[Any]:
    """Return a JSON list. Null stands for an empty one."""
    if not isinstance(value, list | None):
        raise InputError(f"{where}: {what} has to be a list. Export the file again.")
    return value or []


def records(parent: Record, section: str, where: str) -> Iterator[tuple[Record, str]]:
    """Yield the objects in one of a JSON object's lists, each with its place for messages."""
    for place, item in enumerate(as_list(parent.get(section), where, f'"{section}"'), 1):
        at = f"{where}, entry {place} of {section}"
        yield as_record(item, at), at


def base_name(path: str) -> str:
    """Return the last part of a path or URL, which may have been written on Windows."""
    return path.replace("\\", "/").rstrip("/").rpartition("/")[2]


def stem_of(path: str) -> str:
    """Return a file's name without its extension."""
    return base_name(path).rpartition(".")[0] or base_name(path)


def namesake(file: str) -> str:
    """Return the path of a file of labels without its extension, as a name for its picture."""
    return f"{folder_of(file)}/{stem_of(file)}"


def folder_of(path: str) -> str:
    """Return the folder that holds a path or URL."""
    return path.rpartition("/")[0]


def _words(text: str) -> str:
    """Return the words and numbers of a name, each between spaces."""
    words = re.findall(r"[^\W\d_]+|\d+", fold(text))
    return f" {' '.join(_SPLIT_ALIASES.get(word, word) for word in words)} "
