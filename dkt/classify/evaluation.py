"""The `evaluate` step: every method's errors, in each setting that a labelled set allows."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dkt.classify.explanation import readable
from dkt.classify.holdout import relabel
from dkt.classify.knowledge.sources import Knowledge
from dkt.classify.model import Classifier, load_classifier
from dkt.classify.prediction import check_table, features_for
from dkt.classify.scoring import rank
from dkt.classify.training import labelled_set, work_folder
from dkt.classify.transfer.tuning import harmonic_mean
from dkt.errors import InputError
from dkt.io.tables import write_table
from dkt.io.text import some
from dkt.metrics.errors import class_accuracy, flat_errors, hierarchical_errors
from dkt.store.features import FeatureStore

logger = logging.getLogger(__name__)

SETTINGS = ("sharing", "zero-shot", "generalized")
COLUMNS = ["setting", "method", "variant", "split", "metric", "value", "n"]
TOP = 5


@dataclass(frozen=True, eq=False)
class Outcome:
    """One method's answers for some `rows` of a store.

    `guesses` and their `scores` are (rows, 5). Like the `truth`, they count among `classes`, of
    which the first `known` were trained.
    """

    setting: str
    method: str
    variant: str
    classes: Sequence[str]
    known: int
    rows: np.ndarray
    guesses: np.ndarray
    scores: np.ndarray
    truth: np.ndarray
    costs: np.ndarray | None

    def metrics(self) -> Iterator[tuple[str, float, int]]:
        """Yield each metric's name, its value, and the number of images behind it."""
        guesses, truth, best = self.guesses, self.truth, self.guesses[:, 0]
        for top in (1, TOP):
            yield f"top{top}-error", 100 * flat_errors(guesses[:, :top], truth).mean(), len(truth)
        for top in (1, TOP) if self.costs is not None else ():
            heights = hierarchical_errors(guesses[:, :top], truth, np.asarray(self.costs))
            yield f"top{top}-hierarchical", heights.mean(), len(truth)
        yield "class-accuracy", 100 * class_accuracy(best, truth), len(truth)
        if self.setting == "generalized":
            sides = {"seen": truth < self.known, "unseen": truth >= self.known}
            shares = [100 * class_accuracy(best[rows], truth[rows]) for rows in sides.values()]
            for (side, rows), share in zip(sides.items(), shares, strict=True):
                yield f"{side}-accuracy", share, rows.sum()
            yield "harmonic-mean", float(harmonic_mean(*shares)), len(truth)

    def by_class(self) -> pd.DataFrame:
        """Return each class's errors, in percent."""
        errors = {
            f"top{n}-error": 100.0 * flat_errors(self.guesses[:, :n], self.truth) for n in (1, TOP)
        }
        groups = pd.DataFrame(errors).groupby(self.truth)
        table = groups.mean().round(2).assign(n=groups.size())
        names = [self.classes[label] for label in table.index]
        keys = {"setting": self.setting, "method": self.method, "variant": self.variant}
        keys_table = pd.DataFrame(keys | {"class": names, "name": list(map(readable, names))})
        return keys_table.join(table.reset_index(drop=True))


def evaluate_classifier(
    model: Classifier | str | Path,
    source: Any,
    out: str | Path,
    *,
    knowledge: Knowledge | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Measure a classifier on a labelled set, write the results to `out`, and return them.

    Each class's errors go beside `out`, in ``NAME-by-class.csv``. Classes that the model was not
    trained on are measured zero-shot, from its own `knowledge` or that given here.
    """
    model, out = load_classifier(model), Path(out)
    check_table(out, COLUMNS, overwrite=overwrite)
    store = features_for(model, labelled_set(source), out, seed=seed, overwrite=overwrite)
    found = outcomes(covering(model, store, knowledge, work_folder(out) / "knowledge"), store)
    check_measured(found, model, store)
    results = result_table(found, "test")
    write_table(results, out)
    write_table(class_table(found), out.with_name(f"{out.stem}-by-class.csv"))
    return results


def covering(
    model: Classifier, store: FeatureStore, knowledge: Knowledge | None, folder: Path
) -> Classifier:
    """Return the model with the store's further classes added as new ones.

    Given `knowledge`, the classes that it already has without images are learnt anew as well.
    """
    facts = model._catalogue.facts
    strange = (relabel(store, facts.classes) < 0) & store.good & (store.labels >= 0)
    if names := [store.classes[label] for label in np.unique(store.labels[strange])]:
        logger.warning("The model was not trained on %s: measuring those zero-shot.", some(names))
    if knowledge:
        names += facts.classes[len(facts.known) :]
        if not names:
            logger.warning("Every class has training images, so no further knowledge is used.")
    return model.with_new_classes(names, knowledge, folder=folder) if names else model


def outcomes(
    model: Classifier, store: FeatureStore, settings: Collection[str] = SETTINGS
) -> list[Outcome]:
    """Rank the store's rows by every method. Unseen classes compete only if they have rows."""
    catalogue, facts = model._catalogue, model._catalogue.facts
    labels = np.unique(relabel(store, facts.classes))
    unseen = [facts.classes[label] for label in labels if label >= len(facts.known)]
    contests = {}
    if ((labels >= 0) & (labels < len(facts.known))).any():
        contests["sharing"] = list(facts.known)
    if len(unseen) > 1:
        contests["zero-shot"] = unseen
    elif unseen and "zero-shot" in settings:
        logger.warning("Zero-shot is a choice among 2 unseen classes or more; %s is one.", *unseen)
    if unseen and "sharing" in contests:
        contests["generalized"] = [*facts.known, *unseen]

    found = []
    for setting, classes in contests.items():
        if setting not in settings or not (methods := catalogue.methods(classes)):
            continue
        truth = relabel(store, classes)
        rows = np.flatnonzero(truth >= 0)
        best, scores = rank(
            store, rows, model._weights, catalogue, [*methods.values()], classes, TOP
        )
        placed = sum(name in facts.hierarchy.places for name in classes)
        costs = facts.hierarchy.costs(classes) if placed > 1 else None
        known = 0 if setting == "zero-shot" else len(facts.known)
        found += [
            Outcome(
                setting, *key, classes, known, rows, best[:, i], scores[:, i], truth[rows], costs
            )
            for i, key in enumerate(methods)
        ]
    return found


def check_measured(found: Sequence[Outcome], model: Classifier, store: FeatureStore) -> None:
    """Refuse a set on which nothing could be measured, and name the classes that it lacks."""
    if not found:
        raise InputError(
            f"The set's classes ({some(store.classes)}) are not the model's "
            f"({some(model.classes)}), and too little is known of them. Name them as in training."
        )
    tested = set(relabel(store, model.classes).tolist())
    if absent := [name for label, name in enumerate(model.classes) if label not in tested]:
        logger.warning("There is no image to measure on of %s.", some(absent))


def result_table(found: Sequence[Outcome], split: str) -> pd.DataFrame:
    """Return the tidy table of results."""
    rows = [
        (outcome.setting, outcome.method, outcome.variant, split, metric, round(value, 3), count)
        for outcome in found
        for metric, value, count in outcome.metrics()
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def class_table(found: Sequence[Outcome]) -> pd.DataFrame:
    """Return the errors of each class by each method."""
    return pd.concat([outcome.by_class() for outcome in found], ignore_index=True)
