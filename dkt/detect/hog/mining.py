"""The work that training gives to workers: latent positives and hard negatives."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from dkt.core.boxes import CORNERS, EVERYWHERE, areas, clip, intersections, neighbourhoods, overlaps
from dkt.detect.hog.component import Component, Windows, length_of, mirror_vectors, window_vectors
from dkt.detect.hog.detector import ClassModel
from dkt.detect.hog.features import CELL
from dkt.detect.hog.filters import suppress
from dkt.detect.hog.pyramid import OCTAVE, Level, coarsest_level, level_of, pack, pyramid, scale_of
from dkt.io.annotations.box_set import BoxSet
from dkt.io.pictures import Picture, batches, decode

_BATCH = 16
_MOST_NEGATIVE_OVERLAP = 0.3
_MOST_IGNORED_SHARE = 0.5
LEAST_POSITIVE_OVERLAP = 0.7
_SAME_ASPECT = 0.02  # in log(height / width)
_OVERLAP_BONUS = 1.0  # added to a latent window's score for each unit of overlap
_HARD = -1.002


@dataclass(frozen=True, eq=False)
class Scene:
    """A picture, the boxes to learn from, and those that are neither examples nor background."""

    picture: Picture
    boxes: np.ndarray
    ignored: np.ndarray

    def __str__(self) -> str:
        return str(self.picture)

    @property
    def has_background(self) -> bool:
        """Whether any of the picture may be mined."""
        return not (self.ignored == EVERYWHERE).all(axis=1).any()

    def is_background(self, windows: np.ndarray) -> np.ndarray:
        """Say which of some clipped boxes would be mistakes, whatever the ignored boxes hold.

        A small piece of an object is a mistake. A piece of an ignored box may be an object in a
        crowd.
        """
        known = np.concatenate([self.boxes, self.ignored])
        overlap, ignored = np.zeros((2, len(windows)))
        rows = np.arange(len(windows)), np.arange(len(known))
        for own, near in neighbourhoods(windows, known, *rows):
            overlap[own] = overlaps(windows[own], known[near]).max(axis=1, initial=0)
            shared = intersections(windows[own], known[near[near >= len(self.boxes)]])
            ignored[own] = shared.max(axis=1, initial=0)
        is_apart = overlap <= _MOST_NEGATIVE_OVERLAP
        return is_apart & (ignored < _MOST_IGNORED_SHARE * areas(windows))


def list_scenes(boxset: BoxSet) -> list[Scene]:
    """Return a scene for each picture of a set that has one class."""
    table = boxset.boxes
    corners = table[CORNERS].to_numpy(float)
    has_area = (corners[:, 2:] > corners[:, :2]).all(axis=1)
    is_ignored = (table["ignore"] | table["crowd"]).to_numpy(bool)
    rows_of = table.groupby("picture").indices
    scenes = []
    for place, picture in enumerate(boxset.pictures):
        rows = rows_of.get(place, np.empty(0, int))
        rows = rows[has_area[rows]]
        ignored = is_ignored[rows]
        scenes.append(Scene(picture, corners[rows[~ignored]], corners[rows[ignored]]))
    return scenes


def batch_scenes(scenes: Sequence[Scene]) -> list[list[Scene]]:
    """Cut scenes, in order, into batches that decode independently."""
    remaining = iter(scenes)
    pictures = batches([scene.picture for scene in scenes], _BATCH)
    return [[next(remaining) for _ in batch] for batch in pictures]


def decode_scenes(scenes: Sequence[Scene]) -> Iterator[tuple[Scene, np.ndarray]]:
    """Yield each scene that can be decoded, with its packed pixels."""
    by_picture = {scene.picture: scene for scene in scenes}
    for picture, rgb, _ in decode(by_picture):
        yield by_picture[picture], pack(rgb)


class _Find(NamedTuple):
    """One window, and the place of the component that found it."""

    score: float
    component: int
    level: Level
    window: Windows


@dataclass(frozen=True, eq=False)
class Miner:
    """A detector in training. Its methods return float16 example vectors, keyed by view.

    A view is what one SVM learns. If `paired`, it stands for a component and its mirror image.
    If not, it is its own mirror image, and examples are averaged with theirs.
    """

    views: tuple[Component, ...]
    paired: bool
    finest_level: int

    @cached_property
    def model(self) -> ClassModel:
        """The model that the views make; mirrored components come last."""
        mirrors = [view.mirrored() for view in self.views if self.paired]
        return ClassModel("", (*self.views, *mirrors), finest_level=self.finest_level)

    def positives(self, scenes: Sequence[Scene]) -> dict[str, np.ndarray]:
        """For each box, find the best-scoring window that overlaps it well, if there is one."""
        return self._collect(
            self._best_window(pixels, box)
            for scene, pixels in decode_scenes(scenes)
            for box in clip(scene.boxes, *pixels.shape[::-1])
        )

    def negatives(self, scenes: Sequence[Scene], levels: int, most: int) -> dict[str, np.ndarray]:
        """Find the `most` hardest background windows of each scene, at `levels` an octave."""
        return self._collect(
            self._hard_windows(scene, pixels, levels, most)
            for scene, pixels in decode_scenes(scenes)
        )

    def _candidates(self, box: np.ndarray) -> list[int]:
        """Return the components that may learn from a box: of a mixture, those nearest in aspect.

        If the scores chose, the view that was ahead would take the boxes of the others.
        """
        heights, widths = np.transpose([each.box_size for each in self.model.components])
        if self.paired or not (box[:2] < box[2:]).all():
            return [*range(len(heights))]
        gaps = np.abs(np.log(heights / widths * (box[2] - box[0]) / (box[3] - box[1])))
        return np.flatnonzero(gaps <= gaps.min() + _SAME_ASPECT).tolist()

    def _best_window(self, pixels: np.ndarray, box: np.ndarray) -> list[_Find]:
        """Search a crop around the box; part models, which can stretch, at every other level."""
        height, width = pixels.shape
        plan = [
            (index, number)
            for index in self._candidates(box)
            for number in _matching_levels(self.model.components[index], box, height, width)
            if number >= self.finest_level and (number % 2 == 0 or not self.paired)
        ]
        if not plan:
            return []
        numbers = {number for _, number in plan}
        margin = np.tile((box[2:] - box[:2]) / 3 + 3 * CELL / scale_of(max(numbers)), 2)
        x1, y1, x2, y2 = clip(box + margin * [-1, -1, 1, 1], width, height).astype(int)
        finds = []
        for level in self._pyramid(np.ascontiguousarray(pixels[y1:y2, x1:x2]), numbers):
            fine = self.model.is_fine(level.number)
            for index in [index for index, number in plan if number == level.number]:
                component = self.model.components[index]
                windows = component.score_roots(level, fine=fine)
                found = component.boxes(level.number, windows) + np.array([x1, y1, x1, y1])
                overlap = overlaps(clip(found, width, height), box[None])[:, 0]
                if (close := overlap >= LEAST_POSITIVE_OVERLAP).any():
                    windows = component.score_parts(level, windows[close], cascade=False)
                    merits = windows.scores + _OVERLAP_BONUS * overlap[close]
                    best = merits.argmax()
                    finds.append(_Find(merits[best], index, level, windows[best : best + 1]))
        return [max(finds, key=lambda find: find.score)] if finds else []

    def _hard_windows(
        self, scene: Scene, pixels: np.ndarray, levels: int, most: int
    ) -> list[_Find]:
        """Return local peaks within the margin. Pictures differ in the levels that they get."""
        height, width = pixels.shape
        shift = zlib.crc32(str(scene).encode(errors="replace"))
        phases = {(shift + step * OCTAVE // levels) % OCTAVE for step in range(levels)}
        every = range(self.finest_level, coarsest_level(height, width) + 1)
        finds: list[_Find] = []
        for level in self._pyramid(pixels, {n for n in every if n % OCTAVE in phases}):
            fine = self.model.is_fine(level.number)
            for index, component in enumerate(self.model.components):
                least = finds[-1].score if len(finds) == most else _HARD
                windows = component.scan(level, least, fine=fine, cascade=True)
                if not len(windows.scores):
                    continue
                found = clip(component.boxes(level.number, windows), width, height)
                wrong = np.flatnonzero(scene.is_background(found))
                wrong = wrong[np.argsort(-windows.scores[wrong], kind="stable")[: 20 * most]]
                peaks = wrong[suppress(found[wrong], windows.scores[wrong])[:most]]
                finds += [_Find(windows.scores[i], index, level, windows[i : i + 1]) for i in peaks]
                finds = sorted(finds, key=lambda find: -find.score)[:most]
        return finds

    def _pyramid(self, pixels: np.ndarray, numbers: set[int]) -> Iterator[Level]:
        parts = numbers if self.model.kind == "dpm" else set()
        if min(pixels.shape) > 2:
            yield from pyramid(pixels, numbers, parts, self.model.overhang)

    def _collect(self, groups: Iterable[list[_Find]]) -> dict[str, np.ndarray]:
        """Describe the finds of one box or scene after another, as their views see them."""
        rows = [[np.empty((0, length_of(view)), np.float16)] for view in self.views]
        for finds in groups:
            for _, run in groupby(sorted(finds, key=_origin), key=_origin):
                first, *_ = alike = list(run)
                windows = Windows.concatenate([find.window for find in alike])
                vectors = self._describe(first.component, first.level, windows)
                rows[first.component % len(self.views)].append(vectors.astype(np.float16))
        return {str(view): np.concatenate(blocks) for view, blocks in enumerate(rows)}

    def _describe(self, index: int, level: Level, windows: Windows) -> np.ndarray:
        component = self.model.components[index]
        fine = self.model.is_fine(level.number)
        vectors = window_vectors(component, level, windows, fine=fine)
        if not self.paired:
            return (vectors + mirror_vectors(component, vectors)) / 2
        return vectors if index < len(self.views) else mirror_vectors(component, vectors)


def _origin(find: _Find) -> tuple[int, int]:
    return find.component, find.level.number


def _matching_levels(component: Component, box: np.ndarray, height: int, width: int) -> list[int]:
    """Return the levels at which a window could overlap `box` enough.

    Where the box touches the picture's edge, the window may reach past it at no loss.
    """
    x1, y1, x2, y2 = box.tolist()
    if min(x2 - x1, y2 - y1) < 1:
        return []
    is_cut = min(y1, height - y2) < 0.03 * (y2 - y1), min(x1, width - x2) < 0.03 * (x2 - x1)
    sides, own = (y2 - y1, x2 - x1), component.box_size
    nearest = round(level_of((own[0] * own[1] / (sides[0] * sides[1])) ** 0.5))
    numbers = []
    for number in range(nearest - 3, min(nearest + 6, coarsest_level(height, width) + 1)):
        down, across = (
            min(size / scale_of(number) / side, 1 if cut else np.inf)
            for size, side, cut in zip(own, sides, is_cut, strict=True)
        )
        shared = min(down, 1) * min(across, 1)
        if shared / (1 + down * across - shared) >= LEAST_POSITIVE_OVERLAP:
            numbers.append(number)
    return numbers
