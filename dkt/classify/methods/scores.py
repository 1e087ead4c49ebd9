"""Scores: the classifiers', in each form that the equations take, and the ranking of classes'."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit, log_expit, softmax

_SLAB_SCORES = 2**19  # fitted at once, which bounds the memory of a fit


@dataclass(frozen=True, eq=False)
class Statistics:
    """How each classifier scores held-out rows of known classes. All are (columns,).

    Attributes
    ----------
    mean, deviation
        Those of the scores.
    slope, intercept
        Platt's sigmoid, from a standardised score to the probability of a positive.
    """

    mean: np.ndarray
    deviation: np.ndarray
    slope: np.ndarray
    intercept: np.ndarray

    @classmethod
    def fit(cls, blocks: np.ndarray, labels: np.ndarray, targets: np.ndarray) -> "Statistics":
        """Fit to (rows, columns, blocks) scores, given the (classes, columns) table of targets."""
        slabs, width = [], max(1, _SLAB_SCORES // len(blocks))
        for start in range(0, targets.shape[1], width):
            raw = blocks[:, start : start + width].sum(axis=2, dtype=float)
            mean, deviation = raw.mean(axis=0), spread(raw)
            signs = targets[labels, start : start + width]
            slabs.append([mean, deviation, *fit_sigmoids((raw - mean) / deviation, signs)])
        return cls(*np.hstack(slabs).astype(np.float32))


@dataclass(frozen=True, eq=False)
class Scores:
    """Every classifier's scores of some rows, the first `leaves` classifiers being one-vs-all.

    `blocks` is (rows, columns, blocks), and most other forms are (rows, columns). `read` gives
    the rows themselves.
    """

    blocks: np.ndarray
    statistics: Statistics
    leaves: int
    read: Callable[[], np.ndarray] | None = None

    @property
    def features(self) -> np.ndarray:
        """The rows, which only a head takes."""
        assert self.read
        return self.read()

    @cached_property
    def raw(self) -> np.ndarray:
        """The SVMs' decision values."""
        return np.einsum("rcb->rc", self.blocks.astype(np.float32, copy=False))

    @cached_property
    def standard(self) -> np.ndarray:
        """The z-scores that equations 1, 2, 5 and 6 average."""
        return (self.raw - self.statistics.mean) / self.statistics.deviation

    @property
    def leaves_standard(self) -> np.ndarray:
        """(rows, leaves): the one-vs-all classifiers' part of `standard`."""
        return self.standard[:, : self.leaves]

    @cached_property
    def by_block(self) -> np.ndarray:
        """(rows, columns x blocks): each block's share of `standard`, which stacking weighs."""
        shares = self.blocks - self.statistics.mean[:, None] / self.blocks.shape[2]
        shares /= self.statistics.deviation[:, None]
        return shares.reshape(len(shares), -1)

    @cached_property
    def log_doubled(self) -> np.ndarray:
        """The logarithms of the factors 2 p(a|x) of equation 4."""
        return log_expit(self._log_odds) + np.float32(np.log(2))

    @cached_property
    def both(self) -> np.ndarray:
        """(rows, 2 x columns): `standard` then `log_doubled`, for blends of sums and products."""
        return np.hstack([self.standard, self.log_doubled])

    @cached_property
    def leaf_probabilities(self) -> np.ndarray:
        """(rows, leaves): the p(z|x) of equation 3, summing to 1 over the known classes."""
        return softmax(log_expit(self._log_odds[:, : self.leaves]), axis=1)

    @cached_property
    def _log_odds(self) -> np.ndarray:
        return self.standard * self.statistics.slope + self.statistics.intercept


def spread(values: np.ndarray) -> np.ndarray:
    """Return each column's standard deviation, or 1 where the column is constant."""
    deviation = values.std(axis=0)
    return np.where(deviation > 1e-6, deviation, 1)


def fit_sigmoids(z: np.ndarray, signs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit Platt's sigmoid to each column by Newton's method, and return slopes and intercepts.

    `z` and `signs` are (rows, columns). A sign of 0 leaves a row out. scikit-learn fits the same
    sigmoid, but a column at a time and only around an estimator.
    """
    positives, negatives = (signs > 0).sum(axis=0), (signs < 0).sum(axis=0)
    wanted = np.where(signs > 0, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    slope, intercept = np.ones(z.shape[1]), np.log((positives + 1) / (negatives + 1))
    ridge = 1e-2  # toward a slope of 1: it decides only where a column has next to no rows
    for _ in range(50):
        p = expit(z * slope + intercept)
        error, curvature = (p - wanted) * (signs != 0), p * (1 - p) * (signs != 0)
        ga, gb = (error * z).sum(axis=0) + ridge * (slope - 1), error.sum(axis=0)
        aa, bb = (curvature * z * z).sum(axis=0) + ridge, curvature.sum(axis=0) + ridge
        ab = (curvature * z).sum(axis=0)
        step = np.array([bb * ga - ab * gb, aa * gb - ab * ga]) / (aa * bb - ab * ab)
        size = np.abs(step).max(axis=0)
        slope, intercept = np.array([slope, intercept]) - step / np.maximum(size, 1)
        if size.max() < 1e-4:
            break
    return slope, intercept


def tie_break_keys(names: Iterable[object]) -> np.ndarray:
    """Return a uint64 for each name, the same in every process.

    Siblings have equal inner-node scores, so ties are common. Breaking them by position would make
    results depend on the order of the classes; these keys depend on the names alone.
    """
    codes = [zlib.crc32(str(name).encode(errors="backslashreplace")) for name in names]
    return _scramble(np.array(codes, np.uint64))


def best_classes(
    scores: np.ndarray, top: int, row_keys: np.ndarray, class_keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of each row's `top` classes, best first, and their scores.

    Both are (rows, top). A class that scores minus infinity is no answer: where too few answers
    are left, the index is -1.
    """
    bits = (scores.astype(np.float32) + np.float32(0)).view(np.int32)  # + 0 turns -0.0 into 0.0
    ordered = np.where(bits < 0, bits ^ 0x7FFFFFFF, bits).astype(np.int64)
    draws = _scramble(row_keys[:, None] + class_keys * np.uint64(3)) >> np.uint64(32)
    keys = ~(ordered << 32 | draws.astype(np.int64))

    count = min(top, scores.shape[1])
    best = np.argpartition(keys, count - 1, axis=1)[:, :count]
    best = np.take_along_axis(best, np.take_along_axis(keys, best, 1).argsort(axis=1), 1)
    values = np.full((len(scores), top), -np.inf, np.float32)
    values[:, :count] = np.take_along_axis(scores, best, 1)
    return np.where(values > -np.inf, np.pad(best, [(0, 0), (0, top - count)]), -1), values


def mean_log_rank(scores: np.ndarray, truth: np.ndarray) -> float:
    """Return the mean logarithm of the true class's rank, by which settings are compared.

    It moves with the top-1 and the top-5 error, but every row counts, so few rows suffice.
    """
    true = scores[np.arange(len(truth)), truth][:, None]
    rank = (scores > true).sum(axis=1) + ((scores == true).sum(axis=1) + 1) / 2
    return float(np.log(rank).mean())


def _scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: every bit of the result depends on every bit of the input."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
