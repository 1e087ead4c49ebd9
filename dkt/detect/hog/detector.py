"""The HOG detector: for each class a template, a mixture of templates, or a part model."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr

from dkt.core.boxes import areas, clip
from dkt.core.errors import InputError
from dkt.core.keys import fingerprint
from dkt.detect.folders import read_arrays
from dkt.detect.hog.component import VARIABLES, Component, stack, unstack
from dkt.detect.hog.filters import are_unnested, suppress
from dkt.detect.hog.pyramid import OCTAVE, coarsest_level, level_of, pack, pyramid, scale_of
from dkt.detect.model import MOST_PIXELS, Detections, Detector, ranked
from dkt.store.format import reading

LOWEST_SCORE = -1.1
"""A threshold for whole precision-recall curves; training pushes the background below -1."""


@dataclass(frozen=True, eq=False, repr=False)
class ClassModel:
    """The filters of one class.

    Attributes
    ----------
    threshold : float
        The score from which a box is reported, unless told otherwise.
    finest_level : int
        The pyramid level at which scanning starts. Each 10 below 0 double the picture.
    training : mapping
        Settings and counts from training, such as ``boxes_given`` and ``boxes_used``.
    nested : bool
        Whether a box around a better one is reported, as by a stored model that does not say.
    """

    label: str
    components: tuple[Component, ...]
    threshold: float = 0.0
    finest_level: int = 0
    training: Mapping[str, Any] = field(default_factory=dict)
    nested: bool = False

    @classmethod
    def from_stored(cls, arrays: Mapping[str, np.ndarray], attrs: Mapping[str, Any]) -> Self:
        """Return the model whose components were stacked into `arrays`."""
        settings = {name: attrs[name] for name in ("threshold", "finest_level", "training")}
        return cls(attrs["label"], unstack(arrays), **settings, nested=attrs.get("nested", True))

    @property
    def attrs(self) -> dict[str, Any]:
        """What is stored besides the components."""
        return {
            "label": self.label,
            "kind": self.kind,
            "threshold": float(self.threshold),
            "finest_level": int(self.finest_level),
            "training": dict(self.training),
            "nested": self.nested,
        }

    @property
    def kind(self) -> str:
        """Which of the three sorts of model this is."""
        if len(self.components[0].parts):
            return "dpm"
        return "template" if len(self.components) == 1 else "mixture"

    @property
    def min_size(self) -> float:
        """The height in pixels of the smallest box that is found by default."""
        return min(c.box_size[0] for c in self.components) / scale_of(self.finest_level)

    @property
    def overhang(self) -> tuple[int, int]:
        """The most rows and columns by which a window may pass the picture's edges."""
        rows, columns = zip(*(component.overhang for component in self.components), strict=True)
        return max(rows), max(columns)

    @property
    def fingerprint(self) -> str:
        """A digest of all that decides the boxes and their scores."""
        digest = hashlib.sha256(repr((self.label, self.finest_level)).encode())
        digest.update(b"" if self.nested else b"unnested")
        for array in stack(self.components).values():
            digest.update(array.tobytes())
        return digest.hexdigest()

    def is_fine(self, level: int) -> bool:
        """Say whether `level` is in the finest octave, which has a bias of its own."""
        return level < self.finest_level + OCTAVE


@dataclass(frozen=True, eq=False, repr=False)
class HogDetector(Detector):
    """Sliding-window models that share one pyramid."""

    models: tuple[ClassModel, ...]
    lowest_score = LOWEST_SCORE

    @classmethod
    def of(cls, label: str, components: Sequence[Component], *more: Any, **named: Any) -> Self:
        """Return a detector of one class, from the fields of its `ClassModel`."""
        return cls((ClassModel(label, tuple(components), *more, **named),))

    @property
    def kind(self) -> str:
        return "+".join(dict.fromkeys(model.kind for model in self.models))

    @property
    def fingerprint(self) -> str:
        return fingerprint([model.fingerprint for model in self.models])

    def from_height(self, height: float) -> Self:
        models = (
            replace(m, finest_level=m.finest_level + round(level_of(m.min_size / height)))
            for m in self.models
        )
        return replace(self, models=tuple(models))

    @property
    def least_area(self) -> float:
        """The area in square pixels of the smallest box that is found by default."""
        return min(
            math.prod(component.box_size) / scale_of(model.finest_level) ** 2
            for model in self.models
            for component in model.components
        )

    def enlarged(self) -> Self | None:
        """Return a detector that scans an octave finer, but at most at twice the picture's size."""
        levels = [m.finest_level for m in self.models]
        finer = [min(level, max(-OCTAVE, level - OCTAVE)) for level in levels]
        models = (replace(m, finest_level=n) for m, n in zip(self.models, finer, strict=True))
        return None if finer == levels else replace(self, models=tuple(models))

    @classmethod
    def _find(
        cls, several: Sequence[Self], picture: np.ndarray, frame_area: int = 0, **options: Any
    ) -> list[Detections]:
        return detect_together(several, picture, **options)

    def _datasets(self) -> dict[str, xr.Dataset]:
        coordinates = {"axis": ["y", "x"], "term": ["quadratic", "linear"]}
        return {
            model.label: xr.Dataset(
                {name: (VARIABLES[name], array) for name, array in stack(model.components).items()},
                coordinates,
                model.attrs,
            )
            for model in self.models
        }


def read(stores: Sequence[Path]) -> HogDetector:
    """Return the detector of the classes in `stores`."""
    return HogDetector(tuple(map(_read_model, stores)))


def detect_together(
    detectors: Sequence[HogDetector],
    frame: np.ndarray,
    *,
    bgr: bool = False,
    threshold: float | None = None,
    min_size: float | None = None,
    max_size: float | None = None,
    fast: bool = False,
) -> list[Detections]:
    """Run several detectors over one pyramid of ``uint8[height, width, 3]``."""
    models = [model for detector in detectors for model in detector.models]
    pixels = pack(frame, bgr=bgr)
    height, width = pixels.shape
    plans = [_plan(model, pixels.shape, min_size, max_size, fast) for model in models]
    roots = {number for plan in plans for number in plan}
    parts = {n for plan in plans for n, components in plan.items() if len(components[0].parts)}
    if roots and pixels.size * scale_of(min(roots)) ** 2 > MOST_PIXELS:
        raise InputError(
            f"A {width} x {height} picture, enlarged {scale_of(min(roots)):.1f} times to find "
            f"small objects, passes the limit of {MOST_PIXELS:,} pixels. Raise the minimum size."
        )
    overhang = max(m.overhang[0] for m in models), max(m.overhang[1] for m in models)
    boxes = [[np.empty((0, 4))] for _ in models]
    scores = [[np.empty(0, np.float32)] for _ in models]
    for level in pyramid(pixels, roots, parts, overhang, rough=fast):
        for index, model in enumerate(models):
            least = model.threshold if threshold is None else threshold
            fine = model.is_fine(level.number)
            for component in plans[index].get(level.number, ()):
                windows = component.scan(level, least, fine=fine, cascade=fast)
                if len(windows.scores):
                    boxes[index].append(component.boxes(level.number, windows))
                    scores[index].append(windows.scores)
    found = (
        _peaks(clip(np.concatenate(corners), width, height), np.concatenate(own), model)
        for corners, own, model in zip(boxes, scores, models, strict=True)
    )
    return [ranked(list(islice(found, len(detector.models)))) for detector in detectors]


def _plan(
    model: ClassModel,
    shape: tuple[int, ...],
    min_size: float | None,
    max_size: float | None,
    fast: bool,
) -> dict[int, list[Component]]:
    """Return the components to scan at each level; a size limit is met by the nearest level."""
    plan: dict[int, list[Component]] = {}
    step = 2 if fast and model.kind != "dpm" else 1
    for component in model.components:
        first, last = model.finest_level, coarsest_level(*shape)
        if min_size:
            first = round(level_of(component.box_size[0] / min_size))
        if max_size:
            last = min(last, round(level_of(component.box_size[0] / max_size)))
        for number in range(first, last + 1, step) if min(shape) > 2 else ():
            plan.setdefault(number, []).append(component)
    return plan


def _peaks(boxes: np.ndarray, scores: np.ndarray, model: ClassModel) -> Detections:
    visible = areas(boxes) > 0
    boxes, scores = boxes[visible], scores[visible]
    kept = suppress(boxes, scores)
    kept = kept if model.nested else kept[are_unnested(boxes[kept])]
    return Detections(
        boxes[kept].astype(np.float32), scores[kept], np.array([model.label]).repeat(len(kept))
    )


def _read_model(store: Path) -> ClassModel:
    attrs, arrays = read_arrays(store, VARIABLES)
    with reading(store):
        return ClassModel.from_stored(arrays, attrs)
