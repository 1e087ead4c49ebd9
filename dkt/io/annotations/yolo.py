"""YOLO, in Darknet's and Ultralytics' layouts: a text file a picture.

A line is a class number, then the centre, width and height as fractions of the picture's size, or
the points of an outline. Keypoints may follow a box. Last may come a score, and then a track's id.
"""

import math
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from dkt.core.errors import InputError
from dkt.core.text import fold, tidy
from dkt.io.annotations.box_set import BoxSet
from dkt.io.annotations.media import Media
from dkt.io.annotations.records import (
    Box,
    Entry,
    Labels,
    Request,
    around,
    base_name,
    folder_of,
    namesake,
    number,
    whole_number,
)
from dkt.io.images import is_image
from dkt.io.markup import read_yaml
from dkt.io.paths import absolute, is_file, is_folder, is_url, list_files, list_folder
from dkt.io.pictures import picture_size, save_pictures, without_suffix
from dkt.io.tables import read_names, read_numbered_rows, read_text

SETTINGS_SUFFIXES = (".yaml", ".yml", ".data")
MAX_COORDINATE = 2
"""A fraction may lie past the picture's edge, but one above this must be in pixels."""

_NAME_LISTS = (".names", ".labels", "/classes.txt", "/labels.txt")
_NOT_LABELS = re.compile(
    r"(classes|labels|train\w*|val\w*|test(-dev)?\d*|readme.*|licen[sc]e.*)\.txt", re.IGNORECASE
)


class _Line(NamedTuple):
    where: str
    label: str
    values: list[float]


def read_yolo(request: Request) -> Labels:
    """Read a data set's folder, its data.yaml or obj.data, a folder of text files or one file."""
    path, files = request.path, request.files
    if path.lower().endswith(SETTINGS_SUFFIXES):
        settings, where = _read_settings(path), path
        path = _root(path, settings)
        files = sorted(list_files(path))
    else:
        settings, where = _find_settings(request)
    whole = Request(path, files, request.split)
    classes = _classes(settings, where)
    lists = {_resolve(path, where, place) for value in settings.values() for place in _lists(value)}
    texts = [file for file in whole.with_suffix(".txt") if file not in lists and _holds_boxes(file)]
    images = _split_images(whole, settings, where)
    if images is None:
        own: dict[str, str | None] = {namesake(file): file for file in whole.in_split(texts)}
    else:
        own = _own_labels(images, texts, path)
    lines = {name: _read_lines(file, classes) if file else [] for name, file in own.items()}
    boxes, notes = _boxes(list(chain(*lines.values())), settings, request.format, path)
    remaining = iter(boxes)
    entries = [Entry((name,), boxes=[next(remaining) for _ in its]) for name, its in lines.items()]
    if boxes and not classes and is_file(where) and where not in texts and "nc" not in settings:
        raise InputError(f"{where} names no class. List the names there, or remove the file.")
    if not classes:
        notes.append("no data.yaml, obj.names or classes.txt names the classes")
    # A set made for training has no file for an empty photo. Nor has an editor for one not seen.
    for_training = where.lower().endswith(SETTINGS_SUFFIXES)
    folders = images is None and is_folder(path) and (for_training or None)
    declared = tuple(classes.values())
    return Labels(path, entries, declared, fractions=True, whole_folders=folders, notes=notes)


def write_yolo(found: BoxSet, folder: Path) -> None:
    """Write images, labels and data.yaml. The format has no place for scores or flags."""
    files = save_pictures(found.pictures, folder / "images")
    classes = {name: key for key, name in enumerate(found.listed_classes)}
    (folder / "labels").mkdir(parents=True)
    for picture, boxes in found.where(~found.boxes["crowd"]).by_picture():
        if picture in files:
            width, height = picture_size(picture)
            lines = [
                f"{classes[box.label]} {(box.x1 + box.x2) / 2 / width:.6f} "
                f"{(box.y1 + box.y2) / 2 / height:.6f} {(box.x2 - box.x1) / width:.6f} "
                f"{(box.y2 - box.y1) / height:.6f}\n"
                for box in boxes.itertuples()
            ]
            (folder / "labels" / f"{files[picture].stem}.txt").write_text("".join(lines))
    if not (listing := folder / "labels/classes.txt").exists():  # For labelImg.
        listing.write_text("".join(f"{tidy(name)}\n" for name in classes), encoding="utf-8")
    settings = {"train": "images", "val": "images", "nc": len(classes), "names": list(classes)}
    (folder / "data.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))


def is_settings(file: str) -> bool:
    """Whether a file is a data.yaml or an obj.data."""
    if not (file.lower().endswith(SETTINGS_SUFFIXES) and is_file(file)):
        return False
    return bool(re.search(r"\b(names|nc)\W* *[:=]", read_text(file), re.IGNORECASE))


def _holds_boxes(file: str) -> bool:
    """Whether a text file is not one of the lists or notes that lie among the labels."""
    if not _NOT_LABELS.fullmatch(base_name(file)):
        return True
    text = read_text(file)
    among_labels = base_name(folder_of(file)) == "labels" and "_" in base_name(file)
    return bool(re.match(r"\s*[\d.]+([\s,;]+[\d.,e-]+){4}", text)) or (among_labels and not text)


def _read_lines(file: str, classes: dict[int, str]) -> list[_Line]:
    lines = []
    for line, cells in read_numbered_rows(file, spaces=True).items():
        where = f"{file}, line {line}"
        key = whole_number(cells[0], where, "the class")
        if classes and key not in classes:
            raise InputError(
                f"{where}: class {key} has no name. {len(classes)} are listed, from 0."
            )
        values = [number(cell, where, "a coordinate") for cell in cells[1:] if cell]
        if len(values) < 4 or max(values[:4]) > MAX_COORDINATE:
            raise InputError(
                f"{where}: YOLO needs a class, then x, y, width and height as fractions of 1."
            )
        lines.append(_Line(where, classes.get(key, str(key)), values))
    return lines


def _boxes(
    lines: list[_Line], settings: dict[str, Any], format: str | None, path: str
) -> tuple[list[Box], list[str]]:
    """Return each line's box, and how they were read. What follows a box is told from all lines."""
    rows = [line.values for line in lines]
    if shape := settings.get("kpt_shape"):
        sides = shape if isinstance(shape, list) else [None]
        skipped = math.prod(whole_number(side, path, "kpt_shape") for side in sides)
    else:
        skipped = 0 if format == "yolo-seg" else _keypoint_values(rows, format == "yolo-pose", path)
    rows = [row[:4] + row[4 + skipped :] for row in rows]
    last = [row[-1] for row in rows if len(row) > 4]
    # A box or outline is pairs of numbers. Whatever is 0 or 1 on every line is no score.
    single, paired = (
        [row[-1] for row in rows if len(row) > 4 and len(row) % 2 == n] for n in (1, 0)
    )
    tracked = any(value > 1 and value.is_integer() for value in last)
    if not paired:
        tracked |= {*single} <= {0, 1}
    elif format != "yolo-seg" and max(map(len, rows)) == 6:
        tracked |= {*paired} <= {0, 1}
    elif format != "yolo-seg" and len(paired) > 2 and {*last} == {1}:
        raise InputError(
            f"{path}: every outline ends in 1, which may be a track id after a score. If so, "
            "remove it. If it is a point's y, give yolo-seg as the option ending in -format."
        )
    boxes, outlines = [], False
    for line, values in zip(lines, rows, strict=True):
        if tracked and len(values) > 4 and values[-1].is_integer():
            values.pop()
        score = values.pop() if len(values) % 2 else math.nan
        if max(values) > MAX_COORDINATE or (skipped and len(values) > 4):
            raise InputError(
                f"{line.where}: a box may be followed by keypoints, a score and a track id, but "
                "these numbers fit none. For keypoints, give their kpt_shape in a data.yaml."
            )
        if len(values) == 4:
            x, y, width, height = values
            values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        outlines |= len(values) > 4
        box = around(line.label, list(zip(values[::2], values[1::2], strict=True)))
        boxes.append(box._replace(score=score))
    said = {
        "with keypoints": skipped,
        "with track ids": tracked and last,
        "with outlines": outlines,
    }
    return boxes, [note for note, true in said.items() if true]


def _keypoint_values(rows: Sequence[list[float]], certain: bool, path: str) -> int:
    """Return how many numbers of each line are keypoints, not part of an outline."""
    width = max(map(len, rows), default=0)
    rows = [row for row in rows if len(row) > 5]  # Some classes may have no keypoints.
    if certain or not rows or any(len(row) != width for row in rows):
        return width - 4 if certain else 0
    values = np.array(rows)
    if width == 6 and not (values[:, 5] % 1).any():
        return 0  # A score and a track.
    count = (width - 4) // 3 * 3
    visibility = values[:, 6 : 4 + count : 3]
    if np.isin(visibility, (0, 1, 2)).all() and (width == 4 + count or (visibility == 2).any()):
        return count
    if width >= 8 and np.allclose(
        values[:, :2] + values[:, 4:6], values[:, 2:4] + values[:, 6:8], atol=2e-3
    ):
        return 0  # The corners of rotated boxes.
    centres, halves = values[:, None, :2], values[:, None, 2:4] / 2
    for stride in (2, 3) if width > 6 else (2,):
        end = 4 + (width - 4) // stride * stride
        points = values[:, 4:end].reshape(len(values), -1, stride)[..., :2]
        inside = (abs(points - centres) <= 1.1 * halves).all(axis=2) | (points == 0).all(axis=2)
        if inside.mean() >= 0.9 and (abs(centres - 0.5) + halves <= 0.52).all():
            raise InputError(
                f"{path}: the lines seem to hold a box and keypoints, but may be outlines. Give "
                "kpt_shape in a data.yaml, or yolo-pose or yolo-seg as the option ending in "
                "-format."
            )
    return 0


def _read_settings(file: str) -> dict[str, Any]:
    if file.lower().endswith(".data"):
        content = dict(re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(.*\S)", read_text(file)))
    else:
        content = read_yaml(file)
    return {fold(k): value for k, value in content.items()} if isinstance(content, dict) else {}


def _find_settings(request: Request) -> tuple[dict[str, Any], str]:
    """Return the nearest settings or list of names, in or above the labels, and where they are."""
    folder = request.path if is_folder(request.path) else folder_of(request.path)
    above = folder, folder_of(folder), folder_of(folder_of(folder))
    inside = sorted(request.files, key=lambda file: file.count("/"))
    for files in chain([inside], map(list_folder, above)):
        if file := next(filter(is_settings, files), None):
            return _read_settings(file), file
        if file := next((file for file in files if file.lower().endswith(_NAME_LISTS)), None):
            return {"names": file}, file
    return {}, request.path


def _resolve(root: str, where: str, name: str) -> str | None:
    """Return the file or folder that settings name: under their root, as Ultralytics has it.

    Failing that, the path was written for another folder, and only its end has to fit.
    """
    parts = name.replace("\\", "/").split("/")
    homes = root, folder_of(where)
    places = [name] if name.startswith("/") and not is_url(root) else []
    places += ["/".join([home, *parts[start:]]) for start in range(len(parts)) for home in homes]
    if parts[0] == "..":  # Roboflow writes one step up that it does not mean.
        places.insert(0, "/".join([root, *parts[1:]]))
    return next((absolute(p) for p in places if is_file(p) or is_folder(p)), None)


def _required(root: str, where: str, name: str) -> str:
    if (place := _resolve(root, where, name)) is None:
        raise InputError(f"{where} names {name}, which is not in its folder. Put it there.")
    return place


def _root(file: str, settings: dict[str, Any]) -> str:
    given = str(settings.get("path", "")).replace("\\", "/").rstrip("/")
    places = [given if given.startswith("/") else f"{folder_of(file)}/{given}"] if given else []
    places += [f"{folder_of(file)}/datasets/{base_name(given)}"] if given else []
    return next((absolute(place) for place in places if is_folder(place)), folder_of(file))


def _classes(settings: dict[str, Any], where: str) -> dict[int, str]:
    names = settings.get("names", [])
    if isinstance(names, str):
        file = names if names == where else _required(folder_of(where), where, names)
        names = read_names(file, header=False)
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    classes = {whole_number(key, where, "a class number"): name for key, name in pairs}
    if not all(isinstance(name, str) and tidy(name) for name in classes.values()):
        raise InputError(f"{where}: names has to be a list of names, or numbers with names.")
    count = settings.get("nc", settings.get("classes")) if classes else None
    if isinstance(count, str) and whole_number(count, where, "the class count") != len(classes):
        raise InputError(f"{where} counts {count} classes but names {len(classes)}. Correct it.")
    return classes


def _places(value: object) -> list[str]:
    return [p for p in (value if isinstance(value, list) else [value]) if isinstance(p, str) and p]


def _lists(value: object) -> list[str]:
    return [place for place in _places(value) if place.lower().endswith(".txt")]


def _split_images(request: Request, settings: dict[str, Any], where: str) -> list[str] | None:
    """Return the images of the folders and lists that make up the split, if any do."""
    if request.split is None:
        return None
    given = [
        place for key in filter(request.is_split, settings) for place in _places(settings[key])
    ]
    root = _root(where, settings) if given else request.path
    places = [_required(root, where, place) for place in given]
    if not given:
        lists = (file for file in request.files if file.lower().endswith(".txt"))
        named = (file for file in lists if request.is_split(base_name(file)[:-4]))
        places = [file for file in named if not _holds_boxes(file)]
    images = []
    for place in places:
        if is_folder(place):
            images += sorted(filter(is_image, list_files(place)))
        else:
            names = (name.replace("\\", "/") for name in read_names(place))
            beside = ((name, absolute(f"{folder_of(place)}/{name}")) for name in names)
            images += [path if is_file(path) else name for name, path in beside]
    return list(dict.fromkeys(images)) if places else None


def _own_labels(images: list[str], texts: list[str], root: str) -> dict[str, str | None]:
    """Return each image's text file, if any: in the folder that mirrors its own, or by name."""
    media = Media(root, root)
    sources = {name: found.source if (found := media.find((name,))) else name for name in images}
    own = {}
    for name, source in sources.items():
        before, middle, after = without_suffix(source).rpartition("/images/")
        places = [f"{before}/labels/{after}.txt"] * bool(middle) + [f"{without_suffix(source)}.txt"]
        own[name] = next(filter(is_file, places), None)
    if None in own.values():
        stems = {fold(without_suffix(base_name(name))) for name, file in own.items() if not file}
        spare = set(texts).difference(own.values())
        finds = {f: media.find((namesake(f),)) for f in spare if fold(base_name(f)[:-4]) in stems}
        owners = {found.source: file for file, found in sorted(finds.items()) if found}
        own = {name: file or owners.get(sources[name]) for name, file in own.items()}
    return {sources[name]: file for name, file in own.items()}
