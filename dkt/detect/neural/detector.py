"""A trained network as a detector. It runs in onnxruntime, without torch."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr

from dkt.core.errors import InputError
from dkt.core.keys import fingerprint
from dkt.detect.folders import read_arrays
from dkt.detect.model import MOST_PIXELS, Detections, Detector, ranked
from dkt.detect.neural.graph import LOWEST_SCORE, Scale, detector_graph
from dkt.networks.run import checksum_of, start_session
from dkt.store.format import reading

SMALLEST = 16  # the height at the network's scale of the smallest objects that it finds
_LEEWAY = 1.25  # by which a box may pass the sizes that were asked for


@dataclass(frozen=True, eq=False)
class Graph:
    """The ONNX graph of a network, from pixels to the boxes and logits of `classes` classes."""

    content: bytes
    classes: int

    @cached_property
    def session(self) -> Callable[[Scale], Callable[[np.ndarray], list[np.ndarray]]]:
        """Gives what runs it on a picture at a scale, for all classes and down to low scores."""
        content, every = self.content, dict.fromkeys(range(self.classes), LOWEST_SCORE)
        return lru_cache(4)(lambda scale: start_session(detector_graph(content, scale, every)))

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out the sessions."""
        return type(self), (self.content, self.classes)


@dataclass(frozen=True, eq=False, repr=False)
class ClassModel:
    """One class of a network.

    Attributes
    ----------
    number
        Its place among the network's outputs.
    area
        The square pixels of a typical picture, for which `min_size` is stated.
    """

    label: str
    graph: Graph
    number: int
    threshold: float
    scale: Scale
    area: float
    training: Mapping[str, Any]

    @property
    def min_size(self) -> float:
        """The height in pixels of the smallest objects that it finds in a typical picture."""
        return SMALLEST / self.scale.zoom(self.area)


@dataclass(frozen=True, eq=False, repr=False)
class NeuralDetector(Detector):
    """Classes of one network share its pass over a picture."""

    models: tuple[ClassModel, ...]
    lowest_score = LOWEST_SCORE

    @property
    def kind(self) -> str:
        return "neural"

    @property
    def fingerprint(self) -> str:
        digests = {graph: checksum_of(graph.content) for graph in {m.graph for m in self.models}}
        return fingerprint([(m.label, digests[m.graph], m.number, m.scale) for m in self.models])

    def from_height(self, height: float) -> Self:
        """Pictures are enlarged if need be, but never shrunk: that would cost too much accuracy."""

        def scaled(model: ClassModel) -> ClassModel:
            factor = model.scale.factor * max(1, model.min_size / height)
            return replace(model, scale=model.scale._replace(factor=factor))

        return replace(self, models=tuple(map(scaled, self.models)))

    def to_onnx(self) -> bytes:
        first, thresholds = self.models[0], {m.number: m.threshold for m in self.models}
        if any((m.graph, m.scale) != (first.graph, first.scale) for m in self.models):
            raise InputError(
                "These classes were not trained together, so they make no single file. Export "
                "each class's folder, or train them again as one."
            )
        return detector_graph(first.graph.content, first.scale, thresholds, self.labels)

    @classmethod
    def _find(
        cls,
        several: Sequence[Self],
        picture: np.ndarray,
        *,
        frame_area: int | None = None,
        bgr: bool = False,
        threshold: float | None = None,
        min_size: float | None = None,
        max_size: float | None = None,
        **_: Any,
    ) -> list[Detections]:
        rgb = np.ascontiguousarray(picture[..., ::-1] if bgr else picture)
        area = math.prod(rgb.shape[:2])

        @cache
        def run(graph: Graph, scale: Scale) -> list[np.ndarray]:
            scale = scale.for_part(area / (frame_area or area))
            if min_size:  # it tells the objects' size, so one zoom will do
                needed = SMALLEST / min_size
                is_coarse = needed > scale.zoom(area)
                scale = Scale(needed, relative=False) if is_coarse else scale._replace(chip=0)
            zoom = max(scale.zoom(area), scale.zoom(scale.chip or area))
            if area * zoom**2 > MOST_PIXELS:
                raise InputError(
                    f"A {rgb.shape[1]} x {rgb.shape[0]} picture, scaled by {zoom:.1f}, "
                    f"passes the limit of {MOST_PIXELS:,} pixels. Raise the minimum size."
                )
            return graph.session(scale)(rgb)

        def find(model: ClassModel) -> Detections:
            boxes, scores, numbers = run(model.graph, model.scale)
            least = np.float32(model.threshold if threshold is None else threshold)
            kept = (numbers == model.number) & (scores >= least)
            heights = boxes[:, 3] - boxes[:, 1]
            kept &= (heights * _LEEWAY >= (min_size or 0)) & (
                heights / _LEEWAY <= (max_size or math.inf)
            )
            return Detections(boxes[kept], scores[kept], np.array([model.label]).repeat(kept.sum()))

        return [ranked([*map(find, detector.models)]) for detector in several]

    def _datasets(self) -> dict[str, xr.Dataset]:
        return {
            model.label: xr.Dataset(
                {"onnx": ("byte", np.frombuffer(model.graph.content, np.uint8))},
                attrs={
                    "label": model.label,
                    "kind": self.kind,
                    "threshold": model.threshold,
                    "number": model.number,
                    "classes": model.graph.classes,
                    "scale": {"factor": model.scale.factor, "relative": model.scale.relative},
                    "chip": model.scale.chip,
                    "area": model.area,
                    "training": dict(model.training),
                },
            )
            for model in self.models
        }


def read(stores: Sequence[Path]) -> NeuralDetector:
    """Return the detector of the classes in `stores`, each of which holds its whole network."""
    graph_of, models = cache(Graph), []
    for store in stores:
        attrs, arrays = read_arrays(store, ["onnx"])
        with reading(store):
            same = {n: attrs[n] for n in ("label", "number", "threshold", "area", "training")}
            graph = graph_of(arrays["onnx"].tobytes(), attrs["classes"])
            scale = Scale(**attrs["scale"], chip=attrs.get("chip", 0))
            models.append(ClassModel(graph=graph, scale=scale, **same))
    return NeuralDetector(tuple(models))
