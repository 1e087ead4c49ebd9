"""What the network is to answer at each point, and the loss.

Points are assigned to boxes as in TOOD (Feng et al., 2021). Scores learn how well their box fits,
by the quality focal loss (Li et al., 2020), and boxes learn by generalised IoU.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dkt.detect.neural.tiles import Objects

_POINTS_A_BOX = 10
_SCORE_POWER, _OVERLAP_POWER = 0.5, 6
_TIE = 0.9  # of the best overlap, from which objects of two classes share a point
_LEAST_REACH = 5  # pixels from a box's middle, so that the smallest box holds a point
_BOX_WEIGHT = 2.0


class Targets(NamedTuple):
    """What one crop's points are to answer.

    Attributes
    ----------
    points, boxes, weights
        The points that stand for an object, each one's box, and how much that counts.
    scores, counted : [points, classes]
        The scores wanted, and whether they count.
    """

    points: np.ndarray
    boxes: np.ndarray
    weights: np.ndarray
    scores: np.ndarray
    counted: np.ndarray


def assign(objects: Objects, points: np.ndarray, boxes: np.ndarray, scores: np.ndarray) -> Targets:
    """Give each sure object the points inside it whose own `boxes` and `scores` suit it best.

    A point inside a doubtful object is no background for that class, unless its box is better
    explained as a poor copy of a sure one.
    """
    middles = (objects.boxes[:, None, :2] + objects.boxes[:, None, 2:]) / 2
    reach = np.maximum(objects.boxes[:, None, 2:] - middles, _LEAST_REACH)
    inside = [np.abs(points[:, axis] - middles[..., axis]) < reach[..., axis] for axis in (0, 1)]
    owner, point = np.nonzero(inside[0] & inside[1])
    label, is_sure = objects.classes[owner], objects.sure[owner]
    overlap = _overlaps(torch.from_numpy(boxes[point]), torch.from_numpy(objects.boxes[owner]))[0]
    overlap = overlap.numpy()

    best = np.zeros((2, *scores.shape), np.float32)
    np.maximum.at(best, (is_sure.astype(int), point, label), overlap + np.float32(1e-6))
    counted = best[1] >= best[0]

    fit = scores[point, label] ** _SCORE_POWER * overlap.astype(float) ** _OVERLAP_POWER + 1e-30
    order = np.lexsort((-fit, owner))
    rank = np.arange(len(order)) - np.searchsorted(owner, owner[order])
    chosen = order[(rank < _POINTS_A_BOX) & is_sure[order]]
    chosen = chosen[np.argsort(-overlap[chosen], kind="stable")]
    # Of rivals for a point, the best overlap wins. Two classes that have one box both do.
    _, first, rivals = np.unique(point[chosen], return_index=True, return_inverse=True)
    chosen = chosen[overlap[chosen] >= _TIE * overlap[chosen[first]][rivals]]
    chosen = chosen[np.unique((point * scores.shape[1] + label)[chosen], return_index=True)[1]]
    owner, point, label, overlap, fit = (a[chosen] for a in (owner, point, label, overlap, fit))

    # An object's best point is to score its best overlap, and the others in proportion.
    most = np.zeros((2, len(objects.boxes)))
    np.maximum.at(most[0], owner, overlap)
    np.maximum.at(most[1], owner, fit)
    wanted = np.zeros_like(scores)
    wanted[point, label], counted[point, label] = fit * most[0, owner] / most[1, owner], True
    return Targets(point, objects.boxes[owner], wanted[point, label], wanted, counted)


def loss_of(boxes: Tensor, logits: Tensor, points: Tensor, objects: Sequence[Objects]) -> Tensor:
    """Return the loss of a batch, from the network's outputs."""
    scores = logits.sigmoid()
    answers = zip(objects, boxes.detach().numpy(), scores.detach().numpy(), strict=True)
    each = [assign(own, points.numpy(), *answer) for own, *answer in answers]
    point, true_boxes, weights, wanted, counted = (
        torch.from_numpy(np.concatenate(column)) for column in zip(*each, strict=True)
    )
    crop = torch.from_numpy(np.repeat(np.arange(len(each)), [len(own.points) for own in each]))
    wanted, counted = wanted.view_as(scores), counted.view_as(scores)
    entropy = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    of_scores = (entropy * (wanted - scores).square() * counted).sum()
    generalised = _overlaps(boxes[crop, point], true_boxes)[1]
    of_boxes = (weights * (1 - generalised)).sum()
    return (of_scores + _BOX_WEIGHT * of_boxes) / wanted.sum().clamp(min=len(each))


def _overlaps(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU of each pair of rows, and the generalised IoU."""

    def area(low: Tensor, high: Tensor) -> Tensor:
        width, height = (high - low).clamp(min=0).unbind(1)
        return width * height

    lows, highs = (first[:, :2], second[:, :2]), (first[:, 2:], second[:, 2:])
    shared = area(torch.maximum(*lows), torch.minimum(*highs))
    union = area(lows[0], highs[0]) + area(lows[1], highs[1]) - shared
    hull = area(torch.minimum(*lows), torch.maximum(*highs))
    return shared / union, shared / union + union / hull - 1
