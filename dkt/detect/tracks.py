"""A mentor's boxes, mended and carried along by neighbouring frames: docs/methods/clips.md."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise, takewhile
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

from dkt.core.boxes import CORNERS, areas, clip, overlaps
from dkt.detect import flow
from dkt.detect.thresholds import count_likely
from dkt.detect.units import identity_of, picture_key
from dkt.io.annotations.box_set import BoxSet, concatenate
from dkt.io.pictures import Picture, decode, moment_of
from dkt.runtime.checkpoint import Arrays
from dkt.runtime.stage import Stage, Unit

logger = logging.getLogger(__name__)

_APART = 25  # frames of the clip, beyond which two of the pool are no neighbours
_REACH = 24  # frames of the pool, over which a box is followed
_ALONE = 4  # the same, over which a box stays sure although it meets no other
_MISSES = 5  # seen frames in a row, on which the mentor may miss an object
_HIDDEN = 3  # frames in a row, on which the pixels may lose it
_STRETCH = 192  # frames that one task answers for
_LONGEST_SIDE = 960  # pixels
_SAME, _TOUCHING = 0.5, 0.3  # intersection over union
_ALIKE, _KEPT, _UNCHANGED = 0.5, 0.7, 0.8  # correlation
_MOST_UNKNOWN = 0.25  # of a frame's area
_SURE, _DOUBTFUL, _FIXED, _UNLIKELY = range(4)  # a fixed box has no score, or is ignored already
_BOX = np.dtype([("corners", "f8", 4), ("score", "f8"), ("rank", "i1")])
_NEW = -1


def follow(
    found: BoxSet, threshold: float, pool: Sequence[Picture], folder: Path, doubted: float = np.inf
) -> BoxSet:
    """Return one class's boxes with a clip's gaps filled, and its flickers ignored.

    Frames of the `pool` that the mentor has not seen are added, after the pictures of `found`,
    where its boxes can be carried to them. Whatever is uncertain there is an ignored box.
    Photos, lone frames and boxes without a score stay as they are.
    """
    table = _ranked(found.boxes, threshold, doubted)
    rows = {
        picture_key(found.pictures[place]): its_rows
        for place, its_rows in found.boxes.groupby("picture").indices.items()
    }
    rows = {key: rows.get(key, np.empty(0, int)) for key in map(picture_key, found.pictures)}
    seen = {key: table[its_rows] for key, its_rows in rows.items()}
    frames = {picture_key(p): p for p in (*found.pictures, *pool) if moment_of(p)}
    stretches = list(_stretches(list(frames.values()), seen))
    if not stretches:
        return found
    units = [
        Unit(str(run[0]), run, (identity_of(run), [seen.get(picture_key(p)) for p in run]))
        for run, _ in stretches
    ]
    with Stage("follow boxes", folder, threshold, noun="frames") as stage:
        parts = stage.map(partial(_follow_batch, seen, threshold), units)
    tables = (pd.DataFrame(dict(part)) for part in parts)
    edits = pd.concat(t[t["key"].isin(own)] for t, (_, own) in zip(tables, stretches, strict=True))

    boxes, old, new = found.boxes.copy(), edits[edits["row"] != _NEW], edits[edits["row"] == _NEW]
    changed = [rows[key][row] for key, row in zip(old["key"], old["row"], strict=True)]
    for column in "score", "ignore":
        boxes.loc[changed, column] = old[column].to_numpy()
    places, keys = pd.factorize(new["key"])
    if carried := sum(key not in seen for key in keys):
        # As many boxes count as doubtful as are sure, so the carried ones would raise the unlikely.
        is_frame = np.array([bool(moment_of(p)) for p in found.pictures])[boxes["picture"]]
        boxes = boxes[~is_frame | (table["rank"] != _UNLIKELY) | (boxes["score"] >= threshold)]
    label = found.boxes["label"].iloc[0]
    logger.info(
        "%s: neighbouring frames fill %d gaps, put %d flickers in doubt, and add %d frames.",
        *(label, (edits["key"].isin(seen) & ~edits["ignore"]).sum(), old["ignore"].sum(), carried),
    )
    added = BoxSet([frames[key] for key in keys], new.assign(picture=places, label=label))
    return concatenate([replace(found, boxes=boxes), added])


def _ranked(boxes: pd.DataFrame, threshold: float, doubted: float) -> np.ndarray:
    """Return a `_BOX` for each row."""
    table = np.zeros(len(boxes), _BOX)
    table["corners"] = boxes[CORNERS].fillna(0)
    table["score"] = boxes["score"].mask(boxes["ignore"])
    sure = (table["score"] >= threshold).sum()
    order = np.argsort(-table["score"], kind="stable")
    table["rank"][order[sure:]] = _DOUBTFUL
    table["rank"][order[count_likely(table["score"], threshold, doubted) :]] = _UNLIKELY
    table["rank"][np.isnan(table["score"]) | (areas(table["corners"]) <= 0)] = _FIXED
    return table


def _stretches(
    frames: Sequence[Picture], seen: Mapping[str, np.ndarray]
) -> Iterator[tuple[list[Picture], set[str]]]:
    """Yield neighbouring frames within reach of a sure box, and the keys that they answer for."""
    runs, last = list[list[Picture]](), ("", 0)
    for moment, frame in sorted(((moment_of(p) or last, p) for p in frames), key=lambda m: m[0]):
        if moment[0] != last[0] or moment[1] - last[1] > _APART:
            runs.append([])
        runs[-1].append(frame)
        last = moment
    for run in runs:
        keys, near = [picture_key(frame) for frame in run], np.zeros(len(run), bool)
        for place, key in enumerate(keys):
            if key in seen and (seen[key]["rank"] == _SURE).any():
                near[max(0, place - _REACH) : place + _REACH + 1] = True
        for first, end in np.flatnonzero(np.diff(near, prepend=False, append=False)).reshape(-1, 2):
            for start in range(first, end, _STRETCH) if end - first > 1 else ():
                stop = min(start + _STRETCH, end)
                yield run[max(first, start - _REACH) : min(end, stop + _REACH)], {*keys[start:stop]}


def _follow_batch(
    seen: Mapping[str, np.ndarray], threshold: float, batch: Sequence[Picture]
) -> Arrays:
    """Return the edits: a `row` among its picture's boxes, or `_NEW`, and what that is to be."""
    keys, frames, scales, boxes = [], list[np.ndarray](), [], {}
    for time, (picture, rgb, _) in enumerate(decode(batch)):
        size = np.array(rgb.shape[1::-1])
        small = np.ceil(size * min(1, _LONGEST_SIDE / size.max())).astype(int).tolist()
        small = frames[0].shape[::-1] if frames else small
        grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
        frames.append(cv2.resize(grey, small, interpolation=cv2.INTER_AREA))
        scales.append(np.tile(size / small, 2))
        keys.append(picture_key(picture))
        if keys[-1] in seen:
            boxes[time] = seen[keys[-1]].copy()
            boxes[time]["corners"] = clip(boxes[time]["corners"] / scales[-1], *small)
    edits = list(_Footage(frames, boxes, threshold).edits())
    corners = np.array([edit.corners * scales[edit.time] for edit in edits]).reshape(-1, 4)
    return {
        "key": np.array([keys[edit.time] for edit in edits], str),
        "row": np.array([edit.row for edit in edits], int),
        "score": np.array([edit.score for edit in edits], float),
        "ignore": np.array([edit.ignore for edit in edits], bool),
        **dict(zip(CORNERS, corners.T, strict=True)),
    }


@dataclass(frozen=True)
class _Edit:
    """A new box on the frame at `time`, or a new state for a `row` of the mentor's there."""

    time: int
    corners: np.ndarray
    score: float = np.nan
    ignore: bool = True
    row: int = _NEW


_Origin = tuple[int, int]
"""A sure box of the mentor's: its time, which is a place among the frames, and its row there."""


@dataclass
class _Path:
    """Where the pixels of a sure box go in one direction, until they meet another sure box.

    `boxes` and their `likeness` to its first `look` are by time. It has `missed` the seen frames
    that have no sure box for it, and has been `hidden` for so many of the last frames.
    """

    origin: _Origin
    last: np.ndarray
    look: np.ndarray
    boxes: dict[int, np.ndarray] = field(default_factory=dict)
    likeness: dict[int, float] = field(default_factory=dict)
    missed: list[int] = field(default_factory=list)
    met: _Origin | None = None
    speed: np.ndarray = field(default_factory=lambda: np.zeros(2))
    hidden: int = 0

    @property
    def goes_on(self) -> bool:
        return len(self.boxes) < _REACH and len(self.missed) <= _MISSES and self.hidden <= _HIDDEN


class _Footage:
    """Neighbouring grey frames, and the `_BOX`es of those that the mentor has `seen`, by time."""

    def __init__(
        self, frames: Sequence[np.ndarray], seen: Mapping[int, np.ndarray], threshold: float
    ) -> None:
        self.frames, self.seen, self.threshold = frames, seen, threshold
        self.size, times = frames[0].shape[::-1] if frames else (0, 0), range(len(frames))
        self.forth, self.back = self._paths(times), self._paths(times[::-1])

    def edits(self) -> Iterator[_Edit]:
        flickers = set(filter(self._flickers, self.forth))
        for time, row in sorted(flickers):
            box = self.seen[time][row]
            yield _Edit(time, box["corners"], box["score"], ignore=True, row=row)
        offers = defaultdict(list)
        for edit in self._offers():
            offers[edit.time].append(edit)
        for time in sorted(offers.keys() & self.seen.keys()):
            yield from self._filled(time, _distinct(offers[time]))
        for before, after in pairwise([-1, *self.seen, len(self.frames)]):
            yield from self._carried(before, after, offers)

    def _paths(self, times: range) -> dict[_Origin, _Path]:
        paths, active = {}, list[_Path]()
        for time in times:
            frame = self.frames[time]
            if active:
                self._advance(active, self.frames[time - times.step], time)
            if time in self.seen:
                rows = np.flatnonzero(self.seen[time]["rank"] == _SURE)
                corners = self.seen[time]["corners"][rows]
                rows, corners = rows[areas(corners) > 0], corners[areas(corners) > 0]
                for place, other in _pairs([path.last for path in active], corners):
                    active[place].met = time, int(rows[other])
                active = [path for path in active if not path.met]
                for path in active:
                    path.missed.append(time)
                for row, box, look in zip(rows, corners, flow.looks(corners, frame), strict=True):
                    paths[time, int(row)] = path = _Path((time, int(row)), box, look)
                    active.append(path)
            active = [path for path in active if path.goes_on]
        return paths

    def _advance(self, paths: list[_Path], before: np.ndarray, time: int) -> None:
        """Move paths on to the frame at `time`. One that cannot be seen keeps its speed."""
        frame, boxes = self.frames[time], np.array([path.last for path in paths])
        shifts = flow.shifts(boxes, before, frame)
        is_found = np.isfinite(shifts[:, 0])
        shifts[~is_found] = np.array([path.speed for path in paths])[~is_found]
        moved = boxes + np.tile(shifts, 2)
        then, now = flow.looks(boxes, before), flow.looks(moved, frame)
        is_found &= (then * now).sum(axis=1) >= _ALIKE
        for path, box, shift, look, found in zip(paths, moved, shifts, now, is_found, strict=True):
            path.last = path.boxes[time] = box
            path.likeness[time] = path.look @ look
            path.speed, path.hidden = (shift, 0) if found else (path.speed, path.hidden + 1)

    def _flickers(self, origin: _Origin) -> bool:
        """Whether the same thing is plain to see before and after, and the mentor passes it by."""
        for path in self.forth[origin], self.back[origin]:
            if len(path.missed) < 2 or path.met:
                return False
            for time in path.missed[:2]:
                others = self.seen[time]["corners"][self.seen[time]["rank"] != _UNLIKELY]
                touches = (overlaps(path.boxes[time][None], others) >= _TOUCHING).any()
                if touches or path.likeness[time] < _UNCHANGED:
                    return False
        return True

    def _offers(self) -> Iterator[_Edit]:
        """Yield a box for each step of each path. Two paths that join the same boxes give one."""
        links = defaultdict(list)
        for path in *self.forth.values(), *self.back.values():
            if path.met:
                links[min(path.origin, path.met), max(path.origin, path.met)].append(path)
            else:
                yield from self._alone(path)
        # A gap is filled only in a track that the mentor finds more often than it misses.
        tracks, votes = dict[_Origin, _Origin](), Counter[_Origin]()
        for (first, second), paths in sorted(links.items()):
            tracks[second] = tracks.setdefault(first, first)
            votes[tracks[first]] += 1 - len(paths[0].missed)
        for (first, second), paths in links.items():
            is_steady = not paths[0].missed or (len(paths) == 2 and votes[tracks[first]] > 0)
            yield from self._between(first, second, paths, is_steady)

    def _alone(self, path: _Path) -> Iterator[_Edit]:
        """Yield the boxes of a path that meets no other box, up to the next seen frame."""
        box = self._box(path.origin)
        is_whole = ((box["corners"] > 1) & (box["corners"] < np.tile(self.size, 2) - 1)).all()
        is_denied = any(path.likeness[time] >= _UNCHANGED for time in path.missed)
        is_sure = is_whole and not is_denied
        for steps, time in enumerate(takewhile(lambda time: time not in self.seen, path.boxes), 1):
            is_sure &= steps <= _ALONE and path.likeness[time] >= _KEPT
            yield _Edit(time, path.boxes[time], self._faded(box["score"], steps), not is_sure)

    def _between(
        self, first: _Origin, second: _Origin, paths: list[_Path], is_steady: bool
    ) -> Iterator[_Edit]:
        """Yield the boxes between two of the mentor's. A path's drift is spread over its length."""
        span, score = second[0] - first[0], min(self._box(end)["score"] for end in (first, second))
        for time in range(first[0] + 1, second[0]):
            guesses = []
            for path in paths:
                drift = self._box(first if path.origin == second else second)["corners"] - path.last
                guesses.append(path.boxes[time] + drift * abs(time - path.origin[0]) / span)
            needed = _KEPT if time in self.seen else _ALIKE  # more, to contradict the mentor
            is_sure = is_steady and max(path.likeness[time] for path in paths) >= needed
            is_sure &= overlaps(guesses[0][None], guesses[-1][None]).item() >= _SAME
            faded = self._faded(score, min(time - first[0], second[0] - time))
            yield _Edit(time, np.mean(guesses, axis=0), faded, not is_sure)

    def _filled(self, time: int, offers: list[_Edit]) -> Iterator[_Edit]:
        """Yield the sure offers for a seen frame, each as a box of the mentor's if it has one."""
        own = self.seen[time]
        is_low = np.isin(own["rank"], [_DOUBTFUL, _UNLIKELY])
        for offer in offers:
            shared = overlaps(offer.corners[None], own["corners"])[0]
            if offer.ignore or (shared[~is_low] >= _SAME).any():
                continue
            if (shared >= _SAME).any():
                offer = replace(offer, row=int(shared.argmax()))
            yield from self._inside([offer])

    def _carried(
        self, before: int, after: int, offers: Mapping[int, list[_Edit]]
    ) -> Iterator[_Edit]:
        """Yield all boxes for those frames between two seen ones that can be trusted."""
        ends = [end for end in (before, after) if end in self.seen]
        times = range(before + 1, after)
        if not (wanted := [t for t in times if not all(e.ignore for e in offers.get(t, ()))]):
            return
        first = max(before, 0)
        steps = (flow.camera_motion(*pair) for pair in pairwise(self.frames[first : after + 1]))
        poses = list(accumulate(steps, lambda pose, step: step @ pose, initial=np.eye(3)))
        backgrounds = {}
        for end in ends:
            known = self.seen[end]["corners"][self.seen[end]["rank"] != _UNLIKELY]
            backgrounds[end] = flow.background_of(self.frames[end], known)
        for time in wanted:
            frame, boxes = self.frames[time], _distinct(offers[time])
            sure = np.array([box.corners for box in boxes if not box.ignore])
            motions = {
                end: poses[time - first] @ np.linalg.pinv(poses[end - first]) for end in ends
            }
            others = [(backgrounds[end], motions[end]) for end in ends]
            patches, sizes = flow.unexplained(frame, others, _grown(sure, 0.1))
            patches = _grown(patches[sizes >= areas(sure).min() / 16], 0.1)
            boxes += [_Edit(time, patch) for patch in patches]
            if areas(patches).sum() <= _MOST_UNKNOWN * frame.size:
                yield from self._inside(boxes)

    def _box(self, origin: _Origin) -> np.void:
        return self.seen[origin[0]][origin[1]]

    def _faded(self, score: float, steps: int) -> float:
        """Return a score that still passes, and ranks the lower the further a box is carried."""
        return max(self.threshold, score - (score - self.threshold) * (1 - 0.9**steps))

    def _inside(self, edits: list[_Edit]) -> Iterator[_Edit]:
        """Cut boxes off at the frame's edge. One that loses half is no example."""
        for edit in edits:
            corners = clip(edit.corners, *self.size)
            left, whole = areas(np.array([corners, edit.corners]))
            if left > 0:
                yield replace(edit, corners=corners, ignore=edit.ignore or left < whole / 2)


def _pairs(boxes: Sequence[np.ndarray], others: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the places of boxes that overlap each other more than they do any other."""
    shared = overlaps(np.reshape(boxes, (-1, 4)), others)
    for place, other in enumerate(shared.argmax(axis=1) if shared.size else ()):
        if shared[place, other] >= _SAME and shared[:, other].argmax() == place:
            yield place, other


def _distinct(offers: list[_Edit]) -> list[_Edit]:
    """Return the offers for one frame, less those for the same object as a better one."""
    offers = sorted(offers, key=lambda offer: (offer.ignore, -offer.score))
    corners = np.array([offer.corners for offer in offers])
    repeats = np.tril(overlaps(corners, corners), -1).max(axis=1) >= _SAME
    return [offer for offer, repeat in zip(offers, repeats, strict=True) if not repeat]


def _grown(boxes: np.ndarray, share: float) -> np.ndarray:
    margins = share * (boxes[:, 2:] - boxes[:, :2])
    return boxes + np.hstack([-margins, margins])
