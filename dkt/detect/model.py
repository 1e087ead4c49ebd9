"""What every kind of detector is to the rest of dkt: its classes, and how it detects."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import xarray as xr
from PIL import Image

from dkt.core.boxes import CORNERS, clip
from dkt.core.errors import InputError
from dkt.core.keys import fingerprint
from dkt.core.text import choices, fold, some
from dkt.detect.folders import stores_of, write_classes
from dkt.detect.kinds import KINDS, module_of
from dkt.io.output import staged, store_attrs
from dkt.io.paths import stamps

if TYPE_CHECKING:
    from dkt.io.annotations.box_set import BoxSet

MOST_PIXELS = 400_000_000
"""The largest that a picture may be at the scale at which it is scanned."""

_MARKS = 40  # a fifth of the boxes holds one of them in all but 1 case of 7,000


class _ScoredBoxes(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray


class Detections(_ScoredBoxes):
    """What a detector found in one picture, best first. It unpacks as ``boxes, scores``.

    Attributes
    ----------
    boxes : float32[n, 4]
        x1, y1, x2, y2 in pixels from the top left corner, with x2 and y2 just outside the box.
    scores : float32[n]
    labels : str[n]
        The class of each box.
    """

    labels: np.ndarray

    def __new__(cls, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> Self:
        self = super().__new__(cls, boxes, scores)
        self.labels = labels
        return self

    def __getnewargs__(self) -> tuple[np.ndarray, ...]:
        return *self, self.labels

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, labels={self.labels!r})"


@dataclass(frozen=True, eq=False, repr=False)
class Detector(ABC):
    """A trained detector of one or more classes, as `dkt.load` returns it.

    Examples
    --------
    >>> import dkt, numpy as np
    >>> from importlib.resources import files
    >>> detector = dkt.load(files("dkt.demo") / "person-dpm.zarr")
    >>> detector.labels, detector.kind
    (('person',), 'dpm')
    >>> boxes, scores = detector.detect(np.zeros((240, 320, 3), np.uint8), min_size=120)
    >>> boxes.shape
    (0, 4)
    >>> detector.save("person")
    >>> dkt.load("person").label
    'person'
    """

    models: tuple[Any, ...]
    """What the kind has for each class, with its label, threshold, min_size and training."""

    lowest_score: ClassVar[float]
    """A threshold that gives whole precision-recall curves."""

    def __repr__(self) -> str:
        return (
            f"<Detector of {some(map(repr, self.labels))}: {self.kind}, objects from "
            f"{self.min_size:.0f} pixels tall, threshold "
            f"{some(f'{score:.2f}' for score in self.thresholds.values())}>"
        )

    @property
    def labels(self) -> tuple[str, ...]:
        """The classes."""
        return tuple(self.thresholds)

    @property
    def label(self) -> str:
        """The class of a detector that has only one."""
        if len(self.labels) > 1:
            raise InputError(
                f"The detector has several classes ({some(self.labels)}). Use its labels, or "
                "choose one with of_class."
            )
        return self.labels[0]

    @property
    def thresholds(self) -> dict[str, float]:
        """For each class, the score from which `detect` reports a box unless told otherwise."""
        return {model.label: model.threshold for model in self.models}

    @property
    def threshold(self) -> float:
        """The lowest of the `thresholds`."""
        return min(self.thresholds.values())

    @property
    @abstractmethod
    def kind(self) -> str:
        """The ``--kind`` that it was trained as, such as "template"."""

    @property
    def min_size(self) -> float:
        """The height in pixels of the smallest objects that `detect` looks for by default."""
        return min(model.min_size for model in self.models)

    @property
    def training(self) -> Mapping[str, Any]:
        """Settings and counts, such as ``boxes_used``; with several classes, those of each."""
        if len(self.models) == 1:
            return self.models[0].training
        return {model.label: model.training for model in self.models}

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of all that decides the boxes and their scores."""

    def of_class(self, *names: str) -> Self:
        """Return a detector of one of the classes, or of some."""
        for name in names:
            if fold(name) not in map(fold, self.labels):
                known = choices(name, self.labels)
                raise InputError(f"The detector has no class {name!r}. Its classes are: {known}.")
        models = (model for model in self.models if fold(model.label) in map(fold, names))
        return replace(self, models=tuple(models))

    @abstractmethod
    def from_height(self, height: float) -> Self:
        """Return a detector whose `min_size` is about `height` pixels."""

    def detect(
        self,
        frame: np.ndarray,
        *,
        channels: Literal["rgb", "bgr"] = "rgb",
        threshold: float | None = None,
        min_size: float | None = None,
        max_size: float | None = None,
        region: Sequence[float] | None = None,
        fast: bool = False,
    ) -> Detections:
        """Find objects in one picture, with no cluster and no disk.

        Parameters
        ----------
        frame : uint8[height, width, 3]
            Or grey, ``uint8[height, width]``. A fourth channel is ignored.
        channels : "rgb" or "bgr"
            The order of the colours. OpenCV's frames are "bgr".
        threshold : float, optional
            The lowest score to report; by default each class's own.
        min_size, max_size : float, optional
            The heights in pixels of the objects to look for. The frame is enlarged as far as
            `min_size` needs. Doubling `min_size` makes a HOG model four times as fast.
        region : x1, y1, x2, y2, optional
            Look only here. Boxes are still in the whole frame's coordinates.
        fast : bool
            Trade a little accuracy for speed: templates scan every other level, and part models
            try their parts only where the root leaves a chance. Networks have one speed.
        """
        if channels not in ("rgb", "bgr"):
            raise InputError(f"channels is {channels!r}. Give 'rgb' or 'bgr'.")
        _check_sizes(min_size, max_size)
        picture, corner = _crop(pixels := _colours(frame), region)
        (found,) = self._find(
            [self],
            picture,
            frame_area=math.prod(pixels.shape[:2]),
            bgr=channels == "bgr",
            threshold=threshold,
            min_size=min_size,
            max_size=max_size,
            fast=fast,
        )
        return Detections(found.boxes + corner, found.scores, found.labels)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the detector as a Zarr group, which `dkt.load` reads.

        With several classes, each class is also a detector at ``path/CLASS``.
        Another detector at `path` is moved into ``path.work``, or with `overwrite` deleted.
        """
        write_classes(Path(path), self._datasets(), overwrite=overwrite)

    def export(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a neural detector as one ONNX file, which needs only onnxruntime.

        It takes ``image``, RGB ``uint8[height, width, 3]``, and gives the ``boxes`` and ``scores``
        of `detect`, with ``labels`` as places in the JSON list under the metadata key ``classes``.
        """
        content = self.to_onnx()
        with staged(path, overwrite=overwrite) as target:
            target.write_bytes(content)

    def to_onnx(self) -> bytes:
        """Return the file that `export` writes."""
        raise InputError(
            f"A {self.kind} detector has no ONNX form. Train one with --kind neural, or run this "
            "one with dkt.load."
        )

    @classmethod
    @abstractmethod
    def _find(
        cls, several: Sequence[Self], picture: np.ndarray, **options: Any
    ) -> list[Detections]:
        """Run detectors of this type on ``uint8[height, width, 3]``, with checked options.

        Among them, `frame_area` is that of the frame from which the picture was cut.
        """

    @abstractmethod
    def _datasets(self) -> dict[str, xr.Dataset]:
        """Return what is stored for each class, with the attributes ``label`` and ``kind``."""


def detect_all(detectors: Sequence[Detector], rgb: np.ndarray, **options: Any) -> list[Detections]:
    """Run detectors of any kinds on one picture, down to their lowest scores.

    The `options` are `min_size`, `max_size` and `fast`.
    """
    found: dict[int, Detections] = {}
    for sort in {type(detector) for detector in detectors}:
        alike = [detector for detector in detectors if type(detector) is sort]
        floor = min(sort.lowest_score, *(detector.threshold for detector in alike))
        together = sort._find(alike, rgb, threshold=floor, **options)
        found.update(zip(map(id, alike), together, strict=True))
    return [found[id(detector)] for detector in detectors]


def ranked(several: Sequence[Detections]) -> Detections:
    """Join the detections of several classes, best first."""
    if len(several) == 1:
        return several[0]
    columns = zip(*((each.boxes, each.scores, each.labels) for each in several), strict=True)
    boxes, scores, labels = map(np.concatenate, columns)
    order = np.argsort(-scores, kind="stable")
    return Detections(boxes[order], scores[order], labels[order])


def load_detector(path: str | os.PathLike[str]) -> Detector:
    """Read a stored detector, or a folder of them as one detector of all their classes."""
    stores = stores_of(Path(path))
    kinds = [str(store_attrs(store).get("kind")) for store in stores]
    if not set(kinds) <= KINDS.keys() or len({KINDS[kind].package for kind in kinds}) > 1:
        raise InputError(
            f"{path} cannot be loaded as one detector of the kind {some(dict.fromkeys(kinds))}. "
            "Upgrade dkt, or give one class's folder."
        )
    return module_of(kinds[0], "detector").read(stores)


def marks_of(labels: "BoxSet") -> list[str]:
    """Return a digest of each box with its file, in rising order. They name no path.

    A model keeps the first few of those that it learnt from, by which it can be told later.
    """
    real = labels.boxes[~labels.boxes["ignore"]]
    pictures = {place: labels.pictures[place] for place in real["picture"].unique()}
    stamped = zip(pictures.items(), stamps(p.source for p in pictures.values()), strict=True)
    files = {n: (Path(p.source).name, stamp[:1], p.frame) for (n, p), stamp in stamped}
    boxes = zip(real["picture"], real[CORNERS].to_numpy().round().tolist(), strict=True)
    return sorted(fingerprint(files[place], box)[:10] for place, box in boxes)


def kept_marks(labels: "BoxSet") -> str:
    """Return the marks that a model which learnt from `labels` keeps."""
    is_label = labels.boxes["score"].isna()  # these must not drown among a mentor's boxes
    sets = labels.where(is_label), labels.where(~is_label)
    return " ".join(mark for boxes in sets for mark in marks_of(boxes)[:_MARKS])


def _check_sizes(min_size: float | None, max_size: float | None) -> None:
    for name, size in ("min_size", min_size), ("max_size", max_size):
        if size is not None and not 0 < size < math.inf:
            raise InputError(f"{name} is {size}. Give a height in pixels, above 0.")
    if min_size and max_size and min_size > max_size:
        raise InputError(f"min_size ({min_size}) is above max_size ({max_size}). Swap them.")


def _colours(frame: np.ndarray | Image.Image) -> np.ndarray:
    """Return a user's frame as ``uint8[height, width, 3]``."""
    frame = np.asarray(frame.convert("RGB") if isinstance(frame, Image.Image) else frame)
    colours = frame[..., None] if frame.ndim == 2 else frame
    is_picture = colours.ndim == 3 and colours.shape[2] in (1, 3, 4) and colours.size
    if not is_picture or frame.dtype != np.uint8:
        raise InputError(
            f"The frame is {frame.dtype} of shape {frame.shape}. Give uint8 values from 0 to 255, "
            "of shape (height, width, 3) or (height, width)."
        )
    return colours.repeat(3, axis=2) if colours.shape[2] == 1 else colours[..., :3]


def _crop(pixels: np.ndarray, region: Sequence[float] | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels in `region`, and what to add to boxes found there."""
    if region is None:
        return pixels, np.zeros(4, np.float32)
    height, width, _ = pixels.shape
    if len(region) == 4:
        x1, y1, x2, y2 = clip(np.nan_to_num(region), width, height).round().astype(int)
        if x1 < x2 and y1 < y2:
            return pixels[y1:y2, x1:x2], np.array([x1, y1, x1, y1], np.float32)
    raise InputError(
        f"The region {tuple(region)} holds no pixel of the {width} x {height} frame. "
        "Give x1, y1, x2, y2 in pixels."
    )
