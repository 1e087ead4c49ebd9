"""The extended set: which of a mentor's boxes are added to the labels, and in what order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from dkt.core.boxes import CORNERS, overlaps
from dkt.detect.thresholds import count_likely
from dkt.detect.units import noun_for, picture_key, picture_units
from dkt.io.annotations.box_set import BoxSet
from dkt.io.pictures import Picture, decode
from dkt.runtime.checkpoint import Arrays
from dkt.runtime.stage import Stage

_SAME_PLACE = 0.7  # intersection over union
_SAME_LOOK = 0.9  # correlation
_PATCH_SIDE = 12


@dataclass(frozen=True)
class Selection:
    """One class's boxes on the pool, from the highest score down.

    Attributes
    ----------
    found
        The boxes that pass the threshold, and then the doubtful ones.
    passing
        How many pass.
    added
        The rows of `found` that are examples: those that pass, less repeats, up to a limit.
    repeats
        How many of those that pass were left out as repeats.
    """

    found: BoxSet
    passing: int
    added: np.ndarray
    repeats: int

    @property
    def examples(self) -> BoxSet:
        """The added boxes, on all the pool's pictures."""
        return BoxSet(self.found.pictures, self.found.boxes.iloc[self.added], self.found.declared)

    def extension(self, count: int | None = None) -> BoxSet:
        """Return all the pictures for training, with the first `count` added boxes as examples.

        The other boxes are ignored, so that a repeat or a doubtful object is no negative.
        """
        boxes = self.found.boxes.assign(ignore=True)
        boxes.loc[self.added[:count], "ignore"] = False
        return BoxSet(self.found.pictures, boxes, self.found.declared)


def select(
    found: BoxSet, threshold: float, folder: Path, *, most: int, thin: bool, doubted: float = np.inf
) -> Selection:
    """Take one class's boxes that score `threshold` or more, and all that have no score.

    Of those with a score, at most `most` are added, and with `thin` none that repeats a better one.
    The next in order are doubtful, by `count_likely`.
    """
    boxes = found.boxes
    rank = boxes["score"].fillna(np.inf).mask(boxes["ignore"], -np.inf).to_numpy()
    order = np.argsort(-rank, kind="stable")
    certain, passing = int(np.isposinf(rank).sum()), int((rank >= threshold).sum())
    end = count_likely(rank, threshold, doubted)
    ignored = order[end:][boxes["ignore"].to_numpy()[order[end:]]]
    ranked = BoxSet(found.pictures, boxes.iloc[[*order[:end], *ignored]], found.declared)
    scored = BoxSet(found.pictures, ranked.boxes[certain:passing])
    if thin and len(scored.boxes):
        corners, pictures = scored.boxes[CORNERS].to_numpy(), scored.boxes["picture"].to_numpy()
        kept, repeats = drop_repeats(corners, pictures, box_looks(scored, folder), most)
    else:
        kept, repeats = np.arange(min(most, passing - certain)), 0
    return Selection(ranked, passing, np.append(np.arange(certain), certain + kept), repeats)


def drop_repeats(
    boxes: np.ndarray, pictures: np.ndarray, looks: np.ndarray, most: int
) -> tuple[np.ndarray, int]:
    """Keep up to `most` boxes, in order, and count the repeats that they stand for.

    A box repeats one that is kept if it has the same place and look in another picture. A parked
    car then counts a few times however long it is filmed, and each car at a barrier counts.
    """
    by_left = np.argsort(boxes[:, 0])
    lefts = boxes[by_left, 0]
    open_ = np.ones(len(boxes), bool)
    kept: list[int] = []
    for row, box in enumerate(boxes):
        if not open_[row]:
            continue
        if len(kept) == most:
            break
        kept.append(row)
        open_[row] = False
        reach = (box[2] - box[0]) * (1 / _SAME_PLACE - 1)
        near = by_left[slice(*np.searchsorted(lefts, [box[0] - reach, box[0] + reach]))]
        near = near[open_[near] & (pictures[near] != pictures[row])]
        near = near[overlaps(box[None], boxes[near])[0] >= _SAME_PLACE]
        open_[near[looks[near] @ looks[row] >= _SAME_LOOK]] = False
    return np.array(kept, int), int((~open_).sum()) - len(kept)


def box_looks(found: BoxSet, folder: Path) -> np.ndarray:
    """Return a unit vector for each box, such that dot products are correlations of their pixels.

    The vector is zero where the picture cannot be decoded.
    """
    corners = found.boxes[CORNERS].to_numpy()
    grouped = sorted(found.boxes.groupby("picture").indices.items())
    pictures = [found.pictures[place] for place, _ in grouped]
    rows = {picture_key(found.pictures[place]): its_rows for place, its_rows in grouped}
    boxes = {key: corners[its_rows] for key, its_rows in rows.items()}
    units = [
        replace(unit, identity=(unit.identity, [boxes[picture_key(p)] for p in unit.items]))
        for unit in picture_units(pictures)
    ]
    looks = np.zeros((len(corners), _PATCH_SIDE**2), np.float32)
    with Stage("compare boxes", folder, _PATCH_SIDE, noun=noun_for(pictures)) as stage:
        for part in stage.map(partial(_cut_patches, boxes), units):
            looks[[row for key in part["key"] for row in rows[key]]] = part["grey"]
    looks -= looks.mean(axis=1, keepdims=True)
    return looks / np.maximum(np.linalg.norm(looks, axis=1, keepdims=True), 1e-6)


def _cut_patches(boxes: Mapping[str, np.ndarray], batch: Sequence[Picture]) -> Arrays:
    keys, patches = [], []
    for picture, rgb, _ in decode(batch):
        keys.append(picture_key(picture))
        last = [rgb.shape[1] - 1, rgb.shape[0] - 1] * 2
        for x1, y1, x2, y2 in boxes[keys[-1]].clip(0, last).astype(int):
            patch = cv2.cvtColor(rgb[y1 : y2 + 1, x1 : x2 + 1], cv2.COLOR_RGB2GRAY)
            patches.append(cv2.resize(patch, (_PATCH_SIDE,) * 2, interpolation=cv2.INTER_AREA))
    grey = np.array(patches, np.uint8).reshape(-1, _PATCH_SIDE**2)
    return {"key": np.array(keys, str), "grey": grey}
