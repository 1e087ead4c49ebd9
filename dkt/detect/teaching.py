"""The stages of a study that teach: the mentors, the apprentices, and their rivals."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dkt.core.errors import InputError
from dkt.core.text import some
from dkt.detect.apprenticeship import Apprenticeship, Pools
from dkt.detect.kinds import KINDS
from dkt.detect.mentors.base import BoxSource
from dkt.detect.mentors.detectors import trained_source
from dkt.detect.model import Detector
from dkt.detect.results import ClassResult, TrainedDetector

logger = logging.getLogger(__name__)


def ask_mentors(
    method: Apprenticeship,
    given: Sequence[BoxSource],
    untaught: Sequence[str],
    pools: Pools,
    seen: Pools,
) -> list[ClassResult]:
    """Let each class's mentor label what it has `seen` of its pool, and choose the boxes to add."""

    def sized(mentor: BoxSource) -> BoxSource:
        if method.options.min_size is not None or not mentor.classes:
            return mentor
        return mentor.for_sizes_in(pools[mentor.classes[0]], method.predictions)

    own, family = {}, method.options.family
    if untaught:
        teacher = "the baseline teaches" if family.learns_pictures else "a part model is trained"
        logger.info("%s: there is no --mentor, so %s.", some(untaught), teacher)
        trained = (method if family.learns_pictures else method.of_classes(untaught)).train(
            family.teacher
        )
        own = {label: trained.of_class(label) for label in untaught}
    sources = [*map(sized, [*given, *map(trained_source, own.values())])]
    mentors = {label: mentor for mentor in sources for label in mentor.classes or ()}
    on_labelled = method.predict_labelled(sources)
    found = method.predict("predict pool", sources, seen)
    results = []
    for label in pools:
        mentor, boxes = mentors[label], found[label]
        if not boxes.pictures:
            raise InputError(f"{mentor.name} has no detections on the pool's pictures. Check both.")
        threshold, selection = method.mine(
            label, mentor, boxes, on_labelled.get(label), pool=pools[label]
        )
        results.append(ClassResult(label, mentor, threshold, selection, own.get(label)))
    return results


def train_apprentices(method: Apprenticeship, results: Sequence[ClassResult]) -> None:
    """Train the apprentice and the baseline of each kind, and the points of Figure 5."""
    options, has_labels = method.options, any(boxes.pictures for boxes in method.labels.values())
    for number, kind in enumerate(options.kinds):
        variant = kind if number else "default"
        apprentice = method.train(kind, {r.label: r.selection.extension() for r in results})
        baseline = method.train(kind) if has_labels else None
        for result in results:
            added = len(result.selection.added)
            own = apprentice.of_class(result.label)
            result.detectors.append(TrainedDetector(own, "apprentice", variant, added))
            if baseline:
                own = baseline.of_class(result.label)
                result.detectors.append(TrainedDetector(own, "baseline", variant))

    counts = {r.label: _curve(len(r.selection.added), options.curve_points) for r in results}
    for point in range(max(map(len, counts.values()))):
        wanted = [(r, counts[r.label][point]) for r in results if point < len(counts[r.label])]
        extensions = {r.label: r.selection.extension(count) for r, count in wanted}
        detector = method.of_classes([*extensions]).train(options.kinds[0], extensions)
        for result, count in wanted:
            own = detector.of_class(result.label)
            result.detectors.append(TrainedDetector(own, "apprentice", added=count, listed=False))

    # HOG models all look for the same sizes, so that no gain comes from the scale range alone.
    for result in results:
        hogs = [each for each in result.detectors if KINDS[each.detector.kind].scans_sizes]
        height = min((each.detector.min_size for each in hogs if each.listed), default=0)
        result.detectors = [
            each._replace(detector=each.detector.from_height(height)) if each in hogs else each
            for each in result.detectors
        ]


def self_train(method: Apprenticeship, results: Sequence[ClassResult], pools: Pools) -> None:
    """Let each baseline label the pool, and if wanted be its own mentor."""
    options = method.options
    baselines: dict[str, Detector] = {r.label: r.detector("baseline") for r in results}
    sources = {label: trained_source(baseline) for label, baseline in baselines.items()}
    if not options.self_training:  # its boxes then only tell which of the mentor's are new
        used = {picture for result in results for picture in result.selection.found.pictures}
        pools = {label: [p for p in pool if p in used] or pool for label, pool in pools.items()}
    found = method.predict("predict pool with baseline", [*sources.values()], pools)
    scores = {label: baseline.threshold for label, baseline in baselines.items()}
    if options.self_training:
        logger.info("Self-training, in which the baseline is its own mentor.")
        unbiased = method.predict_out_of_fold(options.kinds[0], baselines)
        # A threshold that was given is on the mentor's scale.
        automatic = replace(method, options=replace(options, threshold=None))
        chosen = {}
        for c, source in sources.items():
            threshold, chosen[c] = automatic.mine(c, source, found[c], unbiased.get(c), scores[c])
            scores[c] = threshold.score
        detector = method.train(options.kinds[0], {c: chosen[c].extension() for c in chosen})
        for result in results:
            own = detector.of_class(result.label).from_height(baselines[result.label].min_size)
            added = len(chosen[result.label].added)
            result.detectors.append(TrainedDetector(own, "self-trained", added=added))
    for result in results:
        boxes = found[result.label]
        result.known = boxes.where(boxes.boxes["score"] >= scores[result.label])


def _curve(total: int, points: int) -> list[int]:
    return sorted(set(np.linspace(0, total, points + 2).astype(int).tolist()) - {0, total})
