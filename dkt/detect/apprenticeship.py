"""The method: a mentor's boxes from a threshold up extend the labelled set, to train a detector."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dkt.core.boxes import CORNERS, EVERYWHERE
from dkt.core.errors import InputError
from dkt.detect.kinds import KINDS, trainer_of
from dkt.detect.mentors.base import BoxSource, Prediction
from dkt.detect.mentors.detectors import trained_source
from dkt.detect.model import Detector
from dkt.detect.options import DetectOptions, Scan
from dkt.detect.relatives import relatives_of, signatures_of
from dkt.detect.selection import Selection, select
from dkt.detect.splits import apart_from, assign_folds
from dkt.detect.thresholds import FOLDS, Threshold, without_labels
from dkt.detect.tracks import follow
from dkt.io.annotations.box_set import BoxSet, concatenate
from dkt.io.pictures import Picture
from dkt.runtime.plan import Plan

logger = logging.getLogger(__name__)

Pools = Mapping[str, Sequence[Picture]]
"""The pictures in which to look for each class."""

_POOL_NEGATIVES = 200  # pictures
_NO_LABELS = (
    "%s: there are no labels on which to choose a threshold, or too few that are found, so boxes "
    "are added from a score of %.2f. --threshold sets another."
)


@dataclass(frozen=True)
class Apprenticeship:
    """The stages that `train` and `run` are made of.

    Attributes
    ----------
    labels
        The labelled set S_l of each class. It may have no pictures.
    folder
        Where finished work is kept.
    exported_frames
        The photos that are frames of clips.
    """

    labels: Mapping[str, BoxSet]
    options: DetectOptions
    folder: Path
    exported_frames: frozenset[str] = frozenset()

    @property
    def predictions(self) -> Path:
        """Where all models' boxes are kept."""
        return self.folder / "predictions"

    def of_classes(self, names: Sequence[str]) -> "Apprenticeship":
        """Return the same for fewer classes."""
        return replace(self, labels={name: self.labels[name] for name in names})

    def prediction(
        self,
        name: str,
        sources: Sequence[BoxSource],
        pictures: Sequence[Picture],
        scan: Scan | None = None,
    ) -> Prediction:
        """Return a stage of prediction, by default in the scan mode for mining."""
        scan = scan or self.options.mining_scan
        return Prediction(name, sources, pictures, scan, self.predictions)

    def predict(
        self, name: str, sources: Sequence[BoxSource], pools: Pools, scan: Scan | None = None
    ) -> dict[str, BoxSet]:
        """Return each class's boxes on its own pictures. The same pictures share a stage."""
        stages = defaultdict(list)
        for source in sources:
            pictures = (picture for label in source.classes or () for picture in pools[label])
            stages[tuple(dict.fromkeys(pictures))].append(source)
        stages.pop((), None)
        found = {}
        for shared, together in stages.items():
            for boxes in self.prediction(name, together, shared, scan).run():
                for label in boxes.declared:
                    own = set(pools[label])
                    places = [place for place, p in enumerate(boxes.pictures) if p in own]
                    found[label] = boxes.of_class(label, required=False).take(places)
        return found

    def predict_labelled(
        self, sources: Sequence[BoxSource], scan: Scan | None = None
    ) -> dict[str, BoxSet]:
        """Return each class's boxes on its labelled set, if a threshold is to be chosen there."""
        if self.options.threshold is not None:
            return {}
        found, fair = dict[str, BoxSet](), list[BoxSource]()
        biased: dict[str, dict[str, Detector]] = defaultdict(dict)
        for source in sources:
            own = {c: d for c in source.classes or () if (d := source.trained_on(self.labels[c]))}
            fair += [] if own else [source]
            for label, detector in own.items():
                biased[detector.kind][label] = detector
        for kind, detectors in biased.items():
            if not KINDS[kind].holds_out:  # else its own threshold is a fair one
                found |= self.predict_out_of_fold(kind, detectors, scan)
        pools = {label: boxes.pictures for label, boxes in self.labels.items()}
        return found | self.predict("predict labelled", fair, pools, scan)

    def predict_out_of_fold(
        self, kind: str, detectors: Mapping[str, Detector], scan: Scan | None = None
    ) -> dict[str, BoxSet]:
        """Return boxes on the labelled set as `detectors` trained on it would give on new pictures.

        Each half is shown to a detector that trained on the other. A class is left out if one of
        its halves has no box to learn from.
        """
        halves = {}
        for label in detectors:
            folds = self._folds(self.labels[label], 2)
            pair = [self.labels[label].take(np.flatnonzero(folds == n)) for n in range(2)]
            if not any(half.boxes["ignore"].all() for half in pair):
                halves[label] = pair
        found = []
        for seen, unseen in [(0, 1), (1, 0)] if halves else ():
            trained = replace(self, labels={c: halves[c][seen] for c in halves}).train(kind)
            sized = (trained.of_class(c).from_height(detectors[c].min_size) for c in halves)
            pools = {label: halves[label][unseen].pictures for label in halves}
            found.append(self.predict("cross-validate", [*map(trained_source, sized)], pools, scan))
        return {label: concatenate([half[label] for half in found]) for label in halves}

    def mine(
        self,
        label: str,
        mentor: BoxSource,
        found: BoxSet,
        on_labelled: BoxSet | None,
        fallback: float | None = None,
        pool: Sequence[Picture] = (),
    ) -> tuple[Threshold, Selection]:
        """Choose a threshold, and what to add of the boxes `found`. Labelled pictures get none.

        The threshold is the one given, or that of best cross-validated F1 `on_labelled`, or else
        `fallback`, which by default suits the mentor's scores. For a network, boxes in clips are
        first mended from their neighbours, and carried to nearby frames of the `pool`.
        """
        options, labels = self.options, self.labels[label]
        has_scores = found.boxes["score"].notna().any()
        threshold = None if options.threshold is None else Threshold(options.threshold)
        if not threshold and on_labelled is not None and on_labelled.pictures:
            truth = labels.on(on_labelled.pictures)
            folds = self._folds(truth, FOLDS)
            threshold = mentor.threshold_by_labels(label, found, on_labelled, truth, folds)
        if not threshold:
            if fallback is None:
                fallback = without_labels(found, mentor.threshold(label, found))
            threshold = Threshold(fallback)
            if has_scores:
                logger.info(_NO_LABELS, label, fallback)
        doubted = math.inf
        if options.family.learns_pictures:  # it takes all else for background
            doubted, pictures = mentor.threshold(label, found), pool or found.pictures
            found = follow(found, threshold.score, pictures, self.folder / "tracks", doubted)
        chosen = select(
            apart_from(found, labels.pictures),
            threshold.score,
            self.folder / "patches",
            most=options.max_added,
            thin=not (options.paper or options.family.learns_pictures),
            doubted=doubted,
        )
        message = f"{label}: {len(chosen.added):,} boxes are added"
        if has_scores:
            message += f", of {chosen.passing:,} that score {threshold.score:.2f} or more"
        logger.log(logging.INFO if len(chosen.added) else logging.WARNING, "%s.", message)
        return threshold, chosen

    def plan_training(
        self, kind: str, extensions: Mapping[str, BoxSet] | None = None, *, anew: bool = False
    ) -> list[Plan]:
        """Return what `train` has still to do, or would have to do `anew`."""
        settings = self._settings(kind)
        settings["folder"] = None if anew else settings["folder"]
        return trainer_of(kind).plan(self._examples(kind, extensions), kind, **settings)

    def train(self, kind: str, extensions: Mapping[str, BoxSet] | None = None) -> Detector:
        """Train all classes on their labelled sets, and on the `extensions` S_e that they have."""
        examples = self._examples(kind, extensions)
        detector = trainer_of(kind).fit(examples, kind, **self._settings(kind))
        height = self.options.min_size
        return detector if height is None else detector.from_height(height)

    def _settings(self, kind: str) -> dict[str, Any]:
        options, family = self.options, KINDS[kind]
        settings = {name: getattr(options, name) for name in ("seed", *family.options)}
        if family.holds_out:
            settings |= {"groups": options.grouping, "signatures": self.folder / "signatures"}
        return settings | {"folder": self.folder / "models"}

    def _examples(self, kind: str, extensions: Mapping[str, BoxSet] | None) -> dict[str, BoxSet]:
        """A network learns from all that the mentor saw; HOG from the pictures with examples."""
        examples = dict(self.labels)
        for label, added in (extensions or {}).items():
            if added.boxes["ignore"].all() and examples[label].boxes.empty:
                raise InputError(
                    f"{label}: none of the mentor's boxes is added, and there are no labels. "
                    "Lower --threshold, or set --min-size for small objects."
                )
            if not KINDS[kind].learns_pictures:
                added = added.take(np.unique(added.boxes["picture"][~added.boxes["ignore"]]))
                added = concatenate([added, self._covers(label, added)])
            examples[label] = concatenate([examples[label], added])
        return examples

    def _covers(self, label: str, extension: BoxSet) -> BoxSet:
        """Return an ignored box over each of the pool's pictures that is to give no negatives.

        Clips show the scenes in which the detector will work, so their background is worth
        learning. Photos gathered for a class are full of objects that the mentor missed, so they
        only make up for a small labelled set.
        """
        labelled, pictures = len(self.labels[label].pictures), extension.pictures
        is_frame = np.array(
            [p.frame is not None or p.source in self.exported_frames for p in pictures], bool
        )
        covered = np.ones(len(pictures), bool)
        for sort, wanted in (is_frame, _POOL_NEGATIVES), (~is_frame, _POOL_NEGATIVES - labelled):
            if sort.any() and wanted > 0 and not (self.options.paper and labelled):
                covered[np.flatnonzero(sort)[:: math.ceil(sort.sum() / wanted)]] = False
        cover = {"label": label, "ignore": True, **dict(zip(CORNERS, EVERYWHERE, strict=True))}
        return BoxSet(pictures, pd.DataFrame({"picture": np.flatnonzero(covered), **cover}))

    def _folds(self, boxes: BoxSet, count: int) -> np.ndarray:
        signatures = signatures_of(boxes.pictures, self.folder / "signatures")
        relatives = relatives_of(boxes.pictures, signatures, boxes.bursts)
        return assign_folds(boxes, count, self.options.grouping, self.options.seed, relatives)
