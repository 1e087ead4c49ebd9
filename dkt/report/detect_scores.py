"""How good detectors are and how sure that is: AP with its bootstrap interval, and mistakes."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse, special

from dkt.core.metrics import FALSE, TRUE, match, outcomes, precision_recall, voc2007_ap
from dkt.io.annotations.box_set import BoxSet
from dkt.io.pictures import moment_of

ALL_CLASSES = ""
"""The class of the rows of a `score_table` that are means, or sums."""

_DRAWS = 1000
_FEWEST_BLOCKS, _MOST_BLOCKS = 3, 1000
_ENOUGH_CLIPS = 8  # for each to be one block
_MOST_CELLS = 2**21  # of a table of true detections by draws

Model = tuple[str, str]
"""A method and its variant."""
APPRENTICE: Model = "apprentice", "default"


@dataclass(frozen=True)
class Estimate:
    """A figure in points of AP, and its value in each draw of one `Bootstrap`.

    It rests on a number of true `boxes`, which lie in a number of `blocks`.
    """

    value: float
    draws: np.ndarray
    blocks: int
    boxes: int

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.draws - other.draws, self.blocks, self.boxes)

    @property
    def margin(self) -> float:
        """Half the width of its 95% interval, or NaN if there are too few blocks to tell."""
        if self.blocks < _FEWEST_BLOCKS:
            return math.nan
        error = np.nanstd(self.draws) * math.sqrt(self.blocks / (self.blocks - 1))
        # The rule of three: n boxes without a mistake still allow for 3 / n of mistakes.
        return float(max(special.stdtrit(self.blocks - 1, 0.975) * error, 300 / self.boxes))


class Score(NamedTuple):
    """A model's AP on one class, and its right and false boxes from its threshold up."""

    ap: Estimate
    hits: int
    false_alarms: int


class Bootstrap:
    """Draws of the test pictures with replacement. All models and classes share them."""

    def __init__(self, truth: BoxSet) -> None:
        self.pictures = truth.pictures
        self.blocks = blocks_of(truth) % _MOST_BLOCKS
        count = self.blocks.max(initial=0) + 1
        draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _DRAWS)
        self.weights = np.ascontiguousarray(draws.T, float)
        """How often each block (row) is in each draw."""

    def score(self, found: pd.DataFrame, truth: pd.DataFrame, threshold: float) -> Score:
        """Judge one class's boxes, which number their pictures as `pictures` does."""
        matches = match(found, truth)
        judged, sure = outcomes(matches), ~(matches.scores < threshold)
        places = self.blocks[found["picture"].to_numpy()[matches.rows]]
        wanted = self.blocks[truth["picture"][~truth["ignore"]].to_numpy()]
        value = 100 * voc2007_ap(precision_recall(matches))
        draws = 100 * weighted_ap(judged, places, wanted, self.weights)
        estimate = Estimate(value, draws, len(np.unique(wanted)), len(wanted))
        return Score(estimate, *(int(np.sum(sure & (judged == each))) for each in (TRUE, FALSE)))


def blocks_of(truth: BoxSet) -> np.ndarray:
    """Number the pictures, such that those with one number are drawn together.

    That is a burst of photos, or a clip. Of a few clips, n frames make about sqrt(n) stretches.
    """
    keys: list[object] = [truth.bursts.get(p.source, p.source) for p in truth.pictures]
    clips = defaultdict(list)
    for place, picture in enumerate(truth.pictures):
        if moment := moment_of(picture):
            clips[moment[0]].append((moment[1], place))
    for clip, frames in clips.items():
        stretches = 1 if len(clips) >= _ENOUGH_CLIPS else math.ceil(math.sqrt(len(frames)))
        for rank, (_, place) in enumerate(sorted(frames)):
            keys[place] = clip, rank * stretches // len(frames)
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], int)


def weighted_ap(
    judged: np.ndarray, places: np.ndarray, wanted: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return VOC2007's AP for each column of `weights`, or NaN where it holds no true box.

    `judged` has the `outcomes` of detections, `places` their blocks, and `wanted` the true boxes'.
    Precision peaks at true detections, so the false ones before each are only counted.
    """
    is_true, is_false = judged == TRUE, judged == FALSE
    steps, ones = np.cumsum(is_true)[is_false], np.ones(is_false.sum())
    shape = is_true.sum() + 1, len(weights)
    false_before = sparse.csr_array((ones, (steps, places[is_false])), shape)[:-1]
    counts, values = np.bincount(wanted, minlength=len(weights)), []
    for part in np.array_split(weights, 1 + shape[0] * weights.shape[1] // _MOST_CELLS, axis=1):
        hits, positives = part[places[is_true]].cumsum(axis=0), counts @ part
        precision = hits / np.maximum(hits + (false_before @ part).cumsum(axis=0), 1)
        best = [
            precision.max(axis=0, initial=0, where=10 * hits >= tenths * positives)
            for tenths in range(11)
        ]
        values.append(np.where(positives > 0, np.mean(best, axis=0), np.nan))
    return np.concatenate(values)


def score_table(scores: Mapping[str, Mapping[Model, Score]], main: Model) -> pd.DataFrame:
    """Return a row for each class and model, and under `ALL_CLASSES` for each model that all have.

    ``lead`` is the `main` model's AP less the row's. Margins are half a 95% interval.
    """
    rows, classes = [], list(scores.values())
    shared = (model for model in classes[0] if all(model in own for own in classes))
    together = {model: _together([own[model] for own in classes]) for model in shared}
    for label, own in {**scores, ALL_CLASSES: together}.items():
        for (method, variant), (ap, hits, false_alarms) in own.items():
            lead = own[main].ap - ap
            rows.append(
                {"class": label, "method": method, "variant": variant}
                | {"ap": ap.value, "margin": ap.margin}
                | {"lead": lead.value, "lead_margin": lead.margin, "boxes": ap.boxes}
                | {"misses": ap.boxes - hits, "false_alarms": false_alarms}
            )
    return pd.DataFrame(rows).round(4)


def beyond_noise(difference: float, margin: float) -> int:
    """Return the sign of a difference whose interval leaves out zero, and otherwise 0."""
    return int(np.sign(difference)) if abs(difference) > margin else 0


def _together(scores: Sequence[Score]) -> Score:
    """In a draw that lacks a class, the class counts with its own AP."""
    aps, hits, false_alarms = zip(*scores, strict=True)
    if len(aps := tuple(ap for ap in aps if ap.boxes) or aps[:1]) == 1:
        return Score(aps[0], sum(hits), sum(false_alarms))
    mean = Estimate(
        float(np.mean([ap.value for ap in aps])),
        np.mean([np.where(np.isnan(ap.draws), ap.value, ap.draws) for ap in aps], axis=0),
        max(ap.blocks for ap in aps),
        sum(ap.boxes for ap in aps),
    )
    return Score(mean, sum(hits), sum(false_alarms))
