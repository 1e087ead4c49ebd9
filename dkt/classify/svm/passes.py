"""A pass of columns over the rows: what it is given, what it keeps, and how it is judged."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from dkt.classify.svm.blocks import Stretch, Weights
from dkt.classify.svm.columns import Columns
from dkt.classify.svm.kernels import BATCH
from dkt.classify.svm.layouts import Layout
from dkt.classify.svm.rows import Selection, epoch_draws, epoch_order
from dkt.core.keys import fingerprint

MOST_ROWS, MOST_CLASSES = 11 * BATCH, 1500  # of a validation


@dataclass(frozen=True, eq=False)
class Validation:
    """Held-out `rows` of `classes`, for a pass that starts with one-vs-all columns of those.

    The pass may hold several such `models`, one after another.
    """

    rows: Selection
    classes: np.ndarray
    models: int

    @classmethod
    def of(cls, held_out: Selection, classes: np.ndarray, models: int) -> Self:
        """Take a bounded number of the `held_out` rows, or judge no model if they cannot tell."""
        classes = classes[:MOST_CLASSES]
        rows = held_out.take(np.flatnonzero(np.isin(held_out.labels, classes))[:MOST_ROWS])
        return cls(rows, classes, models if len(rows) and len(classes) > 1 else 0)

    @property
    def columns(self) -> int:
        """The number of columns that are judged."""
        return self.models * len(self.classes)

    def judge(self, scores: np.ndarray) -> np.ndarray:
        """Return (models, 2): the top-1 error in percent, and the mean log rank of the truth.

        The second is the steadier, and cares for the top five as for the first. Ties count against.
        """
        if not self.models:
            return np.empty((0, 2))
        scores = scores.reshape(len(scores), self.models, -1)
        truth = self.rows.labels[:, None] == self.classes
        true_scores = scores[np.arange(len(scores)), :, truth.argmax(axis=1)]
        ranks = len(self.classes) - (scores < true_scores[..., None]).sum(axis=2)
        return np.stack([100 * (ranks > 1).mean(axis=0), np.log(ranks).mean(axis=0)], axis=1)


@dataclass(frozen=True, eq=False)
class Pass:
    """Columns that train together, on the same rows in the same order."""

    training: Selection
    layout: Layout
    columns: Columns
    validation: Validation
    epochs: int
    replicas: int
    seed: int

    @cached_property
    def fingerprint(self) -> str:
        """Stands for all that the result depends on."""
        rows = self.training.fingerprint, self.validation.rows.fingerprint
        return fingerprint(rows, self.layout, self.columns, self.epochs, self.replicas, self.seed)

    @property
    def steps(self) -> int:
        """The rows that a replica takes in an epoch."""
        return math.ceil(len(self.training) / self.replicas)

    @cached_property
    def shares(self) -> np.ndarray:
        """(columns,): the share of the rows that each column meets in an epoch."""
        classes = self.columns.targets.shape[1] - 1
        return self.columns.shares(np.bincount(self.training.labels, minlength=classes))

    def stretches(self, epoch: int) -> list[Stretch]:
        """Return each replica's steps in an epoch."""
        count = len(self.training)
        order = epoch_order(count, self.seed, epoch)
        rows, labels = self.training.index[order], self.training.labels[order]
        draws = epoch_draws(count, self.seed, epoch)[order]
        busy = self.layout.busy_classes(self.columns.targets > 0)[labels]
        busy |= draws < self.columns.rates.max()
        shares, seen = np.array_split(np.arange(count), self.replicas), epoch * self.steps
        return [Stretch(rows[each], labels[each], draws[each], busy[each], seen) for each in shares]

    def scores(self, weights: Weights, epochs: int, count: int) -> np.ndarray:
        """Return the float32 (rows, `count`) held-out scores of the first columns."""
        rows = len(self.validation.rows)
        if not count:
            return np.zeros((rows, 0), np.float32)
        products = self.layout.multiply(weights, count, self._held_out)[:rows]
        shrinkage = self.columns.shrinkage(epochs * self.steps)[:count]
        return (products * shrinkage + weights.bias[:count].sum(axis=1)).astype(np.float32)

    @cached_property
    def _held_out(self) -> tuple:
        return self.layout.read(self.validation.rows.rows, self.validation.rows.index)


@dataclass(eq=False)
class Descent:
    """The weights of each of a pass's `replicas`, and the sums of those at each epoch's end."""

    replicas: list[Weights]
    total: np.ndarray
    total_bias: np.ndarray

    @classmethod
    def start(cls, work: Pass) -> Self:
        """Return it before the first step."""
        replicas = [work.layout.zeros(len(work.columns)) for _ in range(work.replicas)]
        return cls(replicas, np.zeros(replicas[0].v.shape, np.float32), replicas[0].bias.copy())

    @property
    def arrays(self) -> list[np.ndarray]:
        """All that it holds."""
        return [self.total, self.total_bias, *(each for one in self.replicas for each in one)]

    def end_epoch(self, work: Pass, epochs: int) -> None:
        """Average the replicas, and add their weights to the sums. So many `epochs` are done."""
        if len(self.replicas) > 1:
            for copies in zip(*self.replicas, strict=True):
                mean = sum(copies) / len(copies)
                for copy in copies:
                    copy[:] = mean
        work.layout.add(self.total, self.replicas[0], work.columns.shrinkage(epochs * work.steps))
        self.total_bias += self.replicas[0].bias

    def finish(self, work: Pass, *, mean: bool) -> dict[str, np.ndarray]:
        """Equation 8, the mean of the epochs' weights, or equation 7, the last. This uses it up.

        Returns ``levels`` and ``steps``, as the layout unpacks them, and each part's ``bias``.
        """
        if not mean:
            self.total[:], self.total_bias[:], self.replicas[1:] = 0, 0, []
            self.end_epoch(work, work.epochs)
        self.replicas.clear()
        (levels, steps), count = work.layout.unpack(self.total), work.epochs if mean else 1
        return {"levels": levels, "steps": steps / count, "bias": self.total_bias / count}
