"""Boxes as a table with a header: CSV, TSV or a workbook.

A table is refused if it has a column without a role that could matter.
"""

import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from dkt.core.boxes import CORNERS
from dkt.core.errors import InputError
from dkt.core.text import choices, fold
from dkt.io.annotations import mot
from dkt.io.annotations.box_set import BoxSet
from dkt.io.annotations.columns import IMAGE_RANKS, BoxTable, has_header, read_geometry, rows_of
from dkt.io.annotations.records import (
    MAX_FRACTION,
    MISSING,
    NO_OBJECT,
    Box,
    Entry,
    Labels,
    Mark,
    Names,
    Request,
    base_name,
    claimed_size,
    class_name,
    flag,
    stem_of,
    turned,
    whole_number,
)
from dkt.io.labels import rival_columns
from dkt.io.pictures import is_clip, without_suffix
from dkt.io.tables import (
    TABLE_SUFFIXES,
    Table,
    parse_number,
    write_table,
)

# A column with such a name would matter, were it what it seems.
_DOUBTS = {
    "frame": "^frame(?!rate|count|size)",
    "score": "score|confiden|probab|likelihood|certainty|conf$|prob$|^p$",
    "ignore": "^(is)?(deleted|delete|removed|rejected|excluded?|outside|lost|(in)?valid|keep|"
    "skip|falsepositive|accepted|correct)$",
    "angle": "^(o?bb(ox)?|box)?(angle|rot|theta|orientation|(r|heading|yaw|tilt|deg|degrees)$)",
}
_MOT_FILES = "gt.txt", "det.txt"
_EXIF_TURNS = {"", *"12345678", "landscape", "portrait"}
_LABEL_LIKE = re.compile("species|class|label|categor|taxon|breed|kind")
_SHAPES = {"rectangle", "rect", "box", "bbox", "polygon"}
_VERDICT = re.compile("status|verdict|decision|review|action")
_REJECTED = re.compile("reject|delet|remov|discard|invalid|wrong|false.?pos|fp$", re.IGNORECASE)
_HARMLESS = re.compile(
    "note|comment|remark|date|time|annotat|author|user|visib|occlu|trunc|area|index|unnamed|"
    "^(z|no|n|row|number|(b?box|ann)id)$"
)


def read_csv(request: Request) -> Labels:
    """Read a row a box. A row with a picture and nothing else says that the picture is empty."""
    tables = request.with_suffix(*TABLE_SUFFIXES)
    tables = [file for file in tables if len(tables) == 1 or _has_boxes(file)] or tables
    if len(files := tables or mot.track_files(request)) == 1:
        return _read_table(files[0], request)
    whole = replace(request, split=None)
    if tables:
        return _read_table(request.one_of(tables), whole)
    return mot.joined(request.path, [_read_table(file, whole) for file in request.in_split(files)])


def write_csv(found: BoxSet, file: Path) -> None:
    """Write CSV, with a row for each box and one for each picture that has none."""
    pictures = pd.DataFrame(
        {
            "image": [picture.name for picture in found.pictures],
            "frame": pd.array([picture.frame for picture in found.pictures], dtype="Int64"),
            "path": [picture.source for picture in found.pictures],
        }
    )
    boxes = found.boxes.astype({"ignore": "Int64", "crowd": "Int64"}).set_index("picture")
    table = pictures.join(boxes.round(dict.fromkeys(CORNERS, 3)))
    write_table(table[["image", "frame", *boxes, "path"]], file)


def _has_boxes(file: str) -> bool:
    try:
        return has_header(rows_of(file))
    except InputError:
        return False


def _read_table(file: str, request: Request) -> Labels:
    table = BoxTable(file, request.columns)
    stated = _first_frame(table)
    _keep_split(table, request)
    geometry = read_geometry(table)
    names, frames = _picture_names(table), table.column("frame")
    has_images = bool(table.used.keys() & {"image", "path"})
    if not has_images and "frame" not in table.used:
        table.doubt("image", [place for place in table.roles[""] if not table.is_numeric(place)])
        raise InputError(f"{table.file} needs a column called image or frame.")
    on_photos = [any(without_suffix(n) != n and not is_clip(n) for n in own) for own in names]
    of_frames = "frame" in table.used and not any(on_photos)
    is_mot = of_frames and _is_mot(table, geometry.has_sizes, has_images, request.format, stated)
    first = int(is_mot) if stated is None else stated
    shift = int(is_mot and first and np.nanmax(geometry.corners, initial=0) > MAX_FRACTION)
    shapes, declared = _shapes(table, geometry.corners - shift, is_mot)
    sizes = map(claimed_size, table.column("image_width"), table.column("image_height"))
    clip = mot.clip_names(table.file)
    entries: dict[tuple[Names, int | None], Entry] = {}
    frames = ["" if photo else cell for photo, cell in zip(on_photos, frames, strict=True)]
    bursts, tracks = table.column("burst"), _tracks(table)
    rows = zip(table.rows, names, frames, sizes, bursts, tracks, shapes, strict=True)
    for line, own, cell, size, burst, track, shape in rows:
        where, frame = f"{table.file}, line {line}", None
        if cell:
            frame = whole_number(cell, where, "the frame", first) - first
        if not own and (frame is None or has_images):
            raise InputError(f"{where} names no picture. Fill in its image or frame.")
        key = own or clip, frame
        entries[key] = entry = entries.get(key) or Entry(*key, size, burst=burst)
        if shape:
            entry.add([shape]).tracks.append(track)
    scored = any(isinstance(shape, Box) and not math.isnan(shape.score) for shape in shapes)
    columns = ", ".join(f"{role}={table.header[place]}" for role, place in table.used.items())
    notes = [columns, geometry.note, *["counted from 1"] * first]
    if table.roles["split"] and request.split is None:
        notes.append("all of its splits")
    return Labels(
        table.file,
        list(entries.values()),
        declared,
        nameless="label" not in table.used,
        fractions=geometry.fractions,
        maybe_centres=geometry.maybe_centres,
        spans={clip: None} if is_mot and not (scored or has_images) else {},
        notes=notes,
    )


def _is_mot(
    table: BoxTable, has_sizes: bool, has_images: bool, format: str | None, first: int | None
) -> bool:
    """Whether a table of frames is MOT with a header, which counts frames and pixels from 1."""
    if format or (has_sizes and "bbleft" in table.keys):
        return format != "csv"
    tracks, places = table.roles["track"], [place for place, key in enumerate(table.keys) if key]
    sized = has_sizes or any(place in table.roles["w"] for place in places[4:5])
    if not (tracks and sized) or first is not None:
        return False
    in_order = places[:2] == [table.used["frame"], tracks[0]]
    if has_images and not in_order:
        return False
    # Any tracker's table starts with frame and id. MOT's has its own names or blanks too.
    named = base_name(table.file).lower() in _MOT_FILES or "visibility" in table.keys
    blank = len(places) == 10 and set(table.cells(places[-1])) == {"-1"}
    if has_images or not (in_order and (named or blank or table.roles["flag"])):
        raise InputError(
            f"{table.file} has tracks in {table.header[tracks[0]]}, so its frames may count from "
            "1. Give mot (from 1) or csv (from 0) as the option ending in -format."
        )
    return True


def _first_frame(table: BoxTable) -> int | None:
    """Return the number that frames count from, if their header or a frame 0 shows it."""
    if not (places := table.roles["frame"]):
        return 0
    place = next((place for place in places if place in table.filled), places[0])
    title = fold(table.header[place])
    if re.search(r"\b(1|one)\b", title):
        return 1
    from_zero = re.search(r"\b(0|zero)\b", title) or 0 in map(parse_number, table.cells(place))
    return 0 if from_zero else None


def _tracks(table: BoxTable) -> list[float]:
    places = table.roles["track"]
    return list(map(parse_number, table.cells(places[0]))) if places else [-1] * len(table.rows)


def _keep_split(table: BoxTable, request: Request) -> None:
    if request.split is None or table.one("split") is None:
        request.in_split([table.file])
        return
    splits = dict(zip(table.rows, table.column("split"), strict=True))
    if not (wanted := set(filter(request.is_split, set(splits.values())))):
        known = choices(request.split, set(splits.values()))
        raise InputError(f"{table.file} has no split {request.split!r}. Its splits are: {known}.")
    table.rows = {line: row for line, row in table.rows.items() if splits[line] in wanted}


def _picture_names(table: BoxTable) -> list[Names]:
    """Return what each row's picture may be called."""
    roles = table.roles
    for role in ("frame", "name", "track") if "image" not in table.given else ():
        files = [place for place in roles[role] if table.names_files(place)]
        roles["image"] += files
        roles[role] = [place for place in roles[role] if place not in files]
    places = sorted(roles["image"], key=lambda p: IMAGE_RANKS.get(table.keys[p], len(IMAGE_RANKS)))
    files = [place for place in places if table.names_files(place)]
    photos = [place for place in files if not any(map(is_clip, table.cells(place, 20)))]
    if len({tuple(fold(stem_of(cell)) for cell in table.cells(place)) for place in photos}) > 1:
        table.one("image", photos)
    # Of a name and a path that agree, the path says more.
    fullest = sorted(photos or files, key=lambda place: -sum(map(len, table.cells(place))))
    table.one("image", (fullest or places)[:1])
    if "image" in table.used and roles["path"] and not table.names_files(roles["path"][0]):
        roles["folder"] += [] if "folder" in table.given else roles.pop("path")
    names = []
    for path, folder, image in zip(*map(table.column, ("path", "folder", "image")), strict=True):
        if folder and image == base_name(image):
            image = image and (folder if base_name(folder) == image else f"{folder}/{image}")
        names.append(tuple(filter(None, (path, image))))
    return names


def _choose_label(table: BoxTable) -> None:
    """Settle which column has the classes. Class numbers may stand beside their names."""
    if "label" in table.given:
        table.one("label")
        return
    filled = {r: [p for p in table.roles[r] if p in table.filled] for r in ("label", "name", "")}
    numbers = [place for place in filled["label"] if table.is_numeric(place)]
    words = [place for place in filled["label"] if place not in numbers]
    if not words:  # A name or a type is the class only for want of anything likelier.
        texts = [place for place in filled["name"] if not table.is_numeric(place)]
        words = [p for p in texts if not {*map(fold, table.cells(p, 200))} <= _SHAPES]
        likely = (p for p in filled[""] if words and _LABEL_LIKE.search(table.keys[p]))
        words += [place for place in likely if not table.is_numeric(place)]
    if words and numbers:
        keys, names = table.cells(numbers[0]), table.cells(words[0])
        if len(set(zip(keys, names, strict=True))) == len(set(keys)) == len(set(names)):
            numbers = []
    if named := words + numbers:
        plain = Table(table.file, table.header, table.line, table.rows)
        others = [p for p in filled["name"] + filled[""] if not _HARMLESS.search(table.keys[p])]
        named += [p for p in rival_columns(plain, named, others) if not table.is_measure(p)]
    if table.one("label", list(dict.fromkeys(named)) or table.roles["label"]) is None:
        unknown = [p for p in filled[""] if not _HARMLESS.search(table.keys[p])]
        unknown = [p for p in unknown if set(table.cells(p, 200)) != {"-1"}]  # MOT's blank
        table.doubt("label", [p for p in unknown + filled["name"] if not table.is_measure(p)])


def _refuse_doubts(table: BoxTable, is_mot: bool) -> None:
    """Refuse columns without a role whose names and cells suggest that they matter."""
    unknown = [place for place in table.roles[""] if place in table.filled]
    for role, pattern in _DOUBTS.items():
        if role != "ignore" and table.roles[role]:
            continue
        if role == "frame" and not any(map(is_clip, table.column("image"))):
            continue
        like = [place for place in unknown if re.search(pattern, table.keys[place])]
        values = {place: set(table.cells(place)) for place in like[:20]}
        varied = [place for place, cells in values.items() if len(cells) > 1 or role == "angle"]
        idle = {p for p in varied if table.keys[p] == "orientation" and values[p] <= _EXIF_TURNS}
        idle |= {p for p in varied if not any(cell and parse_number(cell) for cell in values[p])}
        table.doubt(role, [place for place in varied if place not in idle])
    if is_mot and not (table.roles["score"] or table.roles["flag"]):
        seventh = [place for place in unknown if place == table.used["frame"] + 6]
        table.doubt("flag", [p for p in seventh if set(table.cells(p)) == {"0", "1"}])
    verdicts = [place for place in unknown if _VERDICT.search(table.keys[place])][:20]
    table.doubt("ignore", [p for p in verdicts if any(map(_REJECTED.match, table.cells(p)))])


def _scores(table: BoxTable, is_mot: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's score or NaN, and whether MOT's flag has its box ignored."""
    scores, ignored = table.values("score"), np.zeros(len(table.rows), bool)
    if "score" in table.used and "%" in table.header[table.used["score"]]:
        scores = scores / 100
    if not (is_mot or "flag" in table.given):
        table.doubt("ignore", [p for p in table.roles["flag"] if len(set(table.cells(p))) > 1])
    elif table.roles["flag"]:
        ignored = table.values("flag") == 0
    elif is_mot and "score" in table.used and not mot.are_scores(scores.tolist(), _tracks(table)):
        return scores * np.nan, scores == 0
    return scores, ignored


def _shapes(
    table: BoxTable, corners: np.ndarray, is_mot: bool
) -> tuple[list[Box | Mark | None], tuple[str, ...]]:
    """Return each row's box, its mark or nothing, and the classes that a list beside it names."""
    _refuse_doubts(table, is_mot)
    _choose_label(table)
    (scores, ignored), angles = _scores(table, is_mot), table.values("angle")
    default = "person" if is_mot else "object"
    labels = table.column("label") if "label" in table.used else [default] * len(corners)
    flags = {role: table.column(role) for role in ("crowd", "ignore", "difficult")}
    shapes: list[Box | Mark | None] = []
    for n, (line, (x1, y1, x2, y2)) in enumerate(zip(table.rows, corners.tolist(), strict=True)):
        where, label = f"{table.file}, line {line}", labels[n]
        label = "" if label.lower() in MISSING else re.sub(r"^(\d+)[.,]0+$", r"\1", label)
        if math.isnan(x1):
            named = "label" in table.used and fold(label) not in ("", *NO_OBJECT)
            shapes.append(Mark(label) if named else None)
            continue
        crowd, *others = (bool(c[n]) and flag(c[n], where, role) for role, c in flags.items())
        ignore = bool(ignored[n]) or crowd or any(others)
        box = Box(class_name(label, where), x1, y1, x2, y2, scores[n], ignore, crowd)
        shapes.append(box if math.isnan(angles[n]) else turned(box, angles[n], where))
    boxes = [shape for shape in shapes if isinstance(shape, Box)]
    if is_mot and len(boxes) == len(shapes) and all(box.label.isdecimal() for box in boxes):
        challenge = not {"bbleft", "visibility", "vis"}.isdisjoint(table.keys)
        keys = [int(box.label) for box in boxes]
        named_boxes, declared = mot.name_classes(boxes, keys, table.file, challenge=challenge)
        return list(named_boxes), declared
    return shapes, ()
