"""Measuring a classifier on a feature store: each method's errors, and each photo's answer."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from dkt.classify.answers import Predictor
from dkt.classify.encoders.sets import AnySet, classes_of
from dkt.classify.knowledge.senses import readable
from dkt.classify.methods.base import Method
from dkt.classify.methods.scores import tie_break_keys
from dkt.classify.methods.tuning import harmonic_mean
from dkt.classify.model import DEFAULT, Classifier
from dkt.classify.relatives import relatives_of
from dkt.classify.scoring import rank, stream
from dkt.classify.splits import class_places, relabel
from dkt.core.errors import InputError, ObjectStoreError
from dkt.core.intervals import accuracy_interval, clearly_differ
from dkt.core.metrics import flat_errors, hierarchical_errors
from dkt.core.text import some
from dkt.io.image_sets import ImageSet
from dkt.io.labels import several_labels, single_labels
from dkt.io.paths import is_at_hand
from dkt.learning.rows import Rows
from dkt.store.features import FeatureStore

logger = logging.getLogger(__name__)

TOP = 5
SETTINGS = "sharing", "zero-shot", "generalized"
_BINS = 15
_ANSWERS = [
    *("setting", "image", "label", "class", "score", "probability"),
    *("right", "unseen", "group", "file"),
]
_PLANNED = "baseline", "mentor"  # rivals of the default that no one picks for their results


class Evaluation(NamedTuple):
    """All that was measured on one set.

    Attributes
    ----------
    results
        The tidy table.
    accuracy
        Each method's share of right answers, its interval, and its `difference` from the default.
    answers
        What the default answered for each photo in each setting.
    notes
        What the figures leave out.
    """

    results: pd.DataFrame
    accuracy: pd.DataFrame
    answers: pd.DataFrame
    notes: list[str]


@dataclass(eq=False)
class Metrics:
    """One method's errors among `classes`, of which the first `known` were trained.

    Attributes
    ----------
    costs
        (classes, classes): the hierarchical cost of each answer, if there is a hierarchy.
    made_of
        The methods behind it, if it is ``default``: what `predict` uses when none is named.
    unreached
        The classes that the method never answers with.
    sizes, sums
        (classes,): each class's rows, and for each metric the sum of their errors.
    overconfidence
        (bins,): by the best answer's probability, the sum of that less 1 where it is right.
    """

    setting: str
    method: str
    variant: str
    classes: Sequence[str]
    known: int
    costs: np.ndarray | None
    made_of: Sequence[str] = ()
    unreached: Sequence[str] = ()
    sizes: np.ndarray = field(init=False)
    sums: dict[str, np.ndarray] = field(init=False, default_factory=dict)
    overconfidence: np.ndarray = field(init=False, default_factory=lambda: np.zeros(_BINS))
    _parts: list[pd.DataFrame] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self.sizes = np.zeros(len(self.classes), int)

    @property
    def count(self) -> int:
        """The images so far."""
        return int(self.sizes.sum())

    def add(self, rows: np.ndarray, truth: np.ndarray, answers: np.ndarray) -> None:
        """Count more `rows` of a store, given their `ANSWER` (rows, `TOP`)."""
        guesses, sure = answers["class"], answers["probability"][:, 0]
        bins = np.minimum((sure * _BINS).astype(int), _BINS - 1)
        self.overconfidence += np.bincount(bins, sure - (guesses[:, 0] == truth), _BINS)
        tops = {f"top{top}": guesses[:, :top] for top in (1, TOP)}
        errors = {f"{top}-error": 100 * flat_errors(best, truth) for top, best in tops.items()}
        if self.costs is not None:
            for top, best in tops.items():
                errors[f"{top}-hierarchical"] = hierarchical_errors(best, truth, self.costs)
        self.sizes += np.bincount(truth, minlength=len(self.classes))
        for metric, values in errors.items():
            sums = np.bincount(truth, values, len(self.classes))
            self.sums[metric] = self.sums.get(metric, 0) + sums
        self._keep(rows, guesses[:, 0] == truth, answers, truth, guesses[:, 0], self.classes)

    def outcomes(self) -> pd.DataFrame:
        """Return by row of the store whether the answer was `right`; of a default, what it was."""
        return pd.concat(self._parts).sort_index()

    def _keep(
        self,
        rows: np.ndarray,
        right: np.ndarray,
        answers: np.ndarray,
        truth: np.ndarray,
        given: np.ndarray,
        names: Sequence[str],
    ) -> None:
        columns = {"right": right}
        if self.made_of:
            words, best = np.array([*names, ""], object), answers[:, 0]
            columns |= {"label": words[truth], "class": words[given]}
            columns |= {"score": best["score"], "probability": best["probability"]}
        self._parts.append(pd.DataFrame(columns, rows))

    def overall(self) -> Iterator[tuple[str, float, int]]:
        """Yield each metric's name, its value, and the number of images behind it."""
        count = self.count
        for metric, sums in self.sums.items():
            yield metric, sums.sum() / count, count
        accuracies = 100 - self._means("top1-error")
        yield "class-accuracy", accuracies.mean(), count
        if self.made_of:
            yield "calibration-error", 100 * np.abs(self.overconfidence).sum() / count, count
        is_seen = accuracies.index < self.known
        if self.setting == "generalized":
            sides = {"seen": accuracies[is_seen], "unseen": accuracies[~is_seen]}
            for side, shares in sides.items():
                yield f"{side}-accuracy", shares.mean(), self.sizes[shares.index].sum()
            seen, unseen = (shares.mean() for shares in sides.values())
            yield "harmonic-mean", float(harmonic_mean(seen, unseen)), count

    def by_class(self) -> pd.DataFrame:
        """Return each class's errors, in percent."""
        present = np.flatnonzero(self.sizes)
        names = [self.classes[label] for label in present.tolist()]
        columns = {"setting": self.setting, "method": self.method, "variant": self.variant}
        table = pd.DataFrame(columns | {"class": names, "name": list(map(readable, names))})
        for top in (1, TOP):
            table[f"top{top}-error"] = self._means(f"top{top}-error").round(2).to_numpy()
        return table.assign(n=self.sizes[present])

    def _means(self, metric: str) -> pd.Series:
        """Return the mean of each class that has rows, by its index."""
        present = np.flatnonzero(self.sizes)
        return pd.Series(self.sums[metric][present] / self.sizes[present], present)


@dataclass(eq=False)
class MultiLabelMetrics(Metrics):
    """The errors where an image has several classes: `several` is bool (labels, classes).

    A class's top-k error is the share of its images whose best k answers hold none of their labels.
    """

    several: np.ndarray = field(kw_only=True)
    tally: Counter[str] = field(init=False, default_factory=Counter)

    @property
    def count(self) -> int:
        return self.tally["images"]

    def add(self, rows: np.ndarray, truth: np.ndarray, answers: np.ndarray) -> None:
        truth, guesses = self.several[truth], answers["class"]
        right = np.take_along_axis(truth, guesses, 1) & (guesses >= 0)
        given = (answers["probability"] >= 0.5) | (np.arange(guesses.shape[1]) == 0)
        self.sizes += truth.sum(axis=0)
        for top in 1, TOP:
            metric, wrong = f"top{top}-error", 100 * ~right[:, :top].any(axis=1)
            self.sums[metric] = self.sums.get(metric, 0) + wrong @ truth
            self.tally[metric] += wrong.sum()
        hits, counts = (right & given).sum(axis=1), given.sum(axis=1)
        exact = (hits == counts) & (hits == truth.sum(axis=1))
        self.tally.update(images=len(rows), hits=hits.sum(), given=counts.sum(), exact=exact.sum())
        names, places = np.array(self.classes, object), np.arange(len(rows))
        lists = [names[own] for own in truth]
        lists += [names[own[kept]] for own, kept in zip(guesses, given, strict=True)]
        joined = ["; ".join(sorted(own)) for own in lists]
        self._keep(rows, exact, answers, places, len(rows) + places, joined)

    def overall(self) -> Iterator[tuple[str, float, int]]:
        tally, count, labels = self.tally, self.count, self.sizes.sum()
        yield from ((metric, tally[metric] / count, count) for metric in self.sums)
        yield "precision", 100 * tally["hits"] / tally["given"], count
        yield "recall", 100 * tally["hits"] / labels, count
        yield "f1", 200 * tally["hits"] / (tally["given"] + labels), count
        yield "exact-match", 100 * tally["exact"] / count, count


def further_classes(model: Classifier, found: AnySet) -> list[str]:
    """Return the classes of a set's rows that the model has not heard of, and might be told of."""
    names = classes_of(found.rows)
    if model.multi_label or several_labels(names):
        return []
    places = class_places(names, model.told)
    if further := [name for name, place in zip(names, places, strict=True) if place < 0]:
        logger.info("The model was not trained on %s: measuring those zero-shot.", some(further))
    return further


def measure(
    model: Classifier,
    store: FeatureStore,
    settings: Collection[str] = SETTINGS,
    *,
    mentor: FeatureStore | None = None,
) -> list[Metrics]:
    """Rank the store's rows by every method. Unseen classes compete only if they have rows.

    `mentor` has the features that the model's mentor makes of the same images.
    """
    if model.multi_label or several_labels(store.classes):
        return _measure_several(model, store) if "sharing" in settings else []
    seen = [name for name in model.learnt if name not in model.matrices.named]
    tested = {model.told[label] for label in np.unique(relabel(store, model.told)) if label >= 0}
    named, rest = model.matrices.named, model.told[len(model.learnt) :]
    unseen = [*named, *(name for name in rest if name in tested)]
    contests = {"sharing": seen} if tested.intersection(seen) else {}
    if tested.intersection(unseen):
        if len(unseen) > 1:
            contests["zero-shot"] = unseen
        elif "zero-shot" in settings:
            logger.warning("Zero-shot is a choice among 2 classes or more; %s is one.", *unseen)
        if "sharing" in contests:
            contests["generalized"] = seen + unseen
    wanted = {setting: classes for setting, classes in contests.items() if setting in settings}
    return [
        metrics
        for setting, classes in wanted.items()
        for metrics in _measure(model, store, mentor, setting, classes, len(seen))
    ]


def _measure(
    model: Classifier,
    store: FeatureStore,
    mentor: FeatureStore | None,
    setting: str,
    classes: list[str],
    seen: int,
) -> list[Metrics]:
    answers, methods = classes, model.methods(classes)
    if not methods and setting == "generalized":  # the unseen classes count, though as errors
        answers = [name for name in classes if name in model.learnt]
        methods = {DEFAULT: model.methods(answers)[DEFAULT]}
    if not methods:
        return []
    hierarchy, known = model.knowledge.hierarchy, 0 if setting == "zero-shot" else seen
    costs = hierarchy.costs(classes) if sum(c in hierarchy.places for c in classes) > 1 else None
    found = []
    for key, method in methods.items():
        unreached = [answers[i] for i in np.flatnonzero(~method.reached)] + classes[len(answers) :]
        made_of = model.made_of(answers) if key == DEFAULT else ()
        found.append(Metrics(setting, *key, classes, known, costs, made_of, unreached))
    temperature = model.temperature(answers)  # only the default's probabilities are judged
    predictors = [Predictor(answers, method, TOP, temperature) for method in methods.values()]
    _count(model, store, relabel(store, classes), predictors, found)

    places, texts = pd.Index(model.classes).get_indexer(classes), model.matrices.texts
    if mentor and texts and places.min() >= 0:
        own = Metrics(setting, "mentor", "default", classes, known, costs)
        truth, twins = relabel(store, classes), pd.Index(store.names).get_indexer(mentor.names)
        method = Method("features", texts.weights[places], np.zeros(len(places), np.float32))

        def count(features: np.ndarray, rows: np.ndarray) -> None:
            scores = replace(model.method_set.reference, read=lambda: features)
            best = Predictor(classes, method, TOP)(scores, tie_break_keys(rows))
            own.add(twins[rows], truth[twins[rows]], best)

        rows = np.flatnonzero(mentor.good & (twins >= 0) & (truth[twins] >= 0))
        list(Rows(mentor, rows).map("mentor", count, rows))
        found.insert(1, own)
    return found


def _measure_several(model: Classifier, store: FeatureStore) -> list[Metrics]:
    """A label that the model lacks counts as missed."""
    names, several = single_labels(store.classes)
    places = np.array(class_places(names, model.learnt))
    if (lacking := places < 0).all():
        return []
    unreached = list(compress(names, lacking))
    places[lacking] = len(model.learnt) + np.arange(len(unreached))
    classes = [*model.learnt, *unreached]
    truth = several @ np.eye(len(classes), dtype=bool)[places]
    methods, temperature = model.methods(model.learnt), model.temperature(model.learnt)
    found: list[Metrics] = []
    predictors = []
    for key in methods.keys() & {DEFAULT, ("baseline", "default")}:
        made_of = model.made_of(model.learnt) if key == DEFAULT else ()
        parts = "sharing", key[0], key[1], classes, len(classes), None, made_of, unreached
        found.append(MultiLabelMetrics(*parts, several=truth))
        predictors.append(
            Predictor(model.learnt, methods[key], TOP, temperature, model.multi_label)
        )
    _count(model, store, np.where(store.good, store.labels, -1), predictors, found)
    return sorted(found, key=lambda metrics: not metrics.made_of)


def _count(
    model: Classifier,
    store: FeatureStore,
    truth: np.ndarray,
    predictors: Sequence[Predictor],
    found: Sequence[Metrics],
) -> None:
    rows = np.flatnonzero(truth >= 0)
    for places, part in stream(rank(store, rows, model.weights, model.method_set, predictors)):
        for index, metrics in enumerate(found):
            metrics.add(rows[places], truth[rows[places]], part[:, index])


def summarise(
    found: Sequence[Metrics], model: Classifier, test: AnySet, store: FeatureStore, work: Path
) -> Evaluation:
    """Gather what was `found` on the `store` of a `test` set, or refuse to have found nothing."""
    if not found:
        raise InputError(
            f"The set's classes ({some(store.classes)}) are not the model's "
            f"({some(model.classes)}), and too little is known of them. Name them as in training."
        )
    kin, files = relatives_of(store, work / "test-relatives").groups, photo_files(test, store)
    defaults, accuracy, answers = [metrics for metrics in found if metrics.made_of], [], []
    for default in defaults:
        usual = default.outcomes().assign(group=lambda table: kin[table.index])
        rivals = [metrics for metrics in found if metrics.setting == default.setting]
        for rival in rivals:
            own = rival.outcomes().assign(group=lambda table: kin[table.index])
            tests = 1 if rival.method in _PLANNED else len(rivals) - 1
            names = {"setting": rival.setting, "method": rival.method, "variant": rival.variant}
            accuracy.append(
                names | accuracy_of(own) | {"difference": difference(own, usual, tests)}
            )
        columns = {"setting": default.setting, "image": store.names[usual.index]}
        columns |= {"file": list(map(str, files[usual.index]))}
        columns |= {"unseen": usual["label"].isin(default.classes[default.known :])}
        answers.append(usual.assign(**columns).sort_values("image")[_ANSWERS])
    tables = pd.DataFrame(accuracy).round(3), pd.concat(answers, ignore_index=True)
    return Evaluation(result_table(found, "test"), *tables, _notes(defaults, model, store))


def accuracy_of(answers: pd.DataFrame) -> dict[str, float]:
    """Return the percentage of answers that are `right`, with its interval by their `group`."""
    right, groups = answers["right"].to_numpy(), answers["group"].to_numpy()
    low, high = accuracy_interval(right, groups)
    shares = {"accuracy": 100 * right.mean(), "low": 100 * low, "high": 100 * high}
    return shares | {"n": len(right), "groups": len(np.unique(groups))}


def difference(answers: pd.DataFrame, usual: pd.DataFrame, tests: int = 1) -> str:
    """Say if `answers` are better, worse, the same as the `usual` ones, or apart by noise."""
    answers, usual = answers.align(usual, "inner", axis=0)
    one, other = answers["right"].to_numpy(), usual["right"].to_numpy()
    if clearly_differ(one, other, usual["group"].to_numpy(), tests):
        return "better" if one.sum() > other.sum() else "worse"
    return "same" if one.sum() == other.sum() else "noise"


def photo_files(found: AnySet, store: FeatureStore) -> np.ndarray:
    """Return the file of each row of a set's store, or "" where it has none."""
    if isinstance(found, ImageSet):
        return found.refs[pd.Index(found.rows.names).get_indexer(store.names)]
    home = store.settings.get("source")
    with suppress(ObjectStoreError):  # Stored features need no access to their photos.
        if isinstance(found, FeatureStore) and home and is_at_hand(f"{home}/{store.names[0]}"):
            return np.array([f"{home}/{name}" for name in store.names], object)
    return np.full(len(store.names), "", object)


def _notes(defaults: Sequence[Metrics], model: Classifier, store: FeatureStore) -> list[str]:
    lines = []
    transfers = any("combined" in metrics.made_of for metrics in defaults)
    if (transfers or model.knowledge.classes != model.classes) and model.method_set.tuning.caveat:
        lines.append(model.method_set.tuning.caveat)
    if unreached := sorted({name for metrics in defaults for name in metrics.unreached}):
        lines.append(
            f"The model has no training image of {some(unreached)}, and too little is known to "
            "recognise them, so their images count as errors. Check their spelling, or give "
            "--senses, --hierarchy or --attributes."
        )
    tested = {name for m in defaults for name in compress(m.classes, m.sizes)}
    if absent := [name for name in model.learnt if name not in tested]:
        lines.append(f"There is no image to measure on of {some(absent)}.")
    rivals = {name for metrics in defaults for name in metrics.classes}
    if spared := sorted({*model.learnt, *model.new_classes} - rivals):
        lines.append(f"The model also answers with {some(spared)}, which did not compete here.")
    if lost := np.sum(~store.good & (store.labels >= 0)) - len(store.excluded):
        lines.append(f"Test images that could not be read, and are in no figure: {lost:,}.")
    return lines


def result_table(found: Sequence[Metrics], split: str) -> pd.DataFrame:
    """Return the tidy table of results."""
    rows = [
        (metrics.setting, metrics.method, metrics.variant, split, name, round(value, 3), count)
        for metrics in found
        for name, value, count in metrics.overall()
    ]
    columns = ["setting", "method", "variant", "split", "metric", "value", "n"]
    return pd.DataFrame(rows, columns=columns)


def class_table(found: Sequence[Metrics]) -> pd.DataFrame:
    """Return the errors of each class by each method."""
    return pd.concat([metrics.by_class() for metrics in found], ignore_index=True)
