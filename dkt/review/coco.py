"""The COCO file of a detection review. All that is not edited stays, whatever its keys.

Its ``images`` are the reviewed frames alone, so any tool may take one without a box for empty.
Frames that are begun or skipped wait under a key of their own.
"""

import io
import json
import math
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dkt.classify.suggest import relative_paths
from dkt.core.boxes import CORNERS
from dkt.core.errors import InputError
from dkt.core.text import fold
from dkt.io.annotations.assembly import assemble
from dkt.io.annotations.coco import read_coco
from dkt.io.annotations.media import Media
from dkt.io.annotations.records import (
    MAX_FRACTION,
    Box,
    Entry,
    Labels,
    Names,
    Record,
    Request,
    as_list,
    claimed_size,
)
from dkt.io.markup import read_json
from dkt.io.paths import is_file, is_url, stamp
from dkt.io.pictures import (
    EVERY_FRAME,
    Picture,
    are_other_files,
    decode,
    file_stems,
    match_pictures,
    picture_size,
)
from dkt.io.tables import parse_number
from dkt.review.label_file import LabelFile, State, is_same_place, mark_of, not_saved, write_durably

REVIEWED = "reviewed"

_DRAFTS = "dkt_drafts"
_KEYS = {
    *("images", "annotations", "categories", "id", "image_id", "category_id", "name", "path"),
    *("file_name", "width", "height", "bbox", "area", "segmentation"),
}
_OTHER_SHAPES = ("bbox_relative", "bbox_mode", "rotation", "angle", "theta")
_OUTLINES = ("segmentation", "keypoints")


class CocoFile(LabelFile):
    """Boxes on frames. A key is a picture's path from the file's folder, and its frame.

    A state has a ``status``, the ``image``'s record, and ``boxes``. Each of those has its
    ``label``, its ``corners``, whether to ``ignore`` it, and the rest of its ``record``.
    """

    def __init__(self, path: Path, pool: Sequence[Picture], declared: Iterable[str]) -> None:
        if path.suffix.lower() != ".json":
            raise InputError(f"The labels are a JSON file. Give --out such a name, not {path}.")
        self.stills = path.absolute().with_name(f"{path.stem}_images")
        pool = [p for p in pool if p.frame is not None or not self._is_still(p)] or pool
        sources = list(dict.fromkeys(picture.source for picture in pool))
        self._paths = dict(zip(sources, relative_paths(sources, path), strict=True))
        self.pool = {_key(self._paths[picture.source], picture.frame): picture for picture in pool}
        self.keys = {picture: key for key, picture in self.pool.items()}
        super().__init__(path, declared)

    def knows(self, key: str) -> bool:
        return key in self.pool

    def check_name(self, name: str) -> None:
        if fold(name) == "all":
            raise InputError("To --class, 'all' means every class. Choose another name.")

    def begun(self, key: str) -> State:
        """Return a frame's state, or a new one, in the pixels of its upright picture."""
        picture, state = self.pool[key], self.states.get(key)
        size = dict(zip(("width", "height"), picture_size(picture), strict=True))
        if state is None:
            path = self._paths[picture.source]
            image: Record = {"file_name": path, **size, "dkt_checksum": _mark(picture)}
            image |= {} if picture.frame is None else {"dkt_clip": path, "dkt_frame": picture.frame}
            return {"status": "new", "image": image, "boxes": []}
        stated = claimed_size(state["image"].get("width"), state["image"].get("height"))
        if stated in (None, tuple(size.values())) or picture.frame is not None:
            return state
        boxes = _as_trained(state["boxes"], picture.source, stated, str(self.path))
        return state | {"image": state["image"] | size, "boxes": boxes}

    def with_still(self, key: str, state: State) -> State:
        """Save a clip's frame as the photo that COCO needs, and return its state with that name."""
        picture, image = self.pool[key], state["image"]
        if image.get("dkt_clip", "") != image.get("file_name"):
            return state
        Image.fromarray(pixels_of(picture)).save(jpeg := io.BytesIO(), "JPEG", quality=95)
        stem, content = file_stems([picture])[picture], jpeg.getvalue()
        files = (self.stills / f"{stem}{f'-{n}' * (n > 1)}.jpg" for n in count(1))
        try:
            file = next(f for f in files if not f.exists() or f.read_bytes() == content)
            write_durably(file, content)
        except OSError as error:
            raise not_saved(self.stills, error) from None
        return state | {"image": image | {"file_name": f"{self.stills.name}/{file.name}"}}

    def _is_still(self, picture: Picture) -> bool:
        return picture.source.startswith(f"{self.stills}/")

    def _reviewed(self) -> list[State]:
        return [state for state in self.states.values() if state["status"] == REVIEWED]

    def _labels(self) -> Iterable[str]:
        for state in self.states.values():
            yield from (box["label"] for box in state["boxes"] if state["status"] == REVIEWED)

    def _renamed(self, state: State, names: Mapping[str, str]) -> State:
        boxes = [box | {"label": names.get(box["label"], box["label"])} for box in state["boxes"]]
        return state | {"boxes": boxes}

    def _put(self, key: str, state: State | None) -> None:
        if state is None:
            self.states.pop(key, None)
        elif state["status"] != REVIEWED:
            self.states[key] = state
        else:
            boxes = [b | {"record": self._boxes.numbered(b["record"], key)} for b in state["boxes"]]
            image = self._images.numbered(state["image"], key)
            self.states[key] = state | {"image": image, "boxes": boxes}

    def _content(self) -> bytes:
        categories, ids = self._categories()
        spelt = self.spellings(self._labels())
        annotations = [
            box["record"]
            | {"image_id": state["image"]["id"], "category_id": ids[spelt[box["label"]]]}
            for state in self._reviewed()
            for box in state["boxes"]
        ]
        annotations.sort(key=lambda record: self._boxes.places[_id(record["id"])])
        images = [state["image"] for state in self._reviewed()]
        data = self._data | {"images": images, "annotations": annotations, "categories": categories}
        drafts = [state for state in self.states.values() if state["status"] != REVIEWED]
        return (json.dumps(data | ({_DRAFTS: drafts} if drafts else {})) + "\n").encode()

    def _categories(self) -> tuple[list[Record], dict[str, Any]]:
        """Return the categories and each class's id. One that was renamed keeps its record."""
        records = self._data["categories"]
        spelt = self.spellings(names := [str(record["name"]) for record in records])
        pairs = list(zip(names, records, strict=True))
        ids = {spelt[name]: record["id"] for name, record in reversed(pairs)}
        ids |= {name: record["id"] for name, record in pairs if name in ids}
        listed = [
            record if name in ids else record | {"name": spelt[name]}
            for name, record in pairs
            if ids[spelt[name]] == record["id"]
        ]
        free = _Ids(records).free
        new = {name: next(free) for name in self.counts if name not in ids}
        return listed + [{"id": key, "name": name} for name, key in new.items()], ids | new

    def _read(self) -> None:
        is_blank = self.is_blank
        data = {"info": {}, "licenses": []} if is_blank else _lowered(read_json(self.path))
        for section in "images", "annotations", "categories":
            data[section] = [
                _lowered(record) for record in as_list(data.get(section), str(self.path), section)
            ]
        entries = [] if is_blank else self._entries(len(data["annotations"]))
        drafts = data.pop(_DRAFTS, [])
        images = {_id(image.get("id")): image for image in data["images"]}
        on_image = defaultdict(list)
        for record in data["annotations"]:
            on_image[_id(record.pop("image_id", None))].append(record)
        states = []
        for (key, image), entry in zip(images.items(), entries, strict=True):
            pairs = zip(on_image[key], entry.boxes, strict=True)
            boxes = [_box(record, box) for record, box in pairs]
            if len({_id(record.get("id")) for record in on_image[key]}) < len(boxes):
                for record in on_image[key]:  # a page tells a frame's boxes apart by their ids
                    record["id"] = None
            states.append({"status": REVIEWED, "image": image, "boxes": boxes})
        names = [entry.names for entry in entries] + [(d["image"]["file_name"],) for d in drafts]
        keys = self._keys([state["image"] for state in (*states, *drafts)], names)

        self._images, self._boxes = _Ids(images.values()), _Ids(data["annotations"])
        self._data: Record = data | {"images": [], "annotations": []}
        self.states = {}
        self._found = [str(category["name"]) for category in data["categories"]]
        for place, (key, state) in enumerate(zip(keys, [*states, *drafts], strict=True)):
            self._put(f"{key} again {place}" if key in self.states else key, state)

    def _entries(self, annotations: int) -> Sequence[Entry]:
        """Read the file as training does, and refuse it if boxes in pixels cannot be added."""
        labels = read_coco(Request(str(self.path), [str(self.path)]))
        boxes = [box for entry in labels.entries for box in entry.boxes]
        if boxes and not any(math.isnan(box.score) for box in boxes):
            raise InputError(
                f"{self.path} holds a model's detections. Give it as --model, and choose "
                "another --out."
            )
        if labels.unlabelled or len(boxes) < annotations:
            cause = "labels pictures without giving a box"
        elif boxes and max(max(box[1:5]) for box in boxes) <= MAX_FRACTION:
            cause = "has its boxes in fractions"
        else:
            return labels.entries
        raise InputError(
            f"{self.path} {cause}, so it cannot be continued. Choose another --out, or make it "
            "plain COCO with dkt.read_boxes and dkt.write_boxes."
        )

    def _keys(self, images: list[Record], names: list[Names]) -> list[str]:
        """Return the key of each image, and mend the paths of the pictures that have moved."""
        pairs = zip(images, names, strict=True)
        stated = [str(image.get("dkt_clip") or own[0]).replace("\\", "/") for image, own in pairs]
        files = [p if is_url(p) else posixpath.join(self.path.parent, p) for p in stated]
        frames = (image.get("dkt_frame") for image in images)
        keys, foreign = list(map(_key, relative_paths(files, self.path), frames)), {}
        for place, (image, file) in enumerate(zip(images, files, strict=True)):
            if self.knows(keys[place]):
                continue
            if "dkt_checksum" not in image:
                foreign[place] = names[place]
            elif not (is_url(file) or is_file(file)):
                keys[place] = self._follow(image, stated[place]) or keys[place]
        for place, (own, is_near) in self._by_name(foreign).items():
            if is_near:
                keys[place] = self.keys[own]
            elif own.frame is None and is_same_place(stated[place], own.source):
                keys[place] = images[place]["path"] = self.keys[own]
                self._moved += 1
        return keys

    def _follow(self, image: Record, path: str) -> str | None:
        """Find the photo or clip that was at `path` by its checksum, and mend its record."""
        name = fold(posixpath.basename(path))
        for picture in self._namesakes.get((name, image.get("dkt_frame")), ()):
            if _mark(picture) == image["dkt_checksum"]:
                outdated = [key for key in ("file_name", "dkt_clip") if image.get(key) == path]
                image |= dict.fromkeys(outdated, self._paths[picture.source])
                self._moved += 1
                return self.keys[picture]
        return None

    def _by_name(self, names: dict[int, Names]) -> dict[int, tuple[Picture, bool]]:
        """Return the pool's picture for other tools' names, and whether training finds it too."""
        media, pool = Media(str(self.path), str(self.path)), list(self.pool.values())
        near = media.photos(names.values())
        theirs = [near.get(own) or media.stand_in(own) for own in names.values()]
        matches = match_pictures(theirs, pool, by_number=False)
        return {
            place: (pool[match], names[place] in near)
            for place, picture, match in zip(names, theirs, matches, strict=True)
            if match >= 0 and not are_other_files(picture, pool[match])
        }

    @cached_property
    def _namesakes(self) -> dict[tuple[str, int | None], list[Picture]]:
        pictures = defaultdict(list)
        for picture in self.pool.values():
            pictures[fold(posixpath.basename(picture.source)), picture.frame].append(picture)
        return pictures


class _Ids:
    """The ids of some records, each with its place, and the numbers that are still `free`."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.places = {_id(record.get("id")): place for place, record in enumerate(records)}
        numbers = (int(key) for key in self.places if not isinstance(key, str))
        self.free, self._owners = count(max(numbers, default=0) + 1), dict[object, str]()

    def numbered(self, record: Record, owner: str) -> Record:
        """Return a record with an id that no other picture's has."""
        key = _id(record.get("id"))
        if record.get("id") is None or self._owners.setdefault(key, owner) != owner:
            key = next(number for number in self.free if number not in self._owners)
            record, self._owners[key] = record | {"id": key}, owner
        self.places.setdefault(key, 2**62)
        return record


def pixels_of(picture: Picture) -> np.ndarray:
    """Return what a model gets of a picture."""
    for _, rgb, _ in decode([picture]):
        return rgb
    raise InputError(f"{picture} cannot be read. Skip it.")


def rounded(corners: Iterable[float]) -> list[float]:
    """Return corners as precisely as they are kept."""
    return [round(float(value), 2) for value in corners]


def moved(box: State, corners: Iterable[float], *outdated: str) -> State:
    """Return a box with other corners. Keys that no longer fit go under ``dkt_before``."""
    x1, y1, x2, y2 = corners = rounded(corners)
    record = dict(box["record"])
    if isinstance(record.get("attributes"), dict) and record["attributes"].get("rotation"):
        record["rotation"] = record["attributes"]["rotation"]
        record["attributes"] = record["attributes"] | {"rotation": 0}
    if old := {key: record.pop(key) for key in (*_OTHER_SHAPES, *outdated) if record.get(key)}:
        record["dkt_before"] = old | {"bbox": record.get("bbox")} | record.get("dkt_before", {})
    record["bbox"] = rounded([x1, y1, x2 - x1, y2 - y1])
    if not record.get("segmentation"):
        record["area"] = round((x2 - x1) * (y2 - y1), 2)
    return box | {"corners": corners, "record": record}


def _as_trained(boxes: list[State], photo: str, stated: Any, file: str) -> list[State]:
    """Turn or scale the boxes on a photo whose `stated` size is not its own, as training does."""
    numbered = [Box(b["label"], *b["corners"])._replace(score=n) for n, b in enumerate(boxes)]
    labels = Labels(file, [Entry((photo,), None, stated, numbered)], fractions=False)
    read = assemble(
        labels, "coco", file, images=None, among=(), frames=EVERY_FRAME, need_images=True
    )
    found = dict(
        zip(read.boxes["score"], map(rounded, read.boxes[CORNERS].to_numpy()), strict=True)
    )
    pairs = ((box, found.get(number) or box["corners"]) for number, box in enumerate(boxes))
    return [box if now == box["corners"] else moved(box, now, *_OUTLINES) for box, now in pairs]


def _box(record: Record, read: Box) -> State:
    record.pop("category_id", None)
    return {
        "label": read.label,
        "corners": rounded(read[1:5]),
        "ignore": read.ignore,
        "record": record,
    }


def _key(path: str, frame: int | None) -> str:
    return path if frame is None else f"{path} frame {frame}"


def _mark(picture: Picture) -> str:
    """A clip is too long to read through, and its size is as telling."""
    return mark_of(picture.source) if picture.frame is None else f"bytes{stamp(picture.source)[0]}"


def _id(value: object) -> float | str:
    """Return an id such that 7, 7.0 and "7" are equal."""
    number = value if isinstance(value, int) else parse_number(str(value))
    return number if isinstance(value, int) or abs(number) < 2**53 else str(value).strip()


def _lowered(record: Any) -> Record:
    """Return a record with COCO's own keys in lower case, and all others as they are."""
    items = record.items() if isinstance(record, dict) else ()  # `read_coco` refuses all else
    return {low if (low := key.strip().lower()) in _KEYS else key: v for key, v in items}
