"""Thresholds: from graded relatedness to associations and training targets (section 2.4).

Values are ``[classes, attributes]`` or ``[classes, known]``, with NaN where a source is silent.
Each class is thresholded by itself, so any selection of rows may be passed.
"""

import numpy as np
from numpy.typing import ArrayLike

ACTIVE = 0.03
"""The share of the attributes that a class is associated with."""

_UNCERTAIN_TIMES = 3  # the attributes that rank within this many times the active ones
_UNCERTAIN_TRAIT = 0.25


def associate(values: ArrayLike, source: str, active: float = ACTIVE) -> np.ndarray:
    """Return ``bool[classes, attributes]``: each class's `active` share of closest attributes.

    The source ``table`` has its thresholds already, so a class has whatever it says.
    """
    values = np.asarray(values)
    if source == "table":
        return values > 0
    ranks = np.argsort(np.argsort(-values, axis=1, kind="stable"), axis=1)
    return (ranks < max(1, round(active * values.shape[1]))) & (values > 0)


def attribute_targets(values: ArrayLike, source: str, active: float = ACTIVE) -> np.ndarray:
    """Return ``int8[classes, attributes]``: +1, -1, or 0 for the uncertain middle and unknowns."""
    values = np.asarray(values)
    if source == "table":
        positive, negative = values >= _UNCERTAIN_TRAIT, values <= -_UNCERTAIN_TRAIT
    else:
        positive = associate(values, source, active)
        negative = np.isfinite(values) & ~associate(values, source, _UNCERTAIN_TIMES * active)
    return positive.astype(np.int8) - negative


def most_similar(similarities: ArrayLike, k: int = 5) -> np.ndarray:
    """Return ``[classes, known]``: equation 6's weights, 1 / `k` on each class's most similar.

    Classes that tie for the last place share it. A class with fewer than `k` similarities gets less
    weight in all, so that a source with little to say counts for little in a fusion.
    """
    values = np.asarray(similarities)
    values = np.where(np.isnan(values), -np.inf, values)
    last = np.sort(values, axis=1)[:, [-min(k, values.shape[1])]]
    above, tied = values > last, (values == last) & np.isfinite(values)
    left = k - above.sum(axis=1, keepdims=True)
    weights = above + tied * np.minimum(1, left / np.maximum(1, tied.sum(axis=1, keepdims=True)))
    return weights / k
