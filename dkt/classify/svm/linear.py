"""Trained linear classifiers."""

from dataclasses import dataclass, field

import numpy as np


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

    def block_scores(self, x: np.ndarray) -> np.ndarray:
        """Each block's share of the scores: float32 (rows, columns, blocks)."""
        x = x.astype(np.float32, copy=False)
        parts = [x[:, block] @ self.weights[:, block].T for block in self.blocks.values()]
        return np.stack(parts, axis=-1) + self.bias
