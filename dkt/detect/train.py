"""`dkt detect train`: a detector from labels, from a mentor's stored boxes, or from both."""

import logging
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pandas as pd

from dkt.core.errors import InputError, counting_left_out
from dkt.core.keys import fingerprint
from dkt.core.text import fold
from dkt.detect.apprenticeship import Apprenticeship
from dkt.detect.evaluation import as_labels
from dkt.detect.folders import check_detector_output, is_detector
from dkt.detect.mentors import open_mentor
from dkt.detect.mentors.base import BoxSource
from dkt.detect.mentors.stored import (
    Boxes,
    StoredBoxes,
    covered,
    read_boxes,
    read_review,
    renamed,
)
from dkt.detect.model import Detector
from dkt.detect.options import DetectOptions, Names, Preset, Scan, one_or_more, resolve_classes
from dkt.detect.splits import apart_from
from dkt.detect.steering import without_blind
from dkt.io.annotations.box_set import BoxSet, concatenate
from dkt.io.output import store_attrs, work_folder
from dkt.io.paths import Location
from dkt.io.pictures import Picture, list_frames
from dkt.runtime.plan import Plan, run_step
from dkt.runtime.workers import Resources
from dkt.store.detections import without_replaced

logger = logging.getLogger(__name__)

NO_BOXES = BoxSet([], pd.DataFrame())


class Train:
    """Trains a detector on labels and on a mentor's stored boxes. See `train_detectors`."""

    def __init__(
        self,
        classes: Names,
        out: Location,
        options: DetectOptions,
        *,
        labelled: Boxes | None = None,
        extend: Boxes | Sequence[Boxes] = (),
        overwrite: bool = False,
    ) -> None:
        self.out, self.options, self.overwrite = Path(out), options, overwrite
        extend = one_or_more(extend)
        if labelled is None and not extend:
            raise InputError("There is nothing to learn from. Give --labelled, --extend or both.")
        labels = NO_BOXES if labelled is None else as_labels(read_boxes(labelled))
        added = [without_replaced(read_boxes(source)) for source in extend]
        inputs = [labelled, *extend, *(boxes.store for boxes in (labels, *added))]
        if review := read_review(labels):
            labels, added = review.corrected, [labels, *added]
        names = resolve_classes(classes, [labels, *(renamed(b, options.rename) for b in added)])
        check_detector_output(self.out, names, overwrite=overwrite, inputs=inputs)
        reviewed, scored, frames = _labels_and_detections(added)
        folded = {fold(theirs): ours for theirs, ours in options.rename.items()}
        self.mentors = [
            StoredBoxes(name=repr(found), found=found, renames=folded).for_classes(names)
            for found in scored
        ]
        given, folder = labels.for_classes(names), work_folder(self.out)
        sets = [given, *(renamed(boxes, options.rename).for_classes(names) for boxes in reviewed)]
        self.given = Apprenticeship({n: _labels_of(n, [given]) for n in names}, options, folder)
        self.method = Apprenticeship(
            {n: _labels_of(n, sets) for n in names}, options, folder, frames
        )
        self.origins = [self._origin(mentor) for mentor in self.mentors]

    def plan(self, available: Resources) -> list[Plan]:
        """Plan as if every stored box were added."""
        plans = []
        for sources, scan in self.origins:
            names = (name for source in sources for name in source.classes or ())
            pictures = list({p: 0 for name in names for p in self.given.labels[name].pictures})
            plans += self.given.prediction("predict labelled", sources, pictures, scan).plan()
        most = {
            name: concatenate(sets)
            for name in self.method.labels
            if (sets := [found[name] for found in map(_by_class, self.mentors) if name in found])
        }
        return plans + self.method.plan_training(self.options.kinds[0], most)

    def run(self) -> Detector:
        added: dict[str, list[BoxSet]] = {}
        for mentor, origin in zip(self.mentors, self.origins, strict=True):
            again, pool = self.given.predict_labelled(*origin), _pool_of(mentor.found)
            for name, found in _by_class(mentor).items():
                on_labelled = again.get(name) or self._on_labelled(name, found)
                _, selection = self.method.mine(name, mentor, found, on_labelled, pool=pool)
                added.setdefault(name, []).append(selection.extension())
        extensions = {name: concatenate(sets) for name, sets in added.items()}
        detector = self.method.train(self.options.kinds[0], extensions)
        detector.save(self.out, overwrite=self.overwrite)
        return detector

    def _on_labelled(self, name: str, found: BoxSet) -> BoxSet:
        return covered(found, self.given.labels[name].pictures, by_number=False)

    def _origin(self, mentor: StoredBoxes) -> tuple[list[BoxSource], Scan | None]:
        """Return the models that made a store, for the classes whose threshold takes them."""
        if self.options.threshold is not None or not (origin := mentor.origin()):
            return [], None
        scan, served = Scan(**origin["scan"]), defaultdict(list)
        for name, found in _by_class(mentor).items():
            own = mentor.own_names(name, origin["models"])
            if own and not self.given.labels[name].boxes.empty:
                address = origin["models"][own[0]]
                if is_detector(address) or not self._on_labelled(name, found).pictures:
                    served[address].append(name)
        sources = []
        for address, names in served.items():
            try:
                opened = open_mentor(address, origin["rename"], prompts=origin.get("prompts"))
            except InputError as error:
                logger.info("The model that made the detections is not asked. %s", error)
                continue
            for source in opened:
                onward = {k: mentor.renames.get(fold(v), v) for k, v in source.renames.items()}
                source = replace(source, renames={**mentor.renames, **onward}).for_classes(names)
                version = fingerprint(source.cache_key(scan))
                if source.classes and version in origin.get("versions", [version]):
                    logger.info("%s sees the labelled set, to choose the threshold.", address)
                    sources.append(source)
        return sources, scan


@counting_left_out()
def train_detectors(
    classes: Names,
    out: str | os.PathLike[str],
    *,
    labelled: Boxes | None = None,
    extend: Boxes | Sequence[Boxes] = (),
    threshold: float | None = None,
    kind: str = "template",
    rename: Mapping[str, str] | None = None,
    groups: Location | None = None,
    min_size: float | None = None,
    max_added: int | None = None,
    preset: Preset = "default",
    backbone: str | None = None,
    epochs: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Detector]:
    """Train a detector of each class on labels, on a mentor's detections, or on both.

    Parameters
    ----------
    classes
        Names, or ``"all"``.
    out
        The model. With several classes, each is also a model at ``out/CLASS``.
    labelled
        Labels in any format, or what `read_boxes` returned.
    extend
        Detections to add, an export for review, or more labels.
    threshold
        The score from which detections are added. By default it is cross-validated on `labelled`.

    The other options are those of `run_detect_study`.

    Examples
    --------
    >>> import dkt, pathlib
    >>> from PIL import Image, ImageDraw
    >>> rows = ["image,label,x1,y1,x2,y2"]
    >>> for x in range(10, 70, 10):
    ...     photo = Image.linear_gradient("L").resize((128, 80))
    ...     ImageDraw.Draw(photo).ellipse((x, 16, x + 48, 64), outline=255, width=5)
    ...     photo.save(f"{x}.png")
    ...     rows.append(f"{x}.png,ring,{x},16,{x + 48},64")
    >>> _ = pathlib.Path("rings.csv").write_text("\\n".join(rows))
    >>> models = dkt.train_detectors("ring", "model", labelled="rings.csv")
    >>> models["ring"].training["boxes_given"]
    6
    """
    options = DetectOptions.of(
        [kind],
        rename=rename,
        groups=groups,
        threshold=threshold,
        max_added=max_added,
        min_size=min_size,
        preset=preset,
        backbone=backbone,
        epochs=epochs,
        seed=seed,
    )
    step = Train(classes, out, options, labelled=labelled, extend=extend, overwrite=overwrite)
    detector = run_step(step)
    return {label: detector.of_class(label) for label in detector.labels}


def _labels_and_detections(
    added: Sequence[BoxSet],
) -> tuple[list[BoxSet], list[BoxSet], frozenset[str]]:
    """Return the sets that are labels, those that are a mentor's, and the exported frames."""
    labels, scored, frames = [], [], frozenset[str]()
    for boxes in added:
        if review := read_review(boxes):
            logger.info(
                "%d exported pictures were corrected, and count as labels. The other %d count "
                "only as pictures that a mentor has seen.",
                *(len(review.corrected.pictures), len(review.unchanged.pictures)),
            )
            labels.append(review.corrected)
            scored.append(without_blind(review.unchanged))
            frames |= review.frames
        elif boxes.boxes["score"].notna().any() or (boxes.store and boxes.boxes.empty):
            scored.append(boxes)
        else:
            labels.append(boxes)
    return labels, scored, frames


def _labels_of(name: str, sets: Sequence[BoxSet]) -> BoxSet:
    """Return a class's labels. A set that has only other classes says nothing of this one."""
    labels = NO_BOXES
    for boxes in sets:
        known = [*boxes.declared, *boxes.classes]
        if not known or fold(name) in map(fold, known):
            own = apart_from(boxes.of_class(name, required=False), labels.pictures)
            labels = concatenate([labels, own])
    return labels


def _pool_of(found: BoxSet) -> list[Picture]:
    """Return the frames from which --mentor-images chose a store's, if it did.

    They end at each clip's first and last stored frame, as the rest may have been kept for testing.
    """
    settings = store_attrs(Path(found.store)).get("settings", {}) if found.store else {}
    clips, pool = defaultdict(list), []
    for picture in found.pictures if "frames" in settings else ():
        if picture.frame is not None:
            clips[picture.source, picture.name].append(picture.frame)
    for clip, numbers in clips.items():
        span = range(min(numbers), max(numbers) + 1)
        with suppress(InputError):  # a clip that is gone is left out in training
            pool += [p for p in list_frames(*clip)[slice(*settings["frames"])] if p.frame in span]
    return pool


def _by_class(mentor: StoredBoxes) -> dict[str, BoxSet]:
    """Return stored detections by the user's classes, those that have none left out."""
    found = mentor.translate(mentor.found) if mentor.classes else NO_BOXES
    return {name: found.of_class(name) for name in found.classes}
