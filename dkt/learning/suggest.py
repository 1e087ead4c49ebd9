"""Which rows of a pool to label: a typical one of each cluster that the labels do not cover."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dkt.core.errors import InputError
from dkt.learning.heads import Head, one_hot
from dkt.learning.pool import (
    NEAR_COPY,
    SAMPLE_ROWS,
    Graph,
    directions,
    nearest_of,
    originals,
    survey,
)
from dkt.learning.rows import Rows, sketch, squares, unit

MOST = 20_000

_COPY = 0.002  # as `NEAR_COPY`, for a pool that has too few rows so far apart
_MOST_CLUSTERS = 2000  # further rows are drawn at random
_REACH = 64  # the rows that one label may be credited with
_SMALL_GROUP = 5
_SURE = 0.1  # the weight of a row that the model has no doubt of


class Suggestions(NamedTuple):
    """Places in a pool, best first, and why each is worth a label."""

    places: np.ndarray
    reasons: list[str]


def suggest(
    pool: Rows | np.ndarray,
    count: int,
    *,
    labelled: Rows | np.ndarray | None = None,
    head: Head | None = None,
    probabilities: Callable[[np.ndarray], np.ndarray] | np.ndarray | None = None,
    seed: int = 0,
) -> Suggestions:
    """Choose `count` rows of the `pool`, or fewer if all the others are copies.

    Parameters
    ----------
    labelled
        The rows that have labels. Without them, the means of a `head` stand in.
    head, probabilities
        A model, its function from rows to (rows, classes), or that array for the whole pool. Rows
        that it doubts count more.
    """
    if not 1 <= count <= MOST:
        raise InputError(f"{count:,} photos are to be chosen. Ask for 1 to {MOST:,} at a time.")
    pool = Rows.of(pool)
    places = survey(pool, max(SAMPLE_ROWS, 2 * count), seed)
    if not len(places):
        return Suggestions(places, [])
    rows = pool.sketch(places)
    known = sketch(head.means[head.counts > 0]) if head else rows[:0]
    if labelled is not None:
        labelled = Rows.of(labelled)
        known = labelled.sketch(survey(labelled, 2 * SAMPLE_ROWS, seed))
    every, first = np.vstack([known, rows]), len(known)
    every -= every.mean(axis=0)
    variance = float(squares(every).mean())
    for share in NEAR_COPY, _COPY:
        is_original = originals(every, first, 2 * share * variance)
        if is_original[first:].sum() >= count:
            break
    places = places[is_original[first:]]
    if not len(places):
        return Suggestions(places, [])
    graph = Graph.of(directions(every[is_original], variance**0.5))
    points, smoothed, covered = graph.points[first:], graph.smoothed[first:], graph.smoothed[:first]

    doubt = np.zeros(len(places), "f4")
    if isinstance(probabilities, np.ndarray):
        doubt = _doubt(probabilities[places], False)
    elif model := probabilities or (head.probabilities if head else None):
        pieces = Rows(pool.data, pool.index[places]).map("doubt", model)
        doubt = np.concatenate([_doubt(p, bool(head and head.multi_label)) for p in pieces])
    weights = doubt + _SURE
    chosen = _herd(smoothed, covered, weights, min(count, _MOST_CLUSTERS))
    chosen, sizes = _settle(points, smoothed, covered, weights, chosen)
    others = np.random.default_rng(seed).permutation(np.delete(np.arange(len(places)), chosen))
    others = others[: count - len(chosen)]

    is_new = np.zeros(len(chosen), bool)
    if first:
        is_new = nearest_of(smoothed[chosen], covered, 1)[1][:, 0] < 0.5
    facts = zip(sizes, sizes / len(places), doubt[chosen], is_new, strict=True)
    reasons = [_reason(*each) for each in facts] + ["drawn at random"] * len(others)
    return Suggestions(places[np.append(chosen, others)], reasons)


def _doubt(probabilities: np.ndarray, multi_label: bool) -> np.ndarray:
    """1 less the lead of the best answer over the next."""
    if multi_label:
        return 1 - np.abs(2 * probabilities - 1).min(axis=1)
    best = np.sort(np.pad(probabilities, ((0, 0), (1, 0))), axis=1)
    return 1 - best[:, -1] + best[:, -2]


def _kernel(cosines: np.ndarray) -> np.ndarray:
    return np.square(np.square(cosines.clip(1e-3)))


def _herd(points: np.ndarray, covered: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    """Choose, again and again, the point that adds most to the weighted cover of its neighbours."""
    near, cosines = nearest_of(points, points, _REACH)
    offers, shares, chosen = _kernel(cosines), weights[near], list[int]()
    cover = _kernel(nearest_of(points, covered, 1)[1].sum(axis=1))
    for _ in range(min(count, len(points))):
        gains = np.einsum("ij,ij->i", (offers - cover[near]).clip(0), shares)
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        cover = np.maximum(cover, _kernel(points @ points[chosen[-1]]))
    return np.array(chosen)


def _settle(
    points: np.ndarray,
    smoothed: np.ndarray,
    covered: np.ndarray,
    weights: np.ndarray,
    chosen: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Run k-means from `chosen`, with `covered` fixed. Return typical rows and cluster sizes."""
    centres, taken = smoothed[chosen], nearest_of(smoothed, covered, 1)[1].max(axis=1, initial=-1)
    for _ in range(6):
        cluster, cosines = (found[:, 0] for found in nearest_of(smoothed, centres, 1))
        cluster[cosines < taken] = -1
        cluster[chosen] = np.arange(len(chosen))  # so that none is empty
        members = one_hot(cluster, len(chosen))
        centres = unit((members.T * weights) @ smoothed)
    fit = np.einsum("ij,ij->i", points, centres[cluster]) + 2  # positive for every member
    return (members.T * fit).argmax(axis=1), members.sum(axis=0)


def _reason(size: float, share: float, doubt: float, is_new: bool) -> str:
    group = (
        f"typical of {share:.1%} of the pool" if size > _SMALL_GROUP else "one of only a few alike"
    )
    if is_new:
        return f"unlike anything labelled; {group}"
    return f"the model is unsure; {group}" if doubt > 0.5 else group
