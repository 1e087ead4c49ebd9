"""COCO's JSON, and its relatives for camera traps: COCO Camera Traps and MegaDetector's output.

In all of them a box is x, y, width and height, from 0.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from dkt.core.errors import InputError
from dkt.core.text import fold
from dkt.io.annotations.box_set import STEERED, BoxSet
from dkt.io.annotations.records import (
    NO_OBJECT,
    Box,
    Entry,
    Labels,
    Mark,
    Record,
    Request,
    around,
    as_list,
    as_record,
    base_name,
    claimed_size,
    class_name,
    flagged,
    number,
    optional_number,
    records,
    turned,
    whole_number,
)
from dkt.io.markup import read_json
from dkt.io.paths import is_file
from dkt.io.pictures import is_clip, picture_size, save_pictures
from dkt.io.tables import parse_number, read_text

_MEGADETECTOR_CLASSES = {"1": "animal", "2": "person", "3": "vehicle"}


def read_coco(request: Request) -> Labels:
    """Read a data set, or a list of results whose ids `request.reference` explains."""
    files = request.with_suffix(".json")
    file = request.one_of([name for name in files if "instances" in base_name(name)] or files)
    content = read_json(file)
    if isinstance(content, list):
        truth = request.reference
        if truth is None or not (is_file(truth) and read_text(truth).lstrip().startswith("{")):
            raise InputError(
                f"{file} is a list of COCO results, whose ids mean nothing without the ground "
                'truth. Evaluate it against that JSON file, or add its "images" and "categories".'
            )
        described, data = truth, as_record(read_json(truth), truth) | {"annotations": content}
    else:
        described, data = file, as_record(content, file)
    if "images" not in data:
        raise InputError(f'{described} is not a COCO data set: it has no "images".')
    entries = {key: _entry(image, where) for key, image, where in _by_id(data, "images", described)}
    classes = {
        key: class_name(category.get("name"), where)
        for key, category, where in _by_id(data, "categories", described)
    }
    annotations = list(records(data, "annotations", file))
    relative = bool(annotations) and not any(_has_pixels(record) for record, _ in annotations)
    seen, used, no_class = set(), set(), set()
    for record, where in annotations:
        image, category = _key(record.get("image_id")), _key(record.get("category_id"))
        if image not in entries or category not in classes:
            kind, key = ("category", category) if image in entries else ("image", image)
            raise InputError(f"{where}: {described} has no {kind} with the id {key}.")
        seen.add(image)
        used.add(category)
        if record.get("dkt_decision") in ("accepted", "corrected"):  # it began as a guess
            entries[image] = replace(entries[image], steering=STEERED)
        size = (1, 1) if relative else entries[image].size
        shape = _shape(record, classes[category], size, where)
        if isinstance(shape, Mark) and fold(shape.label) in NO_OBJECT:
            no_class.add(shape.label)
        else:
            entries[image].add([shape])
    if fold(classes.get("0", "")) == "empty" and "0" not in used:
        no_class.add(classes["0"])  # COCO Camera Traps keeps that id for it.
    # A file that says which pictures are empty does not say so of those that it only lists.
    unlabelled = [
        entries.pop(key).names[0] for key in list(entries) if no_class and key not in seen
    ]
    declared = tuple(name for name in classes.values() if name not in no_class)
    is_own = any("dkt_checksum" in image for image, _ in records(data, "images", described))
    listed = list(entries.values())
    return Labels(described, listed, declared, unlabelled=unlabelled, is_own=is_own)


def read_megadetector(request: Request) -> Labels:
    """Read the output of a batch, for photos and for the frames of clips."""
    file = request.one_of(request.with_suffix(".json"))
    data = as_record(read_json(file), file)
    classes = as_record(data.get("detection_categories"), file) or _MEGADETECTOR_CLASSES
    species = as_record(data.get("classification_categories"), file)
    notes = ["label=classifications would give the species"] if species else []
    if asked := fold(request.columns.get("label", "")):
        if asked != "classifications" or not species:
            raise InputError(f"{file}: label can only be classifications, if the file has them.")
        notes = ["label=classifications"]
    entries: list[Entry] = []
    unlabelled = []
    for image, where in records(data, "images", file):
        if not (name := str(image.get("file") or "").strip()):
            raise InputError(f'{where} has no "file".')
        size = claimed_size(image.get("width"), image.get("height"))
        detections = list(records(image, "detections", where))
        numbers = as_list(image.get("frames_processed"), where, '"frames_processed"')
        frames = [whole_number(n, where, "a frame") for n in numbers] if is_clip(name) else [None]
        found = {frame: Entry((name,), frame, size) for frame in frames}
        for record, at in detections:
            frame = None
            if is_clip(name):
                frame = whole_number(record.get("frame_number"), at, '"frame_number"')
            box = _detection(record, classes, species if asked else {}, at)
            entry = found.setdefault(frame, Entry((name,), frame, size))
            if box.score >= 0:  # The tool that removes repeated false alarms negates their scores.
                entry.boxes.append(box)
        if image.get("failure") or image.get("detections") is None or not found:
            unlabelled.append(name)
        else:
            entries += found.values()
    declared = tuple(map(str, [*classes.values(), *(species.values() if asked else ())]))
    stated = _stated_threshold(as_record(data.get("info"), file), file)
    thresholds = {} if math.isnan(stated) else dict.fromkeys(declared, stated)
    return Labels(
        file,
        entries,
        declared,
        fractions=True,
        unlabelled=unlabelled,
        thresholds=thresholds,
        notes=notes,
    )


def write_coco(found: BoxSet, file: Path) -> None:
    """Write a data set with scores. Photos stay where they are; frames go in ``NAME_images``."""
    frames = [picture for picture in found.pictures if picture.frame is not None]
    saved = save_pictures(frames, file.with_name(f"{file.stem}_images"))
    classes = {name: key for key, name in enumerate(found.listed_classes, 1)}
    images = {}
    for key, picture in enumerate(found.pictures, 1):
        if picture.frame is None:
            names = {"file_name": picture.name, "path": picture.source}
        elif picture in saved:
            names = {"file_name": saved[picture].name}
        else:
            continue
        width, height = picture_size(picture)
        images[key] = {"id": key, **names, "width": width, "height": height}
    annotations = [
        {
            "id": key,
            "image_id": box.picture + 1,
            "category_id": classes[box.label],
            "bbox": [box.x1, box.y1, box.x2 - box.x1, box.y2 - box.y1],
            "area": (box.x2 - box.x1) * (box.y2 - box.y1),
            "segmentation": [],
            "iscrowd": int(box.ignore),  # The one way to make COCO's tools ignore a box.
            **({"difficult": 1} if box.ignore and not box.crowd else {}),
            **({} if math.isnan(box.score) else {"score": box.score}),
        }
        for key, box in enumerate(found.boxes.itertuples(), 1)
        if box.picture + 1 in images
    ]
    data = {
        "info": {},
        "licenses": [],
        "images": list(images.values()),
        "categories": [{"id": key, "name": name} for name, key in classes.items()],
        "annotations": annotations,
    }
    file.write_text(json.dumps(data) + "\n")


def _by_id(data: Record, section: str, file: str) -> Iterator[tuple[str, Record, str]]:
    seen: dict[str, Record] = {}
    for record, where in records(data, section, file):
        key = _key(record.get("id"))
        if seen.setdefault(key, record) != record:
            raise InputError(f"{where} has the id {key} of an earlier one. Give each its own.")
        yield key, record, where


def _key(value: object) -> str:
    """Return an id such that 7, 7.0 and "7" are equal."""
    if isinstance(value, int):
        return str(value)
    parsed = parse_number(str(value))
    return str(int(parsed)) if parsed.is_integer() and abs(parsed) < 2**53 else str(value).strip()


def _entry(image: Record, where: str) -> Entry:
    names = [image.get(key) for key in ("path", "file_name", "filename", "coco_url")]
    if not any(names):
        raise InputError(f'{where} has no "file_name".')
    size = claimed_size(image.get("width"), image.get("height"))
    sequence = image.get("seq_id")
    burst = "" if sequence in (None, "", "unknown") else f"{image.get('location', '')}/{sequence}"
    given = tuple(str(name).strip() for name in names if name)
    return Entry(given, size=size, burst=burst, steering=str(image.get("dkt_steering", "")))


def _has_pixels(record: Record) -> bool:
    return bool(record.get("bbox") or record.get("segmentation"))


def _corners(values: object, where: str) -> tuple[float, float, float, float]:
    if not isinstance(values, list) or len(values) != 4:
        raise InputError(f'{where}: "bbox" has to be [x, y, width, height].')
    x, y, width, height = [number(value, where, 'a value of "bbox"') for value in values]
    return x, y, x + width, y + height


def _shape(record: Record, label: str, size: tuple[float, float] | None, where: str) -> Box | Mark:
    """Return an annotation's box, for which fractions are multiplied by `size`, if it has one."""
    extras = record.get("attributes")
    fields = as_record(extras, f'{where}: "attributes"') | record if extras else record
    outlines = record.get("segmentation")
    slanted = fields.get("angle") or fields.get("theta")  # In no agreed unit.
    if (slanted or not record.get("bbox")) and outlines and isinstance(outlines, list):
        parts = (as_list(part, where, "each outline") for part in outlines)
        values = [number(value, where, "a point") for part in parts for value in part]
        if len(values) < 4 or len(values) % 2:
            raise InputError(f'{where}: "segmentation" has to list x and y for each point.')
        box = around(label, list(zip(values[::2], values[1::2], strict=True)))
    elif slanted or record.get("bbox_mode", 1) != 1:
        raise InputError(
            f'{where} has an "angle", "theta" or "bbox_mode" that dkt cannot interpret. Give '
            '"bbox" as x, y, width and height, with any "rotation" in degrees.'
        )
    elif record.get("bbox"):
        box = Box(label, *_corners(record["bbox"], where))
        if angle := fields.get("rotation"):
            box = turned(box, number(angle, where, "the rotation"), where)
    elif record.get("bbox_relative"):
        if size is None:
            raise InputError(
                f'{where}: "bbox_relative" needs the "width" and "height" of its image.'
            )
        x1, y1, x2, y2 = _corners(record["bbox_relative"], where)
        box = Box(label, x1 * size[0], y1 * size[1], x2 * size[0], y2 * size[1])
    else:
        return Mark(label)
    stated = record.get("score", record.get("confidence", record.get("conf")))
    if stated is not None:
        box = box._replace(score=optional_number(stated, where, "the score"))
    return flagged(box, fields, where)


def _detection(record: Record, classes: Record, species: Record, where: str) -> Box:
    """Return a box of MegaDetector's, under its likeliest of `species` if it has any."""
    key, names = _key(record.get("category")), classes
    guesses = as_list(record.get("classifications"), where, '"classifications"') if species else []
    if guesses:
        if not all(isinstance(guess, list) and len(guess) == 2 for guess in guesses):
            raise InputError(f'{where}: "classifications" has to list a category and a score each.')
        key, names = _key(max(guesses, key=lambda g: number(g[1], where, "a score"))[0]), species
    if key not in names:
        raise InputError(f"{where}: the file has no category with the id {key}.")
    score = number(record.get("conf"), where, '"conf"')
    return Box(class_name(names[key], where), *_corners(record.get("bbox"), where), score)


def _stated_threshold(info: Record, file: str) -> float:
    """Return the threshold in a file's metadata, or the one published for its version, or NaN."""
    stated = as_record(info.get("detector_metadata"), file).get("typical_detection_threshold")
    version = re.search(r"v([45])", str(info.get("detector", "")).lower())
    published = {"4": 0.8, "5": 0.2}[version[1]] if version else math.nan
    return optional_number(stated, file, "the typical threshold", published)
