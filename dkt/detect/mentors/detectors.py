"""dkt's own detectors as sources of boxes."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from dkt.core.boxes import CORNERS, areas
from dkt.core.text import fold
from dkt.detect.hog.detector import HogDetector
from dkt.detect.kinds import KINDS
from dkt.detect.mentors.base import ModelSource, Prediction
from dkt.detect.model import Detections, Detector, detect_all, marks_of
from dkt.detect.options import Scan
from dkt.io.annotations.box_set import BoxSet
from dkt.io.pictures import Picture

logger = logging.getLogger(__name__)

_PROBED_PICTURES = 12
_SURE_MARGIN = 0.5  # above a detector's threshold, where false boxes are rare at any scale


@dataclass(frozen=True, eq=False, kw_only=True)
class DetectorSource(ModelSource):
    """What a detector has for one of the user's classes. All share a decode and a pyramid."""

    detector: Detector

    shares_pass = True
    is_opaque = False

    @property
    def labels(self) -> tuple[str, ...]:
        return self.detector.labels

    @property
    def thresholds(self) -> Mapping[str, float]:
        return self.detector.thresholds

    def cache_key(self, scan: Scan) -> object:
        return self.detector.fingerprint, self.detector.threshold, scan

    @classmethod
    def find(cls, models: Sequence[Self], frame: np.ndarray, scan: Scan) -> list[Detections]:
        return detect_all([model.detector for model in models], frame, **vars(scan))

    def has_learnt(self, labels: BoxSet) -> bool:
        training = self.detector.training
        if "marks" in training:
            return not set(training["marks"].split()).isdisjoint(marks_of(labels))
        counts = len(labels.pictures), _examples_in(labels)  # all that dkt 0.1 recorded
        return (training.get("pictures"), training.get("boxes_given")) == counts

    def trained_on(self, labels: BoxSet) -> Detector | None:
        if not self.has_learnt(labels):
            return None
        learnt, count = self.detector.training.get("boxes_given", 0), _examples_in(labels)
        is_alike = count / 2 <= learnt <= count * 2 or KINDS[self.detector.kind].holds_out
        return self.detector if is_alike else None

    def for_sizes_in(self, pool: Sequence[Picture], folder: Path) -> Self:
        """Enlarge pictures twice, if most of the sure boxes on a sample of the pool need that."""
        detector = self.detector
        if not isinstance(detector, HogDetector) or not (finer := detector.enlarged()):
            return self
        enlarged = replace(self, detector=finer)
        sample = pool[:: math.ceil(len(pool) / _PROBED_PICTURES)]
        probe = Prediction("probe object sizes", [enlarged], sample, Scan(fast=True), folder)
        boxes = probe.run()[0].boxes
        sure = boxes[boxes["score"] >= detector.threshold + _SURE_MARGIN]
        smaller = areas(sure[CORNERS].to_numpy()) < detector.least_area
        if len(smaller) < _PROBED_PICTURES / 2 or np.mean(smaller) <= 0.5:
            return self
        logger.info("The pool's objects are small, so %s looks at enlarged pictures.", self.name)
        return enlarged


def sources_of(
    detector: Detector, renames: Mapping[str, str], **fields: Any
) -> list[DetectorSource]:
    """Return a source for each of the user's classes, so that only those wanted are run."""
    merged = defaultdict(list)
    for label in detector.labels:
        merged[fold(renames.get(fold(label), label))].append(label)
    return [DetectorSource(detector=detector.of_class(*own), **fields) for own in merged.values()]


def trained_source(detector: Detector) -> DetectorSource:
    """Return a detector of one class, which was trained here, as the source of that class."""
    return DetectorSource(detector=detector, name=f"dkt's {detector.kind}", classes=detector.labels)


def _examples_in(labels: BoxSet) -> int:
    real = labels.boxes[~(labels.boxes["ignore"] | labels.boxes["crowd"])]
    return int(np.sum(areas(real[CORNERS].to_numpy()) > 0))
