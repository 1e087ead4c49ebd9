"""Classifiers as columns of a table: their targets, and the rules by which each one steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from dkt.classify.svm.kernels import TILE
from dkt.classify.svm.settings import Training


@dataclass(frozen=True, eq=False)
class Columns:
    """What the kernel knows of its classifiers.

    Attributes
    ----------
    targets
        int8 (columns, classes + 1): +1, -1 or 0. The last class stands for no row.
    rules
        (columns, 4): step, decay, the rate at which negatives are met, and their weight.
    """

    targets: np.ndarray
    rules: np.ndarray

    @classmethod
    def of(cls, targets: np.ndarray, counts: np.ndarray, settings: Training) -> Self:
        """Make the columns of a (classes, columns) table, given each class's count of rows."""
        assert settings.step and settings.regularization and settings.balance
        share = negative_share(targets, counts, settings.balance)
        # A column's clock runs at the pace of its own rows, so its loss is a mean over those.
        decay = settings.regularization * settings.step * (counts @ (targets != 0)) / counts.sum()
        rate, weight = (share, 1) if settings.fast else (1, share)
        rules = np.stack(np.broadcast_arrays(settings.step, decay, rate, weight), axis=1)
        return cls(np.ascontiguousarray(np.pad(targets.T, [(0, 0), (0, 1)]), np.int8), rules)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Put `parts` end to end, and fill the last tile with columns that meet no row."""
        padding = [(0, -sum(map(len, parts)) % TILE), (0, 0)]
        targets = np.pad(np.concatenate([part.targets for part in parts]), padding)
        return cls(targets, np.pad(np.concatenate([part.rules for part in parts]), padding))

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, index: np.ndarray) -> Self:
        """Return the columns at `index`."""
        return type(self)(self.targets[index], self.rules[index])

    @property
    def rates(self) -> np.ndarray:
        """(columns,): the share of its negatives that each column meets in an epoch."""
        return self.rules[:, 2]

    def shrinkage(self, seen: int) -> np.ndarray:
        """(columns,): what turns the kernel's sums of steps into weights, after `seen` rows."""
        return (1 / (1 + self.rules[:, 1] * seen)).astype(np.float32)

    def pairs(self, counts: np.ndarray) -> float:
        """Return how many columns the average row meets."""
        targets = self.targets[:, :-1]
        met = (targets > 0).sum(axis=0) + self.rates @ (targets < 0)
        return float(met @ counts / counts.sum())


def negative_share(targets: np.ndarray, counts: np.ndarray, balance: float) -> np.ndarray:
    """Return the weight of a negative row in each column, where a positive weighs 1.

    With k positive classes, the negatives together weigh ``balance / sqrt(k)`` times as much as the
    positives, though that division never takes them below par. Such a column then ranks held-out
    rows about as well as with the full balance, and samples far fewer.
    """
    positives, negatives = counts @ (targets > 0), counts @ (targets < 0)
    classes = np.maximum((targets > 0).sum(axis=0), 1)
    ratio = np.maximum(balance / np.sqrt(classes), min(balance, 1))
    return np.minimum(1, ratio * np.maximum(positives, 1) / np.maximum(negatives, 1))
