"""Judging detections against labels, or against a mentor where there are none."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import pandas as pd

from dkt.core.errors import (
    InputError,
    collecting_left_out,
    counting_left_out,
    leave_out,
    record_left_out,
)
from dkt.core.metrics import Matches, all_point_ap, coco_ap, match, precision_recall, voc2007_ap
from dkt.core.text import choices, fold, some
from dkt.detect.mentors.stored import Boxes, read_boxes, read_review, renamed
from dkt.detect.options import Names, listed
from dkt.detect.thresholds import is_sure, neutral
from dkt.io.annotations.box_set import BoxSet
from dkt.io.output import check_output, staged
from dkt.io.paths import Location, is_at_hand
from dkt.io.pictures import EVERY_FRAME, Picture, are_other_files, decode, match_pictures
from dkt.io.tables import write_table
from dkt.report.detect_scores import Bootstrap, score_table

logger = logging.getLogger(__name__)

RESULT_COLUMNS = ["class", "method", "variant", "split", "metric", "value", "n"]
OVERLAPS = {"ap50": 0.5, "ap65": 0.65, "ap80": 0.8}
_DETECTIONS = "detections", "default"
_BLOCK = 16  # pixels
_RECODING_ERROR = 12  # of 255: the most by which saving a picture again changes a block's mean


class Evaluation(NamedTuple):
    """The result table of detections, and their `score_table` on the `pictures` that count.

    Mistakes are counted from each class's score in `thresholds` up.
    """

    results: pd.DataFrame
    scores: pd.DataFrame
    thresholds: Mapping[str, float]
    pictures: Sequence[Picture]


class Evaluate:
    """Measures detections against labels. See `evaluate_detections`."""

    def __init__(
        self,
        detections: Boxes,
        truth: Boxes,
        out: Location | None = None,
        *,
        classes: Names = "all",
        rename: Mapping[str, str] | None = None,
        reading: Mapping[str, Any] | None = None,
        overwrite: bool = False,
        **narrowing: Any,
    ) -> None:
        self.table, self.overwrite, labels = out, overwrite, narrowing.get("labels")
        if out is not None:
            check_output(out, overwrite=overwrite, inputs=[detections, truth, labels])
        self.classes = None if listed(classes) == ["all"] else listed(classes)
        self.truth = read_boxes(truth, need_images=False, **narrowing)
        found = read_boxes(
            detections,
            need_images=False,
            reference=None if isinstance(truth, BoxSet) else labels or truth,
            among=self.truth.pictures,
            **(reading or {}),
        )
        self.found = renamed(found, rename or {})
        if (review := read_review(self.truth)) and (count := len(review.unchanged.pictures)):
            logger.warning(
                "On %d pictures the labels are a mentor's boxes, as exported. Unless you have "
                "checked them, the AP is agreement with that mentor.",
                count,
            )

    def run(self) -> Evaluation:
        evaluation = evaluate(self.found, self.truth, self.classes)
        if self.table is not None:
            with staged(self.table, overwrite=self.overwrite) as target:
                write_table(evaluation.results, target)
        return evaluation


@counting_left_out()
def evaluate_detections(
    detections: Boxes,
    truth: Boxes,
    out: str | os.PathLike[str] | None = None,
    *,
    classes: Names = "all",
    rename: Mapping[str, str] | None = None,
    labels: Location | None = None,
    split: str | None = None,
    frames: slice = EVERY_FRAME,
    format: str | None = None,
    columns: str | Mapping[str, str] | None = None,
    detections_format: str | None = None,
    detections_columns: str | Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Return the result table of detections against labels, and write it as CSV if `out` is given.

    ``"all"`` `classes` are all that are labelled. The options of `read_boxes` apply to `truth`,
    and those that start with ``detections`` to the detections.

    Examples
    --------
    >>> import dkt, pathlib
    >>> head = "image,label,x1,y1,x2,y2"
    >>> rows = "a.png,fox,5,5,40,30\\na.png,owl,50,5,70,30"
    >>> _ = pathlib.Path("truth.csv").write_text(f"{head}\\n{rows}")
    >>> _ = pathlib.Path("found.csv").write_text(f"{head},score\\na.png,fox,6,5,40,31,0.9")
    >>> results = dkt.evaluate_detections("found.csv", "truth.csv")
    >>> results.query("metric == 'ap50'")[["class", "value"]].to_numpy().tolist()
    [['fox', 100.0], ['owl', 0.0]]
    """
    step = Evaluate(
        detections,
        truth,
        out,
        classes=classes,
        rename=rename,
        reading={"format": detections_format, "columns": detections_columns},
        overwrite=overwrite,
        labels=labels,
        split=split,
        frames=frames,
        format=format,
        columns=columns,
    )
    return step.run().results


def evaluate(found: BoxSet, truth: BoxSet, classes: Sequence[str] | None = None) -> Evaluation:
    """Measure detections of `classes`, by default all that are labelled.

    Only labelled pictures count. One without detections is one on which nothing was found, unless
    the detector never saw it.
    """
    found, truth = _paired(found, _checked(truth, found))
    if truth.nameless:
        truth = truth.for_classes(classes or _detected(found) or truth.classes)
    names = _classes(truth, classes)
    if found.nameless:
        found = found.for_classes(names)
    _check_detected(found, names, chosen=classes is not None)
    mine, theirs = (_rows_by_class(side) for side in (found, truth))
    stated = {fold(name): score for name, score in found.thresholds.items()}
    usual, bootstrap = neutral(found.boxes["score"].to_numpy()), Bootstrap(truth)
    thresholds, tables, scores = {name: stated.get(fold(name), usual) for name in names}, [], {}
    for name in names:
        sides = found.boxes.iloc[mine.get(fold(name), [])], truth.boxes.iloc[theirs[fold(name)]]
        tables.append(_accuracy(*sides).assign(**{"class": name}))
        scores[name] = {_DETECTIONS: bootstrap.score(*sides, thresholds[name])}
    results = pd.concat(tables, ignore_index=True)
    results = results.assign(method="detections", variant="default", split="test")[RESULT_COLUMNS]
    return Evaluation(results, score_table(scores, _DETECTIONS), thresholds, truth.pictures)


def seen_by(found: BoxSet, truth: BoxSet) -> BoxSet:
    """Return the truth on only those of its pictures that `found` lists."""
    return truth.take(np.flatnonzero(match_pictures(truth.pictures, found.pictures) >= 0))


def matches_of(found: BoxSet, truth: BoxSet) -> Matches:
    """Pair detections with true boxes. Those on other pictures do not count."""
    return match(found.on(truth.pictures).boxes, truth.boxes)


def accuracy(found: BoxSet, truth: BoxSet) -> pd.DataFrame:
    """Return one class's columns metric, value (percent) and n (true boxes) of a result table."""
    return _accuracy(found.on(truth.pictures).boxes, truth.boxes)


def agreement(found: BoxSet, mentors_truth: BoxSet) -> pd.DataFrame:
    """Like `accuracy`, for the AP at an overlap of 0.5 against the boxes of `as_truth`."""
    matches = matches_of(found, mentors_truth)
    return _rows({"agreement50": voc2007_ap(precision_recall(matches))}, matches.positives)


def as_truth(found: BoxSet, threshold: float = -np.inf) -> BoxSet:
    """Return a mentor's boxes from `threshold` up, as if they were labels."""
    sure = found.where(~(found.boxes["score"] < threshold))
    return replace(sure, boxes=sure.boxes.assign(score=np.nan))


def as_labels(boxes: BoxSet) -> BoxSet:
    """Where detections are given as labels, keep those that their model would report."""
    if not boxes.thresholds or boxes.boxes["score"].isna().all():
        return boxes
    logger.info("The labels are a model's boxes, so they count from its threshold up.")
    return as_truth(boxes.where(is_sure(boxes)))


def _checked(truth: BoxSet, found: BoxSet) -> BoxSet:
    """Return the truth as labels, unless it seems to have changed places with the detections."""
    if truth.boxes["score"].nunique() < 2:
        return truth
    if truth.store and len(found.boxes) and found.boxes["score"].isna().all():
        raise InputError(
            f"{truth.store} holds detections, and the boxes judged against it have no scores. "
            "Give the detections first, and the labels second."
        )
    if truth.thresholds:
        return as_labels(truth)
    logger.warning(
        "The labels have scores, as detections do, and all count as true however low. "
        "Check that the detections are given first, and the labels second."
    )
    return truth


def _paired(found: BoxSet, truth: BoxSet) -> tuple[BoxSet, BoxSet]:
    """Return both on the same pictures: the labelled ones that the detector could see."""
    places = match_pictures(truth.pictures, found.pictures)
    paired, absent = (np.flatnonzero(which).tolist() for which in (places >= 0, places < 0))
    pairs = {
        truth.pictures[n].source: (truth.pictures[n], found.pictures[places[n]]) for n in paired
    }
    other = next((pair for pair in pairs.values() if _show_other_things(*pair)), None)
    if found.pictures and (other or not pairs):
        ours, theirs = (
            ([each.source] for each in other) if other else (truth.pictures, found.pictures)
        )
        raise InputError(
            f"The detections are on other pictures ({some(theirs, 2)}) than the labels "
            f"({some(ours, 2)}). Check the paths and --frames."
        )
    if found.store:  # which lists every picture that was parsed
        lost = {truth.pictures[n].place for n in absent}
        leave_out(sorted(lost), "labelled, but not parsed")
    else:
        with_boxes = np.intersect1d(absent, truth.boxes["picture"])
        lost = _unreadable([truth.pictures[n] for n in with_boxes])
    kept = np.array([n for n, p in enumerate(truth.pictures) if p.place not in lost], int)
    truth, places = truth.take(kept), places[kept]
    moves = np.full(len(found.pictures), -1)
    moves[places[places >= 0]] = np.flatnonzero(places >= 0)
    boxes = found.boxes.assign(picture=moves[found.boxes["picture"].to_numpy()])
    declared = tuple(_detected(found))
    return replace(
        found, pictures=truth.pictures, boxes=boxes[boxes["picture"] >= 0], declared=declared
    ), truth


def _unreadable(pictures: Sequence[Picture]) -> set[str]:
    """Count and return the photos that are here, but that no detector can have seen."""
    with collecting_left_out() as lost:
        for _ in decode(p for p in pictures if p.frame is None and is_at_hand(p.source)):
            pass
    record_left_out(lost)
    return {entry.name for entry in lost}


def _show_other_things(first: Picture, second: Picture) -> bool:
    """Whether two files that were paired by name differ by more than having been saved again."""
    if not are_other_files(first, second):
        return False
    if first.frame is not None and fold(Path(first.source).stem) != fold(Path(second.source).stem):
        return True
    with collecting_left_out():
        pixels = [rgb for picture in (first, second) for _, rgb, _ in decode([picture])]
    if len(pixels) < 2 or pixels[0].shape != pixels[1].shape:
        return len(pixels) == 2
    size = [max(1, side // _BLOCK) for side in pixels[0].shape[1::-1]]
    one, other = (cv2.resize(rgb, size, interpolation=cv2.INTER_AREA) for rgb in pixels)
    return cv2.absdiff(one, other).max() > _RECODING_ERROR


def _classes(truth: BoxSet, wanted: Sequence[str] | None) -> list[str]:
    """Return the classes to measure, each once however it is spelt. All must have true boxes."""
    labelled = {fold(name): name for name in truth.where(~truth.boxes["ignore"]).classes}
    for name in wanted or ():
        if fold(name) not in labelled:
            known = choices(name, labelled.values())
            raise InputError(f"There is no box of class {name!r}. The classes are: {known}.")
    if not labelled:
        raise InputError("The labels have no box to measure by. Check the path and --frames.")
    return list(({fold(name): name for name in wanted} if wanted else labelled).values())


def _detected(found: BoxSet) -> list[str]:
    return sorted({fold(name): name for name in (*found.classes, *found.declared)}.values())


def _check_detected(found: BoxSet, names: Sequence[str], *, chosen: bool) -> None:
    own = _detected(found)
    folded = set(map(fold, own))
    lacking = [name for name in names if fold(name) not in folded]
    if own and len(lacking) == len(names) and not chosen:
        raise InputError(
            f"The detections are of {some(own)}, and the labels of {some(names)}. "
            "Choose with --class, or map the names with --rename THEIRS=YOURS."
        )
    if lacking:
        logger.warning(
            "The detections have no %s, so its AP is 0. They have %s; --rename maps names, and "
            "--class chooses what to measure.",
            *(some(lacking), some(own) or "no box"),
        )


def _rows_by_class(boxes: BoxSet) -> dict[str, np.ndarray]:
    folded = boxes.boxes["label"].map({name: fold(name) for name in boxes.classes})
    return folded.groupby(folded).indices


def _accuracy(found: pd.DataFrame, truth: pd.DataFrame) -> pd.DataFrame:
    matches = match(found, truth)
    values = {name: voc2007_ap(precision_recall(matches, at)) for name, at in OVERLAPS.items()}
    values["ap50-all-points"] = all_point_ap(precision_recall(matches))
    values["ap-coco"] = coco_ap(found, truth).mean()
    return _rows(values, matches.positives)


def _rows(values: dict[str, float], count: int) -> pd.DataFrame:
    percent = np.round(100 * np.array(list(values.values())), 4)
    return pd.DataFrame({"metric": list(values), "value": percent, "n": count})
