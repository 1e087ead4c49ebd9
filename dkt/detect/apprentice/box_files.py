"""Boxes wherever they are: in memory, in a detections store, or in another tool's files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from dkt.io.annotations import formats
from dkt.io.annotations.box_set import BoxSet
from dkt.io.locations import Location
from dkt.io.pictures import EVERY_FRAME, Picture, match_pictures, select_frames
from dkt.io.text import fold
from dkt.store.detections import read_detections, read_thresholds
from dkt.store.groups import format_name

Boxes = Location | BoxSet


def read_boxes(
    source: Boxes,
    *,
    labels: Location | None = None,
    split: str | None = None,
    frames: slice = EVERY_FRAME,
    format: str | None = None,
    need_images: bool = True,
    reference: Location | None = None,
) -> BoxSet:
    """Read labels or detections in any format, a detections store included.

    Parameters
    ----------
    source
        A file or folder of boxes. With `labels`, the clip or the folder of images.
    labels
        The boxes, where they are kept apart from the pictures.
    split
        The part to read, such as ``trainval``.
    frames
        The frames to keep of each clip, counted from 0.
    format
        ``voc``, ``coco``, ``yolo``, ``mot``, ``cvat``, ``csv`` or ``comp4``, if not recognised.
    need_images
        Whether to leave out, with a warning, boxes whose picture is missing.
    reference
        The COCO ground truth whose ids a bare list of COCO results uses.
    """
    if not isinstance(source, BoxSet):
        if not is_store(source):
            return formats.read_boxes(
                source,
                labels=labels,
                split=split,
                frames=frames,
                format=format,
                need_images=need_images,
                reference=reference,
            )
        source = read_detections(source)
    return source.take(select_frames(source.pictures, frames))


def covered(found: BoxSet, pictures: Sequence[Picture]) -> BoxSet:
    """Return those of `pictures` that detections made elsewhere name, with their boxes.

    Two folders often both hold a ``0001.jpg``, so a name does not count if its file is another.
    """
    places = match_pictures(found.pictures, pictures)
    same = [
        number
        for number, (theirs, place) in enumerate(zip(found.pictures, places, strict=True))
        if place >= 0 and not _are_other_files(theirs, pictures[place])
    ]
    return found.take(same).on(pictures).take(sorted(places[same]))


def renamed(found: BoxSet, renames: Mapping[str, str]) -> BoxSet:
    """Return boxes with the user's name for each class that `renames` has, in any letter case."""
    folded = {fold(theirs): ours for theirs, ours in renames.items()}
    names = {name: folded.get(fold(name), name) for name in (*found.declared, *found.classes)}
    boxes = found.boxes.assign(label=found.boxes["label"].map(names))
    return replace(found, boxes=boxes, declared=tuple(dict.fromkeys(names.values())))


def stored_thresholds(source: Boxes) -> dict[str, float]:
    """Return the operating threshold of each class, which only a store has."""
    return {} if isinstance(source, BoxSet) or not is_store(source) else read_thresholds(source)


def is_store(source: Location) -> bool:
    """Say whether dkt wrote a Zarr store here."""
    return format_name(Path(source)) is not None


def _are_other_files(first: Picture, second: Picture) -> bool:
    """Whether both files are here and differ in size. A still may stand for a clip's frame."""
    paths = Path(first.source), Path(second.source)
    if first.frame != second.frame or paths[0] == paths[1] or not all(map(Path.is_file, paths)):
        return False
    return paths[0].stat().st_size != paths[1].stat().st_size
