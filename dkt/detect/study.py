"""The detection study: mentors label a pool, apprentices learn from it, and all are compared."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dkt.core.boxes import CORNERS
from dkt.core.errors import InputError, counting_left_out, leave_out
from dkt.core.text import some
from dkt.detect.apprenticeship import Apprenticeship, Pools
from dkt.detect.evaluation import as_labels
from dkt.detect.kinds import KINDS
from dkt.detect.mentors import Mentors, assign_mentors, check_taught, pairs_of
from dkt.detect.mentors.base import BoxSource
from dkt.detect.mentors.network import NetworkMentor
from dkt.detect.mentors.stored import EXPORTED_SCORES, Boxes, read_boxes, read_review
from dkt.detect.options import (
    DetectOptions,
    MentorImages,
    Names,
    Preset,
    Texts,
    each_listed,
    listed,
    one_or_more,
    resolve_classes,
)
from dkt.detect.pool import Budget, Pool, evenly, weakly_labelled
from dkt.detect.results import measure, write_results
from dkt.detect.splits import Split, split_by_name, split_study
from dkt.detect.steering import with_steering
from dkt.detect.teaching import ask_mentors, self_train, train_apprentices
from dkt.detect.train import NO_BOXES
from dkt.io.annotations.box_set import BoxSet
from dkt.io.output import check_output
from dkt.io.paths import Location
from dkt.io.pictures import EVERY_FRAME, Picture, picture_size
from dkt.learning.relatives import SplitRecord
from dkt.report.detect_run import record_command
from dkt.runtime.plan import Plan, run_step
from dkt.runtime.workers import Resources
from dkt.store.runs import begin_run, check_run, is_finished, publish_run

logger = logging.getLogger(__name__)

_NETWORKS_BUDGET = 1500  # pictures
_HELD_OUT = 5  # one picture in so many of a budget, where the pool is all there is to measure on


class Study:
    """The paper's experiment, in the folder `out`. See `run_detect_study`.

    With the `arguments` of the command that started it, its verdict can advise a changed command.
    """

    def __init__(
        self,
        pool: Location | Sequence[Location],
        out: Location,
        options: DetectOptions,
        *,
        classes: Names,
        labelled: Boxes | None = None,
        mentors: Mentors = (),
        test: Boxes | None = None,
        reading: Mapping[str, Any] | None = None,
        overwrite: bool = False,
        arguments: Sequence[str] = (),
        **narrowing: Any,
    ) -> None:
        self.arguments = arguments
        self.out, self.options, self.overwrite = Path(out).absolute(), options, overwrite
        check_run(self.out, "detect", overwrite=overwrite)
        given = [labelled, test, *one_or_more(pool), *(mentor for _, mentor in pairs_of(mentors))]
        for replaced in "models", "detections", "tables", "report-files":
            check_output(self.out / replaced, overwrite=True, inputs=given)

        labels = NO_BOXES if labelled is None else _labels("--labelled", labelled)
        truth = None if test is None else _labels("--test", test)
        self.classes = _classes(classes, labels, truth)
        self.labelled = labels.for_classes(self.classes)
        self.test = truth and truth.for_classes(self.classes)
        self.pool = Pool(pool, self.out / "downloads", **narrowing)
        pictures = self.pool.present()
        self.others = [*labels.pictures, *(truth.pictures if truth else ())]
        reading = {**(reading or {}), "among": pictures + self.others}
        reading["prompts"] = each_listed(options.prompts)
        self.mentors = assign_mentors(mentors, self.classes, options.rename, **reading)
        names = {label: mentor.name for mentor in self.mentors for label in mentor.classes or ()}
        self.untaught = [label for label in self.classes if label not in names]
        if labelled is None:
            if not self.mentors:
                raise InputError(
                    f"Nothing can teach {some(self.untaught)}. Give --labelled or --mentor, such "
                    "as --mentor owlvit, which finds a class by its name."
                )
            check_taught(self.mentors, self.classes)
        self.budget, self.budgeted = _budget(options, self.mentors, self.classes)

        self.expected = Split(NO_BOXES, pictures, NO_BOXES)
        if self.others or not self.pool.plan():
            self.expected = split_by_name(
                self.labelled, pictures, self.test, self.classes, options.grouping, options.seed
            )
        inputs = {"labelled": _described(labelled), "test": _described(test), "mentors": names}
        self.settings = self.pool.settings | inputs | {"classes": self.classes} | options.settings
        self.settings["mentor images"] = self.budget or "all"

    def plan(self, available: Resources) -> list[Plan]:
        """Trainings are all planned anew if one may differ.

        HOG's are planned from the labelled set, if any, and a network's as if the mentor found one
        box of each class on every picture.
        """
        (labelled, pool, test), options = self.expected, self.options
        method, plans = self._method(labelled), self.pool.plan()
        budget, test = self._shares(pool, test)
        shown = budget.expected(pool)
        if options.threshold is None:
            plans += method.prediction("predict labelled", self.mentors, labelled.pictures).plan()
        cut = set(self.budgeted if len(shown) < len(pool) else ())
        limited = [mentor for mentor in self.mentors if cut.intersection(mentor.classes or ())]
        name = f"predict pool, {len(shown):,} of {len(pool):,} by --mentor-images"
        plans += method.prediction(name, limited, shown).plan()
        others = [mentor for mentor in self.mentors if mentor not in limited]
        plans += method.prediction("predict pool", others, pool).plan()
        plans += method.prediction("test mentors", self.mentors, test.pictures, options.scan).plan()
        anew = any(plan.count for plan in plans) or not is_finished(self.out, self.settings)
        if labelled.pictures and not options.family.learns_pictures:
            # Training on two halves costs about as much as on the whole.
            plans += _times(
                2, method.of_classes(self.untaught).plan_training(options.family.teacher)
            )
        extra = options.curve_points + 2 * (options.self_training and bool(labelled.pictures))
        for number, kind in enumerate(options.kinds):
            apprentices = 1 + (0 if number else extra)
            learns_pictures = KINDS[kind].learns_pictures
            if not learns_pictures and labelled.pictures:
                plans += _times(1 + apprentices, method.plan_training(kind, anew=anew))
            elif learns_pictures and anew:
                plans += method.plan_training(kind) if labelled.pictures else []
                if assumed := _a_box_on_each(shown, labelled, self.classes):
                    plans += _times(apprentices, method.plan_training(kind, assumed, anew=True))
        return plans

    def run(self) -> pd.DataFrame:
        from dkt.report.detect import write_report

        begin_run(self.out, "detect", self.settings, overwrite=self.overwrite)
        pictures, options, record = self.pool.fetch(), self.options, SplitRecord()
        labelled, pool, test = split_study(
            *(self.labelled, pictures, self.test, self.classes, options.grouping, options.seed),
            folder=self.out / "work" / "signatures",
            record=record,
        )
        method = self._method(labelled)
        pools = {label: weakly_labelled(pool, label) for label in self.classes}
        mentors = [mentor.for_pictures(pictures, self.others) for mentor in self.mentors]

        seen, test = self._within_budget(Split(labelled, pool, test), pools, record)
        results = ask_mentors(method, mentors, self.untaught, pools, seen)
        train_apprentices(method, results)
        if labelled.pictures:
            self_train(method, results, pools)
        measure(method, results, test, has_labels=bool(self.others))

        with publish_run(self.out, "detect", self.settings, overwrite=self.overwrite) as draft:
            table = write_results(
                draft, results, "holdout" if self.test is None else "test", record
            )
            record_command(draft, self.out, self.arguments)
            write_report(draft)
        return table

    def _shares(self, pool: Sequence[Picture], test: BoxSet) -> tuple[Budget, BoxSet]:
        """Return the pool's budget and the test set, which shares it if held out of the pool."""
        count = self.budget or len(pool)
        if self.budget and not self.others:
            held = evenly(test.pictures, max(1, count // _HELD_OUT, count - len(pool)))
            count, test = max(1, count - len(held)), replace(test, pictures=held)
        return Budget(count, self.out / "work"), test

    def _within_budget(
        self, split: Split, pools: Pools, record: SplitRecord
    ) -> tuple[Pools, BoxSet]:
        """Return what each class's mentor sees of its pool, and the test set, and say if less."""
        budget, test = self._shares(split.pool, split.test)
        wanted = {picture for label in self.budgeted for picture in pools[label]}
        chosen = set(budget.choose([picture for picture in split.pool if picture in wanted]))
        kept, held = len(test.pictures), len(split.test.pictures)
        if len(chosen) < len(wanted) or kept < held:
            line = f"The mentor sees {len(chosen):,} of the {len(wanted):,} pictures to learn from"
            line += "" if self.others else f", and {kept:,} of the {held:,} held out"
            record.sentences.append(f"{line}. --mentor-images sets how many.")
            logger.info("%s", record.sentences[-1])
        seen = {label: [p for p in pools[label] if p in chosen] for label in self.budgeted}
        return {**pools, **seen}, test

    def _method(self, labelled: BoxSet) -> Apprenticeship:
        labels = {label: labelled.of_class(label, required=False) for label in self.classes}
        return Apprenticeship(labels, self.options, self.out / "work")


@counting_left_out()
def run_detect_study(
    pool: Location | Sequence[Location],
    out: str | os.PathLike[str],
    *,
    classes: Names,
    labelled: Boxes | None = None,
    mentors: Mentors = (),
    test: Boxes | None = None,
    rename: Mapping[str, str] | None = None,
    prompts: Texts | None = None,
    mentor_images: MentorImages = None,
    pool_frames: slice = EVERY_FRAME,
    pool_split: str | None = None,
    queries: Collection[str] = (),
    uploaded_after: str | None = None,
    mentor_format: str | None = None,
    mentor_columns: str | Mapping[str, str] | None = None,
    groups: Location | None = None,
    kind: Names = "template",
    threshold: float | None = None,
    max_added: int | None = None,
    min_size: float | None = None,
    max_size: float | None = None,
    curve_points: int | None = None,
    self_training: bool | None = None,
    preset: Preset = "default",
    backbone: str | None = None,
    epochs: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Run the whole study in the folder `out`, and return its results. The same call resumes.

    Parameters
    ----------
    pool
        Unlabelled photos, clips, folders of both, and lists of URLs.
    classes
        Names, or ``"all"`` for every labelled class.
    labelled, test
        Labels in any format, or what `read_boxes` returned. Without `test`, a fifth of `labelled`
        is held out; without either, a fifth of the pool, on which the mentor's boxes are the truth.
    mentors
        One or several, or one for each class: a detector or its path, a voc-release5 ``.mat``
        file, ``detr``, ``owlvit``, ``hf:NAME``, a `Mentor` or its ``module:function``, or
        detections. A class without one gets a part model trained on `labelled`, or with the kind
        ``"neural"`` the baseline.
    rename
        Your name for each of the mentors' class names that differs.
    prompts
        The text, or texts, by which a mentor such as ``owlvit`` looks for each class, as in
        ``{"fox": ["a fox", "a cub"]}``. By default it goes by the class's name.
    mentor_images
        How many of the pool's pictures the mentors see, or ``"all"``. dkt chooses the most useful.
        By default a pretrained network sees 1,500, and any other mentor all.
    pool_frames, pool_split
        The frames to take of each clip, and the part to take of a data set, such as ``train``.
    queries, uploaded_after
        Select the rows of lists of URLs.
    mentor_format, mentor_columns
        As for `read_boxes`, for the mentors that are files of detections.
    groups
        A path,group table of what must stay together in any split.
    kind
        The apprentice's. Further kinds are trained beside it, as variants.
    threshold
        The score from which the mentor's boxes are added. By default it is cross-validated.
    max_added
        The most boxes to add for a class. By default 5,000, and for a network all.
    min_size, max_size
        The heights in pixels of the objects to look for. By default the data decide.
    curve_points
        How many more apprentices to train, on part of the added boxes, for the curve of AP.
        By default 2, and for a network none.
    self_training
        Whether to train a detector on the baseline's own boxes, for comparison. By default it is,
        unless it would be a network.
    preset
        ``"paper"`` scans the pool exactly, keeps repeated boxes and takes no negatives from it.
    backbone, epochs
        For the kind ``"neural"``: the pretrained network that it starts from, and its passes over
        the pictures. By default the data decide how many.

    Examples
    --------
    >>> import dkt, numpy as np
    >>> from PIL import Image, ImageDraw
    >>> for x in range(10, 70, 10):
    ...     photo = Image.fromarray(np.random.default_rng(x).integers(0, 99, (80, 128), np.uint8))
    ...     ImageDraw.Draw(photo).ellipse((x, 16, x + 48, 64), outline=255, width=5)
    ...     photo.save(f"{x}.png")
    >>> def mentor(frame):
    ...     ys, xs = np.nonzero(frame[..., 0] == 255)
    ...     return [[xs.min(), ys.min(), xs.max(), ys.max()]], [0.9]
    >>> results = dkt.run_detect_study(".", "run", classes="ring", mentors=mentor, curve_points=0)
    >>> results[["method", "metric", "value"]].to_numpy().tolist()
    [['apprentice', 'agreement50', 100.0]]
    """
    options = DetectOptions.of(
        kind,
        rename=rename,
        prompts=prompts,
        mentor_images=mentor_images,
        groups=groups,
        threshold=threshold,
        max_added=max_added,
        min_size=min_size,
        max_size=max_size,
        curve_points=curve_points,
        self_training=self_training,
        preset=preset,
        backbone=backbone,
        epochs=epochs,
        seed=seed,
    )
    study = Study(
        pool,
        out,
        options,
        classes=classes,
        labelled=labelled,
        mentors=mentors,
        test=test,
        reading={"format": mentor_format, "columns": mentor_columns},
        overwrite=overwrite,
        frames=pool_frames,
        split=pool_split,
        queries=queries,
        uploaded_after=uploaded_after,
    )
    return run_step(study)


def _budget(
    options: DetectOptions, mentors: Sequence[BoxSource], classes: Sequence[str]
) -> tuple[int | None, Sequence[str]]:
    """Return how many pictures a mentor sees, if not all, and for which classes."""
    if isinstance(options.mentor_images, str):
        return None, ()
    if options.mentor_images is not None:
        return int(options.mentor_images), classes
    costly = [c for m in mentors if isinstance(m, NetworkMentor) for c in m.classes or ()]
    return (_NETWORKS_BUDGET, costly) if costly and not options.paper else (None, ())


def _a_box_on_each(
    pictures: Sequence[Picture], labelled: BoxSet, classes: Sequence[str]
) -> dict[str, BoxSet]:
    """Return what a plan takes a mentor to find: as large as the labels, or a quarter a side."""
    corners = labelled.boxes[CORNERS].to_numpy()
    sizes = corners[:, 2:] - corners[:, :2]
    for picture in pictures:
        with suppress(InputError):  # of a picture that cannot be read
            size = np.median(sizes, axis=0) if len(sizes) else np.divide(picture_size(picture), 4)
            boxes = pd.DataFrame([[0, 0, *size]] * len(pictures), columns=CORNERS)
            boxes["picture"] = boxes.index
            return {name: BoxSet(pictures, boxes.assign(label=name), (name,)) for name in classes}
    return {}


def _labels(option: str, source: Boxes) -> BoxSet:
    """Of an export for review, only the corrected pictures are labels."""
    labels = read_boxes(source)
    if not (review := read_review(labels)):
        return with_steering(as_labels(labels))
    remedy = f"If you have checked every picture, delete the folder {EXPORTED_SCORES} inside it."
    if not review.corrected.pictures:
        raise InputError(
            f"{option} is an export of a mentor's boxes in which nothing has been corrected, so "
            "all that it missed would count as background. Correct it, or give it as the pool and "
            f"the --mentor. {remedy}"
        )
    if unchanged := [picture.place for picture in review.unchanged.pictures]:
        logger.warning("%s is an export, so only its corrected pictures count. %s", option, remedy)
        leave_out(unchanged, "exported, but not corrected")
    return review.corrected


def _classes(classes: Names, labelled: BoxSet, test: BoxSet | None) -> list[str]:
    sets = [boxes for boxes in (labelled, test) if boxes is not None and boxes.pictures]
    if not sets and listed(classes) == ["all"]:
        raise InputError("--class all takes every labelled class, but there are no labels.")
    return resolve_classes(classes, sets[:1]) if sets else listed(classes)


def _times(count: int, plans: Sequence[Plan]) -> list[Plan]:
    def repeated(plan: Plan) -> Plan:
        once = plan.estimate
        estimate = (lambda: count * once()) if once else None
        name = f"{count} x {plan.name}" if count > 1 else plan.name
        return replace(plan, name=name, tasks=count * plan.tasks, estimate=estimate)

    return [*map(repeated, plans)]


def _described(boxes: Boxes | None) -> str | None:
    if not isinstance(boxes, BoxSet):
        return None if boxes is None else os.fspath(boxes)
    names = some(dict.fromkeys(picture.name for picture in boxes.pictures), limit=1)
    return f"{len(boxes.boxes):,} boxes on {len(boxes.pictures):,} pictures: {names}"
