"""The score from which a mentor's boxes are added (section 4.1 of the paper)."""

import math
from dataclasses import dataclass

import numpy as np

from dkt.core.metrics import Curve, match, precision_recall
from dkt.io.annotations.box_set import BoxSet

FOLDS = 5

_MANY = 0.5  # boxes a picture, which outnumber a network's stray ones at its low score
_SHARE_OF_BEST = 0.4


@dataclass(frozen=True)
class Threshold:
    """A score, and the precision and recall that its choice gave on held-out labels, if any."""

    score: float
    precision: float = math.nan
    recall: float = math.nan


def is_sure(found: BoxSet) -> np.ndarray:
    """Return which boxes reach the threshold that `found` has for their class, or lack a score."""
    lowest = found.boxes["label"].map(found.thresholds).astype(float)
    return ~(found.boxes["score"] < lowest).to_numpy()


def count_likely(scores: np.ndarray, threshold: float, doubted: float) -> int:
    """Return how many of the best `scores` are sure or doubtful, and so no background.

    As many again as reach `threshold` are doubtful, whatever the scores' scale. So are all that
    reach `doubted`.
    """
    return max(2 * int(np.sum(scores >= threshold)), int(np.sum(scores >= doubted)))


def best_f1(curve: Curve) -> float:
    """Return the threshold with the highest F1, midway between two scores. NaN without a hit."""
    if not curve.hits.any():
        return math.nan
    f1 = 2 * curve.hits / (np.arange(1, len(curve.hits) + 1) + curve.positives)
    last_of_ties = np.append(curve.scores[1:] < curve.scores[:-1], True)
    best = np.argmax(f1 * last_of_ties)
    return float(curve.scores[best : best + 2].mean())


def without_labels(found: BoxSet, stated: float) -> float:
    """Return a threshold for one class's boxes on the pool, where no labels can tell.

    Margins are kept down into the background's, so they fall into two heaps, which Otsu's rule
    parts. Probabilities may have been cut off anywhere, so there the `stated` operating threshold
    serves. That is always a lower bound: a false example harms training more than a missed one,
    which counts as doubtful.
    """
    scores = found.boxes["score"].dropna().to_numpy()
    return max(stated, otsu(scores)) if len(scores) > 1 and scores.min() < 0 else stated


def above_strays(scores: np.ndarray, pictures: int, low: float, high: float, few: float) -> float:
    """Return a threshold from `low` to `high` for a network's scores of one class on `pictures`.

    A network puts stray boxes on empty pictures, exponentially fewer as the score rises. The
    threshold is the lowest that the pool's boxes pass in far greater numbers, which at `high` are
    `few` a picture. Objects bring weak boxes of their own, on parts and on groups, so it is also at
    least a share of the mean of the best fifth.
    """
    ranked = np.sort(scores[scores >= low])
    if not len(ranked):
        return high
    cuts, needed = np.linspace(low, high, 36), pictures * np.geomspace(_MANY, few, 36)
    passing = len(ranked) - np.searchsorted(ranked, cuts)
    best = ranked[len(ranked) * 4 // 5 :].mean()
    fits = (passing >= needed) & (cuts >= _SHARE_OF_BEST * best)
    return round(float(cuts[fits].min(initial=high)), 4)


def neutral(scores: np.ndarray) -> float:
    """Return a threshold for the scores' apparent scale: margin, percentage or probability."""
    if (scores < 0).any():
        return -0.5  # between an SVM's background, at -1, and its boundary
    return 50.0 if 10 < np.nanmax(scores, initial=0) <= 100 else 0.5


def otsu(scores: np.ndarray) -> float:
    """Return the cut with the most variance between the scores below it and those above."""
    ordered, below = np.sort(scores), np.arange(1, len(scores))
    between = np.cumsum(ordered - ordered.mean())[:-1] ** 2 / (below * below[::-1])
    best = between.argmax()
    return float(ordered[best : best + 2].mean())


def share_showing(found: BoxSet, threshold: float) -> float:
    """Return the share of the pictures that have a box from `threshold` up."""
    showing = found.boxes["picture"][found.boxes["score"] >= threshold].nunique()
    return showing / max(1, len(found.pictures))


def cross_validate(
    found: BoxSet, truth: BoxSet, folds: np.ndarray, least: float = -math.inf
) -> Threshold | None:
    """Choose a threshold without each fold in turn, try it on that fold, and return their mean.

    `found` has one class's boxes, from a model that did not train on their pictures, and `folds`
    has a fold for each picture of `truth`, or -1 for none. No choice is below `least`. None means
    that no box was right.
    """
    boxes = found.on(truth.pictures).boxes.dropna(subset="score")

    def curve(chosen: np.ndarray) -> Curve:
        theirs = truth.boxes[chosen[truth.boxes["picture"]]]
        return precision_recall(match(boxes[chosen[boxes["picture"]]], theirs))

    scores, hits, kept, positives = [], 0, 0, 0
    for number in np.unique(folds[folds >= 0]):
        if math.isnan(score := best_f1(curve((folds >= 0) & (folds != number)))):
            continue
        score, held_out = max(score, least), curve(folds == number)
        above = held_out.hits[held_out.scores >= score]
        scores.append(score)
        hits, kept = hits + above.max(initial=0), kept + len(above)
        positives += held_out.positives
    if not scores:
        return None
    return Threshold(float(np.mean(scores)), hits / max(kept, 1), hits / max(positives, 1))
