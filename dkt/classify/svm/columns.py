"""Classifiers as the columns of a table: their settings, their rules and their trained weights."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Self

import numpy as np

from dkt.core.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Training:
    """How MeanSGD trains. A setting left at None is chosen on held-out training rows.

    Attributes
    ----------
    regularization
        The lambda of ``lambda / 2 |w|^2 + mean hinge loss``.
    step
        The first step size, for rows of about unit length. Row t is met with a step of
        ``step / (1 + regularization * step * t)``.
    balance
        The most that all of a one-vs-all classifier's negatives may weigh, as a multiple of all
        its positives. With ``math.inf`` every row weighs the same.
    epochs
        Passes over the rows.
    joined
        True trains one classifier on all the blocks of features. False trains one on each block,
        and averages their scores.
    fast
        True reaches the balance by sampling the negatives. False visits and weights them all.
    mean
        True gives the mean of the weights after each epoch (MeanSGD), False the last (plain SGD).
    replicas
        Copies of the model that train on disjoint rows, and are averaged after each epoch.
    seed
        Fixes the order of the rows and the sample of negatives.

    Examples
    --------
    >>> import dkt
    >>> dkt.Training(epochs=5, fast=False).step is None  # so the step will be searched for
    True
    """

    regularization: float | None = None
    step: float | None = None
    balance: float | None = None
    epochs: int | None = None
    joined: bool | None = None
    fast: bool | None = None
    mean: bool = True
    replicas: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("regularization", "step"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"{name} is {value}. Give a finite number above 0.")
        if self.balance is not None and not self.balance > 0:
            raise InputError(f"balance is {self.balance}. Give a number above 0, or inf.")
        for name, least in (("epochs", 1), ("replicas", 1), ("seed", 0)):
            if (value := getattr(self, name)) is not None and (value < least or value % 1):
                raise InputError(f"{name} is {value}. Give a whole number, {least} or more.")

    @property
    def complete(self) -> bool:
        """Whether nothing is left to choose."""
        return None not in astuple(self)


# Section 3.3 of the paper. Its "step size" is read as lambda, with Bottou's step of lambda^(-1/4).
PAPER = Training(
    regularization=1e-7, step=1e-7**-0.25, balance=math.inf, epochs=20, joined=False, fast=False
)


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
        from dkt.classify.svm.kernels import TILE  # only training needs numba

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

    def shares(self, counts: np.ndarray) -> np.ndarray:
        """(columns,): the share of all rows that each column meets, given each class's count."""
        targets = self.targets[:, :-1]
        return ((targets > 0) @ counts + self.rates * ((targets < 0) @ counts)) / counts.sum()


def negative_share(targets: np.ndarray, counts: np.ndarray, balance: float) -> np.ndarray:
    """Return the weight of a negative row in each column, where a positive weighs 1.

    With k positive classes, the negatives together weigh ``balance / k`` times as much as the
    positives, as for one class, but no less than ``min(balance, 8) / sqrt(k)`` or than par. Such a
    column ranks held-out rows about as well as with the full balance, and samples far fewer.
    """
    positives, negatives = counts @ (targets > 0), counts @ (targets < 0)
    classes = np.maximum((targets > 0).sum(axis=0), 1)
    ratio = np.maximum(balance / classes, min(balance, 8) / np.sqrt(classes)).clip(min(balance, 1))
    return np.minimum(1, ratio * np.maximum(positives, 1) / np.maximum(negatives, 1))


def eight_bits(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 levels, and for each row of `weights` the float32 step that they count."""
    step = np.abs(weights).max(axis=-1, keepdims=True) / np.float32(127)
    return np.rint(weights / np.where(step, step, 1)).astype(np.int8), step


@dataclass(frozen=True, eq=False)
class Linear:
    """Linear classifiers, one a column of a table of targets.

    Attributes
    ----------
    weights
        float32 (columns, features).
    bias
        float32 (columns, blocks). A column's score is the sum of its block scores.
    blocks
        The features of each block.
    errors
        (epochs, 2): the top-1 error on held-out rows after each epoch, in percent, of the mean
        weights and of the last. It is taken among the classes that have a one-vs-all column,
        and is empty if there are none or no row is held out.
    """

    weights: np.ndarray
    bias: np.ndarray
    blocks: dict[str, slice]
    errors: np.ndarray = field(default_factory=lambda: np.empty((0, 2)))

    def scores(self, x: np.ndarray) -> np.ndarray:
        """Equations 7 and 8: float32 (rows, columns) for `x` of (rows, features)."""
        return x.astype(np.float32, copy=False) @ self.weights.T + self.bias.sum(axis=1)

    def mixed(self, mix: np.ndarray) -> "Linear":
        """Return the classifiers that are the (columns, new columns) `mix` of these."""
        return Linear(mix.T @ self.weights, mix.T @ self.bias, self.blocks, self.errors)

    def block_scores(self, x: np.ndarray) -> np.ndarray:
        """Each block's share of the scores: float32 (rows, columns, blocks)."""
        x = x.astype(np.float32, copy=False)
        parts = [x[:, block] @ self.weights[:, block].T for block in self.blocks.values()]
        return np.stack(parts, axis=-1) + self.bias
