"""Running a model over pictures: `dkt detect predict`, and the same as a Dask bag."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from dkt.core.errors import InputError, collecting_left_out, counting_left_out, record_left_out
from dkt.core.keys import fingerprint
from dkt.detect.counts import count_table
from dkt.detect.evaluation import as_truth
from dkt.detect.mentors import MentorLike, assign_mentors, check_taught, open_mentor
from dkt.detect.mentors.base import Prediction
from dkt.detect.mentors.stored import StoredBoxes, write_scores
from dkt.detect.options import (
    MentorImages,
    Names,
    Scan,
    Texts,
    check_choice,
    check_mentor_images,
    check_threshold,
    each_listed,
    listed,
    one_or_more,
)
from dkt.detect.pool import Budget, Pool
from dkt.detect.thresholds import is_sure
from dkt.detect.units import stable_batches
from dkt.io.annotations.box_set import BoxSet, concatenate
from dkt.io.annotations.formats import FORMATS, WRITERS
from dkt.io.drawing import check_drawing, write_drawn
from dkt.io.output import check_output, staged, work_folder
from dkt.io.paths import Location, absolute
from dkt.io.pictures import EVERY_FRAME, Picture, decode, list_pictures
from dkt.io.tables import write_table
from dkt.runtime.plan import Plan, run_step
from dkt.runtime.workers import Resources
from dkt.store.detections import DETECTIONS, write_detections

if TYPE_CHECKING:
    import dask.bag


_FORMAT_OF_SUFFIX = {".json": "coco", ".csv": "csv", ".txt": "mot"}
FOR_REVIEW = ("voc", "yolo")


class Predicted(NamedTuple):
    """The boxes that were written, and how many were found from the threshold up and below it."""

    written: BoxSet
    sure: int
    low: int
    counts: pd.DataFrame | None


class Finder:
    """A model that the user has named, opened for some classes. Its work is kept in `folder`.

    `reading` goes to `read_boxes`, if the model is a file of detections on pictures `among` these.
    """

    def __init__(
        self,
        model: MentorLike,
        scan: Scan,
        folder: Path,
        among: Sequence[Picture],
        *,
        classes: Names = "all",
        rename: Mapping[str, str] | None = None,
        prompts: Texts | None = None,
        reading: Mapping[str, Any] | None = None,
    ) -> None:
        self.scan, self.folder, self.rename = scan, folder, dict(rename or {})
        self.prompts = each_listed(prompts)
        how = {**(reading or {}), "among": among, "prompts": self.prompts}
        if (names := listed(classes)) == ["all"]:
            self.sources = open_mentor(model, self.rename, **how)
        else:
            self.sources = assign_mentors([model], names, self.rename, **how)
            check_taught(self.sources, names)

    def prediction(self, pictures: Sequence[Picture]) -> Prediction:
        """Return the stage in which it looks at pictures."""
        return Prediction("predict", self.sources, pictures, self.scan, self.folder / "predictions")

    def find(self, pictures: Sequence[Picture]) -> BoxSet:
        """Return the pictures that it could see, its boxes down to low scores, and thresholds."""
        answers = self.prediction(pictures).run()
        if not (found := concatenate(answers)).pictures:
            raise InputError(f"{self.sources[0].name} names none of these pictures. Check both.")
        thresholds = {
            name: source.threshold(name, boxes)
            for source, boxes in zip(self.sources, answers, strict=True)
            for name in (*boxes.declared, *boxes.classes)
        }
        return replace(found, thresholds=thresholds)

    def settings(self, found: BoxSet) -> dict[str, Any]:
        """Return what a store of what it has `found` keeps, so that `train` can ask it again."""
        address = self.sources[0].address
        return {
            "models": dict.fromkeys(found.thresholds, address) if address else {},
            "rename": self.rename,
            "prompts": self.prompts,
            "scan": asdict(self.scan),
            "versions": [fingerprint(each.cache_key(self.scan)) for each in self.sources],
        }


class Predict:
    """Runs a model over pictures, and writes its boxes. See `predict_boxes`.

    `narrowing` goes to `Pool`, and `opening` to `Finder`.
    """

    def __init__(
        self,
        model: MentorLike,
        inputs: Location | Sequence[Location],
        out: Location,
        scan: Scan,
        narrowing: Mapping[str, Any] | None = None,
        *,
        mentor_images: MentorImages = None,
        out_format: str | None = None,
        threshold: float | None = None,
        low_scores: bool = False,
        draw: Location | None = None,
        counts: Location | None = None,
        overwrite: bool = False,
        **opening: Any,
    ) -> None:
        self.out, self.draw, self.counts, self.overwrite = Path(out), draw, counts, overwrite
        self.threshold, self.low_scores, work = threshold, low_scores, work_folder(self.out)
        self.format = (out_format or _FORMAT_OF_SUFFIX.get(self.out.suffix.lower(), "zarr")).lower()
        check_choice("--out-format", self.format, ["zarr", *WRITERS])
        check_threshold(threshold)
        check_mentor_images(mentor_images)
        self.budget = None if mentor_images in (None, "all") else Budget(int(mentor_images), work)
        self.pool = Pool(inputs, work / "downloads", **(narrowing or {}))
        pictures = self.pool.present()
        if draw is not None:
            check_drawing(draw)
        if counts is not None and Path(counts).suffix.lower() != ".csv":
            raise InputError(f"--counts is {counts}. Give a name that ends in .csv.")
        taken: dict[Path, str] = {}
        for option, place in ("--out", out), ("--draw", draw), ("--counts", counts):
            if place is None:
                continue
            # Without `overwrite`, pictures that lie there are safe as the user's files.
            start = f"{absolute(place)}/"
            there = [p.source for p in pictures if overwrite and f"{p.source}/".startswith(start)]
            store = DETECTIONS.name if (option, self.format) == ("--out", "zarr") else None
            given = [model, *one_or_more(inputs), *there]
            check_output(place, store=store, overwrite=overwrite, inputs=given)
            if (other := taken.setdefault(Path(place).resolve(), option)) != option:
                raise InputError(f"{option} and {other} are both {place}. Give each its own place.")
        self.finder = Finder(model, scan, work, pictures, **opening)

    def plan(self, available: Resources) -> list[Plan]:
        pictures = self.pool.present()
        shown = self.budget.expected(pictures) if self.budget else pictures
        return self.pool.plan() + self.finder.prediction(shown).plan()

    def run(self) -> Predicted:
        pictures = self.pool.fetch()
        with collecting_left_out() as unread:
            shown = self.budget.choose(pictures) if self.budget else pictures
            found = self.finder.find(shown)
        record_left_out(unread)
        if self.threshold is not None:
            found = replace(found, thresholds=dict.fromkeys(found.thresholds, self.threshold))
        sure = found.where(is_sure(found))
        written, table = self._write(found, shown), None
        if self.counts is not None:
            table = count_table(sure, pictures, [each.name for each in unread], self.pool.lost())
            with staged(self.counts, overwrite=self.overwrite) as target:
                write_table(table, target)
        if self.draw is not None:
            write_drawn(sure, self.draw, overwrite=self.overwrite)
        return Predicted(written, len(sure.boxes), len(found.boxes) - len(sure.boxes), table)

    def _write(self, found: BoxSet, shown: Sequence[Picture]) -> BoxSet:
        """Write those of the boxes `found` that the format is to have, and return them so."""
        settings = self.finder.settings(found)
        for_ap = self.format == "zarr" or FORMATS[self.format].for_ap
        everything = self.low_scores or (for_ap and self.threshold is None)
        chosen = found if everything else found.where(is_sure(found))
        if self.format == "zarr":
            if isinstance(source := self.finder.sources[0], StoredBoxes) and not source.found.store:
                chosen = chosen.on(shown)  # a file may name only the pictures that have a box
            if self.budget and self.pool.split is None:  # other splits' frames may lie between
                settings["frames"] = self.pool.settings["pool frames"]
            return write_detections(chosen, self.out, settings=settings, overwrite=self.overwrite)
        with staged(self.out, overwrite=self.overwrite) as target:
            if self.format not in FOR_REVIEW:
                WRITERS[self.format](chosen, target)
                return chosen
            if self.low_scores:
                found = replace(found, thresholds=dict.fromkeys(found.thresholds, -math.inf))
            return write_for_review(found, self.format, settings, target, self.out)


def write_for_review(
    found: BoxSet, format: str, settings: Mapping[str, Any], draft: Path, out: Path
) -> BoxSet:
    """Write the `draft` of an export: boxes from their thresholds up, as the labels returned."""
    labels = as_truth(found.where(is_sure(found)))
    WRITERS[format](labels, draft)
    write_scores(found, settings, draft, out)
    return labels


@counting_left_out()
def predict_boxes(
    model: MentorLike,
    inputs: Location | Sequence[Location],
    out: str | os.PathLike[str],
    *,
    classes: Names = "all",
    rename: Mapping[str, str] | None = None,
    prompts: Texts | None = None,
    mentor_images: MentorImages = None,
    frames: slice = EVERY_FRAME,
    split: str | None = None,
    out_format: str | None = None,
    threshold: float | None = None,
    low_scores: bool = False,
    draw: Location | None = None,
    counts: Location | None = None,
    min_size: float | None = None,
    max_size: float | None = None,
    fast: bool = False,
    queries: Collection[str] = (),
    uploaded_after: str | None = None,
    model_format: str | None = None,
    model_columns: str | Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> BoxSet:
    """Run a model over photos, clips and lists of URLs, and return the boxes that were written.

    Parameters
    ----------
    model
        Anything that can be a mentor.
    mentor_images
        Look only at so many of the pictures, the most useful to learn from. By default at all.
    out_format
        ``zarr``, ``coco``, ``voc``, ``yolo``, ``mot`` or ``csv``. By default the suffix of `out`
        decides: .json, .txt or .csv, and ``zarr`` for any other.
    threshold
        The lowest score to write and draw. By default it is the model's own, but the formats that
        AP is computed from (``zarr``, ``coco`` and ``mot``) get the low scores too.
    low_scores
        Write the boxes below the threshold too, in any format.
    draw
        A folder or a video file for the pictures with their boxes.
    counts
        A CSV file for a row for every picture, with its time and a count for each class.
    fast
        Scan in the fast mode of `Detector.detect`.
    model_format, model_columns
        As for `read_boxes`, where `model` is a file of detections.

    The other options are those of `run_detect_study`.

    Examples
    --------
    >>> import dkt
    >>> from importlib.resources import files
    >>> model, clip = files("dkt.demo") / "person-dpm.zarr", files("dkt.demo") / "pedestrians.mp4"
    >>> found = dkt.predict_boxes(model, clip, "people.csv", frames=slice(2), fast=True)
    >>> found.classes, [picture.frame for picture in found.pictures]
    (['person'], [0, 1])
    """
    step = Predict(
        model,
        inputs,
        out,
        Scan(min_size, max_size, fast),
        {"frames": frames, "split": split, "queries": queries, "uploaded_after": uploaded_after},
        classes=classes,
        rename=rename,
        prompts=prompts,
        reading={"format": model_format, "columns": model_columns},
        mentor_images=mentor_images,
        out_format=out_format,
        threshold=threshold,
        low_scores=low_scores,
        draw=draw,
        counts=counts,
        overwrite=overwrite,
    )
    return run_step(step).written


def detection_bag(
    model: MentorLike,
    inputs: Location | Sequence[Location],
    *,
    prompts: Texts | None = None,
    frames: slice = EVERY_FRAME,
    min_size: float | None = None,
    max_size: float | None = None,
    fast: bool = False,
) -> "dask.bag.Bag":
    """Return a bag with a dict for each photo or frame, in order. Nothing is decoded or stored yet.

    A dict has ``source``, ``frame`` (None for a photo), ``seconds``, ``boxes`` (``[n, 4]``),
    ``scores`` and ``labels``, down to low scores. The options are those of `predict_boxes`.

    Examples
    --------
    >>> import dkt
    >>> from importlib.resources import files
    >>> model, clip = files("dkt.demo") / "person-dpm.zarr", files("dkt.demo") / "pedestrians.mp4"
    >>> bag = dkt.detection_bag(model, clip, frames=slice(2), fast=True)
    >>> bag.pluck("frame").compute(scheduler="threads")
    [0, 1]
    """
    import dask.bag

    sources = open_mentor(model, {}, prompts=each_listed(prompts))
    scan = Scan(min_size, max_size, fast)
    if not sources[0].sees_pixels:
        raise InputError(f"{model} holds detections, not a model. Read it with read_boxes.")
    bag = dask.bag.from_sequence(stable_batches(list_pictures(inputs, frames)), partition_size=1)
    shared = dask.delayed(sources, traverse=False)  # once in the graph, not once a task
    return bag.map(_records, models=shared, scan=scan).flatten()


def _records(batch: Sequence[Picture], models: Sequence[Any], scan: Scan) -> list[dict[str, Any]]:
    records = []
    for picture, frame, seconds in decode(batch):
        found = models[0].find_best(models, frame, scan)
        boxes, scores, labels = map(np.concatenate, zip(*found, strict=True))
        where = {"source": picture.source, "frame": picture.frame, "seconds": seconds}
        records.append(where | {"boxes": boxes, "scores": scores, "labels": labels})
    return records
