"""The stored form of detections: every picture parsed, and every box with its score."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote, unquote

import numpy as np
import pandas as pd
import xarray as xr

from dkt.core.boxes import CORNERS
from dkt.core.errors import leave_out
from dkt.core.text import hide_secrets
from dkt.io.annotations.box_set import BoxSet
from dkt.io.objects import object_stamps
from dkt.io.paths import absolute, is_url, stamp
from dkt.io.pictures import Picture
from dkt.io.remote import is_remote
from dkt.store.format import Format, axis_names, read_store, reading, write_store

DETECTIONS = Format("dkt-detections", 1)

_PHOTO = _UNKNOWN = -1
_FILES_PROBED = 8  # of each folder, to tell where it is


def write_detections(
    found: BoxSet,
    path: Path,
    *,
    settings: Mapping[str, Any],
    thresholds: Mapping[str, float] | None = None,
    overwrite: bool = False,
) -> BoxSet:
    """Write boxes, the settings that made them, and each class's threshold, by default theirs.

    Returns the boxes as the store's.
    """
    thresholds = found.thresholds if thresholds is None else thresholds
    pictures, boxes = found.pictures, found.boxes
    classes = sorted({*found.declared, *found.classes})
    frames = [_PHOTO if picture.frame is None else picture.frame for picture in pictures]
    seconds = [picture.position.seconds if picture.position else np.nan for picture in pictures]
    sizes = _sizes({picture.source for picture in pictures})
    quoted = [not _is_unicode(picture.source + picture.name) for picture in pictures]
    texts = np.array([(picture.source, picture.name) for picture in pictures], object).reshape(
        -1, 2
    )
    for row in np.flatnonzero(quoted):
        texts[row] = [quote(text, errors="surrogateescape") for text in texts[row]]
    corners = boxes[CORNERS].to_numpy()
    if np.array_equal(corners, narrow := corners.astype(np.float32)):
        corners = narrow
    dataset = xr.Dataset(
        {
            "source": ("picture", texts[:, 0]),
            "name": ("picture", texts[:, 1]),
            "quoted": ("picture", np.array(quoted, bool)),
            "file_bytes": ("picture", np.array([sizes[p.source] for p in pictures], np.int64)),
            "frame": ("picture", np.array(frames, np.int64)),
            "seconds": ("picture", np.array(seconds, np.float64)),
            "box_picture": ("box", boxes["picture"].to_numpy()),
            "box_class": ("box", pd.Index(classes).get_indexer(boxes["label"]).astype(np.int32)),
            "corners": (("box", "corner"), corners),
            "score": ("box", boxes["score"].to_numpy()),
            "ignore": ("box", boxes["ignore"].to_numpy()),
            "crowd": ("box", boxes["crowd"].to_numpy()),
            "threshold": ("class", np.array([thresholds.get(c, np.nan) for c in classes], float)),
        },
        {"class": np.array(classes, object), "corner": CORNERS},
        {"settings": dict(settings)},
    )
    write_store(path, DETECTIONS, {"": dataset}, overwrite=overwrite)
    stored = [replace(picture, stored_bytes=sizes[picture.source]) for picture in pictures]
    return replace(found, pictures=stored, store=absolute(path))


def read_detections(path: str | os.PathLike[str]) -> BoxSet:
    """Read all the pictures and boxes of a store, whatever their scores, and its thresholds.

    Pictures that were moved together with the store are found at their new place.
    """
    store = Path(path)
    dataset = read_store(store, DETECTIONS)
    with reading(store):
        classes = np.array(axis_names(dataset, "class"), object)
        thresholds = list(zip(classes, dataset["threshold"].values.tolist(), strict=True))
        boxes = pd.DataFrame(dataset["corners"].values, columns=CORNERS).assign(
            picture=dataset["box_picture"].values,
            label=classes[dataset["box_class"].values],
            score=dataset["score"].values,
            ignore=dataset["ignore"].values,
            crowd=dataset["crowd"].values if "crowd" in dataset else False,
        )
        sources, frames, names = (
            dataset[key].values.tolist() for key in ("source", "frame", "name")
        )
    for row in np.flatnonzero(dataset.get("quoted", ())):
        for texts in sources, names:
            texts[row] = unquote(texts[row], errors="surrogateescape")
    sizes = np.asarray(dataset.get("file_bytes", np.full(len(sources), _UNKNOWN))).tolist()
    rows = zip(_followed(store, sources, names, sizes), frames, names, sizes, strict=True)
    pictures = [
        Picture(source, None if frame == _PHOTO else frame, name, stored_bytes=size)
        for source, frame, name, size in rows
    ]
    stated = {name: score for name, score in thresholds if not np.isnan(score)}
    return BoxSet(pictures, boxes, tuple(classes), store=absolute(store), thresholds=stated)


def without_replaced(found: BoxSet) -> BoxSet:
    """Leave out the pictures whose file has another size than the one that a stored model saw."""
    if not (found.store and found.thresholds):
        return found
    seen = {
        p.source: p.stored_bytes for p in found.pictures if p.stored_bytes not in (None, _UNKNOWN)
    }
    new = {source for source, size in _sizes(seen).items() if size not in (seen[source], _UNKNOWN)}
    if not new:
        return found
    pictures = found.pictures
    leave_out((p.place for p in pictures if p.source in new), "changed since it was predicted")
    return found.take(n for n, picture in enumerate(pictures) if picture.source not in new)


def find_moved(store: Path, path: str) -> str | None:
    """Return where a path that a store names is, if it has stayed or has moved with the store."""
    folder, _, name = path.rpartition("/")
    places = chain([path], (f"{home}/{name}" for home in _homes(store, folder)))
    return next(filter(os.path.exists, places), None)


def _followed(
    store: Path, sources: Sequence[str], names: Sequence[str], sizes: Sequence[int]
) -> list[str]:
    """Return where the sources are: each input folder stays, or else has moved with the store."""
    folders: dict[str, dict[str, int]] = defaultdict(dict)
    for source, name, size in zip(sources, names, sizes, strict=True):
        if source.startswith("/"):
            inside = name if source.endswith(f"/{name}") else source.rpartition("/")[2]
            folders[source.removesuffix(f"/{inside}")][inside] = size
    moved: dict[str, str] = {}
    for folder, files in folders.items():
        sample = list(files.items())[:: -(-len(files) // _FILES_PROBED)]
        if _count_present(folder, sample):
            continue
        homes = filter(os.path.isdir, _homes(store, folder))
        if home := next((h for h in homes if 2 * _count_present(h, sample) > len(sample)), None):
            moved |= {f"{folder}/{inside}": f"{home}/{inside}" for inside in files}
    return [hide_secrets(s) if is_url(s) else moved.get(s, s) for s in sources]


def _homes(store: Path, folder: str) -> Iterator[str]:
    """Yield where a folder may be below the store's ancestors, longest end of its path first."""
    parts = folder.strip("/").split("/")
    ancestors = dict.fromkeys(chain(Path(absolute(store)).parents, store.resolve().parents))
    for start in range(len(parts) + 1):
        yield from (str(ancestor.joinpath(*parts[start:])) for ancestor in ancestors)


def _count_present(folder: str, files: Sequence[tuple[str, int]]) -> int:
    """A namesake of another size is another picture."""
    found = ((_size(f"{folder}/{name}"), size) for name, size in files)
    return sum(actual != _UNKNOWN and size in (actual, _UNKNOWN) for actual, size in found)


def _sizes(sources: Collection[str]) -> dict[str, int]:
    remote = object_stamps(filter(is_remote, sources))
    return {s: cast(int, remote[s][0]) if s in remote else _size(s) for s in sources}


def _size(source: str) -> int:
    size = next(iter(stamp(source)), None) if source.startswith("/") else None
    return size if isinstance(size, int) else _UNKNOWN


def _is_unicode(text: str) -> bool:
    """A file name in another encoding than the system's keeps its bytes as lone surrogates."""
    return text.isascii() or text == text.encode(errors="replace").decode()
