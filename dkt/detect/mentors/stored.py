"""Boxes that exist already: in memory, in a detections store, or in another tool's files."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from dkt.core.boxes import CORNERS, areas
from dkt.core.errors import InputError
from dkt.core.text import fold
from dkt.detect.mentors.base import BoxSource, Prediction
from dkt.detect.options import Scan
from dkt.detect.steering import in_export, with_steering
from dkt.detect.thresholds import is_sure
from dkt.io.annotations import formats
from dkt.io.annotations.box_set import BoxSet, concatenate
from dkt.io.output import format_name
from dkt.io.paths import Location
from dkt.io.pictures import (
    EVERY_FRAME,
    Picture,
    are_other_files,
    file_stems,
    match_pictures,
    moment_of,
    select_frames,
)
from dkt.store.detections import DETECTIONS, find_moved, read_detections, write_detections
from dkt.store.format import check_root

Boxes = Location | BoxSet

EXPORTED_SCORES = ".mentor.zarr"
"""The store inside an export for review that holds all that the mentor found."""

_SAME_CORNER = 1.01  # pixels, since formats round


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredBoxes(BoxSource):
    """Detections made elsewhere. They answer for the pictures that they name."""

    found: BoxSet

    @property
    def labels(self) -> tuple[str, ...] | None:
        names = sorted({*self.found.declared, *self.found.classes})
        return None if self.found.nameless else tuple(names)

    @property
    def thresholds(self) -> Mapping[str, float]:
        return self.found.thresholds

    @property
    def suits_pool(self) -> bool:
        models = (self.origin() or {}).get("models", {})
        return any(model.startswith("hf:") for model in models.values())

    def cache_key(self, scan: Scan) -> object:
        """Nothing is cached."""

    @classmethod
    def predict(cls, job: Prediction) -> list[BoxSet]:
        return [covered(source.found, job.pictures) for source in job.sources]

    def for_classes(self, names: Sequence[str]) -> Self:
        if self.found.nameless:
            return replace(self, found=self.found.for_classes(names)).for_classes(names)
        return super().for_classes(names)

    def for_pictures(self, pool: Sequence[Picture], others: Sequence[Picture]) -> Self:
        """Put the boxes on the pool's pictures and clips, and the rest on `others`.

        The rest need a name that fits: any two clips have frames of the same number.
        """
        found = self.found
        clips = {moment[0] for picture in pool if (moment := moment_of(picture))}
        near = [
            picture for picture in others if (moment := moment_of(picture)) and moment[0] in clips
        ]
        first = _once([*pool, *near])
        second = _once([*first, *others])[len(first) :]
        ours, theirs = (
            {PurePosixPath(p.source).parent.name for p in side} for side in (first, second)
        )
        only_ours, only_theirs = ours - theirs, theirs - ours
        folders = [PurePosixPath(picture.name).parent.name for picture in found.pictures]
        mine = found.take(n for n, folder in enumerate(folders) if folder not in only_theirs)
        used = {mine.pictures[n] for n in np.flatnonzero(_places(mine, first) >= 0).tolist()}
        rest = found.take(
            n for n, p in enumerate(found.pictures) if p not in used and folders[n] not in only_ours
        )
        both = concatenate([covered(mine, first), covered(rest, second, by_number=False)])
        return replace(self, found=replace(found, pictures=both.pictures, boxes=both.boxes))

    def origin(self) -> dict[str, Any] | None:
        """Return a store's ``models``, ``rename``, ``prompts`` and ``scan``, if they may run again.

        A data file is never a reason to import code, so ``module:function`` does not.
        """
        if self.found.store is None:
            return None
        settings = DETECTIONS.check(store := Path(self.found.store))["settings"]

        def located(model: str) -> str | None:
            path = os.path.normpath(store / model)
            return model if model.startswith("hf:") else find_moved(store, path)

        models = {c: m for c, model in settings.get("models", {}).items() if (m := located(model))}
        prompts = dict.fromkeys(models, ()) | settings.get("prompts", {})  # names are prompts too
        return settings | {"models": models, "prompts": prompts} if models else None


def read_boxes(
    source: Boxes,
    *,
    labels: Location | None = None,
    split: str | None = None,
    frames: slice = EVERY_FRAME,
    format: str | None = None,
    columns: str | Mapping[str, str] | None = None,
    need_images: bool = True,
    reference: Location | None = None,
    among: Sequence[Picture] = (),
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
        Such as ``voc``, ``coco``, ``yolo``, ``mot`` or ``csv``, if it is not recognised.
    columns
        Which column of a table is which, as in ``"label=species,score=p"``.
    need_images
        Whether to leave out boxes whose picture is missing.
    reference
        The COCO ground truth whose ids a bare list of COCO results uses.
    among
        Further pictures to look among, for formats whose boxes are fractions of a picture's size.

    Examples
    --------
    >>> import dkt, pathlib
    >>> from PIL import Image
    >>> Image.new("RGB", (80, 60)).save("a.png")
    >>> _ = pathlib.Path("boxes.csv").write_text("image,label,x1,y1,x2,y2\\na.png,fox,5,5,40,30")
    >>> dkt.read_boxes("boxes.csv").classes
    ['fox']
    """
    if not isinstance(source, BoxSet):
        if format_name(path := Path(source)) is None:
            check_root(path)
            return formats.read_boxes(
                source,
                labels=labels,
                split=split,
                frames=frames,
                format=format,
                columns=columns,
                need_images=need_images,
                reference=reference,
                among=among,
            )
        source = read_detections(path)
    if labels or split or format or columns:
        raise InputError(
            f"{source.store or source} has its own boxes and no splits. Narrow it by frames "
            "alone, without the options for labels, split, format and columns."
        )
    return source.take(select_frames(source.pictures, frames))


def covered(found: BoxSet, pictures: Sequence[Picture], *, by_number: bool = True) -> BoxSet:
    """Return those of `pictures` that detections made elsewhere name, with their boxes."""
    places = _places(found, pictures, by_number=by_number)
    same = [number for number in np.argsort(places) if places[number] >= 0]
    return replace(found.take(same), pictures=[pictures[place] for place in places[same]])


def renamed(found: BoxSet, renames: Mapping[str, str]) -> BoxSet:
    """Return boxes with the user's name for each class that `renames` has, in any letter case."""
    folded = {fold(theirs): ours for theirs, ours in renames.items()}
    names = {name: folded.get(fold(name), name) for name in (*found.declared, *found.classes)}
    boxes = found.boxes.assign(label=found.boxes["label"].map(names))
    return replace(found, boxes=boxes, declared=tuple(dict.fromkeys(names.values())))


class Review(NamedTuple):
    """An export for review, as it came back.

    Attributes
    ----------
    corrected
        The pictures whose boxes somebody has changed, which are labels.
    unchanged
        The others. If nothing at all was corrected, they have all that the mentor found, with its
        scores. Otherwise somebody has let their boxes pass, so those have no score, and as many of
        the next best are ignored.
    frames
        The files among those that are frames of clips.
    """

    corrected: BoxSet
    unchanged: BoxSet
    frames: frozenset[str]


def write_scores(found: BoxSet, settings: Mapping[str, Any], draft: Path, export: Path) -> None:
    """Keep `found` in the `draft` of an `export` of its boxes from its thresholds up.

    Exports are passed on, so it names pictures and models by relative paths.
    """
    models = {
        label: model
        if model.startswith("hf:")
        else os.path.relpath(model, export / EXPORTED_SCORES)
        for label, model in settings["models"].items()
    }
    stems = file_stems(found.pictures)
    exported = [Picture(stems[p], p.frame, stems[p]) for p in found.pictures]
    path, settings = draft / EXPORTED_SCORES, {**settings, "models": models}
    write_detections(replace(found, pictures=exported), path, settings=settings)


def read_review(labels: BoxSet) -> Review | None:
    """Tell what has been corrected, if the pictures of `labels` lie in an export of dkt's."""
    store = in_export(labels, EXPORTED_SCORES)
    if store is None or labels.boxes["score"].notna().any():
        return None
    found = read_detections(store)
    labels = with_steering(labels, guessed=not found.boxes.empty)
    places = {picture.name: place for place, picture in enumerate(found.pictures)}
    shown = is_sure(found) & (areas(found.boxes[CORNERS].to_numpy().round()) > 0)
    exported = [rows for _, rows in found.where(shown).by_picture()]
    same = {}
    for number, (picture, rows) in enumerate(labels.by_picture()):
        path = Path(picture.source)
        place = places.get(path.stem) if path.is_relative_to(store.parent) else None
        if place is not None and _same_boxes(rows, exported[place]):
            same[number] = place
    if len(same) < len(labels.pictures):
        doubtful = found.boxes["score"].mask(shown).rank(method="first", ascending=False)
        boxes = found.boxes.assign(score=np.nan, ignore=~shown)[shown | (doubtful <= shown.sum())]
        found = replace(found, boxes=boxes, store=None)
    files = [labels.pictures[number] for number in same]
    unchanged = found.take(same.values())
    frames = (f for f, p in zip(files, unchanged.pictures, strict=True) if p.frame is not None)
    return Review(
        labels.take(number for number in range(len(labels.pictures)) if number not in same),
        replace(unchanged, pictures=files),
        frozenset(picture.source for picture in frames),
    )


def _same_boxes(one: pd.DataFrame, other: pd.DataFrame) -> bool:
    gaps = np.abs(one[CORNERS].to_numpy()[:, None] - other[CORNERS].to_numpy())
    ours, theirs = (np.array([*map(fold, rows["label"])], str) for rows in (one, other))
    flags = one["ignore"].to_numpy()[:, None] == other["ignore"].to_numpy()
    pairs = (gaps <= _SAME_CORNER).all(axis=2) & (ours[:, None] == theirs) & flags
    return len(one) == len(other) and bool(pairs.any(axis=0).all() and pairs.any(axis=1).all())


def _places(found: BoxSet, pictures: Sequence[Picture], *, by_number: bool = True) -> np.ndarray:
    """Two folders often both hold a ``0001.jpg``, so a name does not count for another file."""
    places = match_pictures(found.pictures, pictures, by_number=by_number)
    for number, place in enumerate(places):
        if place >= 0 and are_other_files(found.pictures[number], pictures[place]):
            places[number] = -1
    return places


def _once(pictures: Sequence[Picture]) -> list[Picture]:
    return list({(picture.source, picture.frame): picture for picture in pictures}.values())
