"""Training on labels and on detections that were made earlier."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from dkt.detect.apprentice.box_files import Boxes, covered, is_store, stored_thresholds
from dkt.detect.apprentice.mentors import assign_mentors
from dkt.detect.apprentice.parsing import Scan
from dkt.detect.apprentice.teaching import (
    Course,
    choose_threshold,
    parse_labelled,
    select_boxes,
    train,
)
from dkt.detect.apprentice.thresholds import neutral, without_labels
from dkt.detect.model.detector import Detector, Kind
from dkt.io.annotations.box_set import BoxSet, concatenate
from dkt.store.detections import DETECTIONS

logger = logging.getLogger(__name__)


def train_extended(
    course: Course, label: str, kind: Kind, extensions: Iterable[tuple[Boxes, BoxSet]]
) -> Detector:
    """Train one class. Each of `extensions` is a source, and its boxes of that class.

    Boxes among which none has a score have been reviewed, and so count as labels. Their pictures
    without a box are then background.
    """
    scored, labels = [], course.labelled
    for source, found in extensions:
        if found.boxes["score"].notna().any():
            scored.append((source, found))
        else:
            known = {(picture.source, picture.frame) for picture in labels.pictures}
            new = [n for n, p in enumerate(found.pictures) if (p.source, p.frame) not in known]
            labels = concatenate([labels, found.take(new)])
    reviewed = replace(course, labelled=labels)
    added = []
    for source, found in scored:
        stated = stored_thresholds(source).get(label, neutral(found.boxes["score"].to_numpy()))
        fallback = without_labels(found, stated)
        threshold = choose_threshold(course, label, _on_labelled(course, source, found), fallback)
        added.append(select_boxes(reviewed, found, threshold.score).extension())
    return train(reviewed, label, kind, concatenate(added) if added else None)


def _on_labelled(course: Course, source: Boxes, found: BoxSet) -> BoxSet | None:
    """The boxes of whatever made `found` on the labelled set: among them, or from a new parse."""
    if course.threshold is not None or course.labelled.boxes.empty:
        return None
    if (among := covered(found, course.labelled.pictures)).pictures:
        return among
    if isinstance(source, BoxSet) or not is_store(source):
        return None
    settings = DETECTIONS.check(Path(source))["settings"]
    (label,) = found.declared
    model = settings.get("models", {}).get(label, "")
    # A data file is never a reason to import code, so module:function is not run again.
    if not (model.startswith("hf:") or (Path(model).is_absolute() and Path(model).exists())):
        return None
    logger.info("%s parses the labelled set, to choose the threshold.", model)
    teachers = assign_mentors({label: model}, [label], settings["rename"])
    return parse_labelled(replace(course, scan=Scan(**settings["scan"])), teachers)
