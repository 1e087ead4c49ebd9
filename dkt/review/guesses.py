"""Guesses that follow the labels within a second, however large the pool.

The features are cut down to their main axes once. A head is then a discriminant on a sample of the
labels, and the next photos are chosen from a sample of the pool.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from dkt.learning.calibration import folds
from dkt.learning.heads import (
    RIDGES,
    WIDE,
    Head,
    Moments,
    calibrated,
    even_sample,
    judge,
    one_hot,
    principal_axes,
)
from dkt.learning.pool import SAMPLE_ROWS, survey
from dkt.learning.rows import Rows, sketch, squares, unit
from dkt.learning.suggest import suggest

Probabilities = Callable[[np.ndarray], np.ndarray]
"""From rows, or from their places, to (rows, classes)."""

AXES = 256
_CHOICE_AXES = 96
_CANDIDATES = 1800  # of the pool, for one batch
_COVERED = 700  # of the labelled photos, for one batch
_TAUGHT = 4000  # labels that a head learns from
_JUDGES = 100  # held-out labels that are enough to calibrate by
_ANSWERS = 5  # of a stored model, for each photo
_SEEDS = 2000  # photos on which a stored model's answer stands in for a label
_EVEN_AT = 5  # labels a class, at which the head counts as much as a stored model


class Guesser:
    """Guesses for the photos of a pool, which are followed by labelled photos from elsewhere.

    Methods take `labels`: each photo's class, from 0, or -1.

    Parameters
    ----------
    parts
        The features of the pool, and of those others.
    model
        A stored model's probabilities for rows of features.
    """

    def __init__(self, parts: Sequence[Rows], model: Probabilities | None, seed: int) -> None:
        self.seed, self.random, pool = seed, np.random.default_rng(seed), parts[0]
        sample = pool.sketch(np.sort(self.random.permutation(len(pool))[:2048]))
        centre = sample.mean(axis=0)
        axes = principal_axes(sample - centre)[0][:AXES]
        axes = axes / np.sqrt(squares(sample - centre).mean()) if len(axes) else sample[:1] * 0
        work = partial(_digest, centre, axes, model)
        pieces = [piece for rows in parts for piece in rows.map("review", work)]
        self.rows, self.answers, self.shares = map(np.concatenate, zip(*pieces, strict=True))
        narrow = Rows(self.rows[: len(pool), :_CHOICE_AXES])
        self.shortlist = survey(narrow, 2 * SAMPLE_ROWS, seed)
        self.seeds = _seeds(self.answers, self.shares, seed)

    def fit(self, labels: np.ndarray, classes: int, columns: np.ndarray) -> Probabilities | None:
        """Return the probabilities of places, or None while there is nothing to guess by.

        `columns` gives the class of each of a stored model's own.
        """
        taught, given = labels.copy(), np.count_nonzero(labels >= 0)
        seeds = self.seeds[labels[self.seeds] < 0]
        taught[seeds] = columns[self.answers[seeds, :1].ravel()]
        places = np.flatnonzero(taught >= 0)
        places = places[even_sample(taught[places], _TAUGHT, self.seed)]
        head = None
        if given and len(np.unique(taught[places])) > 1:
            head = _quick_head(self.rows[places].astype("f4"), taught[places], classes)
        if not len(columns):
            return partial(_of_places, head, self.rows) if head else None
        trust = given / (given + _EVEN_AT * len(columns))

        def probabilities(places: np.ndarray) -> np.ndarray:
            stored = np.zeros((len(places), classes), "f4")
            cells = np.arange(len(places))[:, None], columns[self.answers[places]]
            np.add.at(stored, cells, self.shares[places])
            if head is None:
                return stored
            # The head says how likely each new class is, and shares the rest with the model.
            own, is_old = _of_places(head, self.rows, places), np.isin(range(classes), columns)
            rest = own[:, is_old].sum(axis=1, keepdims=True)
            return np.where(is_old, trust * own + (1 - trust) * rest * stored, own)

        return probabilities

    def choose(
        self, free: np.ndarray, labels: np.ndarray, guess: Probabilities | None, count: int
    ) -> dict[int, str]:
        """Return `count` of the places `free` that are most worth a label, each with the reason."""
        if not (count and len(free)):
            return {}
        listed = np.intersect1d(free, self.shortlist, assume_unique=True)
        some = self.random.permutation(listed if len(listed) > _CANDIDATES else free)[:_CANDIDATES]
        known = np.flatnonzero(labels >= 0)
        known = known[even_sample(labels[known], _COVERED, self.seed)]
        narrow = self.rows[:, :_CHOICE_AXES]
        places, reasons = suggest(
            narrow[some],
            min(count, len(some)),
            labelled=narrow[known] if len(known) else None,
            probabilities=guess(some) if guess else None,
            seed=self.seed,
        )
        copies = np.delete(some, places)[: count - len(places)].tolist()
        chosen = dict(zip(some[places].tolist(), reasons, strict=True))
        return chosen | dict.fromkeys(copies, "much like another photo")

    def doubt(
        self, labels: np.ndarray, classes: int, columns: np.ndarray
    ) -> list[tuple[int, int, float]]:
        """Return the place, guess and probability where a head that lacks a label is against it."""
        known, found = np.flatnonzero(labels >= 0), list[tuple[int, int, float]]()
        sizes = np.bincount(labels[known], minlength=classes) + 1  # a head takes classes for even
        fold = folds(labels[known], seed=self.seed) if len(known) else known
        for number in np.unique(fold[fold >= 0]):
            held, others = known[fold == number], labels.copy()
            others[held] = -1
            if guess := self.fit(others, classes, columns):
                for places in np.array_split(held, 1 + len(held) // 4096):
                    shares = guess(places) * sizes
                    best, share = shares.argmax(axis=1), shares.max(axis=1) / shares.sum(axis=1)
                    against = (best != labels[places]) & (share > 0.5)
                    found += zip(*(a[against].tolist() for a in (places, best, share)), strict=True)
        return sorted(found, key=lambda doubt: -doubt[2])

    def alike(self, place: int, among: np.ndarray, count: int) -> np.ndarray:
        """Return the `count` places `among` some that look most like one, the nearest first."""
        own = self.rows[place].astype("f4")
        cosines = Rows(self.rows, among).map("alike", lambda rows: unit(rows) @ own)
        return among[np.argsort(-np.concatenate([own[:0], *cosines]), kind="stable")[:count]]


def _digest(
    centre: np.ndarray, axes: np.ndarray, model: Probabilities | None, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return rows along the `axes`, and a model's best answers and their probabilities."""
    shares = model(rows) if model else rows[:, :0]
    best = np.argsort(-shares, axis=1)[:, :_ANSWERS].astype("i4")
    return (
        ((sketch(rows) - centre) @ axes.T).astype("f2"),
        best,
        np.take_along_axis(shares, best, 1),
    )


def _seeds(answers: np.ndarray, shares: np.ndarray, seed: int) -> np.ndarray:
    """Return a sample of the places that a model is surer of than is usual for their class."""
    if not answers.shape[1]:
        return np.empty(0, int)
    best, share = answers[:, 0], shares[:, 0]
    usual = np.bincount(best, share) / np.bincount(best).clip(1)
    sure = np.flatnonzero(share >= usual[best] - 1e-6)
    return sure[even_sample(best[sure], min(_SEEDS, 10 * len(usual)), seed)]


def _quick_head(rows: np.ndarray, labels: np.ndarray, classes: int) -> Head:
    """Fit the discriminant of `fit_head` with its prior settings, and calibrate it."""
    targets, fold = one_hot(labels, classes), folds(labels)

    def head(kept: np.ndarray | slice) -> Head:
        return Moments.of(rows[kept], targets[kept]).head(RIDGES[0], by_angle=rows.shape[1] >= WIDE)

    whole, (numbers, sizes) = head(slice(None)), np.unique(fold[fold >= 0], return_counts=True)
    if sizes.sum() < 6:
        return calibrated(whole, None)
    tests = {n: np.flatnonzero(fold == n) for n in numbers[np.cumsum(sizes) - sizes < _JUDGES]}
    tests = {number: test[:: 1 + len(test) // (3 * _JUDGES)] for number, test in tests.items()}
    scores = np.vstack([head(fold != n).scores(rows[test]) for n, test in tests.items()])
    return calibrated(
        whole, judge(whole, scores, targets[np.concatenate([*tests.values()])]).factors
    )


def _of_places(head: Head, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    return head.probabilities(rows[places])
