"""Judging one-vs-all classifiers on held-out rows while they train."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from dkt.classify.svm import kernels
from dkt.classify.svm.blocks import Layout, Weights, read_batches
from dkt.classify.svm.kernels import BATCH, TILE
from dkt.classify.svm.rows import Selection

MOST_ROWS = 11 * BATCH


@dataclass(frozen=True, eq=False)
class Validation:
    """Held-out `rows` of `classes`, for a pass that starts with one-vs-all columns of those.

    The pass may hold several such `models`, one after another.
    """

    rows: Selection
    layout: Layout
    classes: np.ndarray
    models: int

    @classmethod
    def of(cls, held_out: Selection, layout: Layout, classes: np.ndarray, models: int) -> Self:
        """Take a bounded number of the `held_out` rows, or judge no model if they cannot tell."""
        rows = held_out.take(np.flatnonzero(np.isin(held_out.labels, classes))[:MOST_ROWS])
        return cls(rows, layout, classes, models if len(rows) and len(classes) > 1 else 0)

    @property
    def shape(self) -> tuple[int, int, int]:
        """(rows, models, classes)."""
        return len(self.rows), self.models, len(self.classes)

    def scores(self, weights: Weights, shrinkage: np.ndarray) -> np.ndarray:
        """Return the float32 scores of a pass's columns, in the `shape` of this validation."""
        count = self.models * len(self.classes)
        if not count:
            return np.zeros(self.shape, np.float32)
        v, bias = weights.take(np.arange(TILE * math.ceil(count / TILE)))
        products = kernels.multiply(v, self._batches).swapaxes(1, 2).reshape(-1, len(bias))
        scores = products[: len(self.rows), :count] * shrinkage[:count] + bias[:count].sum(axis=1)
        return scores.astype(np.float32).reshape(self.shape)

    def judge(self, scores: np.ndarray) -> np.ndarray:
        """Return (models, 2): the top-1 error in percent, and the mean log rank of the truth.

        The second is the steadier, and cares for the top five as for the first. Ties count against.
        """
        if not self.models:
            return np.empty((0, 2))
        truth = self.rows.labels[:, None] == self.classes
        true_scores = scores[np.arange(len(scores)), :, truth.argmax(axis=1)]
        ranks = len(self.classes) - (scores < true_scores[..., None]).sum(axis=2)
        return np.stack([100 * (ranks > 1).mean(axis=0), np.log(ranks).mean(axis=0)], axis=1)

    @cached_property
    def _batches(self) -> np.ndarray:
        return read_batches(self.rows.rows, self.layout, self.rows.index)
