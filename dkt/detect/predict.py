"""Running a model over pictures: `dkt detect predict`, and the same as a Dask bag."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dkt.core.errors import InputError, counting_left_out
from dkt.core.keys import fingerprint
from dkt.core.text import some
from dkt.detect.evaluation import as_truth
from dkt.detect.mentors import MentorLike, assign_mentors, open_mentor
from dkt.detect.mentors.base import Prediction
from dkt.detect.mentors.stored import (
    write_scores,
)
from dkt.detect.options import (
    Names,
    Scan,
    check_choice,
    check_threshold,
    listed,
    one_or_more,
)
from dkt.detect.pool import Pool
from dkt.detect.thresholds import is_sure
from dkt.detect.units import stable_batches
from dkt.io.annotations.box_set import BoxSet, concatenate
from dkt.io.annotations.formats import FORMATS, WRITERS
from dkt.io.drawing import check_drawing, write_drawn
from dkt.io.output import check_output, staged, work_folder
from dkt.io.paths import Location, absolute
from dkt.io.pictures import EVERY_FRAME, Picture, decode, list_pictures
from dkt.runtime.plan import Plan, run_step
from dkt.runtime.workers import Resources
from dkt.store.detections import DETECTIONS, write_detections

if TYPE_CHECKING:
    import dask.bag


_FORMAT_OF_SUFFIX = {".json": "coco", ".csv": "csv", ".txt": "mot"}
_FOR_REVIEW = ("voc", "yolo")


class Predicted(NamedTuple):
    """The boxes that were written, and how many were found from the threshold up and below it."""

    written: BoxSet
    sure: int
    low: int


class Predict:
    """Runs a model over pictures, and writes its boxes. See `predict_boxes`."""

    def __init__(
        self,
        model: MentorLike,
        inputs: Location | Sequence[Location],
        out: Location,
        scan: Scan,
        *,
        classes: Names = "all",
        rename: Mapping[str, str] | None = None,
        reading: Mapping[str, Any] | None = None,
        out_format: str | None = None,
        threshold: float | None = None,
        low_scores: bool = False,
        draw: Location | None = None,
        overwrite: bool = False,
        **narrowing: Any,
    ) -> None:
        self.out, self.scan, self.draw, self.overwrite = Path(out), scan, draw, overwrite
        self.threshold, self.low_scores, self.rename = threshold, low_scores, dict(rename or {})
        self.format = (out_format or _FORMAT_OF_SUFFIX.get(self.out.suffix.lower(), "zarr")).lower()
        check_choice("--out-format", self.format, ["zarr", *WRITERS])
        check_threshold(threshold)
        self.pool = Pool(inputs, work_folder(self.out) / "downloads", **narrowing)
        pictures = self.pool.present()

        def check(place: Location, store: str | None = None) -> None:
            """Without `overwrite`, pictures that lie at `place` are safe as the user's files."""
            start = f"{absolute(place)}/"
            there = [p.source for p in pictures if overwrite and f"{p.source}/".startswith(start)]
            given = [model, *one_or_more(inputs), *there]
            check_output(place, store=store, overwrite=overwrite, inputs=given)

        check(out, DETECTIONS.name if self.format == "zarr" else None)
        if draw is not None:
            check_drawing(draw)
            check(draw)
            if Path(draw).resolve() == self.out.resolve():
                raise InputError(f"--draw and --out are both {out}. Give each its own place.")
        reading = {**(reading or {}), "among": pictures}
        if (names := listed(classes)) == ["all"]:
            self.sources = open_mentor(model, self.rename, **reading)
        else:
            self.sources = assign_mentors([model], names, self.rename, **reading)
            if unknown := set(names).difference(*(each.classes or () for each in self.sources)):
                raise InputError(f"{model} does not know {some(sorted(unknown))}. Check --class.")

    def plan(self, available: Resources) -> list[Plan]:
        return self.pool.plan() + self._prediction(self.pool.present()).plan()

    def run(self) -> Predicted:
        pictures = self.pool.fetch()
        answers = self._prediction(pictures).run()
        found, thresholds, models = concatenate(answers), {}, {}
        if not found.pictures:
            raise InputError(f"{self.sources[0].name} names none of these pictures. Check both.")
        if self.format == "zarr" and not self.sources[0].sees_pixels:
            found = found.on(pictures)  # a file may name only the pictures that have a box
        for source, boxes in zip(self.sources, answers, strict=True):
            for name in (*boxes.declared, *boxes.classes):
                own = source.threshold(name, boxes)
                thresholds[name] = own if self.threshold is None else self.threshold
                models[name] = source.address
        found = replace(found, thresholds=thresholds)
        sure = found.where(is_sure(found))
        for_ap = self.format == "zarr" or FORMATS[self.format].for_ap
        everything = self.low_scores or (for_ap and self.threshold is None)
        written = self._write(found, found if everything else sure, models)
        if self.draw is not None:
            write_drawn(sure, self.draw, overwrite=self.overwrite)
        return Predicted(written, len(sure.boxes), len(found.boxes) - len(sure.boxes))

    def _prediction(self, pictures: Sequence[Picture]) -> Prediction:
        folder = work_folder(self.out) / "predictions"
        return Prediction("predict", self.sources, pictures, self.scan, folder)

    def _write(self, found: BoxSet, chosen: BoxSet, models: Mapping[str, str | None]) -> BoxSet:
        """Write those of the boxes `found` that were `chosen`, and return them as written."""
        settings = {
            "models": {name: address for name, address in models.items() if address},
            "rename": self.rename,
            "scan": asdict(self.scan),
            "versions": [fingerprint(each.cache_key(self.scan)) for each in self.sources],
        }
        if self.format == "zarr":
            write_detections(chosen, self.out, settings=settings, overwrite=self.overwrite)
            return replace(chosen, store=absolute(self.out))
        for_review = self.format in _FOR_REVIEW
        chosen = as_truth(chosen) if for_review else chosen
        with staged(self.out, overwrite=self.overwrite) as target:
            WRITERS[self.format](chosen, target)
            if for_review:
                lowest = dict.fromkeys(models, -math.inf) if self.low_scores else found.thresholds
                write_scores(replace(found, thresholds=lowest), settings, target, self.out)
        return chosen


@counting_left_out()
def predict_boxes(
    model: MentorLike,
    inputs: Location | Sequence[Location],
    out: str | os.PathLike[str],
    *,
    classes: Names = "all",
    rename: Mapping[str, str] | None = None,
    frames: slice = EVERY_FRAME,
    split: str | None = None,
    out_format: str | None = None,
    threshold: float | None = None,
    low_scores: bool = False,
    draw: Location | None = None,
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
        classes=classes,
        rename=rename,
        reading={"format": model_format, "columns": model_columns},
        out_format=out_format,
        threshold=threshold,
        low_scores=low_scores,
        draw=draw,
        overwrite=overwrite,
        frames=frames,
        split=split,
        queries=queries,
        uploaded_after=uploaded_after,
    )
    return run_step(step).written


def detection_bag(
    model: MentorLike,
    inputs: Location | Sequence[Location],
    *,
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

    sources, scan = open_mentor(model, {}), Scan(min_size, max_size, fast)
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
