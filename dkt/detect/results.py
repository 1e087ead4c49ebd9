"""What a study found for each class: measuring it, judging it, and writing it into the run."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pandas as pd

from dkt.core.metrics import TRUE, outcomes, precision_recall, true_overlaps
from dkt.core.text import safe_name
from dkt.detect.apprenticeship import Apprenticeship
from dkt.detect.evaluation import (
    RESULT_COLUMNS,
    accuracy,
    agreement,
    as_truth,
    matches_of,
    seen_by,
)
from dkt.detect.folders import record_classes
from dkt.detect.mentors.base import BoxSource
from dkt.detect.mentors.detectors import trained_source
from dkt.detect.model import Detector
from dkt.detect.selection import Selection
from dkt.detect.thresholds import Threshold
from dkt.io.annotations.box_set import BoxSet, concatenate
from dkt.io.tables import write_table
from dkt.learning.relatives import SplitRecord
from dkt.report.detect_scores import (
    APPRENTICE,
    Bootstrap,
    Estimate,
    Score,
    beyond_noise,
    score_table,
)
from dkt.store.detections import write_detections

logger = logging.getLogger(__name__)

METHODS = ("mentor", "baseline", "self-trained", "apprentice")

_ENOUGH_NEW = 0.1


class TrainedDetector(NamedTuple):
    """A detector of one class, its method and variant, and the boxes that were added for it.

    One that is not `listed` in the results is a point on a learning curve.
    """

    detector: Detector
    method: str
    variant: str = "default"
    added: int = 0
    listed: bool = True


class Measurement(NamedTuple):
    """One model's boxes of one class on the test pictures, and its rows of the result table."""

    method: str
    variant: str
    added: int
    listed: bool
    threshold: float
    found: BoxSet
    metrics: pd.DataFrame
    score: Score


class Finding(NamedTuple):
    """A condition of the paper's section 3, its verdict, and the evidence.

    The verdict is yes, no, unclear (within the noise) or unknown (not measured).
    """

    condition: str
    verdict: str
    finding: str


@dataclass
class ClassResult:
    """One class's part of a study, which its stages fill in.

    Attributes
    ----------
    own_mentor
        The part model that was trained for want of another mentor.
    known
        The baseline's boxes on the pool.
    labelled
        The number of labelled boxes.
    truth
        The test boxes, which are the mentor's where there are no labels.
    milliseconds
        What a picture takes the mentors, and the apprentice, for all the study's classes at once.
    """

    label: str
    mentor: BoxSource
    threshold: Threshold
    selection: Selection
    own_mentor: Detector | None = None
    detectors: list[TrainedDetector] = field(default_factory=list)
    known: BoxSet | None = None
    labelled: int = 0
    truth: BoxSet = field(init=False)
    measurements: list[Measurement] = field(default_factory=list)
    milliseconds: dict[str, float] = field(default_factory=dict)

    def detector(self, method: str) -> Detector:
        """Return a method's detector in the default variant."""
        return next(each.detector for each in self.detectors if each.method == method)

    def measurement(self, method: str) -> Measurement | None:
        """Return a method's measurement in the default variant, if there is one."""
        return next((each for each in self.measurements if each.method == method), None)

    def ap(self, method: str) -> Estimate | None:
        """Return a method's AP at an overlap of 0.5, if it has one."""
        measured = self.measurement(method)
        return measured.score.ap if measured and measured.score.ap.boxes else None

    @property
    def curve(self) -> list[Measurement]:
        """The baseline and the apprentices, by the number of boxes added: Figure 5."""
        wanted = [("baseline", "default"), ("apprentice", "default")]
        points = (each for each in self.measurements if (each.method, each.variant) in wanted)
        return sorted(points, key=lambda each: each.added)


def measure(
    method: Apprenticeship, results: Sequence[ClassResult], test: BoxSet, *, has_labels: bool
) -> None:
    """Run the mentors over the test pictures, then all the other models together, and time them."""
    scan, pools = method.options.scan, {result.label: test.pictures for result in results}
    mentors = list(dict.fromkeys(result.mentor for result in results))
    by_mentors = method.predict("test mentors", mentors, pools, scan)
    sources = [trained_source(each.detector) for result in results for each in result.detectors]
    by_detectors = iter(method.prediction("test apprentices", sources, test.pictures, scan).run())
    bootstrap = Bootstrap(test)

    def score(found: BoxSet, truth: BoxSet, threshold: float) -> Score:
        found, pictures = found.on(truth.pictures), bootstrap.pictures
        return bootstrap.score(found.on(pictures).boxes, truth.on(pictures).boxes, threshold)

    for result in results:
        label, threshold, measured = result.label, result.threshold.score, result.measurements
        mentors_boxes, answers = by_mentors[label], [next(by_detectors) for _ in result.detectors]
        result.truth = mentors_truth = as_truth(mentors_boxes, threshold)
        if has_labels:
            result.truth = seen_by(answers[0], test.of_class(label, required=False))
            if result.mentor.has_learnt(result.truth):
                logger.warning("%s: the mentor learnt from test pictures, so it has no AP.", label)
            elif mentors_boxes.pictures:
                found = mentors_boxes.on(result.truth.pictures)
                row = "mentor", "default", 0, True, threshold, found, accuracy(found, result.truth)
                measured.append(Measurement(*row, score(found, result.truth, threshold)))
        for trained, found in zip(result.detectors, answers, strict=True):
            tables = [accuracy(found, result.truth)] if has_labels else []
            if mentors_boxes.pictures or not has_labels:
                tables.append(agreement(found, mentors_truth))
            own = trained.detector.threshold
            judged = pd.concat(tables), score(found, result.truth, own)
            measured.append(Measurement(*trained[1:], own, found, *judged))
        measured.sort(key=lambda each: METHODS.index(each.method))
        result.labelled = int((~method.labels[label].boxes["ignore"]).sum())
    apprentices = [trained_source(result.detector("apprentice")) for result in results]
    for name, timed in ("mentor", mentors), ("apprentice", apprentices):
        job = method.prediction("time", timed, test.pictures, scan)
        if (time := job.milliseconds()) is not None:
            for result in results:
                result.milliseconds[name] = time


def write_results(
    run: Path, results: Sequence[ClassResult], split: str, record: SplitRecord
) -> pd.DataFrame:
    """Write ``results.csv``, ``tables/``, ``detections/`` and ``models/``, and return the first."""
    tables: dict[str, list[pd.DataFrame]] = {}
    for result in results:
        for name, table in _tables(result, split):
            labelled = table.assign(**{"class": result.label})
            tables.setdefault(name, []).append(labelled[["class", *table.columns]])
        _save_models(run / "models", result)
    for folder in (run / "models").iterdir():
        record_classes(folder, sorted(unquote(store.name) for store in folder.iterdir()))
    main = record.added_to(pd.concat(tables.pop("results"), ignore_index=True)[RESULT_COLUMNS])
    write_table(main, run / "results.csv")
    scores = {
        result.label: {each[:2]: each.score for each in result.measurements if each.listed}
        for result in results
    }
    tables["scores"] = [score_table(scores, APPRENTICE)]
    tables["speed"] = [table.assign(classes=len(results)) for table in tables["speed"]]
    if curve := results[0].detector("apprentice").training.get("curve"):  # all classes share it
        tables["training"] = [pd.DataFrame(curve, dtype=float)]
    if record.sentences:
        tables["splits"] = [pd.DataFrame({"sentence": record.sentences})]
    for name, parts in tables.items():
        write_table(pd.concat(parts), run / "tables" / f"{name}.csv")
    _write_stores(run / "detections", results)
    return main


def adept_mentor(mentor: Estimate | None, apprentice: Estimate | None, name: str) -> Finding:
    """Does the mentor beat the apprentice? The arguments are APs, if they were measured."""
    condition = "The mentor beats the apprentice"
    if not (mentor and apprentice):
        return Finding(condition, "unknown", "That takes labelled pictures that are new to both.")
    figures = f"The mentor reaches {mentor.value:.1f} AP and the {name} {apprentice.value:.1f}"
    return _compared(condition, figures, mentor - apprentice)


def sufficient_flexibility(by_boxes: Mapping[int, Estimate], measure: str) -> Finding:
    """Does more data help? `by_boxes` has the `measure` for each number of training boxes."""
    condition = "More data helps the apprentice"
    points = [(count, by_boxes[count]) for count in sorted(by_boxes) if by_boxes[count].boxes]
    if len(points) < 2:
        return Finding(condition, "unknown", "That takes results for two sizes of training set.")
    figures = f"{measure} is " + ", ".join(f"{ap.value:.1f} with {n:,} boxes" for n, ap in points)
    return _compared(condition, figures, points[-1][1] - points[0][1])


def unlabelled_diversity(selection: Selection, known: BoxSet | None) -> Finding:
    """How much of the pool is new? `known` has the baseline's boxes there, if there is one.

    The paper's p is the share of the mentor's boxes that neither repeat another nor are found by
    the baseline already.
    """
    condition = "The pool holds something new"
    if not selection.passing:
        return Finding(condition, "no", "The mentor finds nothing there above its threshold.")
    figures = f"Of the mentor's {selection.passing:,} boxes, {selection.repeats:,} repeat another"
    added, old = len(selection.added), 0
    if known is not None:
        old = int(np.sum(outcomes(matches_of(known, selection.examples)) == TRUE))
        figures += f" and the baseline already finds {old:,} of the {added:,} added"
    share = (1 - selection.repeats / selection.passing) * (1 - old / added)
    if share >= _ENOUGH_NEW:
        return Finding(condition, "yes", f"{figures}: {share:.0%} are new.")
    return Finding(condition, "no", f"{figures}: only {share:.0%} are new.")


def _compared(condition: str, figures: str, gain: Estimate) -> Finding:
    verdict = ("no", "unclear", "yes")[1 + beyond_noise(gain.value, gain.margin)]
    if math.isnan(gain.margin):
        return Finding(condition, verdict, f"{figures}, on too few test pictures to tell.")
    return Finding(condition, verdict, f"{figures}: {gain.value:+.1f} ± {gain.margin:.1f}.")


def _findings(result: ClassResult) -> list[Finding]:
    rival = "baseline" if result.measurement("baseline") else "apprentice"
    has_labels = "ap50" in set(result.curve[0].metrics["metric"])
    words = "AP" if has_labels else "Agreement with the mentor"
    by_boxes = {result.labelled + each.added: each.score.ap for each in result.curve}
    return [
        adept_mentor(result.ap("mentor"), result.ap(rival), rival),
        sufficient_flexibility(by_boxes, words),
        unlabelled_diversity(result.selection, result.known),
    ]


def _tables(result: ClassResult, split: str) -> Iterator[tuple[str, pd.DataFrame]]:
    metrics, curves, overlaps = [], [], []
    for measured in (each for each in result.measurements if each.listed):
        who = {"method": measured.method, "variant": measured.variant}
        matches = matches_of(measured.found, result.truth)
        curve = precision_recall(matches)
        points = pd.DataFrame(
            {**who, "recall": 100 * curve.recall, "precision": 100 * curve.precision}
        )
        metrics.append(measured.metrics.assign(**who, split=split))
        # Between two true detections the curve only falls straight down.
        corners = points["recall"].diff().ne(0) | points["recall"].diff(-1).ne(0)
        curves.append(points[corners].round(3))
        overlaps.append(pd.DataFrame({**who, "overlap": true_overlaps(matches).round(4)}))
    yield "results", pd.concat(metrics)
    yield "precision_recall", pd.concat(curves)
    yield "overlaps", pd.concat(overlaps)
    by_added = pd.concat(each.metrics.assign(added=each.added) for each in result.curve)
    yield "boxes_added", by_added[["added", "metric", "value"]]
    speed = pd.DataFrame(result.milliseconds.items(), columns=["method", "milliseconds"])
    yield "speed", speed.round(2)
    yield "conditions", pd.DataFrame(_findings(result))
    summary = {
        "labelled": result.labelled,
        "added": len(result.selection.added),
        "used": result.detector("apprentice").training["boxes_used"],
        "threshold": result.threshold.score,
        "precision": 100 * result.threshold.precision,
        "recall": 100 * result.threshold.recall,
    }
    yield "summary", pd.DataFrame([summary]).round(4)


def _save_models(folder: Path, result: ClassResult) -> None:
    """Write ``METHOD/CLASS``, or ``METHOD-KIND/CLASS`` for a further kind."""
    models = {"mentor": result.own_mentor} if result.own_mentor else {}
    for detector, method, variant, _, listed in result.detectors:
        if listed:
            models[method if variant == "default" else f"{method}-{variant}"] = detector
    for name, detector in models.items():
        detector.save(folder / name / safe_name(result.label))


def _write_stores(folder: Path, results: Sequence[ClassResult]) -> None:
    chosen = {result.label: result.threshold.score for result in results}
    stores = {
        "added": ([result.selection.examples for result in results], chosen),
        "truth": ([result.truth for result in results], {}),
    }
    for method in METHODS:
        if measured := {r.label: each for r in results if (each := r.measurement(method))}:
            thresholds = {label: each.threshold for label, each in measured.items()}
            stores[method] = [each.found for each in measured.values()], thresholds
    for name, (sets, thresholds) in stores.items():
        path = folder / f"{name}.zarr"
        write_detections(concatenate(sets), path, thresholds=thresholds, settings={})
