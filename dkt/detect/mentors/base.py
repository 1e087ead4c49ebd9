"""`BoxSource`, which is whatever gives boxes for pictures, and the stage that asks it for them."""

import logging
import math
import shutil
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from dkt.core.boxes import CORNERS
from dkt.core.errors import InputError, collecting_left_out
from dkt.core.keys import code_version, fingerprint
from dkt.core.text import fold, some
from dkt.detect.model import Detections, Detector
from dkt.detect.options import Scan
from dkt.detect.thresholds import Threshold, cross_validate, neutral, share_showing
from dkt.detect.units import (
    identity_of,
    noun_for,
    picture_key,
    picture_of,
    picture_units,
    resumed_units,
    stable_batches,
)
from dkt.io.annotations.box_set import BoxSet
from dkt.io.paths import stamp, stamps
from dkt.io.pictures import Picture, decode, picture_size
from dkt.runtime.checkpoint import Arrays, read_part
from dkt.runtime.plan import Plan, seconds_of
from dkt.runtime.stage import Stage, Unit

logger = logging.getLogger(__name__)

Prompts = Mapping[str, Sequence[str]]

MOST_BOXES = 300
"""The number to which one model's boxes on one picture are filled up with unlikely ones."""

_BYTES_A_PIXEL = 120  # of a picture enlarged twice, with its features for parts
_BYTES_A_PICTURE = 4000  # on disk, in its part and in the store
_WITNESSES = 3  # pictures
_SAME_CORNER, _SAME_SCORE = 0.1, 1e-4  # more than two processors differ by


@dataclass(frozen=True, eq=False, kw_only=True)
class BoxSource(ABC):
    """A mentor, one of dkt's detectors, or detections made elsewhere.

    Attributes
    ----------
    name
        What messages call it.
    address
        What opens it again from any folder, if that runs none of the user's code.
    classes
        The user's classes that it answers for. None stands for all that it finds.
    renames
        The user's name for each of its own, which are folded.
    prompts
        The texts by which it looks for each class, if it takes any.
    """

    name: str
    address: str | None = None
    classes: tuple[str, ...] | None = None
    renames: Mapping[str, str] = field(default_factory=dict)
    prompts: Prompts = field(default_factory=dict)

    sees_pixels: ClassVar[bool] = False
    shares_pass: ClassVar[bool] = False
    """Whether sources of this type predict together. A change to one then redoes them all."""

    @property
    @abstractmethod
    def labels(self) -> tuple[str, ...] | None:
        """Its own class names, or None if only its answers tell."""

    @property
    def thresholds(self) -> Mapping[str, float]:
        """The operating thresholds that it states, by its own class names."""
        return {}

    @property
    def suits_pool(self) -> bool:
        """Whether `threshold` is a pretrained network's, which allows for an empty pool."""
        return False

    @abstractmethod
    def cache_key(self, scan: Scan) -> object:
        """Return what its boxes are known to depend on; see `fingerprint`."""

    @classmethod
    def plan(cls, job: "Prediction") -> list[Plan]:
        """Return what `predict` needs."""
        return []

    @classmethod
    @abstractmethod
    def predict(cls, job: "Prediction") -> list[BoxSet]:
        """Return, for each source of one pass, the pictures that it could see with its boxes."""

    def for_classes(self, names: Sequence[str]) -> Self:
        """Return it as the source of those of the user's classes that it can find."""
        known = (n for n in names if self.labels is None or self.own_names(n, self.labels))
        return replace(self, classes=tuple(known))

    def for_pictures(self, pool: Sequence[Picture], others: Sequence[Picture]) -> Self:
        """Return it as the source for a study, which will ask about these pictures."""
        return self

    def for_sizes_in(self, pool: Sequence[Picture], folder: Path) -> Self:
        """Return it set for the sizes of the pool's objects."""
        return self

    def has_learnt(self, labels: BoxSet) -> bool:
        """Whether it is known to have learnt from some of these labels, which would flatter it."""
        return False

    def trained_on(self, labels: BoxSet) -> Detector | None:
        """Return its detector, if that learnt from these labels: for HOG, and little else."""
        return None

    def milliseconds(self, pictures: Sequence[Picture], scan: Scan, folder: Path) -> float | None:
        """Return its processor time for one picture, without decoding, if it can be run."""
        return None

    def threshold(self, name: str, found: BoxSet) -> float:
        """Return its operating threshold for a class, or else one that suits its scores `found`."""
        own = self.own_names(name, self.thresholds)
        return self.thresholds[own[0]] if own else neutral(found.boxes["score"].to_numpy())

    def threshold_by_labels(
        self, name: str, found: BoxSet, on_labelled: BoxSet, truth: BoxSet, folds: np.ndarray
    ) -> Threshold | None:
        """Cross-validate a threshold for its boxes `found` on the pool; see `cross_validate`.

        People label pictures that show something, and those do not tell how many stray boxes a
        far emptier pool has. There the labels may only raise the threshold that suits the pool.
        """
        chosen = cross_validate(on_labelled, truth, folds)
        if chosen and self.suits_pool:
            pool, labelled = (share_showing(each, chosen.score) for each in (found, on_labelled))
            if pool < labelled / 2:
                return cross_validate(on_labelled, truth, folds, self.threshold(name, found))
        return chosen

    def own_names(self, name: str, among: Iterable[str]) -> list[str]:
        """Return those of its own class names that stand for a class of the user's."""
        return [own for own in among if fold(self._renamed(own)) == fold(name)]

    def translate(self, found: BoxSet) -> BoxSet:
        """Return its boxes of the classes that it answers for, under the user's names."""
        names = {label: "" if found.nameless else self._renamed(label) for label in found.classes}
        if "" in names.values() and self.classes is not None and len(self.classes) > 1:
            raise InputError(
                f"The boxes of {self.name} have no class, so they can serve one class only. "
                f"Name it, as in --mentor {self.classes[0]}={self.name}, or give one --class."
            )
        if self.classes is None:
            names = {label: name or "object" for label, name in names.items()}
        else:
            wanted = {"": self.classes[0]} | {fold(name): name for name in self.classes}
            names = {own: wanted[fold(new)] for own, new in names.items() if fold(new) in wanted}
            if found.classes and not names and self.labels is None:
                logger.warning(
                    "%s found no %s, only %s. If those are its names for them, pass --rename.",
                    *(self.name, some(self.classes), some(found.classes)),
                )
        boxes = found.boxes.assign(label=found.boxes["label"].map(names))
        declared = self.classes or tuple(dict.fromkeys(map(self._renamed, self.labels or ())))
        return BoxSet(found.pictures, boxes.dropna(subset="label"), declared)

    def _renamed(self, label: str) -> str:
        return self.renames.get(fold(label), label)


@dataclass(frozen=True)
class Prediction:
    """The stage in which sources give their boxes on pictures. It resumes from `folder`."""

    name: str
    sources: Sequence[Any]
    pictures: Sequence[Picture]
    scan: Scan
    folder: Path

    def plan(self) -> list[Plan]:
        """Return what it has still to do."""
        passes = self._passes() if self.pictures else []
        return [plan for job in passes for plan in job.sources[0].plan(job)]

    def run(self) -> list[BoxSet]:
        """Return each source's boxes, down to low scores, under the user's class names."""
        found: dict[BoxSource, BoxSet] = {}
        for job in self._passes():
            found.update(zip(job.sources, job.sources[0].predict(job), strict=True))
        return [source.translate(found[source]) for source in self.sources]

    def milliseconds(self) -> float | None:
        """Return the processor time of all its passes for one picture, if all can be run."""
        where = self.pictures, self.scan, self.folder
        passes = (job.sources for job in self._passes())
        times = [_timed(own, *where) if own[1:] else own[0].milliseconds(*where) for own in passes]
        return None if None in times else sum(times)

    def stage(self) -> Stage:
        """Return where the boxes of one pass of models are kept."""
        folder = _folder_of(self.sources, self.scan, self.folder)
        return Stage(self.name, folder, None, noun=noun_for(self.pictures))

    def _passes(self) -> list["Prediction"]:
        passes = defaultdict(list)
        for source in self.sources:
            passes[type(source) if source.shares_pass else source].append(source)
        return [replace(self, sources=sources) for sources in passes.values()]


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelSource(BoxSource):
    """A source that looks at pixels, on the workers.

    Attributes
    ----------
    memory
        The bytes that it takes on a worker, besides those that grow with a picture.
    checked
        The folders whose earlier predictions are known to be its own.
    """

    memory: int = 0
    checked: set[Path] = field(default_factory=set)

    sees_pixels = True
    is_opaque: ClassVar[bool] = True
    """Whether its boxes may depend on more than `cache_key` tells, such as a file of weights."""

    @classmethod
    @abstractmethod
    def find(cls, models: Sequence[Self], frame: np.ndarray, scan: Scan) -> list[Detections]:
        """Return what each model of one pass finds in an RGB frame. A label may be ``""``."""

    @classmethod
    def find_best(
        cls, models: Sequence[Self], frame: np.ndarray, scan: Scan
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield each model's boxes, scores and labels, best first, without the least likely."""
        for model, found in zip(models, cls.find(models, frame, scan), strict=True):
            middle = neutral(found.scores)
            likely = min(model.thresholds.values(), default=min(middle, middle / 5))
            count = max(MOST_BOXES, np.sum(found.scores >= likely))
            best = np.argsort(-found.scores, kind="stable")[:count]
            yield found.boxes[best].astype(np.float32), found.scores[best], found.labels[best]

    @classmethod
    def plan(cls, job: Prediction) -> list[Plan]:
        batches: Sequence[Sequence[Picture]] = stable_batches(job.pictures)
        if (stage := job.stage()).folder.exists():
            with collecting_left_out():
                units = resumed_units(job.pictures, stage)
                batches = [unit.items for unit in units if stage.saved(unit.identity) is None]
        if not (pictures := [picture for batch in batches for picture in batch]):
            return [Plan(job.name, 0, noun_for(job.pictures), 0)]
        sample = pictures[:: math.ceil(len(pictures) / 3)]

        def estimate() -> float:
            seconds = seconds_of(partial(_predict_batch, job.sources, job.scan, sample))
            return seconds * len(pictures) / len(sample)

        memory = _BYTES_A_PIXEL * max(map(_pixels, sample)) + sum(m.memory for m in job.sources)
        disk = _BYTES_A_PICTURE * len(pictures) * len(job.sources)
        tasks = len(batches)
        return [Plan(job.name, len(pictures), noun_for(pictures), tasks, memory, disk, estimate)]

    @classmethod
    def predict(cls, job: Prediction) -> list[BoxSet]:
        stage = job.stage()
        if cls.is_opaque:
            job.sources[0].forget_if_changed(stage.folder, job.scan)
        with stage:
            parts = stage.map(
                partial(_predict_batch, job.sources, job.scan),
                resumed_units(job.pictures, stage),
                tally=lambda part: {"boxes": len(part["score"])},
            )
        keys: list[str] = []
        tables = []
        for part in parts:
            tables.append(_table(part, first=len(keys)))
            keys += part["key"].tolist()
        places = {key: place for place, key in enumerate(keys)}
        if not (seen := [picture for picture in job.pictures if picture_key(picture) in places]):
            raise InputError(f"{job.name}: no picture could be decoded. See the warnings above.")
        moves = np.full(len(keys), -1)
        moves[[places[picture_key(picture)] for picture in seen]] = range(len(seen))
        boxes = pd.concat(tables).assign(picture=lambda boxes: moves[boxes["picture"]])
        boxes = boxes[boxes["picture"] >= 0].sort_values("picture", kind="stable")
        return [BoxSet(seen, boxes[boxes["model"] == n]) for n in range(len(job.sources))]

    def milliseconds(self, pictures: Sequence[Picture], scan: Scan, folder: Path) -> float:
        return _timed([self], pictures, scan, folder)

    def forget_if_changed(self, folder: Path, scan: Scan) -> None:
        """Delete earlier predictions, unless it gives the same boxes on a few of their pictures."""
        if folder not in self.checked and any(folder.glob("*.part")):
            earlier = _witnesses(folder)
            pictures = list(map(picture_of, sorted(earlier)))
            stage = Stage("check mentor", folder / "check", uuid.uuid4().hex, noun="pictures")
            with stage, collecting_left_out():
                parts = stage.map(partial(_predict_batch, [self], scan), picture_units(pictures))
                now = {key: _rows(p, n) for p in parts for n, key in enumerate(p["key"])}
                stage.clear()
            if not now or not all(_alike(earlier[key], now[key]) for key in now):
                if now:
                    logger.info("%s gives other boxes than before, so all is redone.", self.name)
                shutil.rmtree(folder)
        self.checked.add(folder)


def _folder_of(models: Sequence[ModelSource], scan: Scan, folder: Path) -> Path:
    return folder / fingerprint(code_version(), [model.cache_key(scan) for model in models])


def _timed(
    models: Sequence[ModelSource], pictures: Sequence[Picture], scan: Scan, folder: Path
) -> float:
    def measure(sample: Sequence[Picture]) -> Arrays:
        frames = [frame for _, frame, _ in decode(sample)]
        seconds = seconds_of(lambda: [models[0].find(models, frame, scan) for frame in frames])
        return {"milliseconds": np.array(1000 * seconds / max(1, len(frames)))}

    few = pictures[:: math.ceil(len(pictures) / 4)]  # in one unit, so no other thread is timed
    place = _folder_of(models, scan, folder) / "times"
    with Stage("time", place, None, noun=noun_for(pictures)) as stage:
        (part,) = stage.map(measure, [Unit(str(few[0]), few, identity_of(few))])
    return float(part["milliseconds"])


def _predict_batch(models: Sequence[ModelSource], scan: Scan, batch: Sequence[Picture]) -> Arrays:
    seen: list[Picture] = []
    results: list[tuple[np.ndarray, ...]] = []
    for picture, frame, _ in decode(batch):
        seen.append(picture)
        results += models[0].find_best(models, frame, scan)
    owners = np.repeat(np.arange(len(results)), [len(scores) for _, scores, _ in results])
    nothing = np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, str)
    boxes, scores, labels = map(np.concatenate, zip(nothing, *results, strict=True))
    marks = list(map(fingerprint, stamps(picture.source for picture in seen)))
    return {
        "key": np.array([picture_key(picture) for picture in seen], str),
        "stamp": np.array(marks, str),
        "picture": owners // len(models),
        "model": owners % len(models),
        "corners": boxes,
        "score": scores,
        "label": labels,
    }


def _table(part: Arrays, *, first: int) -> pd.DataFrame:
    names, numbers = np.unique(part["label"], return_inverse=True)
    return pd.DataFrame(part["corners"], columns=CORNERS).assign(
        picture=part["picture"] + first,
        model=part["model"],
        score=part["score"],
        label=names.astype(object)[numbers],  # one string a class, not one a box
    )


def _witnesses(folder: Path) -> dict[str, Arrays]:
    """Return the stored boxes of a few unchanged pictures: those with most, as they tell most."""
    found: dict[str, Arrays] = {}
    for part in (p.arrays for p in map(read_part, sorted(folder.glob("*.part"))) if p):
        counts = np.bincount(part["picture"], minlength=len(part["key"]))
        for place in np.argsort(-counts, kind="stable"):
            key = str(part["key"][place])
            if part["stamp"][place] == fingerprint(stamp(picture_of(key).source)):
                found[key] = _rows(part, place)
                if not counts[place] or len(found) >= _WITNESSES:
                    break
        found = dict(sorted(found.items(), key=lambda item: -len(item[1]["score"]))[:_WITNESSES])
        if sum(len(rows["score"]) > 0 for rows in found.values()) == _WITNESSES:
            break
    return found


def _rows(part: Arrays, place: int) -> Arrays:
    return {name: part[name][part["picture"] == place] for name in ("corners", "score", "label")}


def _alike(one: Arrays, other: Arrays) -> bool:
    """Whether two answers have the same boxes, in any order."""
    pairs = (
        (np.abs(one["corners"][:, None] - other["corners"]) <= _SAME_CORNER).all(axis=2)
        & np.isclose(one["score"][:, None], other["score"], _SAME_SCORE, _SAME_SCORE)
        & (one["label"][:, None] == other["label"])
    )
    return bool(pairs.any(axis=0).all() and pairs.any(axis=1).all())


def _pixels(picture: Picture) -> int:
    try:
        return math.prod(picture_size(picture))
    except InputError:  # the stage reports it
        return 0
